"""Shrinking a set that fails."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from itertools import chain, pairwise
from typing import TypeVar

Item = TypeVar("Item", bound=Hashable)


def minimize(items: Sequence[Item], fails: Callable[[tuple[Item, ...]], bool]) -> tuple[Item, ...]:
    """Return a subset that fails, and that passes with any one item left out. `items` must fail.

    This is Zeller and Hildebrandt's ddmin. It needs about 2 log2(n) tests for one culprit, and
    also finds several that fail only together. A smaller failing set may exist elsewhere.
    """
    test = cache(fails)
    kept, count = tuple(items), 2
    while len(kept) > 1:
        bounds = list(pairwise(len(kept) * part // count for part in range(count + 1)))
        parts = ((kept[start:end], 2) for start, end in bounds)
        rests = ((kept[:start] + kept[end:], max(count - 1, 2)) for start, end in bounds)
        if smaller := next((found for found in chain(parts, rests) if test(found[0])), None):
            kept, count = smaller
        elif count < len(kept):
            count = min(2 * count, len(kept))
        else:
            break
    return kept
