"""Reading, rewriting and cutting ONNX and MLIR graphs. Nothing here runs a model.

`onnx_graphs` reads ONNX and `onnx_builder` writes it. `network` finds the layers of either format,
which `onnx_cutting` and `mlir_graph` cut out. `onnx_outline` imports onnx only when it is called,
so a run that needs no ONNX does not wait for it.
"""
