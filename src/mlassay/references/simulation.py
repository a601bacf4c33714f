"""Rewriting a graph so that each run of it makes errors that a right compiler may make.

The errors follow those of real kernels. A sum is off in proportion to its terms and not to its
result, so noise goes on an operator's first operand as well as on what it gives.

- In the model's own types, a sum or an approximated function is off at random by up to 16 steps of
  f32 or f64, or half a step of f16 or bf16. Plain arithmetic rounds once.
- In a graph with quantizers of its own, each quantizer's input is also off by up to 0.1%.
- Lowered to f16 or bf16, every value is rounded to that type, and saturates at its limits.
- Lowered to int8, the operands and result of each Conv, Gemm and MatMul get one symmetric scale,
  and are clipped to the range of the calibration samples. Every value is then rounded to f16.

A model with no ONNX form cannot be rewritten: see `noise.py`.
"""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto

from mlassay.graphs.onnx_builder import GraphBuilder, Rewriter
from mlassay.graphs.onnx_graphs import element_type, graphs_in, value_types
from mlassay.references.evaluator import NARROW_TYPES, TO_F32, widened
from mlassay.references.int8 import (
    LARGEST_LEVEL,
    PRODUCTS,
    SMALLEST_SCALE,
    Int8Rewriter,
    Ranges,
    write_rounding,
)
from mlassay.references.noise import noise_size
from mlassay.references.precisions import QUANTIZED, float_info

QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear")
QUANTIZER_NOISE = 1e-3
"""Enough to tip some values over to the next level in every quantizer, on every run."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These move or select values, and so make no error. An operator that no list names is a sum.
_EXACT = _names(
    """Abs Cast CastLike Ceil CenterCropPad Clip Compress Concat ConcatFromSequence Constant
    ConstantOfShape DepthToSpace Dropout Expand EyeLike Flatten Floor Gather GatherElements GatherND
    GlobalMaxPool Identity If Loop Max MaxPool MaxUnpool Min Neg OneHot Pad Range ReduceMax
    ReduceMin Relu Reshape ReverseSequence Round Scan ScatterElements ScatterND SequenceAt Sign
    Slice SpaceToDepth Split Squeeze TensorScatter ThresholdedRelu Tile TopK Transpose Trilu Unique
    Unsqueeze Where"""
)
# These round once.
_ARITHMETIC = _names(
    """Add DequantizeLinear Div DynamicQuantizeLinear LeakyRelu Mod Mul PRelu Reciprocal Sqrt Sub
    Sum"""
)
_COUNTING = _names("CumSum ReduceProd ReduceSum")
# These are as exact in their small results as in their large ones.
_RELATIVE = _names("Exp Pow Softmax")
# Kernels for these are right to a step of 1, which is much more than a step of a small result.
_ABSOLUTE = _names(
    """Acos Acosh Asin Asinh Atan Atanh BiasGelu Celu Cos Elu Erf FastGelu Gelu HardSigmoid
    HardSwish Log LogSoftmax Mish QuickGelu Selu Sin Sinh Softplus Tan Tanh"""
)
# In f32, kernels fit these with a polynomial, as those above. In f16 they take 1 / (1 + exp(-x)),
# which has no difference in it, so a small score keeps its digits.
_LOGISTIC = _names("Sigmoid Swish")
_ABSOLUTE_STEPS = 2
_FLOAT_TYPES = (*NARROW_TYPES, TensorProto.FLOAT, TensorProto.DOUBLE)
_LOWERED_TYPES = {
    "f16": TensorProto.FLOAT16,
    "bf16": TensorProto.BFLOAT16,
    "int8": TensorProto.FLOAT16,
    "fp8": TensorProto.FLOAT16,
}
_SCALE_SPREAD = 0.1
"""Each run's int8 scales are up to so much larger, which gives it rounding errors of its own."""
_RANGE_SPREAD = 0.25
_FP8 = float_info(element_type(TensorProto.FLOAT8E4M3FN))


def with_noise(model: ModelProto, precision: str) -> ModelProto:
    """Simulate the model in its own types. The result takes and gives f32 for f16 and bf16."""
    simulation = _Rounding(model, None, quantized=precision == QUANTIZED)
    return widened(simulation.rewritten(), TO_F32)


def lowered(model: ModelProto, precision: str, ranges: Ranges) -> ModelProto:
    """Simulate f32 values held in f16 or bf16. For int8 and fp8: quantized, and f16 elsewhere."""
    if precision in _QUANTIZING:
        model = _QUANTIZING[precision](model, ranges).rewritten()
    return widened(_Rounding(model, _LOWERED_TYPES[precision]).rewritten(), TO_F32)


