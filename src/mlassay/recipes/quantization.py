"""Making `suites/quantization`: graphs that hold their weights, written node by node."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, helper

from mlassay.cases.builder import CaseBuilder, by_name, seeded_input, seeded_samples
from mlassay.cases.case_file import InputSpec
from mlassay.cases.onnx_model import MODEL_FILE
from mlassay.graphs.onnx_builder import GraphBuilder
from mlassay.numerics.element_types import DTYPES, Shape, Tensor, is_integer
from mlassay.numerics.seeded import seeded_tensor
from mlassay.numerics.tolerance import Tolerance
from mlassay.recipes.selection import select
from mlassay.references.onnx_checks import derive_checks
from mlassay.references.precisions import QUANTIZED
from mlassay.storage.download import Report

_OPSET, _IR_VERSION = 19, 9


@dataclass(frozen=True)
class SmallGraph:
    name: str
    """The case's folder in the suite."""
    description: str
    inputs: tuple[InputSpec, ...]
    write: Callable[[GraphBuilder], Sequence[str]]
    """Writes the nodes, and returns the names of the outputs."""
    precision: str = "f32"
    lowerable: bool = False

    def model(self) -> ModelProto:
        inputs = [
            helper.make_tensor_value_info(
                item.name, helper.np_dtype_to_tensor_dtype(DTYPES[item.dtype]), item.shape
            )
            for item in self.inputs
        ]
        graph = helper.make_graph([], "main", inputs, [])
        outputs = self.write(GraphBuilder(graph, "v"))
        opsets = [helper.make_opsetid("", _OPSET)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
        inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph.value_info
        infos = {info.name: info for info in inferred}
        model.graph.output.extend(infos[name] for name in outputs)
        onnx.checker.check_model(model, full_check=True)
        return model


def remake_cases(suite: Path, asked: Sequence[str], report: Report) -> None:
    graphs = {graph.name: graph for graph in (*_operator_graphs(), *_float_graphs())}
    for name in select(asked, graphs):
        report(f"making {suite / name}")
        _build(graphs[name], report).write(suite / name)


def _build(graph: SmallGraph, report: Report) -> CaseBuilder:
    case = CaseBuilder(
        {MODEL_FILE: graph.model().SerializeToString()},
        description=graph.description,
        precision=graph.precision,
        onnx=MODEL_FILE,
    )
    inputs = by_name(graph.inputs)
    checks = derive_checks(
        case.evaluator(inputs),
        graph.precision,
        report,
        lowerable=graph.lowerable,
        samples=seeded_samples(inputs),
    )
    # The standard defines these operators' integers exactly, so no rounding is allowed for.
    own = checks[graph.precision]
    for name, check in own.items():
        if is_integer(check.dtype):
            own[name] = replace(check, tolerance=Tolerance(), tightening=None)
    case.set_inputs(inputs)
    case.set_outputs(checks)
    return case


def _uniform(name: str, shape: Shape, center: float, spread: float, dtype: str = "f32") -> Tensor:
    return seeded_tensor(0, name, shape, DTYPES[dtype], center, spread)


def _layer_weights(name: str, shape: Shape, terms: int) -> Tensor:
    """Weights under which a sum of `terms` products has the variance of one input."""
    return _uniform(name, shape, 0.0, math.sqrt(3 / terms))


def _sizes(*values: int) -> Tensor:
    return np.array(values, np.int64)


# ONNX's quantized operators, over each pairing of uint8 and int8 and each kind of zero point.

_TYPES = {"uint8": "ui8", "int8": "i8"}
_MIDDLE = {"uint8": 128, "int8": 0}
_ZERO_POINTS = {
    "no_zero_points": "no zero points",
    "zero_points": "one zero point for each",
    "channel_zero_points": "a zero point for the input, and one for each channel of the weights",
}
# The types of the values and of the weights, and whether each channel has its own scale.
_QDQ_SCHEMES = (
    ("uint8", "uint8", False),
    ("uint8", "int8", False),
    ("int8", "int8", False),
    ("int8", "int8", True),
)
_INPUT_SCALE, _WEIGHT_SCALE = np.float32(0.0173), 0.0021


@dataclass(frozen=True)
class _Product:
    name: str
    operator: str
    input_shape: Shape
    weight_shape: Shape
    channel_axis: int
    attributes: dict[str, Any]

    @property
    def channels(self) -> int:
        return self.weight_shape[self.channel_axis]


# The convolution's padding must count as the zero point, not as zero.
_PRODUCTS = (
    _Product("matmul", "MatMul", (8, 32), (32, 16), 1, {}),
    _Product("conv", "Conv", (1, 4, 7, 9), (5, 4, 3, 3), 0, {"pads": [1, 1, 1, 1]}),
)


def _operator_graphs() -> Iterator[SmallGraph]:
    yield from _dynamic_quantizers()
    for product in _PRODUCTS:
        yield from _integer_products(product)
        yield from _dynamic_products(product)
        yield from _qdq_products(product)


def _dynamic_quantizers() -> Iterator[SmallGraph]:
    def write(build: GraphBuilder, results: int) -> Sequence[str]:
        return build.several("DynamicQuantizeLinear", ["y", "scale", "zero_point"], "x")[:results]

    # The zero point of positive values is 0, which cannot be told from a result never written.
    for signs, center, results in (("mixed", 0.7, 3), ("negative", -2.5, 3), ("positive", 2.5, 2)):
        yield SmallGraph(
            f"dynamic_quantize/{signs}",
            f"DynamicQuantizeLinear of {signs} values. Its range must include zero.",
            (seeded_input("x", (9, 13), "f32", center, 2.0),),
            partial(write, results=results),
        )


def _integer_products(product: _Product) -> Iterator[SmallGraph]:
    def write(build: GraphBuilder, left: str, right: str, points: str) -> list[str]:
        channels = product.channels if points == "channel_zero_points" else None
        zero_points = [_zero_point(left, -23), _zero_point(right, 11, channels)]
        operands: list[str | Tensor] = ["x", _weights(product, right)]
        if points != "no_zero_points":
            operands += zero_points
        return [build(f"{product.operator}Integer", *operands, output="y", **product.attributes)]

    for left, right, points in itertools.product(_TYPES, _TYPES, _ZERO_POINTS):
        yield SmallGraph(
            f"{product.name}_integer/{left}_{right}_{points}",
            f"{product.operator}Integer of {left} values and {right} weights, with "
            f"{_ZERO_POINTS[points]}.",
            (seeded_input("x", product.input_shape, _TYPES[left], _MIDDLE[left], 128),),
            partial(write, left=left, right=right, points=points),
        )


def _dynamic_products(product: _Product) -> Iterator[SmallGraph]:
    def write(build: GraphBuilder, right: str) -> list[str]:
        values, scale, point = build.several("DynamicQuantizeLinear", ["q", "scale", "point"], "x")
        operands = [values, _weights(product, right), point, _zero_point(right, 11)]
        sums = build(f"{product.operator}Integer", *operands, **product.attributes)
        scales = build("Mul", scale, np.float32(_WEIGHT_SCALE))
        return [build("Mul", build("Cast", sums, to=TensorProto.FLOAT), scales, output="y")]

    for right in _TYPES:
        yield SmallGraph(
            f"dynamic_quantize/{product.name}_uint8_{right}",
            f"DynamicQuantizeLinear into {product.operator}Integer with {right} weights, "
            "as dynamic quantization writes it.",
            (seeded_input("x", product.input_shape, "f32", 0.7, 2.0),),
            partial(write, right=right),
        )


def _qdq_products(product: _Product) -> Iterator[SmallGraph]:
    def write(build: GraphBuilder, left: str, right: str, per_channel: bool) -> list[str]:
        def levels(name: str, scale: np.float32, point: Tensor, output: str = "") -> str:
            quantized = build("QuantizeLinear", name, scale, point)
            return build("DequantizeLinear", quantized, scale, point, output=output)

        shape = (product.channels,) if per_channel else ()
        scale = _uniform("scale", shape, _WEIGHT_SCALE, _WEIGHT_SCALE / 3)
        point = np.full(shape, _MIDDLE[right], DTYPES[_TYPES[right]])
        axis: dict[str, Any] = {"axis": product.channel_axis} if per_channel else {}
        weights = build("DequantizeLinear", _weights(product, right), scale, point, **axis)
        values = levels("x", _INPUT_SCALE, _zero_point(left, -23))
        result = build(product.operator, values, weights, **product.attributes)
        return [levels(result, np.float32(0.031), _zero_point(left, 7), "y")]

    for left, right, per_channel in _QDQ_SCHEMES:
        suffix, scales = "", "one scale"
        if per_channel:
            suffix, scales = "_per_channel", "one scale for each channel"
        yield SmallGraph(
            f"qdq_{product.name}/{left}_{right}{suffix}",
            f"{product.operator} between QuantizeLinear and DequantizeLinear: {left} values, and "
            f"{right} weights with {scales}. Some values clip.",
            (seeded_input("x", product.input_shape, "f32", 0.4, 2.4),),
            partial(write, left=left, right=right, per_channel=per_channel),
            QUANTIZED,
        )


def _weights(product: _Product, kind: str) -> Tensor:
    return _uniform("weights", product.weight_shape, _MIDDLE[kind], 128, _TYPES[kind])


def _zero_point(kind: str, offset: int, channels: int | None = None) -> Tensor:
    offsets = offset if channels is None else offset - 5 * np.arange(channels)
    return np.array(_MIDDLE[kind] + offsets, DTYPES[_TYPES[kind]])


# Small f32 networks, for configs that quantize a model themselves.

_TOKENS, _PADDING, _VOCABULARY, _WIDTH, _HEADS, _LAYERS = 16, 3, 100, 32, 2, 2


def _float_graphs() -> list[SmallGraph]:
    row = (1, _TOKENS)
    mask = (1,) * (_TOKENS - _PADDING) + (0,) * _PADDING
    return [
        SmallGraph(
            "float/conv",
            "Two convolutions with a ReLU between them.",
            (seeded_input("x", (1, 3, 12, 10), "f32", 0.0, 2.0),),
            _convolutions,
            lowerable=True,
        ),
        SmallGraph(
            "float/matmul",
            "Two linear layers with a ReLU between them.",
            (seeded_input("x", (24, 48), "f32", 0.0, 2.0),),
            _linear_layers,
            lowerable=True,
        ),
        SmallGraph(
            "float/bert",
            "A BERT of two layers. Its segment ids feed a Gather, which reads out of bounds if "
            "calibration leaves that input unset.",
            (
                seeded_input("input_ids", row, "i64", _VOCABULARY / 2, _VOCABULARY / 2),
                InputSpec(name="input_mask", shape=row, dtype="i64", values=mask),
                seeded_input("segment_ids", row, "i64", 1, 1),
            ),
            _bert,
            lowerable=True,
        ),
    ]


def _convolutions(build: GraphBuilder) -> list[str]:
    def convolution(name: str, values: str, inputs: int, outputs: int) -> str:
        weights = _layer_weights(name, (outputs, inputs, 3, 3), 9 * inputs)
        bias = _uniform(f"{name}.bias", (outputs,), 0.0, 0.2)
        return build("Conv", values, weights, bias, pads=[1, 1, 1, 1], output=name)

    return [convolution("y", build("Relu", convolution("hidden", "x", 3, 16)), 16, 8)]


def _linear_layers(build: GraphBuilder) -> list[str]:
    return [_linear(build, "y", build("Relu", _linear(build, "hidden", "x", 48, 64)), 64, 20)]


def _linear(build: GraphBuilder, name: str, values: str, inputs: int, outputs: int) -> str:
    product = build("MatMul", values, _layer_weights(name, (inputs, outputs), inputs))
    return build("Add", product, _uniform(f"{name}.bias", (outputs,), 0.0, 0.2), output=name)


def _norm(build: GraphBuilder, name: str, values: str) -> str:
    scale = _uniform(f"{name}.scale", (_WIDTH,), 1.0, 0.25)
    bias = _uniform(f"{name}.bias", (_WIDTH,), 0.0, 0.2)
    return build("LayerNormalization", values, scale, bias, output=name)


def _bert(build: GraphBuilder) -> list[str]:
    words = build("Gather", _uniform("words", (_VOCABULARY, _WIDTH), 0.0, 1.0), "input_ids")
    segments = build("Gather", _uniform("segments", (2, _WIDTH), 0.0, 1.0), "segment_ids")
    positions = _uniform("positions", (_TOKENS, _WIDTH), 0.0, 1.0)
    hidden = _norm(build, "embedded", build("Add", build("Add", words, segments), positions))
    padding = build("Sub", np.float32(1), build("Cast", "input_mask", to=TensorProto.FLOAT))
    penalty = build("Mul", padding, np.float32(-10_000))
    for layer in range(_LAYERS):
        attended = _attention(build, f"attention{layer}", hidden, penalty)
        hidden = _norm(build, f"attended{layer}", build("Add", hidden, attended))
        wide = _linear(build, f"expand{layer}", hidden, _WIDTH, 4 * _WIDTH)
        narrow = _linear(build, f"contract{layer}", _gelu(build, wide), 4 * _WIDTH, _WIDTH)
        hidden = _norm(build, f"layer{layer}", build("Add", hidden, narrow))
    return [hidden]


def _attention(build: GraphBuilder, name: str, hidden: str, penalty: str) -> str:
    def heads(role: str, order: list[int]) -> str:
        projected = _linear(build, f"{name}.{role}", hidden, _WIDTH, _WIDTH)
        split = build("Reshape", projected, _sizes(1, _TOKENS, _HEADS, _WIDTH // _HEADS))
        return build("Transpose", split, perm=order)

    scores = build("MatMul", heads("query", [0, 2, 1, 3]), heads("key", [0, 2, 3, 1]))
    scaled = build("Mul", scores, np.float32(1 / math.sqrt(_WIDTH // _HEADS)))
    shares = build("Softmax", build("Add", scaled, penalty))
    mixed = build("MatMul", shares, heads("value", [0, 2, 1, 3]))
    by_token = build("Transpose", mixed, perm=[0, 2, 1, 3])
    joined = build("Reshape", by_token, _sizes(1, _TOKENS, _WIDTH))
    return _linear(build, name, joined, _WIDTH, _WIDTH)


def _gelu(build: GraphBuilder, values: str) -> str:
    gate = build("Add", build("Erf", build("Div", values, np.float32(math.sqrt(2)))), np.float32(1))
    return build("Mul", build("Mul", values, np.float32(0.5)), gate)
