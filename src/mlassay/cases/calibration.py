"""The samples from which a quantizer learns the range of each tensor."""

import glob
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from mlassay.cases.case import FileFinder
from mlassay.cases.case_file import InputSpec
from mlassay.cases.values import load_input
from mlassay.config.reading import Document
from mlassay.errors import BadFileError
from mlassay.numerics.element_types import DTYPES, Tensor, describe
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
        names = sorted(glob.glob(pattern, root_dir=base, recursive=True))  # noqa: PTH207
        if not names:
            raise BadFileError(f"no calibration sample matches {base / pattern}")
        return [read_sample(base / name, inputs) for name in names]
    count = calibration.samples if any(item.seeded for item in inputs) else 1
    samples = []
    for step in range(1, count + 1):
        samples.append({item.name: load_input(reseeded(item, step), files) for item in inputs})
    return samples


def read_sample(path: Path, inputs: Sequence[InputSpec]) -> Sample:
    """Read one .npz file. A quantizer would fill an absent input with whatever is in memory."""
    held = read_npz(path)
    for item in inputs:
        if item.name not in held:
            raise BadFileError(
                f"the calibration sample {path} lacks the input '{item.name}'; it has {list(held)}"
            )
        value = held[item.name] = as_declared(held[item.name], DTYPES[item.dtype])
        if (value.shape, value.dtype) != (item.shape, DTYPES[item.dtype]):
            raise BadFileError(
                f"the calibration sample {path} holds {describe(value.shape, value.dtype)}, but "
                f"the input '{item.name}' is {describe(item.shape, DTYPES[item.dtype])}"
            )
    return {item.name: held[item.name] for item in inputs}


def reseeded(item: InputSpec, step: int) -> InputSpec:
    if item.seeded is None:
        return item
    seeded = item.seeded.model_copy(update={"seed": item.seeded.seed + step})
    return item.model_copy(update={"seeded": seeded})
