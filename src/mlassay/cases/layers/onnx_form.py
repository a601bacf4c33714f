"""A layer as an ONNX model, with the operators that an export from PyTorch has."""

import math
from collections.abc import Mapping

import numpy as np
from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from mlassay.cases.layers.operations import (
    EPSILON,
    Attention,
    Conv,
    GroupNorm,
    Matmul,
    Operand,
    Operation,
)
from mlassay.graphs.onnx_builder import GraphBuilder
from mlassay.numerics.element_types import DTYPES

_USUAL_OPSET = 18
_OPSETS = {"bf16": 22, "i8": 19, "f8E4M3FN": 19, "f8E4M3FNUZ": 19}
"""The first in which both ONNX engines have all of the operators for these types."""


def onnx_model(layer: Operation) -> ModelProto:
    inputs, result = [_declared(operand) for operand in layer.operands], layer.result
    build = GraphBuilder(helper.make_graph([], layer.name, inputs, [_declared(result)]), "v")
    given = {}
    for operand in layer.operands:
        name = operand.name
        if operand.dtype == layer.dtype and layer.is_quantized:
            name = build("DequantizeLinear", name, np.float32(1), np.zeros((), DTYPES[layer.dtype]))
        if operand.is_permuted:
            name = build("Transpose", name, perm=operand.to_usual)
        given[operand.name] = name

    if isinstance(layer, Conv):
        y = _conv(build, layer, given)
    elif isinstance(layer, Matmul):
        y = build("MatMul", given["a"], given["b"])
    elif isinstance(layer, Attention):
        y = _attention(build, layer, given)
    elif isinstance(layer, GroupNorm):
        y = _group_norm(build, layer, given["x"])
        given["scale"] = given["weight"]
    else:
        y = build("LayerNormalization", *given.values(), epsilon=EPSILON)
        given.clear()

    y = _activated(build, layer, _scaled_and_biased(build, layer, y, given))
    if result.is_permuted:
        build("Transpose", y, perm=result.to_stored)
    build.graph.node[-1].output[0] = result.name
    opsets = [helper.make_opsetid("", _OPSETS.get(layer.dtype, _USUAL_OPSET))]
    ir_version = helper.find_min_ir_version_for(opsets)
    return helper.make_model(build.graph, opset_imports=opsets, ir_version=ir_version)


def _declared(operand: Operand) -> ValueInfoProto:
    code = helper.np_dtype_to_tensor_dtype(DTYPES[operand.dtype])
    return helper.make_tensor_value_info(operand.name, code, operand.shape)


def _conv(build: GraphBuilder, layer: Conv, given: dict[str, str]) -> str:
    operands = [given["x"], given["weight"]]
    if layer.bias and not layer.is_quantized:
        operands.append(given.pop("bias"))
    return build(
        "Conv",
        *operands,
        kernel_shape=layer.kernel,
        strides=layer.stride,
        pads=2 * layer.padding,
        dilations=layer.dilation,
        group=layer.groups,
    )


def _attention(build: GraphBuilder, layer: Attention, given: Mapping[str, str]) -> str:
    dtype, key, value = DTYPES[layer.dtype], given["key"], given["value"]
    if layer.kv_heads != layer.heads:
        groups = np.arange(layer.heads) // (layer.heads // layer.kv_heads)
        key, value = (build("Gather", name, groups, axis=1) for name in (key, value))
    scores = build("MatMul", given["query"], build("Transpose", key, perm=[0, 1, 3, 2]))
    scores = build("Mul", scores, np.array(layer.head_size**-0.5, dtype))
    if layer.mask == "additive":
        scores = build("Add", scores, given["mask"])
    elif layer.mask != "none":
        rows, columns = np.arange(layer.queries)[:, None], np.arange(layer.keys)
        seen = given.get("mask") or build("GreaterOrEqual", rows, columns)
        scores = build("Where", seen, scores, np.array(-math.inf, dtype))
    return build("MatMul", build("Softmax", scores, axis=-1), value)


def _group_norm(build: GraphBuilder, layer: GroupNorm, x: str) -> str:
    rows = build("Reshape", x, np.array([layer.batch, layer.groups, -1]))
    ones = np.ones(layer.groups, DTYPES[layer.dtype])
    rows = build("InstanceNormalization", rows, ones, np.zeros_like(ones), epsilon=EPSILON)
    return build("Reshape", rows, np.array(layer.result.sizes))


def _scaled_and_biased(
    build: GraphBuilder, layer: Operation, y: str, given: Mapping[str, str]
) -> str:
    for name, operator in (("scale", "Mul"), ("bias", "Add")):
        if by_channel := given.get(name):
            if layer.is_quantized and name == "bias":
                by_channel = build("Cast", by_channel, to=TensorProto.FLOAT)
            if isinstance(layer, Conv | GroupNorm):
                by_channel = build("Reshape", by_channel, np.array([-1, 1, 1]))
            y = build(operator, y, by_channel)
    return build("Cast", y, to=TensorProto.FLOAT16) if layer.is_quantized else y


def _activated(build: GraphBuilder, layer: Operation, y: str) -> str:
    half, one, root = (np.array(x, DTYPES[layer.result_type]) for x in (0.5, 1, math.sqrt(2)))
    if layer.activation == "relu":
        return build("Relu", y)
    if layer.activation == "silu":
        return build("Mul", y, build("Sigmoid", y))
    if layer.activation == "gelu":
        share = build("Add", build("Erf", build("Div", y, root)), one)
        return build("Mul", y, build("Mul", share, half))
    return y
