"""Small ONNX cases with references from numpy, and a way to test them in this process."""

import json

import numpy as np
import onnx
from onnx import helper, numpy_helper

from mlassay.backends.interface import Toolchains
from mlassay.cases.case_json import read_case_folder
from mlassay.cases.suite import Suite
from mlassay.config.configs import load_config
from mlassay.numerics.element_types import is_integer, to_bytes, type_name
from mlassay.numerics.seeded import seeded_tensor
from mlassay.pipeline.options import RunOptions
from mlassay.pipeline.target import Target
from mlassay.pipeline.workspace import Workspace

F32 = np.dtype(np.float32)
X = seeded_tensor(0, "x", (8, 16), F32, 0, 1)
IDS = np.array([0, 1, 1, 0, 2, 2, 0, 1], np.int64)
TABLE = seeded_tensor(0, "table", (3, 16), F32, 0, 1)
WEIGHT = seeded_tensor(0, "w", (16, 4), F32, 0, 0.5)
TOLERANCES = {
    "f32": {"atol": 1e-5},
    "f16": {"atol": 0.02},
    "bf16": {"atol": 0.1},
    "int8": {"atol": 0.25, "relative_l2": 0.06},
}


def write_onnx_case(
    folder, nodes, inputs, outputs, weights=None, tolerances=TOLERANCES, dynamic=False
):
    """Write and read a case. An input named `x` is seeded, and must be `X`."""

    def declared(tensors):
        return [
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(value.dtype),
                ("rows", *value.shape[1:]) if dynamic else value.shape,
            )
            for name, value in tensors.items()
        ]

    def stored(name, value):
        spec = {"name": name, "shape": value.shape, "dtype": type_name(value.dtype)}
        if name == "x":
            return spec | {"seeded": {"spread": 1}}
        (folder / f"{name}.bin").write_bytes(to_bytes(value))
        inexact = name in outputs and not is_integer(value.dtype)
        return spec | {"file": f"{name}.bin"} | ({"tolerances": tolerances} if inexact else {})

    folder.mkdir(parents=True)
    constants = [numpy_helper.from_array(value, name) for name, value in (weights or {}).items()]
    graph = helper.make_graph(nodes, "case", declared(inputs), declared(outputs), constants)
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 21)])
    onnx.save(model, folder / "model.onnx")
    document = {
        "file_format": "mlassay_case_v1",
        "onnx": "model.onnx",
        "inputs": [stored(*item) for item in inputs.items()],
        "outputs": [stored(*item) for item in outputs.items()],
    }
    (folder / "case.json").write_text(json.dumps(document))
    return read_case(folder)


def read_case(folder):
    (case,) = read_case_folder(folder, Suite(folder.parent))
    return case


def edit_case(case, edit):
    document = json.loads(case.file.read_text())
    edit(document)
    case.file.write_text(json.dumps(document))
    return read_case(case.folder)


def embedding_case(folder, **keys):
    """Like BERT's first layer: ids feed a Gather, and the sum a matmul."""
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["rows"], name="lookup"),
        helper.make_node("Add", ["rows", "x"], ["sum"], name="add"),
        helper.make_node("MatMul", ["sum", "w"], ["y"], name="project"),
    ]
    inputs, weights = {"x": X, "ids": IDS}, {"table": TABLE, "w": WEIGHT}
    return write_onnx_case(folder, nodes, inputs, {"y": (TABLE[IDS] + X) @ WEIGHT}, weights, **keys)


def relu_case(folder, **keys):
    nodes = [helper.make_node("Relu", ["x"], ["y"])]
    return write_onnx_case(folder, nodes, {"x": X}, {"y": np.maximum(X, 0)}, **keys)


def quantized_case(folder):
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["codes"]),
        helper.make_node("DequantizeLinear", ["codes", "scale", "zero"], ["y"]),
    ]
    weights = {"scale": np.float32(1 / 64), "zero": np.int8(0)}
    return write_onnx_case(folder, nodes, {"x": X}, {"y": np.round(X * 64) / 64}, weights)


def write_section(folder, stack, section, **keys):
    path = folder / "config.json"
    path.write_text(json.dumps({"config_name": "under_test", stack: section, **keys}))
    return path


def make_target(folder, stack, section, *, root=None, options=None, **keys):
    run_options = RunOptions(
        toolchains=Toolchains({"--migraphx-root": root} if root else {}), **(options or {})
    )
    config = load_config(write_section(folder, stack, section, **keys))
    return Target(config, Workspace(run_options))


def step_names(record, stage):
    return [s.name for s in record.steps if s.stage == stage and s.name != "worker start-up"]
