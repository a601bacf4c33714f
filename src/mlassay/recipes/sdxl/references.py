"""From computed outputs to reference files and their tolerances."""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from mlassay.cases.case_file import OutputSpec
from mlassay.cases.stored_outputs import StoredOutput, npy_bytes, store_tolerances
from mlassay.errors import UnfitError
from mlassay.numerics.compare import Reference
from mlassay.numerics.element_types import DTYPES, Tensor
from mlassay.numerics.tolerance import Tolerance
from mlassay.references.tolerances import (
    MARGIN,
    QUANTIZED,
    ZEROS,
    accepted_faults,
    blind_spots,
    derive_check,
    least_error,
    sampled,
    tightening_for,
    two_digits,
)

WIDER = {"f16": "f32", "f32": "f64"}
_LARGEST_KEPT_WHOLE = 400_000
_LARGEST_SAMPLE = 150_000
_VAE_HINT = (
    " SDXL's original VAE overflows in f16: give it another source, as in "
    "--checkpoint vae=madebyollin/sdxl-vae-fp16-fix"
)
_METHODS = {
    "f16": "PyTorch's f16 (matmul, convolution and attention computed in f32 and rounded to f16)",
    "f32": "PyTorch's f32",
}


@dataclass(frozen=True)
class Evaluation:
    """One output, computed at the case's precision and at the next wider one."""

    name: str
    narrow: Tensor
    wide: Tensor


def derive_output(case: str, kind: str, precision: str, evaluation: Evaluation) -> StoredOutput:
    """Keep the wider run as the reference, with a tolerance from the gap between the two runs."""
    for run, values in ((WIDER[precision], evaluation.wide), (precision, evaluation.narrow)):
        if not np.isfinite(values).all():
            hint = _VAE_HINT if (evaluation.name, run) == ("image", "f16") else ""
            raise UnfitError(
                f"{case}: PyTorch's own '{evaluation.name}' is not finite in {run} with these "
                f"weights, so no compiler could be verified against it.{hint}"
            )
    tolerance = derive_tolerance(evaluation, precision)
    wide = evaluation.wide.astype(np.float64)
    check = Reference(evaluation.name, wide.shape, DTYPES[precision], wide, tolerance)
    tightening = None
    # One run is little evidence, so it tightens only a check that would otherwise miss a part.
    if any(blind_spots(check)):
        errors = np.abs(evaluation.narrow - wide).reshape(1, -1)
        tightening = tightening_for(errors, np.abs(wide), least_error(check.dtype))
    return store_output(case, kind, check.name, precision, wide, tolerance, tightening)


def derive_tolerance(evaluation: Evaluation, precision: str) -> Tolerance:
    wide = evaluation.wide.astype(np.float64)
    error = np.abs(evaluation.narrow - wide)
    largest = float(error.max())
    relative_l2 = float(np.linalg.norm(error) / (np.linalg.norm(wide) or 1.0))
    return Tolerance(
        atol=two_digits(MARGIN * largest),
        rtol=two_digits(float(np.finfo(DTYPES[precision]).eps)),
        relative_l2=two_digits(MARGIN * relative_l2),
        basis=f"{MARGIN} times the error of {_METHODS[precision]} against its {WIDER[precision]}: "
        f"largest {largest:.3g}, relative L2 {relative_l2:.3g}. rtol is one step of {precision}.",
    )


def store_output(
    case: str,
    kind: str,
    name: str,
    precision: str,
    values: Tensor,
    tolerance: Tolerance,
    tightening: Tensor | None = None,
    *,
    judged_as: str | None = None,
) -> StoredOutput:
    """`judged_as` is the precision whose faults the check must catch, if not the values' own."""
    values = values.astype(np.float32)
    whole = Reference(name, values.shape, values.dtype, values, tolerance, tightening=tightening)
    check = sampled(whole, sample_step(values.size))
    faults = accepted_faults(check, judged_as or precision) if check.values.any() else [ZEROS]
    if faults:
        raise UnfitError(
            f"{case}: the check of '{name}' would accept {faults[0]}, so it was not written. "
            f"Its tolerance: {tolerance.basis}"
        )
    tolerances, files = store_tolerances({precision: check}, f"{kind}.{name}")
    spec = OutputSpec(
        name=name,
        shape=values.shape,
        dtype=precision,
        file=f"{kind}.{name}.npy",
        sample_step=check.sample_step,
        tolerances=tolerances,
    )
    return StoredOutput(spec, {spec.file: npy_bytes(check.values), **files})


def sample_step(count: int) -> int:
    """An odd prime, so that the sample of a large output meets every row, column and channel."""
    if count <= _LARGEST_KEPT_WHOLE:
        return 1
    candidates = itertools.count(max(3, math.ceil(count / _LARGEST_SAMPLE)))
    return next(n for n in candidates if all(n % divisor for divisor in range(2, n)))


_OWN_QUANTIZERS = "PyTorch's f16 against its f32, which rounds some values to another int8 level"
_LOWERED = "per-tensor int8 for each product's operands and result in PyTorch, and f16 elsewhere"


def quantized_output(case: str, evaluation: Evaluation) -> StoredOutput:
    """For a network that is quantized already."""
    tolerance = _tolerance(evaluation, evaluation.narrow, QUANTIZED, _OWN_QUANTIZERS)
    name, values = evaluation.name, evaluation.wide
    return store_output(case, "seeded", name, "f16", values, tolerance, judged_as=QUANTIZED)


def output_for_int8_configs(case: str, evaluation: Evaluation, as_int8: Tensor) -> StoredOutput:
    """For a float network: its own check, and one from `as_int8`, the simulation's result."""
    own = derive_output(case, "seeded", "f16", evaluation)
    tolerance = _tolerance(evaluation, as_int8, "int8", _LOWERED)
    name, values = evaluation.name, evaluation.wide
    lowered = store_output(case, "seeded", name, "f16", values, tolerance, judged_as="int8")
    tolerances = own.spec.tolerances | {"int8": lowered.spec.tolerances["f16"]}
    return replace(own, spec=own.spec.model_copy(update={"tolerances": tolerances}))


def _tolerance(evaluation: Evaluation, run: Tensor, precision: str, method: str) -> Tolerance:
    """One run says too little for bounds by element, so only those of the whole are kept."""
    runs = [run.astype(np.float32)]
    check = derive_check(evaluation.name, DTYPES["f16"], evaluation.wide, runs, precision, method)
    return check.tolerance
