"""How well an output agrees with the float model's, in the measures that users of models quote.

Each function takes two tensors whose first axis is the samples, and returns a score for each.
"""

import numpy as np

from mlassay.numerics.compare import masks_in
from mlassay.numerics.element_types import Tensor

HIGHEST_PSNR = 100.0
"""In dB. Equal outputs would have no finite figure, and above this only rounding differs."""


def top_k(actual: Tensor, expected: Tensor, k: int) -> Tensor:
    """100 where the float model's best class is among the k best. The lower index wins a tie."""
    actual, best = _flat(actual), _flat(expected).argmax(1)
    own = np.take_along_axis(actual, best[:, None], 1)
    is_earlier = np.arange(actual.shape[1]) < best[:, None]
    among = ((actual > own) | ((actual == own) & is_earlier)).sum(1) < k
    scores: Tensor = 100.0 * (among & ~np.isnan(actual).any(1))
    return scores


def next_token(actual: Tensor, expected: Tensor, mask: Tensor | None = None) -> Tensor:
    """The percentage of positions with the same likeliest token. `mask` is 0 at padding."""
    tokens = expected.shape[-1]
    same = top_k(actual.reshape(-1, tokens), expected.reshape(-1, tokens), 1)
    same = same.reshape(len(actual), -1)
    counted = np.ones(same.shape) if mask is None or mask.shape != same.shape else mask != 0
    scores: Tensor = (same * counted).sum(1) / np.maximum(counted.sum(1), 1)
    return scores


def cosine(actual: Tensor, expected: Tensor) -> Tensor:
    """It is 0 where one side alone is all zeros, or is not finite."""
    actual, expected = _unmasked(actual, expected)
    with np.errstate(all="ignore"):
        norms = np.linalg.norm(actual, axis=1) * np.linalg.norm(expected, axis=1)
        scores = np.nan_to_num((actual * expected).sum(1) / norms, posinf=0, neginf=0)
    return np.where((actual == expected).all(1), 1.0, scores.clip(-1, 1))


def psnr(actual: Tensor, expected: Tensor) -> Tensor:
    """In dB, from 0 to `HIGHEST_PSNR`. The peak is the range of the float model's output."""
    actual, expected = _unmasked(actual, expected)
    with np.errstate(all="ignore"):
        errors = np.square(actual - expected).mean(1)
        scores = np.nan_to_num(10 * np.log10(np.ptp(expected, axis=1) ** 2 / errors))
    return np.where(errors == 0, HIGHEST_PSNR, scores.clip(0, HIGHEST_PSNR))


def _flat(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1).astype(np.float64)


def _unmasked(actual: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """Leave out the masks that both have, such as logits of minus infinity."""
    actual, expected = _flat(actual), _flat(expected)
    shared = masks_in(actual) & masks_in(expected) & (np.isnan(actual) == np.isnan(expected))
    shared &= (actual > 0) == (expected > 0)
    return np.where(shared, 0, actual), np.where(shared, 0, expected)
