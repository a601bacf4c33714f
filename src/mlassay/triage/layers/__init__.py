"""Finding the nodes of an ONNX model that make its test fail."""
