"""The formats in which IREE's CI keeps its model tests and its PyTorch operator tests.

`torch_models`, `sharktank` and `torch_ops` each read one. The first two build on `model_case`, with
weights from `made_weights`. `artifacts` finds the files that tests name by URL.
"""
