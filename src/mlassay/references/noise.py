"""Sampling the errors of a program that can be run but not rewritten, such as an MLIR module.

The program runs again with each input moved by a rounding error. Every later rounding then falls
differently too, so the difference measures how much it amplifies and accumulates such errors.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mlassay.errors import UnfitError
from mlassay.numerics.element_types import DTYPES, Tensor, is_integer
from mlassay.numerics.tolerance import Tolerance
from mlassay.references.precisions import float_info
from mlassay.references.proof import Checks, refuse_useless_checks, refuse_useless_outputs
from mlassay.references.tolerances import MARGIN, Errors, UnstableError, derive_check, tolerance_for

F32_STEPS = 16
"""A sum of some thousand terms, taken in any order, is off by about so many steps."""
_LARGEST_USEFUL_LIMIT = 0.5
_NOISY_RUNS = 8


def black_box_checks(
    run: Callable[[Sequence[Tensor]], Sequence[Tensor]],
    inputs: Sequence[Tensor],
    output_types: Mapping[str, np.dtype[Any]],
    precision: str,
    origin: str,
    given: Sequence[Tensor] = (),
) -> Checks:
    """Derive the checks of all outputs. `given` is as for `refuse_useless_outputs`."""
    exact = dict(zip(output_types, run(inputs), strict=True))
    refuse_useless_outputs(exact, origin, given)
    size, random = noise_size(DTYPES[precision]), np.random.default_rng(0)
    runs = [run([_noisy(values, size, random) for values in inputs]) for _ in range(_NOISY_RUNS)]
    method = f"noise of {size:.2g} on the inputs and the outputs"
    checks = {}
    for (name, dtype), results in zip(output_types.items(), zip(*runs, strict=True), strict=True):
        noisy = with_output_noise(results, DTYPES[precision])
        try:
            checks[name] = derive_check(name, dtype, exact[name], noisy, precision, method)
        except UnstableError as error:
            raise UnfitError(f"{origin} cannot be checked: {error}") from error
    refuse_useless_checks(checks, precision, origin)
    return checks


def _noisy(values: Tensor, size: float, random: np.random.Generator) -> Tensor:
    """Whole numbers stay as they are: they may be masks or sizes."""
    if is_integer(values.dtype) or values.dtype.kind == "c":
        return values
    wide = values.astype(np.float64)
    noisy = wide * (1 + random.uniform(-size, size, values.shape))
    return np.where(wide == np.floor(wide), wide, noisy).astype(values.dtype)


def noise_size(dtype: np.dtype[Any]) -> float:
    """Return a right sum's relative error. Narrow types are summed in f32, and rounded once."""
    steps = F32_STEPS if dtype.itemsize >= 4 else 1
    return steps * float(float_info(dtype).eps)


def rounding_step(dtype: np.dtype[Any]) -> float:
    """Return the relative error that one operation on this type may have."""
    return 0.0 if is_integer(dtype) else noise_size(dtype)


def nudged(values: Tensor, seed: int) -> Tensor:
    """Whole numbers, such as a timestep or a mask, are exact and stay as they are."""
    if not (step := rounding_step(values.dtype)):
        return values
    wide = values.astype(np.promote_types(values.dtype, np.float32))
    if np.array_equal(wide, np.round(wide)):
        return values
    noise = np.random.default_rng(seed).random(values.shape, np.float32) * 2 - 1
    with np.errstate(all="ignore"):
        moved = np.asarray(wide + wide * (noise * np.float32(step))).astype(values.dtype)
    return np.where(np.isfinite(moved), moved, values)


def with_output_noise(runs: Sequence[Tensor], dtype: np.dtype[Any]) -> list[Tensor]:
    """Add the error of one sum to each run, for a program whose inside cannot be simulated.

    A small result may be the difference of ordinary terms, so no noise is less than that of the
    lower quartile of the values.
    """
    if is_integer(runs[0].dtype):
        return list(runs)
    random, noisy = np.random.default_rng(0), []
    for run in runs:
        wide = run.astype(np.promote_types(run.dtype, np.float64))
        sizes = np.where(np.isfinite(wide), np.abs(wide), 0.0)
        least = np.quantile(sizes[sizes > 0], 0.25) if sizes.any() else 0.0
        noise = random.uniform(-1, 1, run.shape) * noise_size(dtype) * np.maximum(sizes, least)
        noisy.append(np.asarray(wide + noise))
    return noisy


def limit_for(exact: Tensor, moved: Tensor, step: float) -> Tolerance | None:
    """Bound a value inside a model from one moved run. Return None if rounding can overturn it.

    `step` is that of the narrowest type on the way to the value. There is one bound for the whole
    value, and no search for blind spots: both are too slow for a hundred million elements.
    """
    if exact.shape != moved.shape:
        return None
    if is_integer(exact.dtype):
        return Tolerance() if np.array_equal(exact, moved) else None
    finite = np.isfinite(exact)
    if not np.array_equal(finite, np.isfinite(moved)):
        return None
    errors = _errors_of(moved[finite], exact[finite], step)
    if MARGIN * errors.relative_l2 > _LARGEST_USEFUL_LIMIT:
        return None
    return tolerance_for(errors)


def _errors_of(moved: Tensor, exact: Tensor, step: float) -> Errors:
    exact = exact.astype(np.promote_types(exact.dtype, np.float64))
    sizes, errors = np.abs(exact), np.abs(moved.astype(exact.dtype) - exact)
    relative_l2 = float(np.linalg.norm(errors) / (np.linalg.norm(sizes) or 1))
    typical = float(np.median(sizes[:: sizes.size // 10_000 + 1])) if sizes.size else 0.0
    # A mask's huge values get their share from rtol, and so do not loosen the limit of the others.
    errors -= 2 * step * sizes
    return Errors(
        "moving the reference's inputs by a rounding error",
        errors.reshape(1, -1),
        relative_l2=max(relative_l2, step / 2),
        rtol=MARGIN * step,
        least=step * typical,
    )
