"""Reading, cutting and assembling ONNX and MLIR graphs."""
