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
from mlassay.numerics.compare import Reference
from mlassay.numerics.element_types import DTYPES, Tensor
from mlassay.numerics.repeats import Repeats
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
        found = []
        for operand in self.small.operands:
            # A convolution's small input is longer than its period, and so repeats too.
            sizes, within = list(operand.shape), {}
            for axis, sources in self.repeats(operand).sources.items():
                sizes[axis] = int(sources.max()) + 1
                within[axis] = np.arange(operand.shape[axis]) % sizes[axis]
            values = Repeats(tuple(sizes), within).unfold(_seeded(operand, tuple(sizes)))
            found.append(values.reshape(operand.shape))
        return found

    def large_inputs(self) -> list[Tensor]:
        found = []
        operands = zip(self.small_inputs(), self.small.operands, self.large.operands, strict=True)
        for values, small, large in operands:
            found.append(self.repeats(small).unfold(values).reshape(large.shape))
        return found

    def large_check(self, small: Reference) -> Reference:
        repeats = self.repeats(self.small.result)
        return replace(small, shape=self.large.result.shape, repeats=repeats)

    def repeats(self, small: Operand) -> Repeats:
        """Say how one of the small layer's operands, or its result, fills the large layer's."""
        letters = enumerate(small.layout or small.axes)
        sources = {axis: self.sources[letter] for axis, letter in letters if letter in self.sources}
        return Repeats(small.shape, sources)


def fold(large: Operation) -> Folding:
    folding = Folding(large, large)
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
    # The small layer's middle is one period and a part of another, which only the end copies.
    picks = np.arange(outputs)
    picks[edge:] = edge + np.arange(outputs - edge) % period
    picks[edge + period + dropped :] = np.arange(edge + period, outputs - dropped)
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
