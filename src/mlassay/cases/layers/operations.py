"""The five kinds of layer, as data: their sizes, their operands, their names and their work."""

import math
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from typing import ClassVar, Literal

from mlassay.numerics.element_types import Shape

LayerType = Literal["f32", "f16", "bf16", "i8", "f8E4M3FN", "f8E4M3FNUZ"]
Activation = Literal["none", "relu", "silu", "gelu"]
AttentionMask = Literal["none", "causal", "boolean", "additive"]
Pair = tuple[int, int]
"""Along the height and the width."""

EPSILON = 1e-5
FLOAT_TYPES = ("f32", "f16", "bf16")
_UNIT_VARIANCE = math.sqrt(3)
_INT8_SPREAD = 127
_NORM_FLOPS = 8
"""For each element: two sums, a square, a difference, and two products and sums to apply them."""


@dataclass(frozen=True)
class Operand:
    """An input or the result. Its seeded values are uniform on center ± spread."""

    name: str
    axes: str
    """A letter for each axis, in the order that PyTorch and ONNX use."""
    sizes: Shape
    """In that order."""
    dtype: str
    layout: str = ""
    """The letters in the order in which the program takes them, if that is another."""
    center: float = 0.0
    spread: float = _UNIT_VARIANCE

    @property
    def to_stored(self) -> tuple[int, ...]:
        return tuple(map(self.axes.index, self.layout or self.axes))

    @property
    def to_usual(self) -> tuple[int, ...]:
        return tuple(map((self.layout or self.axes).index, self.axes))

    @property
    def is_permuted(self) -> bool:
        return self.layout not in ("", self.axes)

    @property
    def shape(self) -> Shape:
        """As the program takes or gives it."""
        return tuple(self.sizes[axis] for axis in self.to_stored)


@dataclass(frozen=True, kw_only=True)
class Operation(ABC):
    """One layer at one size. Making one that cannot exist raises `ValueError`.

    After its own work come a scale for each channel if it is quantized, then the bias, then the
    activation. The weights are inputs like any other.
    """

    dtype: str = "f16"
    layout: str = ""
    """One of `layouts`. The first is the default."""
    bias: bool = False
    activation: str = "none"

    op: ClassVar[str]
    layouts: ClassVar[tuple[str, ...]]
    can_be_quantized: ClassVar[bool] = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "layout", self.layout or self.layouts[0])
        if self.layout not in self.layouts:
            raise ValueError(f"the layouts of {self.op} are {', '.join(self.layouts)}")
        if self.is_quantized and not self.can_be_quantized:
            raise ValueError(f"the types of {self.op} are {', '.join(FLOAT_TYPES)}")
        self._check_sizes()

    @property
    def is_quantized(self) -> bool:
        """Such a layer sums in 32 bits, and is scaled to f16."""
        return self.dtype not in FLOAT_TYPES

    @property
    def result_type(self) -> str:
        return "f16" if self.is_quantized else self.dtype

    @property
    @abstractmethod
    def operands(self) -> list[Operand]: ...

    @property
    @abstractmethod
    def result(self) -> Operand: ...

    @property
    @abstractmethod
    def flops(self) -> int:
        """A product and a sum count as two."""

    @property
    def name(self) -> str:
        return self._name(self._extent(), self._form())

    @property
    def family(self) -> str:
        """The name without the sizes that follow the input: the same layer at any size."""
        return self._name([], self._form())

    @property
    def size(self) -> str:
        """The part of the name that `family` leaves out."""
        return "_".join(self._extent())

    @property
    def sizes(self) -> dict[str, int]:
        found = {}
        for key, value in asdict(self).items():
            if isinstance(value, tuple):
                found[f"{key}_height"], found[f"{key}_width"] = value
            elif type(value) is int:
                found[key] = value
        return found

    @abstractmethod
    def _extent(self) -> list[str]:
        """Return the words for the sizes that follow the model's input."""

    @abstractmethod
    def _form(self) -> list[str]:
        """Return the words for all other sizes."""

    def _title(self) -> str:
        return self.op

    def _check_sizes(self) -> None:  # noqa: B027
        """Raise `ValueError` for sizes that do not fit each other."""

    def _name(self, extent: list[str], form: list[str]) -> str:
        words = [self._title(), self.dtype, *extent, *form]
        if self.layout != self.layouts[0]:
            words.append(self.layout)
        if self.bias:
            words.append("bias")
        if self.activation != "none":
            words.append(self.activation)
        return "_".join(words)

    def _factors(self, one: Operand, other: Operand, terms: int, channel: str) -> list[Operand]:
        """Return a product's operands, with values that give its result a variance of 1."""
        channels = (self.result.sizes[self.result.axes.index(channel)],)
        spread = _INT8_SPREAD if self.dtype == "i8" else _UNIT_VARIANCE
        others_spread = spread if self.is_quantized else spread / math.sqrt(terms)
        found = [
            Operand(one.name, one.axes, one.sizes, self.dtype, one.layout, 0, spread),
            Operand(
                other.name, other.axes, other.sizes, self.dtype, other.layout, 0, others_spread
            ),
        ]
        if self.is_quantized:
            scale = 3 / (spread**2 * math.sqrt(terms))
            found.append(Operand("scale", channel, channels, "f32", "", scale, scale / 2))
        return found + self._bias(channel, channels)

    def _gain_and_bias(self, channel: str, count: int) -> list[Operand]:
        gain = Operand("weight", channel, (count,), self.dtype, center=1, spread=0.5)
        return [gain, *self._bias(channel, (count,))]

    def _bias(self, channel: str, sizes: Shape) -> list[Operand]:
        return [Operand("bias", channel, sizes, self.result_type, spread=0.5)] if self.bias else []


