"""The rules for a config that lowers precision, the same for every stack.

the model                       the quantizer    the test
------------------------------  ---------------  ------------------------------------------
has operators to lower          lowered some     goes on
has operators to lower          lowered none     fails at the quantize stage
is quantized already            is not asked     goes on, with the model as it is
has nothing to lower            -                is an error of the case, not of the stack
"""

import re
from contextlib import suppress
from pathlib import Path

from mlassay.backends.faults import stage_error
from mlassay.backends.job import Job
from mlassay.backends.workers.serving import Json
from mlassay.cases.calibration import Calibration, Sample, calibration_samples
from mlassay.cases.case import Case
from mlassay.errors import BadFileError
from mlassay.graphs.onnx_outline import Outline, read_outline
from mlassay.records import FailureKind, Stage, Step

_QUANTIZED = re.compile(r"[Qq]uantize|^Q(Linear|Gemm|Attention)|Integer|NBits")
_PRODUCTS = frozenset({"Conv", "Gemm", "MatMul"})


def accepts(case: Case, precision: str | None, error_bound: float | None = None) -> bool:
    """Tell whether the case has an ONNX form, and it or the config says how close it must be."""
    if case.onnx is None:
        return False
    if precision is None or error_bound:
        return True
    if (stated := case.has_tolerances(precision)) is not None:
        return stated
    # With no tolerance to go by, the model decides. If it cannot be read, its test says so.
    with suppress(OSError, BadFileError):
        outline = read_outline(case.folder / case.onnx)
        return is_quantized(outline) or _has_work(outline, precision)
    return True


def is_quantized(outline: Outline) -> bool:
    return any(map(_QUANTIZED.search, outline.operators))


def int8_samples(job: Job, calibration: Calibration, base: Path) -> list[Sample]:
    """Return the case's calibration samples. `base` is the config's folder."""
    job.enter(Stage.QUANTIZE)
    samples = calibration_samples(calibration, job.files, base)
    if calibration.files is None and not any(item.seeded for item in job.case.input_specs):
        job.warnings.append(
            "calibrated on the test's own inputs, since none is seeded; "
            "'calibration.files' in the config gives other samples"
        )
    job.enter(Stage.COMPILE)
    return samples


def note_already_quantized(job: Job) -> None:
    job.steps.append(Step(stage=Stage.QUANTIZE, name="none: quantized already", seconds=0))


def check_lowering(job: Job, counts: list[Json], outline: Outline) -> None:
    """Judge a worker's count, for each precision, of the operators to lower and those lowered."""
    for count in counts:
        precision, found = count["precision"], count["found"]
        if count["lowered"] or (not found and is_quantized(outline)):
            continue
        kind, cause = FailureKind.DIAGNOSTIC, f"no operator was lowered to {precision}"
        details = f"The model has {found} that the config asks for."
        if not found:
            kind, cause = FailureKind.CASE, f"the model has nothing to lower to {precision}"
            details = "It has none of the config's operators. Skip it, or drop that tolerance."
        raise stage_error(Stage.QUANTIZE, kind, cause, details, job.last_command)


def _has_work(outline: Outline, precision: str) -> bool:
    if precision == "int8":
        return bool(outline.operators & _PRODUCTS)
    return any(item.dtype in ("f32", "f64") for item in outline.inputs.values())
