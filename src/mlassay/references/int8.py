"""Quantizing the products of a graph that lacks its weights.

The weights stay f32 in the checkpoint, behind a QuantizeLinear that compilers fold.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from mlassay.graphs.onnx_builder import GraphBuilder, rebuilding
from mlassay.numerics.element_types import Tensor
from mlassay.references.evaluator import ONNXRUNTIME, Engine, Evaluator
from mlassay.references.simulation import PRODUCTS, Ranges

# Seven bits: x86 CPUs without VNNI overflow on uint8 values times full int8 weights.
_LARGEST_WEIGHT = 63


def calibrate(model: ModelProto, evaluator: Evaluator) -> Ranges:
    """Measure what `model`'s products take and give. The evaluator holds its assembled form."""
    return value_ranges(evaluator, _weighted_products(model), [()], ONNXRUNTIME)


def value_ranges(
    evaluator: Evaluator,
    products: Sequence[NodeProto],
    samples: Sequence[Sequence[Tensor]],
    engine: Engine,
) -> Ranges:
    """Measure the range, over all samples, of the operands and the result of each product."""
    names = _unique(name for node in products for name in (*node.input[:2], node.output[0]))
    if not names:
        return {}
    probe, build = rebuilding(evaluator.graph, "range")
    probe.graph.node.extend(evaluator.graph.graph.node)
    bounds = {
        name: [build(reduction, name, keepdims=0) for reduction in ("ReduceMin", "ReduceMax")]
        for name in names
    }
    del probe.graph.output[:]
    probe.graph.output.extend(ValueInfoProto(name=b) for pair in bounds.values() for b in pair)
    runs = evaluator.run_each(probe, samples, engine)
    return {
        name: (
            min(0.0, *(float(run[low]) for run in runs)),
            max(0.0, *(float(run[high]) for run in runs)),
        )
        for name, (low, high) in bounds.items()
    }


def static_int8(model: ModelProto, ranges: Ranges) -> ModelProto:
    """The QDQ form: uint8 values and int8 weights, with one scale for each tensor."""
    copy, build = rebuilding(model, "q")
    products, dequantized = {node.output[0] for node in _weighted_products(model)}, {}
    for original in model.graph.node:
        node = NodeProto()
        node.CopyFrom(original)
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
        if requantized := result in products and node.op_type == "Conv":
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
    scale = (bounds[1] - bounds[0]) / 255
    return np.float32(scale), np.uint8(round(-bounds[0] / scale))


def _int8(bounds: tuple[float, float]) -> tuple[np.generic, np.generic]:
    return np.float32(max(-bounds[0], bounds[1]) / _LARGEST_WEIGHT), np.int8(0)


def _round_trip(
    build: GraphBuilder, name: str, encoding: Sequence[np.generic], output: str = ""
) -> str:
    scale, point = map(build.constant, encoding)
    levels = build("QuantizeLinear", name, scale, point)
    return build("DequantizeLinear", levels, scale, point, output=output)


def _unique(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))
