"""The training loop and its parts. `settings`, `history`, `schedule`, `sampling` and `seat` need no torch."""
