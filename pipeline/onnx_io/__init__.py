"""What all ONNX code shares: tensor names, graph helpers and ONNX Runtime sessions."""
