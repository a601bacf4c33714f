"""Recognizing the layers in a graph, with the bias and the activation that follow each.

ONNX, and MLIR's torch, ONNX and linalg dialects, are all first read into `GraphStep`s. An operation
that looks heavy and fits no kind of layer is noted, so that the list says what it lacks.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from mlassay.cases.layers.operations import (
    Attention,
    Conv,
    GroupNorm,
    LayerNorm,
    LayerType,
    Matmul,
    Operation,
    Pair,
)
from mlassay.numerics.element_types import Shape
from mlassay.numerics.tensor_type import TensorType

# Operators go by their names in lower case, without a dialect or an overload.
_RESHAPES = {"reshape", "view", "_unsafe_view", "flatten", "expand", "broadcast_to"}
_COPIES = {"cast", "convert_element_type", "to", "clone", "contiguous", "identity", "dropout"}
_SAME_VALUES = _RESHAPES | _COPIES | {"quantizelinear", "dequantizelinear"}
_CONVS = {"conv", "convinteger", "qlinearconv", "conv1d", "conv2d", "conv3d", "convolution"}
_MATMULS = {"matmul", "matmulinteger", "qlinearmatmul", "mm", "bmm", "_int_mm", "batch_matmul"}
_LAYER_NORMS = {"layernormalization", "layer_norm", "native_layer_norm"}
_GROUP_NORMS = {"groupnormalization", "instancenormalization", "group_norm", "native_group_norm"}
_SOFTMAXES = {"softmax", "_softmax", "_safe_softmax"}
_ROUND_A_SOFTMAX = _SAME_VALUES | {"mul", "div", "add", "where", "masked_fill"}
_LINALG_CONVS = {
    "conv_2d_nchw_fchw": "nchw",
    "conv_2d_nhwc_fhwc": "nhwc",
    "conv_2d_nhwc_hwcf": "nhwc",
}
_HEAVY = re.compile(r"conv(?!ert)|matmul|mm$|attention|einsum|^dot|contract|norm|lstm|gru$|rnn")


class UnlistableError(ValueError):
    """Says what a layer has that no row can state."""


@dataclass(frozen=True, eq=False)
class GraphStep:
    operator: str
    inputs: tuple[str, ...]
    """Empty for one that is left out."""
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """ONNX's and linalg's settings. PyTorch's are inputs with constant values."""


@dataclass
class FoundLayers:
    counts: Counter[Operation] = field(default_factory=Counter)
    skips: dict[str, str] = field(default_factory=dict)
    """Why each of the others cannot be tested, by a name for it."""


