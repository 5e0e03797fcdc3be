"""The training loop and its parts. `settings`, `history`, `schedule` and `sampling` do not import torch."""
