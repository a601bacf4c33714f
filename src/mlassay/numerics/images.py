"""Pictures of an output that is an image: what was expected, what came, and where they differ."""

from pathlib import Path

import numpy as np

from mlassay.numerics.compare import Reference
from mlassay.numerics.element_types import Tensor, is_integer

_SMALLEST_SIDE = 16
_NOT_FINITE = (255, 0, 255)


def is_image(result: Tensor, reference: Reference) -> bool:
    """Tell whether both are batches of RGB images, channels first, as a VAE returns them."""
    shape = reference.shape
    fits = len(shape) == 4 and shape[0] > 0 and shape[1] == 3 and min(shape[2:]) >= _SMALLEST_SIDE
    return fits and result.shape == shape and not is_integer(reference.dtype)


def save_images(result: Tensor, reference: Reference, folder: Path) -> list[Path]:
    """The first two span the reference's range. The difference is white at its largest."""
    from PIL import Image

    reference = reference.unfolded()
    step, size = reference.sample_step, result.size
    actual, sampled = result.astype(np.float32), reference.values.astype(np.float32).ravel()
    with np.errstate(all="ignore"):
        error = np.abs(actual.ravel()[::step] - sampled)
        # Each value of a sampled reference also stands for the neighbours that it lacks.
        expected, error = (
            np.repeat(x, step)[:size].reshape(result.shape) for x in (sampled, error)
        )
        pictures = {
            "expected": _pixels(expected, *_span(expected)),
            "actual": _pixels(actual, *_span(expected)),
            "difference": _pixels(error, 0, _span(error)[1]),
        }
    folder.mkdir(parents=True, exist_ok=True)
    for name, pixels in pictures.items():
        Image.fromarray(pixels).save(folder / f"{name}.png")
    return [folder / f"{name}.png" for name in pictures]


def _span(values: Tensor) -> tuple[float, float]:
    finite = values[np.isfinite(values)]
    return (float(finite.min()), float(finite.max())) if finite.size else (0, 1)


def _pixels(batch: Tensor, low: float, high: float) -> Tensor:
    """Lay the batch's images side by side."""
    values = np.concatenate(list(batch), axis=2).transpose(1, 2, 0)
    scaled = np.clip(np.nan_to_num((values - low) / (high - low)), 0, 1)
    pixels: Tensor = np.rint(255 * scaled).astype(np.uint8)
    pixels[~np.isfinite(values).all(axis=2)] = _NOT_FINITE
    return pixels
