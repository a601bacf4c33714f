"""A layer as MLIR in the torch dialect, with the operations that an export from PyTorch has.

So attention is one operation, a layout is a permutation round the operation, and norms are spelt
out in f32, all as in the bundled SDXL.
"""

from dataclasses import dataclass, replace

from mlassay.cases.layers.operations import (
    EPSILON,
    Attention,
    Conv,
    GroupNorm,
    Matmul,
    Operation,
)
from mlassay.numerics.element_types import Shape

_TORCH_NAMES = {"i8": "si8", "i32": "si32"}
_SCALAR_TYPES = {"i8": 1, "f16": 5, "f32": 6, "bf16": 15}
"""PyTorch's numbers for them."""


@dataclass(frozen=True)
class _SsaValue:
    name: str
    shape: Shape
    dtype: str

    @property
    def type(self) -> str:
        sizes = ",".join(map(str, self.shape))
        return f"!torch.vtensor<[{sizes}],{_TORCH_NAMES.get(self.dtype, self.dtype)}>"


_OperatorArgument = _SsaValue | Shape | bool | int | float | str | None


class _Body:
    """Writes a function's operations. A Python value among the operands becomes a constant."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def __call__(
        self,
        op: str,
        first: _SsaValue,
        *rest: _OperatorArgument,
        shape: Shape = (),
        dtype: str = "",
    ) -> _SsaValue:
        """The result is like the first operand, unless `shape` or `dtype` says otherwise."""
        names, types = zip(*map(self._operand, (first, *rest)), strict=True)
        result = _SsaValue("", shape or first.shape, dtype or first.dtype)
        text = f"torch.{op} {', '.join(names)} : {', '.join(types)} -> {result.type}"
        return replace(result, name=self._add(text))

    def convert(self, x: _SsaValue, dtype: str) -> _SsaValue:
        if x.dtype == dtype:
            return x
        return self("prims.convert_element_type", x, _SCALAR_TYPES[dtype], dtype=dtype)

    def view(self, x: _SsaValue, shape: Shape) -> _SsaValue:
        return x if x.shape == shape else self("aten.reshape", x, shape, shape=shape)

    def permute(self, x: _SsaValue, order: tuple[int, ...]) -> _SsaValue:
        if list(order) == sorted(order):
            return x
        return self("aten.permute", x, order, shape=tuple(x.shape[axis] for axis in order))

    def _operand(self, value: _OperatorArgument) -> tuple[str, str]:
        """Return its name and its type."""
        if isinstance(value, _SsaValue):
            return value.name, value.type
        if isinstance(value, tuple):
            names, types = zip(*map(self._operand, value), strict=True)
            listed = f"{', '.join(names)} : ({', '.join(types)}) -> !torch.list<int>"
            return self._add(f"torch.prim.ListConstruct {listed}"), "!torch.list<int>"
        kind, text = type(value).__name__, str(value).lower()
        if value is None:
            kind, text = "none", ""
        elif isinstance(value, float):
            text = f"{value:e}"
        elif isinstance(value, str):
            text = f'"{value}"'
        return self._add(f"torch.constant.{kind} {text}".rstrip()), f"!torch.{kind}"

    def _add(self, text: str) -> str:
        name = f"%{len(self.lines)}"
        self.lines.append(f"  {name} = {text}")
        return name


def mlir_text(layer: Operation) -> str:
    body, arguments, given = _Body(), [], {}
    for operand in layer.operands:
        value = _SsaValue(f"%{operand.name}", operand.shape, operand.dtype)
        arguments.append(f"{value.name}: {value.type}")
        given[operand.name] = body.permute(value, operand.to_usual)

    if isinstance(layer, Conv):
        y = _conv(body, layer, given)
    elif isinstance(layer, Matmul):
        y = _matmul(body, layer, given["a"], given["b"])
    elif isinstance(layer, Attention):
        y = _attention(body, layer, given)
    else:
        y = _normalized(body, layer, given["x"])
        given["scale"] = given["weight"]

    for name, op, *alpha in (("scale", "mul"), ("bias", "add", 1)):
        if name in given:
            by_channel = body.convert(given[name], y.dtype)
            if isinstance(layer, Conv | GroupNorm):
                by_channel = body.view(by_channel, (*by_channel.shape, 1, 1))
            y = body(f"aten.{op}.Tensor", y, by_channel, *alpha)
    y = body.convert(y, layer.result_type)
    if layer.activation == "gelu":
        y = body("aten.gelu", y, "none")
    elif layer.activation != "none":
        y = body(f"aten.{layer.activation}", y)
    y = body.permute(y, layer.result.to_stored)
    head = f"func.func @main({', '.join(arguments)}) -> {y.type} {{"
    return "\n".join([head, *body.lines, f"  return {y.name} : {y.type}", "}\n"])


def _conv(body: _Body, layer: Conv, given: dict[str, _SsaValue]) -> _SsaValue:
    x, weight, bias = given["x"], given["weight"], None
    if layer.is_quantized:
        x, weight = _in_f32(body, x), _in_f32(body, weight)
    else:
        bias = given.pop("bias", None)
    settings = layer.stride, layer.padding, layer.dilation, layer.groups
    return body("aten.conv2d", x, weight, bias, *settings, shape=layer.result.sizes)


def _matmul(body: _Body, layer: Matmul, a: _SsaValue, b: _SsaValue) -> _SsaValue:
    shape = layer.result.sizes
    if layer.dtype == "i8" and layer.batch == 1:
        return body.convert(body("aten._int_mm", a, b, shape=shape, dtype="i32"), "f32")
    if layer.is_quantized:
        a, b = _in_f32(body, a), _in_f32(body, b)
    return body("aten.mm" if layer.batch == 1 else "aten.bmm", a, b, shape=shape)


def _in_f32(body: _Body, x: _SsaValue) -> _SsaValue:
    """PyTorch has no such product of 8-bit operands. IREE makes one of this pattern."""
    if x.dtype != "i8":
        return body.convert(x, "f32")
    levels = 1.0, 0, -127, 127, _SCALAR_TYPES["i8"], None
    return body("quantized_decomposed.dequantize_per_tensor", x, *levels, dtype="f32")


def _attention(body: _Body, layer: Attention, given: dict[str, _SsaValue]) -> _SsaValue:
    operands = given["query"], given["key"], given["value"], given.get("mask")
    settings = 0.0, layer.mask == "causal", None, layer.kv_heads != layer.heads
    return body("aten.scaled_dot_product_attention", operands[0], *operands[1:], *settings)


def _normalized(body: _Body, layer: Operation, x: _SsaValue) -> _SsaValue:
    rows = x
    if isinstance(layer, GroupNorm):
        length = layer.channels // layer.groups * layer.height * layer.width
        rows = body.view(x, (layer.batch, layer.groups, length))
    rows = body.convert(rows, "f32")

    def mean(values: _SsaValue) -> _SsaValue:
        return body("aten.mean.dim", values, (-1,), True, None, shape=(*rows.shape[:-1], 1))

    centered = body("aten.sub.Tensor", rows, mean(rows), 1)
    variance = mean(body("aten.mul.Tensor", centered, centered))
    factor = body("aten.rsqrt", body("aten.add.Scalar", variance, EPSILON, 1))
    return body.view(body("aten.mul.Tensor", centered, factor), x.shape)
