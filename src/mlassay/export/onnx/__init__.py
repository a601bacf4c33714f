"""Making cases from ONNX graphs: a user's own, and those of the bundled suites."""