@dataclass(frozen=True, kw_only=True)
class Conv(Operation):
    batch: int = 1
    channels: int
    height: int
    width: int
    filters: int
    kernel: Pair
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1

    op = "conv"
    layouts = ("nchw", "nhwc")
    can_be_quantized = True

    @property
    def output_sides(self) -> Pair:
        height, width = (
            (side + 2 * self.padding[axis] - self.dilation[axis] * (self.kernel[axis] - 1) - 1)
            // self.stride[axis]
            + 1
            for axis, side in enumerate((self.height, self.width))
        )
        return height, width

    @property
    def operands(self) -> list[Operand]:
        sizes = (self.batch, self.channels, self.height, self.width)
        filter_sizes = (self.filters, self.channels // self.groups, *self.kernel)
        x = Operand("x", "nchw", sizes, self.dtype, self.layout)
        weight = Operand("weight", "kcrs", filter_sizes, self.dtype, self._if_last("krsc"))
        return self._factors(x, weight, self._terms, "k")

    @property
    def result(self) -> Operand:
        sizes = (self.batch, self.filters, *self.output_sides)
        return Operand("y", "nkpq", sizes, self.result_type, self._if_last("npqk"))

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.result.sizes) * self._terms

    @property
    def _terms(self) -> int:
        return self.channels // self.groups * math.prod(self.kernel)

    def _if_last(self, layout: str) -> str:
        return layout if self.layout == "nhwc" else ""

    def _title(self) -> str:
        return f"conv{self.kernel[0]}x{self.kernel[1]}"

    def _extent(self) -> list[str]:
        return [f"n{self.batch}", f"h{self.height}", f"w{self.width}"]

    def _form(self) -> list[str]:
        words = [f"c{self.channels}", f"k{self.filters}"]
        for word, pair, default in (
            ("pad", self.padding, 0),
            ("stride", self.stride, 1),
            ("dilation", self.dilation, 1),
        ):
            if pair != (default, default):
                words.append(f"{word}{spell_pair(pair)}")
        if self.groups > 1:
            words.append(f"g{self.groups}")
        return words

    def _check_sizes(self) -> None:
        if self.channels % self.groups or self.filters % self.groups:
            raise ValueError(f"{self.groups} groups do not divide the channels and the filters")
        if min(self.output_sides) < 1:
            raise ValueError("the kernel is larger than the padded input")


@dataclass(frozen=True, kw_only=True)
class Matmul(Operation):
    """`a`, m by k, times `b`, k by n. The layout has a `t` for each one that is transposed."""

    batch: int = 1
    m: int
    n: int
    k: int

    op = "matmul"
    layouts = ("nn", "nt", "tn", "tt")
    can_be_quantized = True

    @property
    def operands(self) -> list[Operand]:
        a = self._matrix("a", "mk", (self.m, self.k), self.dtype, self.layout[0] == "t")
        b = self._matrix("b", "kn", (self.k, self.n), self.dtype, self.layout[1] == "t")
        return self._factors(a, b, self.k, "n")

    @property
    def result(self) -> Operand:
        return self._matrix("y", "mn", (self.m, self.n), self.result_type, False)

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    def _matrix(self, name: str, axes: str, sizes: Pair, dtype: str, transposed: bool) -> Operand:
        layout = axes[::-1] if transposed else axes
        if self.batch == 1:
            return Operand(name, axes, sizes, dtype, layout)
        return Operand(name, f"b{axes}", (self.batch, *sizes), dtype, f"b{layout}")

    def _title(self) -> str:
        return "batch_matmul" if self.batch > 1 else "matmul"

    def _extent(self) -> list[str]:
        return [f"b{self.batch}", f"m{self.m}"] if self.batch > 1 else [f"m{self.m}"]

    def _form(self) -> list[str]:
        return [f"n{self.n}", f"k{self.k}"]


