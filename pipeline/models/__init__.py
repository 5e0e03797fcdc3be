"""PyTorch models: building, loading, capturing and inspecting them. Most modules here import torch."""
