"""Numeric precisions: one record for each, its converter, and the ONNX files that it has."""
