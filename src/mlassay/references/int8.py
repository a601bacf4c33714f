"""What int8 does to a value, and the graph rewrites that apply it.

`Levels` defines scales and rounding. `Int8Rewriter` simulates them in a float graph, for
tolerances and for `mlassay sensitivity`. `static_int8` and `dynamic_int8` write real quantized
graphs, whose weights stay f32 in the checkpoint, behind a QuantizeLinear that compilers fold.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Self

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from mlassay.graphs.onnx_builder import GraphBuilder, Rewriter, rebuilding
from mlassay.graphs.onnx_graphs import set_outputs
from mlassay.numerics.element_types import Tensor
from mlassay.references.evaluator import ONNXRUNTIME, Engine, Evaluator

PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
LARGEST_LEVEL = 127
SMALLEST_SCALE = np.finfo(np.float32).tiny

Ranges = Mapping[str, tuple[float, float]]
"""The least and the greatest of each value. Zero is always between them."""

_STEPS = 255
# Seven bits: x86 CPUs without VNNI overflow on uint8 values times full int8 weights.
_LARGEST_WEIGHT = 63


@dataclass(frozen=True)
class Levels:
    """The values that a tensor can take: `scale` times each of 256 integers from `lowest`.

    A value goes to the nearest level, and from a tie to the even one, as in QuantizeLinear.
    """

    scale: Tensor
    """In f32. It has one element, or one for each channel."""
    lowest: int = -LARGEST_LEVEL - 1

    @classmethod
    def symmetric(cls, magnitude: Tensor | float, level: int = LARGEST_LEVEL) -> Self:
        """Centre the levels on zero, with `magnitude` at `level`."""
        return cls(_scale(magnitude, level))

    @classmethod
    def spanning(cls, low: float, high: float) -> Self:
        """Spread all levels over a range that holds zero, and keep zero exact."""
        scale = _scale(high - low, _STEPS)
        return cls(scale, round(low / float(scale)))

    @property
    def ends(self) -> tuple[np.float32, np.float32]:
        return np.float32(self.lowest), np.float32(self.lowest + _STEPS)

    def rounded(self, values: Tensor) -> Tensor:
        result: Tensor = np.clip(np.round(values / self.scale), *self.ends) * self.scale
        return result


def _scale(span: Tensor | float, steps: int) -> Tensor:
    return np.asarray(np.maximum(np.asarray(span, np.float64) / steps, SMALLEST_SCALE), np.float32)


def write_rounding(
    build: GraphBuilder, name: str, scale: str | Tensor, ends: Sequence[np.float32] = ()
) -> str:
    """Write `Levels.rounded` as nodes in f32. Without `ends`, the scale must cover the values."""
    steps = build("Round", build("Div", name, scale))
    if ends:
        steps = build("Clip", steps, *ends)
    return build("Mul", steps, scale)


class Int8Rewriter(Rewriter, ABC):
    """Rounds chosen tensors of a float graph to int8 levels.

    A tensor is rounded either for one node that reads it, or where it is made and so for all its
    readers. A subclass chooses the tensors, and writes the rounding with `write_rounding`.
    """

    @abstractmethod
    def rounded_operands(self, node: NodeProto) -> Sequence[int]:
        """Return the places of the inputs that are rounded for this node alone."""

    @abstractmethod
    def is_rounded_for_all(self, tensor: str, maker: NodeProto | None) -> bool:
        """`maker` is None for an input or a constant."""

    @abstractmethod
    def rounded(self, value: str, tensor: str, reader: NodeProto | None) -> str:
        """Write nodes that round `value`, which the original graph calls `tensor`."""

    def take(self, name: str) -> str:
        if self.is_rounded_for_all(name, None):
            return self.rounded(name, name, None)
        return name

    def write(self, node: NodeProto) -> None:
        for place in self.rounded_operands(node):
            node.input[place] = self.rounded(node.input[place], node.input[place], node)
        exact = {}
        for name in node.output:
            if self.is_rounded_for_all(name, node):
                exact[name] = self.build.fresh_name()
        node.output[:] = [exact.get(name, name) for name in node.output]
        super().write(node)
        for name, value in exact.items():
            self.build("Identity", self.rounded(value, name, None), output=name)


def value_ranges(
    evaluator: Evaluator,
    names: Iterable[str],
    samples: Sequence[Sequence[Tensor]],
    engine: Engine,
) -> Ranges:
    """Measure the range, over all samples, of each of these values."""
    probe, build = rebuilding(evaluator.graph, "range")
    probe.graph.node.extend(evaluator.graph.graph.node)
    lows, highs = {}, {}
    for name in dict.fromkeys(names):
        lows[name] = build("ReduceMin", name, keepdims=0)
        highs[name] = build("ReduceMax", name, keepdims=0)
    if not lows:
        return {}
    set_outputs(probe, [*lows.values(), *highs.values()])
    runs = evaluator.run_each(probe, samples, engine)
    ranges = {}
    for name in lows:
        low = min(0.0, *(float(run[lows[name]]) for run in runs))
        high = max(0.0, *(float(run[highs[name]]) for run in runs))
        ranges[name] = (low, high)
    return ranges


def calibrate(model: ModelProto, evaluator: Evaluator) -> Ranges:
    """Measure what `model`'s products take and give. The evaluator holds its assembled form."""
    names = []
    for node in _weighted_products(model):
        names += [*node.input[:2], node.output[0]]
    return value_ranges(evaluator, names, [()], ONNXRUNTIME)


