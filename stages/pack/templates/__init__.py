"""The text files of a pack. predict.py is copied as it is."""

from stages.pack.templates.rendering import render

__all__ = ["render"]
