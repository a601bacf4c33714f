"""Handing a worker its inputs and calibration samples, as raw files."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from mlassay.backends.job import Job
from mlassay.backends.workers.serving import Json
from mlassay.cases.calibration import Sample
from mlassay.cases.case import Invocation
from mlassay.config.reading import did_you_mean
from mlassay.errors import BadFileError
from mlassay.graphs.onnx_outline import Outline
from mlassay.numerics.element_types import Tensor, to_bytes, type_name

SAMPLES_FILE = "samples.json"


def checked_inputs(job: Job, invocation: Invocation, outline: Outline) -> Sample:
    """Return the inputs, once the case is known to fit the model: a misfit is not the stack's."""
    values = {arg.name: arg.value for arg in invocation.arguments if not isinstance(arg.value, str)}
    outline.check_inputs(values, str(job.case.file))
    for reference in filter(None, invocation.references):
        if reference.name not in outline.outputs:
            raise BadFileError(
                f"{job.case.file} expects the output '{reference.name}', which the model lacks"
                f"{did_you_mean(reference.name, outline.outputs)}"
            )
    return values


def write_inputs(job: Job, values: Sample) -> list[Json]:
    written = _write(values, job.folder, "input")
    return [entry | {"file": str(job.folder / entry["file"])} for entry in written]


def store_samples(job: Job, samples: Sequence[Sample], outline: Outline) -> Path:
    """Return a file that lists the samples' files. Its folder is named for their content."""

    def build(folder: Path) -> None:
        listed = [_write(sample, folder, f"sample_{index}") for index, sample in enumerate(samples)]
        (folder / SAMPLES_FILE).write_text(json.dumps(listed))

    for sample in samples:
        outline.check_inputs(sample, f"the calibration sample for {job.case.name}")
    key = [
        (name, value.shape, type_name(value.dtype), hashlib.sha256(to_bytes(value)).hexdigest())
        for sample in samples
        for name, value in sample.items()
    ]
    return job.cache.entry("calibration", ["mlassay_samples_v1", key], build).folder / SAMPLES_FILE


def _write(values: Mapping[str, Tensor], folder: Path, stem: str) -> list[Json]:
    from onnx.helper import np_dtype_to_tensor_dtype

    entries = []
    for index, (name, value) in enumerate(values.items()):
        file = f"{stem}_{index}.bin"
        (folder / file).write_bytes(to_bytes(value))
        types = {"type": type_name(value.dtype), "onnx_type": np_dtype_to_tensor_dtype(value.dtype)}
        entries.append({"name": name, "file": file, "shape": value.shape, **types})
    return entries
