"""Architectures by name: pipe's own, timm's, torchvision's and transformers'."""
