"""From the checks of a model to the entries and files that its case stores."""

import io
import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlassay.cases.case_file import OutputSpec
from mlassay.numerics.compare import Reference
from mlassay.numerics.element_types import DTYPES, Tensor, is_integer, to_bytes, type_name
from mlassay.numerics.tolerance import Tolerance
from mlassay.references.proof import Checks, proven
from mlassay.references.sampling import sampled


@dataclass(frozen=True)
class StoredOutput:
    """An output's entry in `case.json`, and the content of the files that it names."""

    spec: OutputSpec
    files: dict[str, bytes]


def files_of(outputs: Iterable[StoredOutput]) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    for output in outputs:
        files |= output.files
    return files


def store_checks(
    checks: Mapping[str, Checks], prefix: str = "", most_kept: int | None = None
) -> list[StoredOutput]:
    """Store each output's reference, and its proven tolerance for each precision.

    `checks` go by precision, the model's own first. Of a larger output than `most_kept` a sample
    is stored.
    """
    stored = []
    for index, own in enumerate(next(iter(checks.values())).values()):
        by_precision = {key: found[own.name] for key, found in checks.items()}
        step = _even_step(own, most_kept)
        stored.append(store_output(by_precision, f"{prefix}output_{index}", step))
    return stored


def store_output(checks: Mapping[str, Reference], stem: str, step: int) -> StoredOutput:
    """Store every `step`-th element of one output, from its whole checks by precision."""
    kept = {precision: sampled(check, step) for precision, check in checks.items()}
    own = next(iter(kept.values()))
    tolerances, files = store_tolerances(kept, stem)
    is_exact = is_integer(own.dtype) and all(one == Tolerance() for one in tolerances.values())
    file, content = tensor_file(stem, own.values)
    sums_file = None
    if sums := block_sums_file(own):
        sums_file = f"{stem}.sums.npz"
        files[sums_file] = sums
    spec = OutputSpec(
        name=own.name,
        shape=own.shape,
        dtype=type_name(own.dtype),
        file=file,
        source=own.source,
        recorded_by=own.recorded_by,
        sample_step=step,
        block_sums=sums_file,
        tolerances={} if is_exact else tolerances,
    )
    return StoredOutput(spec, {file: content, **files})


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
    sum_bounds = check.blocks.bounds if check.blocks else None
    return _npz_bytes(tightening=check.tightening, ties=check.ties, sum_bounds=sum_bounds)


def block_sums_file(check: Reference) -> bytes | None:
    """Return the content of the file that an output's `block_sums` names, if it needs one."""
    return _npz_bytes(sums=check.blocks.sums, masks=check.blocks.masks) if check.blocks else None


def _npz_bytes(**arrays: Tensor | None) -> bytes | None:
    present: dict[str, Any] = {key: array for key, array in arrays.items() if array is not None}
    if not present:
        return None
    stream = io.BytesIO()
    np.savez_compressed(stream, **present)
    return stream.getvalue()


def tensor_file(stem: str, values: Tensor) -> tuple[str, bytes]:
    """Return the name and the content of a file: .npy, or a raw buffer for a type that it lacks."""
    if values.dtype.isbuiltin == 1 or values.dtype == DTYPES["bf16"]:
        return f"{stem}.npy", npy_bytes(values)
    return f"{stem}.bin", to_bytes(values)


def npy_bytes(values: Tensor) -> bytes:
    stream = io.BytesIO()
    np.save(stream, np.array(values, order="C"))
    return stream.getvalue()


def _even_step(check: Reference, most_kept: int | None) -> int:
    """A step that shares no factor with any side, so that the sample meets all rows and columns."""
    if most_kept is None or is_integer(check.dtype) or check.tolerance.unordered_axis is not None:
        return 1
    steps = itertools.count(max(1, math.ceil(check.values.size / most_kept)))
    return next(step for step in steps if math.gcd(step, check.values.size) == 1)