@dataclass(frozen=True, kw_only=True)
class Attention(Operation):
    """Scaled dot-product attention. A causal mask starts at the first key, as in PyTorch."""

    batch: int = 1
    heads: int
    kv_heads: int = 0
    """By default as many as `heads`."""
    queries: int
    keys: int = 0
    """By default as many as `queries`."""
    head_size: int
    mask: str = "none"

    op = "attention"
    layouts = ("bhsd", "bshd")

    @property
    def operands(self) -> list[Operand]:
        found = [
            self._by_head("query", "bhqd", self.heads, self.queries),
            self._by_head("key", "bgkd", self.kv_heads, self.keys),
            self._by_head("value", "bgkd", self.kv_heads, self.keys),
        ]
        sizes = (self.batch, 1, self.queries, self.keys)
        if self.mask == "boolean":  # Seeded integers are rounded down, so a quarter are 0.
            found.append(Operand("mask", "b1qk", sizes, "i1", center=2, spread=2))
        if self.mask == "additive":
            found.append(Operand("mask", "b1qk", sizes, self.dtype))
        return found

    @property
    def result(self) -> Operand:
        return self._by_head("y", "bhqd", self.heads, self.queries)

    @property
    def flops(self) -> int:
        scores = self.queries * self.keys
        if self.mask == "causal":
            side = min(self.queries, self.keys)
            scores = side * (side + 1) // 2 + (self.queries - side) * self.keys
        return 4 * self.batch * self.heads * scores * self.head_size

    def _by_head(self, name: str, axes: str, heads: int, tokens: int) -> Operand:
        layout = "".join(axes["bhsd".index(letter)] for letter in self.layout)
        return Operand(name, axes, (self.batch, heads, tokens, self.head_size), self.dtype, layout)

    def _title(self) -> str:
        return "self_attention" if self.queries == self.keys else "cross_attention"

    def _extent(self) -> list[str]:
        return [f"b{self.batch}", f"q{self.queries}"]

    def _form(self) -> list[str]:
        words = [f"h{self.heads}", f"d{self.head_size}"]
        if self.keys != self.queries:
            words.insert(0, f"k{self.keys}")
        if self.kv_heads != self.heads:
            words.append(f"kv{self.kv_heads}")
        if self.mask != "none":
            words.append(self.mask)
        return words

    def _check_sizes(self) -> None:
        object.__setattr__(self, "kv_heads", self.kv_heads or self.heads)
        object.__setattr__(self, "keys", self.keys or self.queries)
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.kv_heads} kv_heads do not divide {self.heads} heads")
        if self.bias or self.activation != "none":
            raise ValueError("attention takes no bias and no activation")


@dataclass(frozen=True, kw_only=True)
class GroupNorm(Operation):
    batch: int = 1
    channels: int
    height: int
    width: int
    groups: int

    op = "group_norm"
    layouts = ("nchw", "nhwc")

    @property
    def operands(self) -> list[Operand]:
        return [self._features("x"), *self._gain_and_bias("c", self.channels)]

    @property
    def result(self) -> Operand:
        return self._features("y")

    @property
    def flops(self) -> int:
        return _NORM_FLOPS * math.prod(self.result.sizes)

    def _features(self, name: str) -> Operand:
        sizes = (self.batch, self.channels, self.height, self.width)
        return Operand(name, "nchw", sizes, self.dtype, self.layout, center=1, spread=3)

    def _extent(self) -> list[str]:
        return [f"n{self.batch}", f"h{self.height}", f"w{self.width}"]

    def _form(self) -> list[str]:
        return [f"c{self.channels}", f"g{self.groups}"]

    def _check_sizes(self) -> None:
        if self.channels % self.groups:
            raise ValueError(f"{self.groups} groups do not divide {self.channels} channels")
        _refuse_few_values(self.channels // self.groups * self.height * self.width)


@dataclass(frozen=True, kw_only=True)
class LayerNorm(Operation):
    """Of each of m rows of n values."""

    m: int
    n: int

    op = "layer_norm"
    layouts = ("mn",)

    @property
    def operands(self) -> list[Operand]:
        return [self._rows("x"), *self._gain_and_bias("n", self.n)]

    @property
    def result(self) -> Operand:
        return self._rows("y")

    @property
    def flops(self) -> int:
        return _NORM_FLOPS * self.m * self.n

    def _rows(self, name: str) -> Operand:
        return Operand(name, "mn", (self.m, self.n), self.dtype, center=1, spread=3)

    def _extent(self) -> list[str]:
        return [f"m{self.m}"]

    def _form(self) -> list[str]:
        return [f"n{self.n}"]

    def _check_sizes(self) -> None:
        _refuse_few_values(self.n)


OPERATIONS: dict[str, type[Operation]] = {
    kind.op: kind for kind in (Conv, Matmul, Attention, GroupNorm, LayerNorm)
}


def spell_pair(pair: Pair) -> int | str:
    return pair[0] if pair[0] == pair[1] else f"{pair[0]}x{pair[1]}"


def _refuse_few_values(count: int) -> None:
    if count < 3:
        raise ValueError("a norm of under 3 values gives the same sizes whatever its input")
