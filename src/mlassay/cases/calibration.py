"""The samples from which a quantizer learns the range of each tensor."""

import glob
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, PositiveInt, model_validator

from mlassay.cases.case import Case, FileFinder
from mlassay.cases.case_file import InputSpec
from mlassay.cases.values import load_input
from mlassay.config.reading import Document
from mlassay.errors import BadFileError
from mlassay.numerics.element_types import DTYPES, Tensor, describe, to_bytes
from mlassay.numerics.tensor_files import as_declared, read_npz

CASE_PLACEHOLDER = "{case}"

Sample = dict[str, Tensor]
"""A value for every input, by name."""


class Calibration(Document):
    """Where calibration samples come from, and how they become the range of each tensor."""

    samples: PositiveInt = 8
    """How many to make, by varying the seed of each seeded input. Other inputs stay as they are."""
    files: str | None = None
    """A glob of .npz files to use instead, relative to the config; `{case}` is the case's name."""
    method: Literal["min_max", "percentile", "entropy"] = "min_max"
    """`min_max` covers every value seen. The others clip the rarest values, for finer levels.
    MIGraphX has only `min_max`."""
    percentile: Annotated[float, Field(gt=50, le=100)] = 99.999
    """The share of magnitudes that the method `percentile` covers."""

    @model_validator(mode="after")
    def _percentile_takes_effect(self) -> Self:
        if "percentile" in self.model_fields_set and self.method != "percentile":
            raise ValueError("'percentile' has no effect without the method 'percentile'")
        return self


def calibration_samples(calibration: Calibration, files: FileFinder, base: Path) -> list[Sample]:
    """Return the samples for a case. `base` is the config's folder."""
    inputs = files.case.input_specs
    if calibration.files is not None:
        pattern = calibration.files.replace(CASE_PLACEHOLDER, glob.escape(files.case.name))
        return read_samples(pattern, files.case, base)[0]
    count = calibration.samples if any(item.seeded for item in inputs) else 1
    samples = []
    for step in range(1, count + 1):
        samples.append({item.name: load_input(reseeded(item, step), files) for item in inputs})
    return samples


def sample_files(pattern: str, base: Path = Path()) -> list[Path]:
    names = sorted(glob.glob(pattern, root_dir=base, recursive=True))  # noqa: PTH207
    if not names:
        raise BadFileError(f"no calibration sample matches {base / pattern}")
    return [base / name for name in names]


def read_samples(pattern: str, case: Case, base: Path = Path()) -> tuple[list[Sample], int]:
    """Return the values for each call, and how many samples they hold.

    The rows of a model list share their samples, so for a row they are regrouped into its batch.
    """
    inputs, size, paths = case.input_specs, case.batch_size, sample_files(pattern, base)
    if not (case.row and all(item.shape[:1] == (size,) for item in inputs)):
        return [_checked(read_npz(path), path, inputs) for path in paths], size * len(paths)
    batches, count = in_batches(paths, [item.name for item in inputs], size)
    return [_checked(batch, paths[0], inputs) for batch in batches], count


def in_batches(paths: Sequence[Path], names: Sequence[str], size: int) -> tuple[list[Sample], int]:
    """Join the files' samples, and cut them anew. The first ones fill up the last batch."""
    items: list[Sample] = []
    for path in paths:
        held = _inputs_in(read_npz(path), path, names)
        if len({values.shape[:1] for values in held.values()}) != 1 or not held[names[0]].ndim:
            raise BadFileError(f"{path}: the first axis of every input must be the batch")
        for index in range(len(held[names[0]])):
            items.append({name: values[index] for name, values in held.items()})
        for name, values in held.items():
            if items and (values.shape[1:], values.dtype) != _type_of(items[0][name]):
                raise BadFileError(f"{path}: '{name}' has another shape or type than in {paths[0]}")
    if not items:
        raise BadFileError(f"{paths[0]} holds no sample")
    batches = []
    for start in range(0, len(items), size):
        chosen = [items[index % len(items)] for index in range(start, start + size)]
        batches.append({name: np.stack([item[name] for item in chosen]) for name in names})
    return batches, len(items)


def digest_of_sample(sample: Sample) -> list[str]:
    return [hashlib.sha256(to_bytes(values)).hexdigest() for values in sample.values()]


def _type_of(values: Tensor) -> tuple[object, object]:
    return values.shape, values.dtype


def _inputs_in(held: Sample, path: Path, names: Sequence[str]) -> Sample:
    """A quantizer would fill an absent input with whatever is in memory."""
    for name in names:
        if name not in held:
            raise BadFileError(
                f"the calibration sample {path} lacks the input '{name}'; it has {list(held)}"
            )
    return {name: held[name] for name in names}


def _checked(held: Sample, path: Path, inputs: Sequence[InputSpec]) -> Sample:
    held = _inputs_in(held, path, [item.name for item in inputs])
    for item in inputs:
        value = held[item.name] = as_declared(held[item.name], DTYPES[item.dtype])
        if (value.shape, value.dtype) != (item.shape, DTYPES[item.dtype]):
            raise BadFileError(
                f"the calibration sample {path} holds {describe(value.shape, value.dtype)}, but "
                f"the input '{item.name}' is {describe(item.shape, DTYPES[item.dtype])}"
            )
    return held


def reseeded(item: InputSpec, step: int) -> InputSpec:
    if item.seeded is None:
        return item
    seeded = item.seeded.model_copy(update={"seed": item.seeded.seed + step})
    return item.model_copy(update={"seeded": seeded})