def calibrated_values(model: ModelProto, precision: str) -> list[str]:
    """Name the values of the main graph whose ranges `lowered` takes for int8 or fp8."""
    quantizing = _QUANTIZING[precision](model, {})
    quantizing.types = value_types(onnx.shape_inference.infer_shapes(model).graph)
    names = []
    for node in model.graph.node:
        names += [node.input[place] for place in quantizing.rounded_operands(node)]
        names += [name for name in node.output if quantizing.is_rounded_for_all(name, node)]
    return names


def has_untyped_values(model: ModelProto) -> bool:
    """Tell whether noise misses some values, as after an operator that ONNX does not define."""
    for graph in graphs_in(onnx.shape_inference.infer_shapes(model).graph):
        typed = value_types(graph)
        if any(node.output[0] not in typed for node in graph.node if node.output[0]):
            return True
    return False


class _Random:
    """Writes random operators whose seeds are the same on every call with this label."""

    def __init__(self, label: str) -> None:
        self._seeds = np.random.default_rng(list(label.encode()))

    def uniform_like(self, build: GraphBuilder, name: str, low: float, high: float) -> str:
        seed = float(self._seeds.integers(1, 1 << 24))
        return build("RandomUniformLike", name, low=low, high=high, seed=seed)


class _Rounding(Rewriter):
    """Adds noise to every operator that computes, and rounds its results to their narrow type."""

    def __init__(self, model: ModelProto, lowered_to: int | None, quantized: bool = False) -> None:
        super().__init__(model, "noise")
        self._lowered_to, self._quantized = lowered_to, quantized
        self._random = _Random("noise")

    def take(self, name: str) -> str:
        if self._lowered_to and self.types.get(name) == TensorProto.FLOAT:
            return self._rounded(name, TensorProto.FLOAT)
        return name

    def write(self, node: NodeProto) -> None:
        operator = node.op_type
        is_lowered_source = self._lowered_to and operator in ("Constant", "Cast")
        if (operator in _EXACT and not is_lowered_source) or _simulates_int8(node):
            super().write(node)
            return
        results = [name for name in node.output if self.types.get(name) in _FLOAT_TYPES]
        if node.input and (code := self.types.get(node.input[0], 0)) in _FLOAT_TYPES:
            if operator in QUANTIZERS and self._quantized:
                node.input[0] = self._relative_noise(node.input[0], code, QUANTIZER_NOISE)
            elif results and _is_sum(operator):
                node.input[0] = self._operand_noise(node.input[0], code, operator)
        exact = {name: self.build.fresh_name() for name in results}
        node.output[:] = [exact.get(name, name) for name in node.output]
        super().write(node)
        for name in results:
            code = self.types[name]
            noisy = self._result_noise(exact[name], code, operator)
            self.build("Identity", self._rounded(noisy, code), output=name)

    def _held_in(self, code: int) -> int:
        if self._lowered_to and code == TensorProto.FLOAT:
            return self._lowered_to
        return code

    def _sum_noise(self, code: int) -> float:
        """A narrow value is also rounded for real, so it needs only part of a step."""
        held_in = self._held_in(code)
        size = noise_size(element_type(held_in))
        if held_in not in NARROW_TYPES:
            return size
        return size / 2 if held_in == code else size / 4

    def _operand_noise(self, name: str, code: int, operator: str) -> str:
        noisy = self._relative_noise(name, code, self._sum_noise(code))
        if operator not in _COUNTING:
            return noisy
        # Counting a mask's ones is exact. A count that fell just short would index the wrong row.
        is_one = self.build("Equal", name, np.ones((), element_type(code)))
        return self.build("Where", is_one, name, noisy)

    def _result_noise(self, name: str, code: int, operator: str) -> str:
        build, held_in = self.build, self._held_in(code)
        step = float(float_info(element_type(held_in)).eps)
        if operator in _EXACT or (operator in _ARITHMETIC and held_in in NARROW_TYPES):
            return name  # Rounding to the narrow type follows.
        noisy = self._relative_noise(
            name, code, step if operator in _ARITHMETIC else self._sum_noise(code)
        )
        if operator in _LOGISTIC and held_in in NARROW_TYPES:
            step = float(np.finfo(np.float32).eps)
        if operator in _ABSOLUTE | _LOGISTIC:
            size = min(self._sum_noise(code), _ABSOLUTE_STEPS * step)
            return build("Add", noisy, self._random.uniform_like(self.build, name, -size, size))
        if operator in (*_ARITHMETIC, "Pow", *_COUNTING):
            # A whole number may be a size, a count or a mask, which no compiler gets nearly right.
            return build("Where", build("Equal", build("Floor", name), name), name, noisy)
        return noisy

    def _relative_noise(self, name: str, code: int, size: float) -> str:
        one = np.ones((), element_type(code))
        factor = self.build("Add", self._random.uniform_like(self.build, name, -size, size), one)
        noisy = self.build("Mul", name, factor)
        if code == TensorProto.FLOAT16:  # Computed in f32, where it cannot overflow.
            return noisy
        return self._saturated(noisy, code, code)

    def _saturated(self, name: str, code: int, limited_by: int) -> str:
        """Keep a mask at the type's least value finite."""
        largest = np.array(float_info(element_type(limited_by)).max).astype(element_type(code))
        return self.build("Clip", name, -largest, largest)

    def _rounded(self, name: str, code: int) -> str:
        held_in = self._held_in(code)
        if held_in not in NARROW_TYPES:
            return name
        if held_in == code:
            return self.build("Cast", name, to=code)  # It rounds once the graph is widened.
        # Converters saturate, where a model that was written in f16 overflows.
        narrow = self.build("Cast", self._saturated(name, code, held_in), to=held_in)
        return self.build("Cast", narrow, to=code)


