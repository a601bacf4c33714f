"""Small f32 networks, for configs that quantize a model themselves."""

import math

import numpy as np
from onnx import TensorProto

from mlassay.cases.case_file import InputSpec
from mlassay.graphs.onnx_builder import GraphBuilder
from mlassay.recipes.small_graphs import SmallGraph, layer_weights, seeded, sizes, uniform

_TOKENS, _PADDING, _VOCABULARY, _WIDTH, _HEADS, _LAYERS = 16, 3, 100, 32, 2, 2


def float_graphs() -> list[SmallGraph]:
    row = (1, _TOKENS)
    mask = (1,) * (_TOKENS - _PADDING) + (0,) * _PADDING
    return [
        SmallGraph(
            "float/conv",
            "Two convolutions with a ReLU between them.",
            (seeded("x", (1, 3, 12, 10), "f32", 0.0, 2.0),),
            _convolutions,
            lowerable=True,
        ),
        SmallGraph(
            "float/matmul",
            "Two linear layers with a ReLU between them.",
            (seeded("x", (24, 48), "f32", 0.0, 2.0),),
            _linear_layers,
            lowerable=True,
        ),
        SmallGraph(
            "float/bert",
            "A BERT of two layers. Its segment ids feed a Gather, which reads out of bounds if "
            "calibration leaves that input unset.",
            (
                seeded("input_ids", row, "i64", _VOCABULARY / 2, _VOCABULARY / 2),
                InputSpec(name="input_mask", shape=row, dtype="i64", values=mask),
                seeded("segment_ids", row, "i64", 1, 1),
            ),
            _bert,
            lowerable=True,
        ),
    ]


def _convolutions(build: GraphBuilder) -> list[str]:
    def convolution(name: str, values: str, inputs: int, outputs: int) -> str:
        weights = layer_weights(name, (outputs, inputs, 3, 3), 9 * inputs)
        bias = uniform(f"{name}.bias", (outputs,), 0.0, 0.2)
        return build("Conv", values, weights, bias, pads=[1, 1, 1, 1], output=name)

    return [convolution("y", build("Relu", convolution("hidden", "x", 3, 16)), 16, 8)]


def _linear_layers(build: GraphBuilder) -> list[str]:
    return [_linear(build, "y", build("Relu", _linear(build, "hidden", "x", 48, 64)), 64, 20)]


def _linear(build: GraphBuilder, name: str, values: str, inputs: int, outputs: int) -> str:
    product = build("MatMul", values, layer_weights(name, (inputs, outputs), inputs))
    return build("Add", product, uniform(f"{name}.bias", (outputs,), 0.0, 0.2), output=name)


def _norm(build: GraphBuilder, name: str, values: str) -> str:
    scale = uniform(f"{name}.scale", (_WIDTH,), 1.0, 0.25)
    bias = uniform(f"{name}.bias", (_WIDTH,), 0.0, 0.2)
    return build("LayerNormalization", values, scale, bias, output=name)


def _bert(build: GraphBuilder) -> list[str]:
    words = build("Gather", uniform("words", (_VOCABULARY, _WIDTH), 0.0, 1.0), "input_ids")
    segments = build("Gather", uniform("segments", (2, _WIDTH), 0.0, 1.0), "segment_ids")
    positions = uniform("positions", (_TOKENS, _WIDTH), 0.0, 1.0)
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
        split = build("Reshape", projected, sizes(1, _TOKENS, _HEADS, _WIDTH // _HEADS))
        return build("Transpose", split, perm=order)

    scores = build("MatMul", heads("query", [0, 2, 1, 3]), heads("key", [0, 2, 3, 1]))
    scaled = build("Mul", scores, np.float32(1 / math.sqrt(_WIDTH // _HEADS)))
    shares = build("Softmax", build("Add", scaled, penalty))
    mixed = build("MatMul", shares, heads("value", [0, 2, 1, 3]))
    by_token = build("Transpose", mixed, perm=[0, 2, 1, 3])
    joined = build("Reshape", by_token, sizes(1, _TOKENS, _WIDTH))
    return _linear(build, name, joined, _WIDTH, _WIDTH)


def _gelu(build: GraphBuilder, values: str) -> str:
    gate = build("Add", build("Erf", build("Div", values, np.float32(math.sqrt(2)))), np.float32(1))
    return build("Mul", build("Mul", values, np.float32(0.5)), gate)
