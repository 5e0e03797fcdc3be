"""Makes cheaper models from an original, and decides how far each can be trusted."""