class _Int8Products(Int8Rewriter):
    """The coarsest scheme in common use: one symmetric scale for each operand and result."""

    _largest_level: float = LARGEST_LEVEL

    def __init__(self, model: ModelProto, ranges: Ranges) -> None:
        super().__init__(model, "int8")
        self._ranges, self._random = ranges, _Random("int8")

    def rounded_operands(self, node: NodeProto) -> Sequence[int]:
        return (0, 1) if self._is_product(node) else ()

    def is_rounded_for_all(self, tensor: str, maker: NodeProto | None) -> bool:
        return maker is not None and self._is_product(maker)

    def rounded(self, value: str, tensor: str, reader: NodeProto | None) -> str:
        build, one = self.build, self.build.constant(np.float32(1))
        if tensor in self._ranges:
            # Half the runs clip to the calibrated range. Stacks with symmetric ranges clip less.
            low, high = map(np.float32, self._ranges[tensor])
            stretch = self._random.uniform_like(build, one, 1 - _RANGE_SPREAD, 1 + _RANGE_SPREAD)
            stretch = build("Max", stretch, one)
            value = build("Clip", value, build("Mul", stretch, low), build("Mul", stretch, high))
            largest = build.constant(max(-low, high))
        else:
            largest = build("ReduceMax", build("Abs", value), keepdims=0)
        shares = 1 / self._largest_level, (1 + _SCALE_SPREAD) / self._largest_level
        scale = build("Mul", largest, self._random.uniform_like(build, one, *shares))
        return self._on_levels(value, build("Max", scale, SMALLEST_SCALE), largest)

    def _on_levels(self, value: str, scale: str, largest: str) -> str:
        return write_rounding(self.build, value, scale)

    def _is_product(self, node: NodeProto) -> bool:
        return node.op_type in PRODUCTS and self.types.get(node.output[0]) == TensorProto.FLOAT


class _Fp8Operators(_Int8Products):
    """MIGraphX's scheme: E4M3 with one scale for each operand of every operator that computes.

    It takes a norm or a Gemm apart first. Rounding the result too stands for the values within.
    """

    _largest_level = float(_FP8.max)

    def rounded_operands(self, node: NodeProto) -> Sequence[int]:
        if node.op_type in _EXACT:
            return ()
        count = 2 if node.op_type in (*PRODUCTS, *_ARITHMETIC) else 1  # Others may be settings.
        return [place for place, name in enumerate(node.input[:count]) if self._is_float(name)]

    def is_rounded_for_all(self, tensor: str, maker: NodeProto | None) -> bool:
        if maker is None or maker.op_type in _EXACT | _ARITHMETIC:
            return False
        return self._is_float(tensor)

    def _on_levels(self, value: str, scale: str, largest: str) -> str:
        build, size = self.build, self.build("Abs", value)
        normal = build("Max", build("Div", size, scale), np.float32(_FP8.smallest_normal))
        exponent = build("Floor", build("Div", build("Log", normal), np.float32(np.log(2))))
        step = build("Mul", build("Pow", np.float32(2), exponent), np.float32(_FP8.eps))
        rounded = write_rounding(
            build, value, build("Max", build("Mul", step, scale), SMALLEST_SCALE)
        )
        # A real scale puts the largest value on a level, so a scalar stays exact.
        return build("Where", build("Equal", size, largest), value, rounded)

    def _is_float(self, name: str) -> bool:
        return self.types.get(name) == TensorProto.FLOAT


_QUANTIZING = {"int8": _Int8Products, "fp8": _Fp8Operators}


def _is_sum(operator: str) -> bool:
    return operator not in _EXACT | _ARITHMETIC | _RELATIVE | _ABSOLUTE | _LOGISTIC


def _simulates_int8(node: NodeProto) -> bool:
    """Such a node is not itself to be rounded."""
    return node.output[0].startswith("mlassay.int8") and node.op_type not in PRODUCTS
