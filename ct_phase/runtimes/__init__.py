"""Model runtimes: ONNX Runtime and torch, behind one protocol."""
