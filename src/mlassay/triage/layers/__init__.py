"""Finding the operations of a model that make its test fail: `mlassay bisect layers`.

Start at `bisect_layers` in `search.py`. It tests *pieces* of the model, each a case of its own.
`wrong_numbers.py` chooses the pieces when outputs are wrong. `pieces.py` says what the search needs
of a model's form and of the reference; `mlir_pieces.py` and `onnx_pieces.py` do that for each form.
"""
