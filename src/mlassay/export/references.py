"""From computed outputs to reference files and their tolerances. One rule serves every case."""

import io
import itertools
import math
from dataclasses import dataclass

import numpy as np

from mlassay.numerics.compare import Reference, compare
from mlassay.numerics.element_types import DTYPES, Tensor
from mlassay.numerics.tolerance import Tolerance
from mlassay.spec.case_file import OutputSpec
from mlassay.system.errors import UnfitError

MARGIN = 4
"""How many times PyTorch's own error a compiler may have."""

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


@dataclass(frozen=True)
class StoredOutput:
    """An output's entry in `case.json`, and the content of the file that it names."""

    spec: OutputSpec
    content: bytes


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
    return store_output(case, kind, evaluation.name, precision, evaluation.wide, tolerance)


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
    case: str, kind: str, name: str, precision: str, values: Tensor, tolerance: Tolerance
) -> StoredOutput:
    step = sample_step(values.size)
    kept = (values if step == 1 else values.ravel()[::step]).astype(np.float32)
    _refuse_weak_check(case, Reference(name, kept.shape, kept.dtype, kept, tolerance))
    spec = OutputSpec(
        name=name,
        shape=values.shape,
        dtype=precision,
        file=f"{kind}.{name}.npy",
        sample_step=step,
        tolerances={precision: tolerance},
    )
    return StoredOutput(spec, npy_bytes(kept))


def sample_step(count: int) -> int:
    """An odd prime, so that the sample of a large output meets every row, column and channel."""
    if count <= _LARGEST_KEPT_WHOLE:
        return 1
    candidates = itertools.count(max(3, math.ceil(count / _LARGEST_SAMPLE)))
    return next(n for n in candidates if all(n % divisor for divisor in range(2, n)))


def two_digits(value: float) -> float:
    return float(f"{value:.2g}")


def npy_bytes(values: Tensor) -> bytes:
    stream = io.BytesIO()
    np.save(stream, np.ascontiguousarray(values))
    return stream.getvalue()


def _refuse_weak_check(case: str, reference: Reference) -> None:
    for wrong, factor in (("all zeros", 0.0), ("a 5% scale", 1.05)):
        if compare(reference.values * np.float32(factor), reference).matches:
            raise UnfitError(
                f"{case}: the check of '{reference.name}' would accept {wrong}, so it was not "
                f"written. Its tolerance: {reference.tolerance.basis}"
            )
