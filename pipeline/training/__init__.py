"""The training loop and its parts. These modules import torch."""
