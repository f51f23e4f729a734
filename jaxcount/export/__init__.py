"""Export of a run to ONNX or to a PyTorch state dictionary."""
