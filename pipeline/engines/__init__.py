"""Inference engines behind one interface. `registry` lists them by name."""
