"""`pipe load`: a bundle from a published model, a checkpoint, the user's own model or an ONNX file."""

from stages.load.options import LoadOptions
from stages.load.stage import load, open_or_load

__all__ = ["LoadOptions", "load", "open_or_load"]
