"""From computed outputs to reference files and their tolerances."""

import io
import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mlassay.cases.case_file import OutputSpec
from mlassay.errors import UnfitError
from mlassay.numerics.compare import Reference, in_reference_order
from mlassay.numerics.element_types import DTYPES, Tensor, is_integer, to_bytes, type_name
from mlassay.numerics.tolerance import Tolerance
from mlassay.references.bounds import MARGIN, least_error, tightening_for, two_digits
from mlassay.references.proof import ZEROS, accepted_faults, blind_spots, proven

Checks = dict[str, Reference]
"""By the name of an output."""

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
    """An output's entry in `case.json`, and the content of the files that it names."""

    spec: OutputSpec
    files: dict[str, bytes]


def files_of(outputs: Iterable[StoredOutput]) -> dict[str, bytes]:
    return {name: content for output in outputs for name, content in output.files.items()}


@dataclass(frozen=True)
class Witness:
    """The outputs according to one implementation of the model."""

    key: str
    """Its name for --trust. Answers that share a key do not confirm each other."""
    title: str
    outputs: Mapping[str, Tensor]

    def answer(self, check: Reference) -> Tensor:
        """Return an output. A flat one, as a raw file gives it, takes the output's shape."""
        values = self.outputs[check.name]
        if values.ndim == 1 and values.size == math.prod(check.shape):
            return values.reshape(check.shape)
        return values

    def vouching_for(self, check: Reference, source: str) -> Reference:
        """Return the check with this witness's answer as its reference."""
        values = self.answer(check)
        if values.shape != check.shape:
            raise UnfitError(
                f"'{check.name}' has the shape {list(values.shape)} in {self.title}, "
                f"but the model gives {list(check.shape)}"
            )
        return replace(check, values=in_reference_order(values, check), source=source)


def refuse_useless_outputs(outputs: Mapping[str, Tensor], origin: object) -> None:
    for name, values in outputs.items():
        if np.isnan(values).any():
            raise UnfitError(f"'{name}' of {origin} holds NaN; it needs other inputs")
    if not any(values.any() for values in outputs.values()):
        raise UnfitError(f"{origin} gives only zeros; it needs other inputs")


def refuse_useless_checks(checks: Checks, precision: str, origin: object) -> None:
    for name, check in checks.items():
        if ZEROS in accepted_faults(check, precision):
            raise UnfitError(
                f"'{name}' of {origin} depends so much on rounding that zeros would "
                f"pass its check, with these inputs. Its tolerance: {check.tolerance.basis}"
            )


def store_checks(
    checks: Mapping[str, Checks], prefix: str = "", most_kept: int | None = None
) -> list[StoredOutput]:
    """Store each output's reference, and its proven tolerance for each precision.

    `checks` go by precision, the model's own first. Of a larger output than `most_kept` a sample
    is stored.
    """
    stored = []
    for index, own in enumerate(next(iter(checks.values())).values()):
        step, stem = _even_step(own, most_kept), f"{prefix}output_{index}"
        by_precision = {key: sampled(found[own.name], step) for key, found in checks.items()}
        tolerances, files = store_tolerances(by_precision, stem)
        is_exact = is_integer(own.dtype) and set(tolerances.values()) == {Tolerance()}
        file, content = tensor_file(stem, sampled(own, step).values)
        spec = OutputSpec(
            name=own.name,
            shape=own.shape,
            dtype=type_name(own.dtype),
            file=file,
            source=own.source,
            sample_step=step,
            tolerances={} if is_exact else tolerances,
        )
        stored.append(StoredOutput(spec, {file: content, **files}))
    return stored


def store_tolerances(
    checks: Mapping[str, Reference], stem: str
) -> tuple[dict[str, Tolerance], dict[str, bytes]]:
    """Prove one output's check at each precision. Return its tolerances and the files they name."""
    tolerances, files = {}, {}
    for precision, check in checks.items():
        tolerance, file = proven(check, precision).tolerance, None
        if content := element_bounds_file(check):
            file = f"{stem}.{precision}.npz"
            files[file] = content
        tolerances[precision] = tolerance.model_copy(update={"by_element": file})
    return tolerances, files


def element_bounds_file(check: Reference) -> bytes | None:
    """Return the content of the file that a tolerance's `by_element` names, if it needs one."""
    arrays = {"tightening": check.tightening, "ties": check.ties}
    present: dict[str, Any] = {key: array for key, array in arrays.items() if array is not None}
    if not present:
        return None
    stream = io.BytesIO()
    np.savez_compressed(stream, **present)
    return stream.getvalue()


def sampled(check: Reference, step: int) -> Reference:
    if step == 1:
        return check
    tightening = None if check.tightening is None else check.tightening[::step]
    values = check.values.ravel()[::step]
    return replace(check, values=values, tightening=tightening, sample_step=step)


def tensor_file(stem: str, values: Tensor) -> tuple[str, bytes]:
    """Return the name and the content of a file: .npy, or a raw buffer for a type that it lacks."""
    if values.dtype.isbuiltin == 1 or values.dtype == DTYPES["bf16"]:
        return f"{stem}.npy", npy_bytes(values)
    return f"{stem}.bin", to_bytes(values)


def _even_step(check: Reference, most_kept: int | None) -> int:
    """A step that shares no factor with any side, so that the sample meets all rows and columns."""
    if most_kept is None or is_integer(check.dtype):
        return 1
    steps = itertools.count(max(1, math.ceil(check.values.size / most_kept)))
    return next(step for step in steps if math.gcd(step, check.values.size) == 1)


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


def npy_bytes(values: Tensor) -> bytes:
    stream = io.BytesIO()
    np.save(stream, np.array(values, order="C"))
    return stream.getvalue()
