"""The formats in which IREE's CI keeps its model tests and its PyTorch operator tests."""
