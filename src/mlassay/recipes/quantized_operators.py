"""ONNX's quantized operators, over every pairing of uint8 and int8 and every kind of zero point."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto

from mlassay.graphs.onnx_builder import GraphBuilder
from mlassay.numerics.element_types import DTYPES, Shape, Tensor
from mlassay.recipes.small_graphs import SmallGraph, seeded, uniform
from mlassay.references.tolerances import QUANTIZED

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


def operator_graphs() -> Iterator[SmallGraph]:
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
            (seeded("x", (9, 13), "f32", center, 2.0),),
            partial(write, results=results),
        )


def _integer_products(product: _Product) -> Iterator[SmallGraph]:
    def write(build: GraphBuilder, left: str, right: str, points: str) -> list[str]:
        channels = product.channels if points == "channel_zero_points" else None
        zero_points = [_zero_point(left, -23), _zero_point(right, 11, channels)]
        operands = ["x", _weights(product, right), *zero_points * (points != "no_zero_points")]
        return [build(f"{product.operator}Integer", *operands, output="y", **product.attributes)]

    for left, right, points in itertools.product(_TYPES, _TYPES, _ZERO_POINTS):
        yield SmallGraph(
            f"{product.name}_integer/{left}_{right}_{points}",
            f"{product.operator}Integer of {left} values and {right} weights, with "
            f"{_ZERO_POINTS[points]}.",
            (seeded("x", product.input_shape, _TYPES[left], _MIDDLE[left], 128),),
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
            (seeded("x", product.input_shape, "f32", 0.7, 2.0),),
            partial(write, right=right),
        )


def _qdq_products(product: _Product) -> Iterator[SmallGraph]:
    def write(build: GraphBuilder, left: str, right: str, per_channel: bool) -> list[str]:
        def levels(name: str, scale: np.float32, point: Tensor, output: str = "") -> str:
            quantized = build("QuantizeLinear", name, scale, point)
            return build("DequantizeLinear", quantized, scale, point, output=output)

        shape = (product.channels,) if per_channel else ()
        scale = uniform("scale", shape, _WEIGHT_SCALE, _WEIGHT_SCALE / 3)
        point = np.full(shape, _MIDDLE[right], DTYPES[_TYPES[right]])
        axis: dict[str, Any] = {"axis": product.channel_axis} if per_channel else {}
        weights = build("DequantizeLinear", _weights(product, right), scale, point, **axis)
        values = levels("x", _INPUT_SCALE, _zero_point(left, -23))
        result = build(product.operator, values, weights, **product.attributes)
        return [levels(result, np.float32(0.031), _zero_point(left, 7), "y")]

    for left, right, per_channel in _QDQ_SCHEMES:
        yield SmallGraph(
            f"qdq_{product.name}/{left}_{right}{'_per_channel' * per_channel}",
            f"{product.operator} between QuantizeLinear and DequantizeLinear: {left} values, and "
            f"{right} weights with one scale{' for each channel' * per_channel}. Some values clip.",
            (seeded("x", product.input_shape, "f32", 0.4, 2.4),),
            partial(write, left=left, right=right, per_channel=per_channel),
            QUANTIZED,
        )


def _weights(product: _Product, kind: str) -> Tensor:
    return uniform("weights", product.weight_shape, _MIDDLE[kind], 128, _TYPES[kind])


def _zero_point(kind: str, offset: int, channels: int | None = None) -> Tensor:
    offsets = offset if channels is None else offset - 5 * np.arange(channels)
    return np.array(_MIDDLE[kind] + offsets, DTYPES[_TYPES[kind]])
