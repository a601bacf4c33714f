"""Making a user's own model a case. Start at `add_model` in `add.py`, which calls, in order:

1. `request.py`: the user's options, and the tensors that they hand over.
2. `onnx_model.py`, `mlir_model.py` or `torch_model.py`: reads the model, as the `UserModel` that
   `model.py` defines. For PyTorch, `torch_reading.py` first takes the user's arguments,
   `torch_call.py` makes the call a pure function, and `torch_export.py` gives it its two forms.
   `mlir_state.py` makes an MLIR function return its state. `hub_model.py` loads a transformers
   repository as a module.
3. `inputs.py`: chooses the inputs of each test.
4. The model's `checks`: has `references/` compute the references and tolerances.
5. `cases/builder.py`: proves the checks, and writes the folder.
"""
