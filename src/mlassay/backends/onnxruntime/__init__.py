"""ONNX Runtime, on any of its execution providers. Start at `backend`.

`config`, `providers`, `int8` and `diagnostics` serve it in the harness. `worker`, `sessions` and
`quantizer` run in the child, which has only Python 3.10, ONNX Runtime and what that needs.
"""