def static_int8(model: ModelProto, ranges: Ranges) -> ModelProto:
    """The QDQ form: uint8 values and int8 weights, with one scale for each tensor."""
    copy, build = rebuilding(model, "q")
    products, dequantized = {node.output[0] for node in _weighted_products(model)}, {}
    for original in model.graph.node:
        node = deepcopy(original)
        result = node.output[0]
        if result in products:
            values, weights = node.input[:2]
            if values not in dequantized:
                dequantized[values] = _round_trip(build, values, _uint8(ranges[values]))
            node.input[:2] = (
                dequantized[values],
                _round_trip(build, weights, _int8(ranges[weights])),
            )
        # A convolution has an integer kernel only if its result is quantized too.
        requantized = result in products and node.op_type == "Conv"
        if requantized:
            node.output[0] = build.fresh_name()
        copy.graph.node.append(node)
        if requantized:
            _round_trip(build, node.output[0], _uint8(ranges[result]), output=result)
    return copy


def dynamic_int8(model: ModelProto, ranges: Ranges) -> ModelProto:
    """Each product of matrices as DynamicQuantizeLinear and MatMulInteger.

    An output layer that is the transposed embedding stays f32: its input has large outliers.
    """
    nodes = model.graph.node
    tables = {node.input[0] for node in nodes if node.op_type == "Gather"}
    tied = {n.output[0] for n in nodes if n.op_type == "Transpose" and n.input[0] in tables}
    copy, build = rebuilding(model, "q")
    products = {
        node.output[0]
        for node in _weighted_products(model)
        if _is_plain_matmul(node) and node.input[1] not in tied
    }
    for node in model.graph.node:
        if node.output[0] not in products:
            copy.graph.node.append(node)
            continue
        values, weights, *bias = node.input
        names = [build.fresh_name() for _ in range(3)]
        levels, scale, point = build.several("DynamicQuantizeLinear", names, values)
        weight_scale, weight_point = map(build.constant, _int8(ranges[weights]))
        weight_levels = build("QuantizeLinear", weights, weight_scale, weight_point)
        sums = build("MatMulInteger", levels, weight_levels, point, weight_point)
        factors = build("Cast", sums, to=TensorProto.FLOAT), build("Mul", scale, weight_scale)
        if bias:
            build("Add", build("Mul", *factors), *bias, output=node.output[0])
        else:
            build("Mul", *factors, output=node.output[0])
    return copy


def _weighted_products(model: ModelProto) -> list[NodeProto]:
    nodes, weights = model.graph.node, {tensor.name for tensor in model.graph.initializer}
    weights |= {n.output[0] for n in nodes if n.op_type == "Transpose" and n.input[0] in weights}
    return [node for node in nodes if node.op_type in PRODUCTS and node.input[1] in weights]


def _is_plain_matmul(node: NodeProto) -> bool:
    plain = {"alpha": 1.0, "beta": 1.0, "transA": 0, "transB": 0}
    return node.op_type in ("MatMul", "Gemm") and all(
        helper.get_attribute_value(attribute) == plain[attribute.name]
        for attribute in node.attribute
    )


def _uint8(bounds: tuple[float, float]) -> tuple[np.generic, np.generic]:
    levels = Levels.spanning(*bounds)
    return np.float32(levels.scale), np.uint8(-levels.lowest)


def _int8(bounds: tuple[float, float]) -> tuple[np.generic, np.generic]:
    levels = Levels.symmetric(max(-bounds[0], bounds[1]), _LARGEST_WEIGHT)
    return np.float32(levels.scale), np.int8(0)


def _round_trip(
    build: GraphBuilder, name: str, encoding: tuple[np.generic, np.generic], output: str = ""
) -> str:
    scale, point = map(build.constant, encoding)
    levels = build("QuantizeLinear", name, scale, point)
    return build("DequantizeLinear", levels, scale, point, output=output)
