"""Shrinking a set that fails."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from itertools import pairwise
from typing import TypeVar

Member = TypeVar("Member", bound=Hashable)


def minimize(
    items: Sequence[Member], fails: Callable[[tuple[Member, ...]], bool]
) -> tuple[Member, ...]:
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
        for subset, next_count in [*parts, *rests]:
            if test(subset):
                kept, count = subset, next_count
                break
        else:
            if count >= len(kept):
                break
            count = min(2 * count, len(kept))
    return kept
