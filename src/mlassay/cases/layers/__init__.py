"""The layer list: a `layers.json` names operations by their sizes, and each shape is a test.

`operations` says what each kind of layer is, and `layer_list` reads and writes the file. `case`
makes a test's files when it runs: the programs by `mlir_form` and `onnx_form`, and the inputs and
the reference by `folding`.
"""
