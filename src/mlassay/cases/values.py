"""The values of the inputs and outputs that a case declares."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mlassay.cases.case import FileFinder
from mlassay.cases.case_file import InputSpec, OutputSpec
from mlassay.errors import BadFileError
from mlassay.machine.facts import require_memory
from mlassay.numerics import gains
from mlassay.numerics.block_sums import BlockSums
from mlassay.numerics.compare import Reference
from mlassay.numerics.element_types import DTYPES, Tensor, describe, is_integer, type_name
from mlassay.numerics.seeded import seeded_tensor
from mlassay.numerics.tensor_files import read_npz, read_tensor
from mlassay.numerics.tolerance import Tolerance


def made_input(spec: InputSpec) -> Tensor:
    """Return an input that is seeded or written out, and so needs no file."""
    dtype = DTYPES[spec.dtype]
    if seeded := spec.seeded:
        size = math.prod(spec.shape) * dtype.itemsize  # Its pieces are held once more while joined.
        require_memory(2 * size, f"making the input '{spec.name}' as {spec.type}")
        return seeded_tensor(
            seeded.seed, spec.name, spec.shape, dtype, seeded.center, seeded.spread
        )
    return np.array(spec.values).astype(dtype).reshape(spec.shape)


def load_input(spec: InputSpec, files: FileFinder) -> Tensor:
    if spec.file is None:
        return made_input(spec)
    dtype, path = DTYPES[spec.dtype], files.locate(spec.file)
    tensor = read_tensor(path, spec.file, spec.shape, dtype)
    if (tensor.shape, tensor.dtype) != (spec.shape, dtype):
        held, declared = describe(tensor.shape, tensor.dtype), describe(spec.shape, dtype)
        raise BadFileError(f"{path} holds {held}, but the input '{spec.name}' is {declared}")
    return tensor


def load_reference(spec: OutputSpec, precision: str, files: FileFinder) -> Reference:
    dtype, path = DTYPES[spec.dtype], files.locate(spec.file)
    sampled = (math.ceil(math.prod(spec.shape) / spec.sample_step),)
    shape = spec.shape if spec.sample_step == 1 else sampled
    values = read_tensor(path, spec.file, shape, dtype)
    if values.shape != shape or not can_stand_for(values.dtype, dtype):
        held, declared = describe(values.shape, values.dtype), describe(shape, dtype)
        raise BadFileError(f"{path} holds {held}, but the output '{spec.name}' needs {declared}")
    if not is_integer(dtype) and precision not in spec.tolerances:
        raise BadFileError(f"{files.case.file}: '{spec.name}' has no tolerance for {precision}")
    tolerance = spec.tolerances.get(precision, Tolerance())
    reference = Reference(
        spec.name, spec.shape, dtype, values, tolerance, spec.sample_step, source=spec.source
    )
    reference = replace(reference, recorded_by=spec.recorded_by)
    if tolerance.unordered_axis is not None and (
        tolerance.unordered_axis >= len(spec.shape) or spec.sample_step > 1
    ):
        raise BadFileError(
            f"{files.case.file}: 'unordered_axis' must be an axis of '{spec.name}', and needs "
            "a reference that is not sampled"
        )
    known = {gains.WHOLE, gains.SMALLEST, *map(gains.axis_name, range(len(spec.shape)))}
    if unknown := tolerance.gains.keys() - known:
        raise BadFileError(f"{files.case.file}: '{spec.name}' has no {min(unknown)} for 'gains'")
    if tolerance.by_element:
        sums = files.locate(spec.block_sums) if spec.block_sums else None
        return _with_element_bounds(reference, files.locate(tolerance.by_element), sums)
    return reference


def can_stand_for(held: np.dtype[Any], declared: np.dtype[Any]) -> bool:
    """Tell whether a reference of this type loses nothing when compared as the declared one."""
    if type_name(held) not in DTYPES or (held.kind == "c" and declared.kind != "c"):
        return False
    return is_integer(held) == is_integer(declared)


def _with_element_bounds(reference: Reference, path: Path, sums: Path | None) -> Reference:
    arrays = read_npz(path)
    tightening, ties = arrays.pop("tightening", None), arrays.pop("ties", None)
    if sums and "sum_bounds" in arrays:
        blocks = _read_block_sums(sums, arrays.pop("sum_bounds"), reference)
        reference = replace(reference, blocks=blocks)
    fits = not arrays and (ties is None or (ties.shape[1:] == (2,) and ties.dtype.kind == "i"))
    if tightening is not None:
        fits &= tightening.shape == (reference.values.size,) and tightening.dtype == np.uint8
    if not fits:
        raise BadFileError(f"{path} does not hold bounds for the reference of '{reference.name}'")
    return replace(reference, tightening=tightening, ties=ties)


def _read_block_sums(path: Path, bounds: Tensor, reference: Reference) -> BlockSums:
    arrays = read_npz(path)
    shapes = {"sums": (reference.values.size,), "masks": (math.prod(reference.shape),)}
    fits = "sums" in arrays and reference.sample_step > 1 and bounds.shape == shapes["sums"]
    for name, array in arrays.items():
        fits &= array.shape == shapes.get(name) and array.dtype.kind in "fc"
    if not fits or bounds.dtype.kind != "f" or not np.isfinite(bounds).all():
        raise BadFileError(f"{path} does not hold sums that fit the bounds of '{reference.name}'")
    return BlockSums(arrays["sums"], bounds, arrays.get("masks"))
