"""Data sets and their labels. `sources.open_data` opens one by name or by path."""
