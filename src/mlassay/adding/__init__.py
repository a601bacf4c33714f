"""Making a user's own model a case: ONNX, PyTorch or MLIR. `adding` is the way in."""
