"""PyTorch models. `architecture` is light; the other modules import torch."""
