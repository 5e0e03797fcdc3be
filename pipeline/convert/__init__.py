"""From PyTorch to ONNX, from fp32 to int8, and from ONNX to TensorRT."""
