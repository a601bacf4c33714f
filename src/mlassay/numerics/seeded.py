"""Values made from a seed and a name, the same on every machine and numpy release.

numpy promises that PCG64's raw stream never changes, and promises nothing of its distributions.
So 16 raw bits pick one of 65,536 evenly spaced levels, which IEEE arithmetic fixes exactly.
"""

import hashlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from mlassay.numerics.element_types import Shape, Tensor, is_integer

_LEVELS = 1 << 16
_DRAWS_PER_WORD = 4
_CHUNK_ELEMENTS = 1 << 20


def seeded_chunks(
    seed: int, name: str, count: int, dtype: np.dtype[Any], center: float, spread: float
) -> Iterator[Tensor]:
    """Yield `count` values, uniform on center ± spread, in pieces of a few megabytes.

    Integers are rounded down, so center 5 and spread 5 give 0 to 9.
    """
    entropy = int.from_bytes(hashlib.sha256(f"{seed}/{name}".encode()).digest(), "little")
    stream = np.random.PCG64(entropy)
    levels = center + spread * ((2 * np.arange(_LEVELS) + 1) / _LEVELS - 1)
    table = (np.floor(levels) if is_integer(dtype) else levels.astype(np.float32)).astype(dtype)
    for start in range(0, count, _CHUNK_ELEMENTS):
        size = min(_CHUNK_ELEMENTS, count - start)
        words = stream.random_raw(math.ceil(size / _DRAWS_PER_WORD))
        yield table[np.asarray(words, dtype="<u8").view("<u2")[:size]]


def seeded_tensor(
    seed: int, name: str, shape: Shape, dtype: np.dtype[Any], center: float, spread: float
) -> Tensor:
    chunks = seeded_chunks(seed, name, math.prod(shape), dtype, center, spread)
    return np.concatenate([np.empty(0, dtype), *chunks]).reshape(shape)
