"""Rewriting a graph so that it makes the errors that a right compiler may make."""

from collections.abc import Callable, Collection, Mapping
from functools import partial

import ml_dtypes
import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto

from mlassay.export.onnx.graph_builder import GraphBuilder, rebuilding
from mlassay.tensors.onnx_graphs import element_type

PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear")
F32_STEPS = 16
"""A sum of a thousand terms, taken in any order, is off by about so many steps."""
QUANTIZER_NOISE = 1e-3
"""Enough to tip some values over to the next level in every quantizer, on every run."""

# Operators that sum or approximate. Plain arithmetic is left exact, since it also computes sizes.
_INEXACT = (
    *PRODUCTS,
    *("Attention", "Einsum", "GRU", "LSTM", "RNN", "AveragePool", "GlobalAveragePool", "CumSum"),
    *("ReduceL2", "ReduceLogSumExp", "ReduceMean", "ReduceSum", "Softmax", "LogSoftmax"),
    *("Cos", "Erf", "Exp", "Gelu", "Log", "Sigmoid", "Sin", "Softplus", "Tanh"),
)
_NOISE: dict[int, float] = {
    TensorProto.FLOAT: F32_STEPS * 2.0**-23,
    TensorProto.DOUBLE: F32_STEPS * 2.0**-52,
    TensorProto.FLOAT16: 2.0**-10,
}
_NARROW = {"f16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}
_OPSET_WITH_BF16 = 13

Change = Callable[[GraphBuilder, str], str]


def with_noise(model: ModelProto, *, quantized: bool) -> ModelProto:
    """Multiply each inexact result, and each output, by a random factor that is nearly one."""
    types, nodes = _types(model), model.graph.node
    inexact = [n for n in nodes if n.op_type in _INEXACT or n.op_type.endswith("Normalization")]
    names = [*(node.output[0] for node in inexact), *(info.name for info in model.graph.output)]
    sizes = {name: _NOISE[types[name]] for name in names if types.get(name) in _NOISE}
    for node in nodes:
        if quantized and node.op_type in QUANTIZERS and types.get(node.input[0]) in _NOISE:
            sizes[node.input[0]] = QUANTIZER_NOISE
    changes = {
        name: partial(_noise, size=size, dtype=types[name], seed=seed)
        for seed, (name, size) in enumerate(sizes.items())
    }
    return _changed(model, changes, "noise")


def lowered(model: ModelProto, precision: str) -> ModelProto:
    """Round every f32 value to f16 or bf16. For int8: quantize the products, then round to f16."""
    if max(o.version for o in model.opset_import if o.domain in ("", "ai.onnx")) < _OPSET_WITH_BF16:
        model = onnx.version_converter.convert_version(model, _OPSET_WITH_BF16)
    floats = {name for name, dtype in _types(model).items() if dtype == TensorProto.FLOAT}
    if precision == "int8":
        model = _with_int8_products(model, floats)
    rounding = partial(_round, dtype=_NARROW.get(precision, TensorProto.FLOAT16))
    return _changed(model, dict.fromkeys(floats, rounding), "rounded")


def _types(model: ModelProto) -> dict[str, int]:
    graph = onnx.shape_inference.infer_shapes(model).graph
    infos = [*graph.input, *graph.value_info, *graph.output]
    types = {info.name: info.type.tensor_type.elem_type for info in infos}
    return types | {tensor.name: tensor.data_type for tensor in graph.initializer}


def _changed(model: ModelProto, changes: Mapping[str, Change], label: str) -> ModelProto:
    """Each value keeps its name, so that its users, in subgraphs too, get the changed one."""
    copy, build = rebuilding(model, f"mlassay.{label}.")

    def divert(name: str) -> str:
        exact = build.fresh_name()
        build("Identity", changes[name](build, exact), output=name)
        return exact

    for given in [*copy.graph.input, *copy.graph.initializer]:
        if given.name in changes:
            given.name = divert(given.name)
    for original in model.graph.node:
        node = copy.graph.node.add()
        node.CopyFrom(original)
        node.output[:] = [divert(name) if name in changes else name for name in original.output]
    return copy


def _noise(build: GraphBuilder, name: str, size: float, dtype: int, seed: int) -> str:
    wide = TensorProto.FLOAT if dtype == TensorProto.FLOAT16 else dtype
    value = build("Cast", name, to=wide)
    noise = build("RandomUniformLike", value, low=-size, high=size, seed=float(seed + 1))
    factor = build("Add", noise, np.ones((), element_type(wide)))
    return build("Cast", build("Mul", value, factor), to=dtype)


def _round(build: GraphBuilder, name: str, dtype: int) -> str:
    # Converters saturate, which keeps an attention mask's huge constant finite.
    largest = np.float32(ml_dtypes.finfo(element_type(dtype)).max)  # type: ignore[no-untyped-call]
    narrow = build("Cast", build("Clip", name, -largest, largest), to=dtype)
    return build("Cast", narrow, to=TensorProto.FLOAT)


def _with_int8_products(model: ModelProto, floats: Collection[str]) -> ModelProto:
    """The coarsest scheme in common use: one symmetric scale for each operand and result."""
    copy, build = rebuilding(model, "mlassay.int8.")
    for original in model.graph.node:
        node = NodeProto()
        node.CopyFrom(original)
        if is_product := node.op_type in PRODUCTS and node.output[0] in floats:
            node.input[:2] = [_int8_levels(build, name) for name in node.input[:2]]
            node.output[0] = build.fresh_name()
        copy.graph.node.append(node)
        if is_product:
            build("Identity", _int8_levels(build, node.output[0]), output=original.output[0])
    return copy


def _int8_levels(build: GraphBuilder, name: str) -> str:
    largest = build("ReduceMax", build("Abs", name), keepdims=0)
    scale = build("Max", build("Div", largest, np.float32(127)), np.finfo(np.float32).tiny)
    return build("Mul", build("Round", build("Div", name, scale)), scale)
