"""Small ONNX models for tests, with the numpy that says what they must give."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_RANDOM = np.random.default_rng(0)
WEIGHT = _RANDOM.normal(size=(40, 64)).astype(np.float32)
BIAS = _RANDOM.normal(size=64).astype(np.float32)
WORDS = _RANDOM.normal(size=(11, 8)).astype(np.float32)


def save_model(path, nodes, inputs, outputs, constants=None, **saving):
    """`inputs` and `outputs` give each name's ONNX type and shape."""
    graph = helper.make_graph(
        [
            helper.make_node(operator, reads, [writes], **rest)
            for operator, reads, writes, rest in nodes
        ],
        "main",
        [helper.make_tensor_value_info(name, *kind) for name, kind in inputs.items()],
        [helper.make_tensor_value_info(name, *kind) for name, kind in outputs.items()],
        [numpy_helper.from_array(values, name) for name, values in (constants or {}).items()],
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    onnx.save(model, path, **saving)
    return path


def save_linear(path, rows="n", data=None):
    """`x @ WEIGHT + BIAS`, with both in the file `data` if that is given."""
    return save_model(
        path,
        # IREE's importer rewrites colons in the name of a parameter.
        [("MatMul", ["x", "onnx::w"], "product", {}), ("Add", ["product", "b"], "y", {})],
        {"x": (TensorProto.FLOAT, [rows, 40])},
        {"y": (TensorProto.FLOAT, [rows, 64])},
        {"onnx::w": WEIGHT, "b": BIAS},
        save_as_external_data=data is not None,
        location=data,
        size_threshold=0,
    )


def save_embedding(path):
    """The rows of `WORDS` at `ids`, times `attention_mask`."""
    tokens = (TensorProto.INT64, ["batch", "tokens"])
    return save_model(
        path,
        [
            ("Cast", ["ids"], "narrow", {"to": TensorProto.INT32}),
            ("Gather", ["words", "narrow"], "rows", {}),
            ("Cast", ["attention_mask"], "kept", {"to": TensorProto.FLOAT}),
            ("Unsqueeze", ["kept", "last"], "factor", {}),
            ("Mul", ["rows", "factor"], "y", {}),
        ],
        {"ids": tokens, "attention_mask": tokens},
        {"y": (TensorProto.FLOAT, ["batch", "tokens", 8])},
        {"words": WORDS, "last": np.array([2])},
    )
