"""From PyTorch's outputs for an SDXL network to the references that its case stores.

It needs no torch, since a user's own outputs are stored in the same way.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from mlassay.cases import stored_outputs
from mlassay.cases.stored_outputs import StoredOutput
from mlassay.errors import UnfitError
from mlassay.numerics.compare import Reference
from mlassay.numerics.element_types import DTYPES, Tensor
from mlassay.numerics.tolerance import Tolerance
from mlassay.references.precisions import QUANTIZED, least_error
from mlassay.references.proof import ZEROS, accepted_faults, blind_spots
from mlassay.references.sampling import sampled
from mlassay.references.tolerances import Errors, check_for, derive_check, with_spare_gains

WIDER = {"f16": "f32", "f32": "f64"}
_PYTORCH = "pytorch"
_LARGEST_KEPT_WHOLE = 400_000
_LARGEST_SAMPLE = 150_000
_VAE_HINT = (
    " SDXL's original VAE overflows in f16: give it another source, as in "
    "--checkpoint vae=madebyollin/sdxl-vae-fp16-fix"
)
_METHODS = {
    "f16": "PyTorch's f16 (matmul, convolution and attention computed in f32 and rounded to f16) "
    "against its f32",
    "f32": "PyTorch's f32 against its f64",
    QUANTIZED: "PyTorch's f16 against its f32, which rounds some values to another int8 level",
    "int8": "per-tensor int8 for each product's operands and result in PyTorch, and f16 elsewhere",
}


@dataclass(frozen=True)
class Evaluation:
    """One output, computed at the case's precision and at the next wider one."""

    name: str
    narrow: Tensor
    wide: Tensor


def derive_output(case: str, kind: str, precision: str, evaluation: Evaluation) -> StoredOutput:
    """Keep the wider run as the reference, with a tolerance from the gap between the two runs."""
    return store_output(case, kind, {precision: _float_check(case, precision, evaluation)})


def quantized_output(case: str, evaluation: Evaluation) -> StoredOutput:
    """For an f16 network that is quantized already. An int8 config runs it as it is."""
    check = _int8_check(evaluation, evaluation.narrow, QUANTIZED)
    return store_output(case, "seeded", {"f16": check, "int8": check}, judged_as=QUANTIZED)


def output_for_int8_configs(case: str, evaluation: Evaluation, as_int8: Tensor) -> StoredOutput:
    """For an f16 network: its own check, and one from `as_int8`, the simulation's result."""
    own, lowered = _float_check(case, "f16", evaluation), _int8_check(evaluation, as_int8, "int8")
    return store_output(case, "seeded", {"f16": own, "int8": lowered})


def _float_check(case: str, precision: str, evaluation: Evaluation) -> Reference:
    for run, values in ((WIDER[precision], evaluation.wide), (precision, evaluation.narrow)):
        if not np.isfinite(values).all():
            hint = _VAE_HINT if (evaluation.name, run) == ("image", "f16") else ""
            raise UnfitError(
                f"{case}: PyTorch's own '{evaluation.name}' is not finite in {run} with these "
                f"weights, so no compiler could be verified against it.{hint}"
            )
    dtype, wide = DTYPES[precision], evaluation.wide.astype(np.float64)
    gap = np.abs(evaluation.narrow - wide)
    errors = Errors(
        _METHODS[precision],
        gap.reshape(1, -1),
        relative_l2=float(np.linalg.norm(gap) / (np.linalg.norm(wide) or 1.0)),
        rtol=float(np.finfo(dtype).eps),
        least=least_error(dtype),
    )
    exact = Reference(evaluation.name, wide.shape, dtype, wide, Tolerance())
    check = check_for(exact, errors, precision, by_element=False)
    # One run is little evidence, so it tightens only a check that would otherwise miss a part.
    if blind_spots(check):
        check = check_for(exact, errors, precision, by_element=True)
    return replace(with_spare_gains(check, [evaluation.narrow], precision), recorded_by=_PYTORCH)


def _int8_check(evaluation: Evaluation, run: Tensor, precision: str) -> Reference:
    """One run says too little for bounds by element, so only those of the whole are kept."""
    name, runs, method = evaluation.name, [run.astype(np.float32)], _METHODS[precision]
    check = derive_check(
        name, DTYPES["f16"], evaluation.wide, runs, precision, method, by_element=False
    )
    return replace(check, recorded_by=_PYTORCH)


def store_output(
    case: str, kind: str, checks: Mapping[str, Reference], judged_as: str | None = None
) -> StoredOutput:
    """Store one output's reference in f32, with its tolerance for each precision.

    `judged_as` is the precision whose faults the checks must catch, if not each one's own.
    """
    own = next(iter(checks.values()))
    values, step = own.values.astype(np.float32), sample_step(own.values.size)
    whole = {key: replace(check, values=values) for key, check in checks.items()}
    for precision, check in whole.items():
        _refuse_weak_check(case, sampled(check, step), judged_as or precision)
    return stored_outputs.store_output(whole, f"{kind}.{own.name}", step)


def _refuse_weak_check(case: str, check: Reference, precision: str) -> None:
    faults = accepted_faults(check, precision) if check.values.any() else [ZEROS]
    if faults:
        raise UnfitError(
            f"{case}: the check of '{check.name}' would accept {faults[0]}, so it was not written. "
            f"Its tolerance: {check.tolerance.basis}"
        )


def sample_step(count: int) -> int:
    """An odd prime, so that the sample of a large output meets every row, column and channel."""
    if count <= _LARGEST_KEPT_WHOLE:
        return 1
    candidates = itertools.count(max(3, math.ceil(count / _LARGEST_SAMPLE)))
    return next(filter(_is_prime, candidates))


def _is_prime(number: int) -> bool:
    return all(number % divisor for divisor in range(2, number))