class LayerMatcher:
    """`constants` holds the numbers, and the lists of them, that PyTorch passes as settings."""

    def __init__(
        self,
        steps: Sequence[GraphStep],
        types: Mapping[str, TensorType],
        constants: Mapping[str, Any],
    ) -> None:
        self._steps, self._types, self._constants = steps, types, constants
        self._maker = {name: step for step in steps for name in step.outputs}
        self._readers: dict[str, list[GraphStep]] = defaultdict(list)
        for step in steps:
            if step.outputs and step.operator not in ("shape", "size"):
                for name in dict.fromkeys(step.inputs):
                    self._readers[name].append(step)
        self._taken: set[GraphStep] = set()
        """Steps that are part of a layer that was found at another step."""

    def find(self) -> FoundLayers:
        found = FoundLayers()
        # Softmaxes come first, since an attention takes the products before and after its own.
        for step in sorted(self._steps, key=lambda step: step.operator not in _SOFTMAXES):
            try:
                if step not in self._taken and (layer := self._layer_at(step)):
                    found.counts[layer] += 1
            except ValueError as error:
                shapes = [self._types.get(name, "") for name in step.inputs[:2]]
                name = "_".join(map(str, filter(None, [step.operator, *shapes])))
                found.skips[re.sub(r"\W", "N", name)] = str(error)
        return found

    def _layer_at(self, step: GraphStep) -> Operation | None:
        operator = step.operator
        if operator in _CONVS:
            return self._with_tail(self._conv(step), step)
        if operator in _LINALG_CONVS:
            return self._linalg_conv(step)
        if operator in (*_MATMULS, "gemm", "addmm", "linear"):
            return self._with_tail(self._matmul(step), step)
        if operator == "scaled_dot_product_attention":
            return self._attention(step, step.inputs[3], self._setting(step, 5))
        if operator == "attention" and len(self._shape(step.inputs[0])) == 4:
            return self._attention(step, _input(step, 3), step.attributes.get("is_causal"))
        if operator in _SOFTMAXES:
            return self._spelt_out_attention(step)
        if operator in _LAYER_NORMS:
            return self._with_tail(self._layer_norm(step), step)
        if operator in _GROUP_NORMS:
            return self._with_tail(self._group_norm(step), step)
        if operator == "sub":
            return self._spelt_out_norm(step)
        if _HEAVY.search(operator):
            raise UnlistableError(f"a layer list has no kind of layer for {operator}")
        return None

    def _conv(self, step: GraphStep) -> Conv:
        x, weight = self._factors(step)
        (batch, channels, *sides), (filters, _, *kernel) = self._shape(x), self._shape(weight)
        if len(sides) > 2:
            raise UnlistableError("a layer list has no 3-D convolutions")
        settings = dict(step.attributes)
        if step.operator in ("conv1d", "conv2d", "convolution"):
            if step.operator == "convolution" and self._setting(step, 6):
                raise UnlistableError("a layer list has no transposed convolutions")
            keys = {"strides": 3, "pads": 4, "dilations": 5, "group": -1}
            settings = {key: self._setting(step, place) for key, place in keys.items()}
            if not all(isinstance(value, int | list) for value in settings.values()):
                raise UnlistableError("its stride or its padding is not a list of numbers")
        conv = Conv(
            dtype=self._product_type(x, weight),
            batch=batch,
            channels=channels,
            height=_pair(sides, 1)[0],
            width=sides[-1],
            filters=filters,
            kernel=_pair(kernel, 1),
            stride=_pair(settings.get("strides", []), 1, len(sides)),
            padding=self._padding(settings, sides, kernel),
            dilation=_pair(settings.get("dilations", []), 1, len(sides)),
            groups=settings.get("group", 1),
        )
        places = {"convinteger": 99, "qlinearconv": 8}
        return replace(conv, bias=_input(step, places.get(step.operator, 2)) in self._types)

    def _padding(self, settings: Mapping[str, Any], sides: list[int], kernel: list[int]) -> Pair:
        rank, pads = len(sides), list(settings.get("pads", []))
        if "SAME" in str(settings.get("auto_pad")):
            strides, dilations = (settings.get(key, [1] * rank) for key in ("strides", "dilations"))
            totals = [
                max((math.ceil(side / stride) - 1) * stride + dilation * (taps - 1) + 1 - side, 0)
                for side, taps, stride, dilation in zip(
                    sides, kernel, strides, dilations, strict=True
                )
            ]
            pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
        if len(pads) > rank and pads[:rank] != pads[rank:]:
            raise UnlistableError("a layer list has no padding that differs between two edges")
        return _pair(pads[:rank], 0, rank)

    def _linalg_conv(self, step: GraphStep) -> Conv:
        """Its input is padded already."""
        _, _, x_axes, weight_axes = step.operator.split("_")
        x = dict(zip(x_axes, self._shape(step.inputs[0]), strict=True))
        weight = dict(zip(weight_axes, self._shape(step.inputs[1]), strict=True))
        return Conv(
            dtype=self._product_type(*step.inputs[:2]),
            layout=_LINALG_CONVS[step.operator],
            batch=x["n"],
            channels=x["c"],
            height=x["h"],
            width=x["w"],
            filters=weight["f"],
            kernel=(weight["h"], weight["w"]),
            stride=_pair(step.attributes.get("strides", []), 1),
            dilation=_pair(step.attributes.get("dilations", []), 1),
        )

    def _matmul(self, step: GraphStep) -> Matmul:
        a, b = self._factors(step)
        if "indexing_maps" in step.attributes:
            raise UnlistableError("a layer list has no matmul with indexing maps of its own")
        turned = step.attributes.get("transA"), step.attributes.get("transB")
        turned = turned[0], turned[1] or step.operator == "linear"
        a_shape, b_shape = self._shape(a), self._shape(b)
        *a_batch, m, k = (1, *a_shape) if len(a_shape) == 1 else a_shape
        *b_batch, b_rows, n = (*b_shape, 1) if len(b_shape) == 1 else b_shape
        if turned[0]:
            m, k = k, m
        batch = math.prod(b_batch)
        if batch > 1:
            batch = max(batch, math.prod(a_batch))
        else:  # All of the first operand's rows meet one matrix.
            m *= math.prod(a_batch)
        layout = ""
        for name, is_turned in zip((a, b), turned, strict=True):
            layout += "n" if bool(is_turned) == self._is_transposed(name) else "t"
        bias = step.operator in ("gemm", "linear") and _input(step, 2) in self._types
        return Matmul(
            dtype=self._product_type(a, b),
            layout=layout,
            batch=batch,
            m=m,
            n=b_rows if turned[1] else n,
            k=k,
            bias=bias or step.operator == "addmm",
        )

    def _attention(self, step: GraphStep, mask: str, is_causal: Any) -> Attention:
        query, key, value = map(self._shape, step.inputs[:3])
        kind = "causal" if is_causal else "none"
        if mask in self._types:
            kind = "boolean" if self._types[mask].dtype == "i1" else "additive"
        return _attention_of(query, key, value, self._type(step.inputs[0]), kind)

    def _spelt_out_attention(self, softmax: GraphStep) -> Attention | None:
        """Look for a product, a scale and a mask before the softmax, and a product after it."""
        first, mask = self._maker.get(softmax.inputs[0]), "none"
        while first and first.operator in _ROUND_A_SOFTMAX:
            if first.operator in ("add", "where", "masked_fill"):
                mask = "additive" if first.operator == "add" else "boolean"
            first = self._maker.get(self._scores_among(first))
        name = softmax.outputs[0]
        while len(readers := self._readers_but("isnan", name)) == 1:
            if readers[0].operator not in _ROUND_A_SOFTMAX:
                break
            name = readers[0].outputs[0]
        if not first or len(readers) != 1 or not {first.operator, readers[0].operator} <= _MATMULS:
            return None
        second, (query, key) = readers[0], self._factors(first)
        weights, value = self._factors(second)
        if weights != name or self._product_type(query, key) == "i8":
            return None
        *heads, size, keys = self._shape(key)
        shapes = self._shape(query), (*heads, keys, size), self._shape(value)
        if size != shapes[2][-1]:
            return None
        self._taken |= {first, second}
        return _attention_of(*shapes, self._type(query), mask)

    def _scores_among(self, step: GraphStep) -> str:
        """A mask may be as large as the scores, but it comes from no product."""
        for name in step.inputs:
            origin = self._maker.get(name)
            while origin and origin.operator in _ROUND_A_SOFTMAX:
                origin = self._maker.get(self._scores_among(origin))
            if origin and origin.operator in _MATMULS:
                return name
        return ""

    def _layer_norm(self, step: GraphStep) -> LayerNorm:
        shape, is_onnx = self._shape(step.inputs[0]), step.operator == "layernormalization"
        axis = step.attributes.get("axis", -1) if is_onnx else -len(self._setting(step, 1) or [0])
        return LayerNorm(
            dtype=self._type(step.inputs[0]),
            m=math.prod(shape[:axis]),
            n=math.prod(shape[axis:]),
            bias=_input(step, 2 if is_onnx else 3) in self._types,
        )

    def _group_norm(self, step: GraphStep) -> GroupNorm:
        x = step.inputs[0]
        groups, bias = step.attributes.get("num_groups"), True
        if step.operator == "instancenormalization":  # Exporters reshape each group to a channel.
            groups, x = self._shape(x)[1], self._before_reshape(x)
            bias = x == step.inputs[0]
        elif groups is None:
            is_native = step.operator == "native_group_norm"
            groups = self._setting(step, 6 if is_native else 1)
            bias = step.inputs[2 if is_native else 3] in self._types
        return replace(self._group_norm_of(x, groups), bias=bias)

    def _spelt_out_norm(self, sub: GraphStep) -> Operation | None:
        """Look for `x - mean(x)` along the last axis, and the step that divides it by its size."""
        rows, mean = sub.inputs[0], self._maker.get(sub.inputs[1])
        if not (mean and mean.operator in ("mean", "reducemean") and mean.inputs[0] == rows):
            return None
        readers = self._readers[sub.outputs[0]]
        scaled = [s for s in readers if s.operator in ("mul", "div") and len(set(s.inputs)) == 2]
        shape = self._shape(rows)
        if not scaled or self._shape(mean.outputs[0]) != (*shape[:-1], 1):
            return None
        while (copy := self._maker.get(rows)) and copy.operator in _COPIES:
            if self._type(rows) != "f32":  # The norm only widens what it is given.
                break
            rows = copy.inputs[0]
        x, result = self._before_reshape(rows), self._readers[scaled[0].outputs[0]]
        norm: Operation
        if len(shape) == 3 and x != rows and [s.operator in _RESHAPES for s in result] == [True]:
            norm = self._group_norm_of(x, shape[1])
        else:
            norm = LayerNorm(dtype=self._type(rows), m=math.prod(shape[:-1]), n=shape[-1])
        return self._with_tail(norm, scaled[0])

    def _group_norm_of(self, x: str, groups: int) -> GroupNorm:
        batch, channels, *sides = self._shape(x)
        return GroupNorm(
            dtype=self._type(x),
            batch=batch,
            channels=channels,
            height=math.prod(sides[:-1]),
            width=math.prod(sides[-1:]),
            groups=groups,
        )

    def _with_tail(self, layer: Operation, step: GraphStep) -> Operation:
        """Follow the result for as long as one step alone reads it."""
        name = step.outputs[0]
        channels = layer.result.sizes[1 if isinstance(layer, Conv | GroupNorm) else -1]
        while len(readers := self._readers[name]) == 1:
            step = readers[0]
            others = [self._types.get(other) for other in step.inputs[:2] if other != name]
            by_channel = [math.prod(x.sized(0)) in (1, channels) for x in others if x] == [True]
            if step.operator == "batchnormalization" or (step.operator == "add" and by_channel):
                layer = replace(layer, bias=True)
                self._taken.add(step)
            elif step.operator not in _SAME_VALUES and not (step.operator == "mul" and by_channel):
                break
            name = step.outputs[0]
        return replace(layer, activation=self._activation_of(name))

    def _activation_of(self, name: str) -> str:
        readers = self._readers[name]
        operators = sorted(step.operator for step in readers)
        if operators in (["relu"], ["silu"], ["gelu"]):
            return operators[0]
        if operators == ["mul", "sigmoid"]:
            return "silu"
        later = {after.operator for step in readers for after in self._readers[step.outputs[0]]}
        return "gelu" if len(readers) == 2 and "erf" in later else "none"

    def _factors(self, step: GraphStep) -> tuple[str, str]:
        if step.operator.startswith("qlinear"):
            return step.inputs[0], step.inputs[3]
        first = 1 if step.operator == "addmm" else 0
        return step.inputs[first], step.inputs[first + 1]

    def _product_type(self, one: str, other: str) -> str:
        """A product is in 8 bits if both operands were, before they were widened for it."""
        for narrow in ("i8", "f8E4M3FN", "f8E4M3FNUZ"):
            if all(narrow in self._earlier_types(name) for name in (one, other)):
                return narrow
        return self._type(one)

    def _earlier_types(self, name: str) -> Iterator[str]:
        while name in self._types:
            yield self._types[name].dtype.removeprefix("u")
            step = self._maker.get(name)
            if not step or not _only_moves(step):
                return
            name = step.inputs[0]

    def _is_transposed(self, name: str) -> bool:
        while (step := self._maker.get(name)) and step.operator.startswith(("dequantize", "cast")):
            name = step.inputs[0]
        if not step or len(self._shape(name)) < 2:
            return False
        rank = len(self._shape(name))
        order = step.attributes.get("perm") or step.attributes.get("permutation")
        if step.operator == "permute":
            order = self._setting(step, 1)
        elif step.operator == "transpose" and self._setting(step, 2) is not None:
            return rank - 1 in (self._setting(step, 1) % rank, self._setting(step, 2) % rank)
        return (
            step.operator in ("t", "transpose", "permute") and (order or [0])[-1] % rank < rank - 1
        )

    def _before_reshape(self, name: str) -> str:
        step = self._maker.get(name)
        return step.inputs[0] if step and step.operator in _RESHAPES else name

    def _readers_but(self, operator: str, name: str) -> list[GraphStep]:
        return [step for step in self._readers[name] if step.operator != operator]

    def _setting(self, step: GraphStep, place: int) -> Any:
        return self._constants.get(_input(step, place))

    def _shape(self, name: str) -> Shape:
        found = self._types.get(name)
        if not (found and found.is_static):
            raise UnlistableError("its sizes are not known until it runs")
        if 0 in found.dimensions:
            raise UnlistableError("it has no elements")
        return found.sized(0)

    def _type(self, name: str) -> str:
        self._shape(name)
        if (dtype := self._types[name].dtype) not in get_args(LayerType):
            raise UnlistableError(f"a layer list has no layers in {dtype}")
        return dtype


def _input(step: GraphStep, place: int) -> str:
    return step.inputs[place] if place < len(step.inputs) else ""


def _only_moves(step: GraphStep) -> bool:
    moves = _RESHAPES | _COPIES | {"t", "transpose", "permute"}
    return step.operator in moves or step.operator.startswith("dequantize")


def _pair(values: Sequence[int], default: int, rank: int = 1) -> Pair:
    """A 1-D convolution has a height of 1. PyTorch lets one value stand for both sides."""
    padded = [default, default, *(list(values) * rank if len(values) == 1 else values)]
    return padded[-2], padded[-1]


def _attention_of(query: Shape, key: Shape, value: Shape, dtype: str, mask: str) -> Attention:
    if query[-1] != value[-1]:
        raise UnlistableError("a layer list has no attention whose values have another head size")
    *batch, heads, queries, head_size = (1, *query)
    return Attention(
        dtype=dtype,
        batch=math.prod(batch),
        heads=heads,
        kv_heads=(1, *key)[-3],
        queries=queries,
        keys=key[-2],
        head_size=head_size,
        mask=mask,
    )
