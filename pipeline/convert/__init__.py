"""Converts models to ONNX, and rewrites ONNX graphs."""
