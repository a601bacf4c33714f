"""Tensor files, weights, and ONNX models put together with their weights."""
