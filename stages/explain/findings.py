"""The names under which int8_layers.py imports from `records`."""

from stages.explain.records import LayerNoise as Layer
from stages.explain.records import decibels

__all__ = ["Layer", "decibels"]
