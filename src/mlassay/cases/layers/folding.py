"""Inputs that repeat, so that a small layer gives the whole reference of a large one.

Equal rows of a matmul's input give equal rows of its result. So the inputs repeat along the axes
that no sum runs over, a layer of about one period is evaluated, and its result is repeated in the
same way. Every sum keeps its real length, and every element of the large result is compared.

A period is a prime that does not divide the axis, so it fits no tile and no stride. The one fault
that this hides is a value that is misplaced by a whole number of periods.
"""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from mlassay.cases.layers.layer_list import primes_from
from mlassay.cases.layers.operations import (
    Attention,
    Conv,
    GroupNorm,
    LayerNorm,
    Matmul,
    Operand,
    Operation,
)
from mlassay.numerics.element_types import DTYPES, Tensor
from mlassay.numerics.seeded import seeded_tensor

_LEAST_PERIODS = {"batch": 5, "filters": 29, "m": 37, "n": 131, "queries": 37}
_LEAST_SIDE_PERIOD = 11
_LEAST_PIXELS = 128
"""Of a group norm's small layer."""


@dataclass(frozen=True)
class Folding:
    """A large layer, the small one that stands for it, and how the one's values fill the other."""

    large: Operation
    small: Operation
    sources: dict[str, Tensor] = field(default_factory=dict)
    """By an axis's letter: for each place along it, the place in the small layer that it copies."""

    def small_inputs(self) -> list[Tensor]:
        """Return them in the usual order of axes, which is the small layer's."""
        found = []
        for operand in self.small.operands:
            sizes = list(operand.sizes)
            for axis, letter in enumerate(operand.axes):
                if letter in self.sources:
                    sizes[axis] = int(self.sources[letter].max()) + 1
            values = _seeded(operand, tuple(sizes))
            # A convolution's small input is longer than its period.
            for axis, size in enumerate(operand.sizes):
                values = values.take(np.arange(size) % sizes[axis], axis)
            found.append(values)
        return found

    def large_inputs(self) -> list[Tensor]:
        pairs = zip(self.small_inputs(), self.large.operands, strict=True)
        return [self.unfolded(values, operand) for values, operand in pairs]

    def unfolded(self, values: Tensor, operand: Operand) -> Tensor:
        """Fill one of the large layer's operands, or its result, from the small layer's."""
        values = values.transpose(operand.to_stored)
        # The last axis first, while the tensor is small: the others are copied in whole rows.
        for axis, letter in reversed(list(enumerate(operand.layout or operand.axes))):
            if letter in self.sources:
                values = values.take(self.sources[letter], axis)
        return np.ascontiguousarray(values).reshape(operand.shape)


def fold(large: Operation) -> Folding:
    folding = Folding(large, replace(large, layout=""))
    if isinstance(large, Conv):
        folding = _repeating(folding, batch="n")
        if large.groups == 1:
            folding = _repeating(folding, filters="k")
        return _repeating_side(_repeating_side(folding, 0), 1)
    if isinstance(large, Matmul):
        return _repeating(folding, batch="b", m="m", n="n")
    if isinstance(large, Attention) and large.mask == "causal":  # Each row sees other keys.
        return _repeating(folding, batch="b")
    if isinstance(large, Attention):
        return _repeating(folding, batch="b", queries="q")
    if isinstance(large, LayerNorm):
        return _repeating(folding, m="m")
    return _shuffled_pixels(_repeating(folding, batch="n"))


def _seeded(operand: Operand, sizes: tuple[int, ...]) -> Tensor:
    dtype = DTYPES[operand.dtype]
    values = seeded_tensor(0, operand.name, sizes, dtype, operand.center, operand.spread)
    if operand.dtype == "i1":
        values[..., 0] = True  # Stacks differ on a query that may see no key.
    return values


def _period(least: int, *sizes: int) -> int:
    return next(prime for prime in primes_from(least) if all(size % prime for size in sizes))


def _repeating(folding: Folding, **letters: str) -> Folding:
    """`letters` has the letter of the axis that each of these sizes belongs to."""
    small, sources = folding.small, dict(folding.sources)
    for key, letter in letters.items():
        size = getattr(small, key)
        if (period := _period(_LEAST_PERIODS[key], size)) < size:
            small = replace(small, **{key: period})  # type: ignore[arg-type]
            sources[letter] = np.arange(size) % period
    return Folding(folding.large, small, sources)


def _repeating_side(folding: Folding, axis: int) -> Folding:
    """Take whole periods out of a convolution's middle. Its edges, which meet the padding, stay."""
    conv, key = folding.small, ("height", "width")[axis]
    assert isinstance(conv, Conv)
    side, outputs, stride = getattr(conv, key), conv.output_sides[axis], conv.stride[axis]
    period = _period(_LEAST_SIDE_PERIOD, side, outputs, stride, conv.dilation[axis])
    edge = math.ceil(conv.padding[axis] / stride)
    dropped = ((outputs - 2 * edge) // period - 1) * period
    if dropped <= 0:
        return folding
    picks = np.arange(outputs)
    middle = slice(edge, outputs - edge)
    picks[middle] = edge + (picks[middle] - edge) % period
    picks[middle.stop :] -= dropped
    sources = {"hw"[axis]: np.arange(side) % period, "pq"[axis]: picks}
    small = replace(conv, **{key: side - dropped * stride})
    return Folding(folding.large, small, folding.sources | sources)


def _shuffled_pixels(folding: Folding) -> Folding:
    """A group norm sums over its pixels, so each of the small layer's must come equally often.

    They are shuffled only with those nearby. Then a part of the image has statistics of its own,
    and a sum that misses that part is wrong.
    """
    norm = folding.small
    assert isinstance(norm, GroupNorm)
    pixels = norm.height * norm.width
    kept = next((n for n in range(_LEAST_PIXELS, pixels) if pixels % n == 0), pixels)
    if kept == pixels:
        return folding
    shifts = np.random.default_rng(0).random(pixels) * pixels
    picks = np.argsort(np.arange(pixels) + shifts) // (pixels // kept)
    small = replace(norm, height=1, width=kept)
    return Folding(folding.large, small, folding.sources | {"w": picks})
