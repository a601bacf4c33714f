"""The config keys and the rules for lowering precision, the same for every stack.

the model                       the quantizer    the test
------------------------------  ---------------  ------------------------------------------
has operators to lower          lowered some     goes on
has operators to lower          lowered none     fails at the quantize stage
is quantized already            is not asked     goes on, with the model as it is
has nothing to lower            -                is an error of the case, not of the stack
"""

import glob
import os
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import Field, model_validator

from mlassay.backends.faults import stage_error
from mlassay.backends.job import Job
from mlassay.backends.workers.client import NonEmpty, WorkerOptions
from mlassay.backends.workers.serving import Json
from mlassay.cases.calibration import Calibration, Sample, calibration_samples
from mlassay.cases.case import Case, Invocation
from mlassay.cases.config_checks import with_checks_at
from mlassay.config.lists import names_path
from mlassay.errors import BadFileError
from mlassay.graphs.onnx_outline import Outline, read_outline
from mlassay.records import FailureKind, Stage, Step
from mlassay.references.precisions import CALIBRATED, QUANTIZED

_ANY_CASE = "*"
_BY_CASE = ("float_nodes", "max_relative_l2")

T = TypeVar("T")

_QUANTIZED = re.compile(r"[Qq]uantize|^Q(Linear|Gemm|Attention)|Integer|NBits")
_PRODUCTS = frozenset({"Conv", "Gemm", "MatMul"})


class QuantizingOptions(WorkerOptions):
    calibration: Calibration = Calibration()
    """How the ranges for int8 or fp8 are found."""
    float_nodes: dict[NonEmpty, tuple[NonEmpty, ...]] = {}
    """By a case's name or glob, the nodes that are not quantized to int8. A node without a name
    goes by its result's, and an unknown name is an error. For ONNX Runtime only."""
    max_relative_l2: dict[NonEmpty, Annotated[float, Field(gt=0, lt=1)]] = {}
    """By a case's name or glob, the error allowed to each floating-point output, in place of the
    case's tolerance. It bounds only the whole output, and the record says so."""

    @property
    def precision(self) -> str | None:
        """The precision to which the config lowers every model, if it does."""
        raise NotImplementedError

    @property
    def float_precision(self) -> str | None:
        """The precision to which it lowers what is not in 8 bits, if it does."""
        raise NotImplementedError

    @property
    def why_no_float_nodes(self) -> str | None:
        """Why this config cannot leave single nodes in float, if it cannot."""
        raise NotImplementedError

    def paths(self) -> list[tuple[str, ...]]:
        """Return the keys of the settings that are paths relative to the config."""
        return [("calibration", "files")]

    @model_validator(mode="after")
    def _keys_by_case_take_effect(self) -> Self:
        if self.float_nodes and self.why_no_float_nodes:
            raise ValueError(f"'float_nodes' has no effect: {self.why_no_float_nodes}")
        if self.max_relative_l2 and self.precision is None:
            raise ValueError("'max_relative_l2' is for a config that lowers precision")
        return self

    def float_nodes_of(self, case: Case) -> list[str]:
        return sorted(set(chain.from_iterable(_values_for(self.float_nodes, case))))

    def error_bound(self, case: Case) -> float | None:
        return min(_values_for(self.max_relative_l2, case), default=None)

    def case_patterns(self, suites: Collection[str]) -> set[str]:
        return {*self.float_nodes, *self.max_relative_l2}

    def for_case(self, case: Case, folder: Path) -> Self:
        settings = self.model_dump(exclude_unset=True, exclude=set(_BY_CASE))
        if nodes := self.float_nodes_of(case):
            settings["float_nodes"] = {_ANY_CASE: nodes}
        if bound := self.error_bound(case):
            settings["max_relative_l2"] = {_ANY_CASE: bound}
        return self.model_validate(settings)

    def for_piece(self) -> Self:
        whole_model_only: Any = {"calibration": {"files"}, **dict.fromkeys(_BY_CASE, True)}
        return self.model_validate(self.model_dump(exclude_unset=True, exclude=whole_model_only))

    def _keys_to_lower(
        self, eight_bits: str | None, floats: str | None, samples: str | None
    ) -> Json:
        """Return the keys that `lowered` starts from, less any shared one without an effect."""
        keys = self.model_dump(exclude_unset=True)
        if not eight_bits:
            keys.pop("calibration", None)
        elif samples:
            keys["calibration"] = keys.get("calibration", {}) | {"files": samples}
        if eight_bits != "int8":
            keys.pop("float_nodes", None)
        if (eight_bits or floats) != self.precision:
            keys.pop("max_relative_l2", None)
        return keys

    def with_target(self, case: Case, float_nodes: Sequence[str], bound: float) -> Self:
        """Return the settings with these nodes of the case in float, and this error allowed."""
        settings, name = self.model_dump(exclude_unset=True), glob.escape(case.name)
        if float_nodes:
            settings["float_nodes"] = self.float_nodes | {name: float_nodes}
        settings["max_relative_l2"] = self.max_relative_l2 | {name: bound}
        return self.model_validate(settings)

    def with_channel_scales(self) -> Self | None:
        """Return the settings with a scale for each channel of a weight, if that is left open."""
        return None

    def moved(self, old: Path, new: Path) -> Self:
        """Return the settings of a config in the folder `old`, for one in the folder `new`."""
        settings = self.model_dump(exclude_unset=True)
        for *parents, key in self.paths():
            owner = settings
            for parent in parents:
                owner = owner.get(parent) or {}
            if owner.get(key) and not Path(owner[key]).is_absolute():
                owner[key] = os.path.relpath(old / owner[key], new)
        return self.model_validate(settings)


def _values_for(by_pattern: Mapping[str, T], case: Case) -> list[T]:
    values = []
    for pattern, value in by_pattern.items():
        if any(names_path(pattern, path) for path in case.paths):
            values.append(value)
    return values


def accepts(case: Case, precision: str | None, error_bound: float | None = None) -> bool:
    """Tell whether the case has an ONNX form, and it or the config says how close it must be."""
    if case.layer and precision:  # Its row states its type, and it has no samples.
        return bool(case.has_tolerances(precision))
    if case.onnx_calls:
        if precision in CALIBRATED:  # Its samples say nothing of the values between its models.
            return False
        return precision is None or bool(error_bound or case.has_tolerances(precision))
    if case.onnx is None:
        return False
    if precision is None or error_bound or case.precision == QUANTIZED:
        return True
    stated, derives = case.has_tolerances(precision), case.derives_tolerances(precision)
    if stated is not None and not derives:
        return stated
    # With no tolerance to go by, the model decides. If it cannot be read, its test says so.
    with suppress(OSError, BadFileError):
        outline = read_outline(case.folder / case.onnx)
        if derives:  # The simulation of a float model says nothing of one with quantizers.
            return not is_quantized(outline)
        return is_quantized(outline) or _has_work(outline, precision)
    return True


def fit_checks(
    job: Job, invocation: Invocation, options: QuantizingOptions, base: Path
) -> Invocation:
    """Derive the tolerances that a case cannot hold, since they depend on the config.

    They are for a quantized model whose floats are lowered, for 8 bits on the user's samples, and
    for a precision for which the case stores none.
    """
    case, precision, lower = job.case, options.precision, options.float_precision
    if lower and case.precision_under(precision) == QUANTIZED:
        return with_checks_at(lower, (), invocation, job.files)
    if precision and case.derives_tolerances(precision):
        calibrates = precision in CALIBRATED
        samples = calibration_samples(options.calibration, job.files, base) if calibrates else []
        return with_checks_at(precision, samples, invocation, job.files)
    if precision in CALIBRATED and options.calibration.files and case.precision == "f32":
        with suppress(BadFileError):  # Later stages report a bad sample or a bad model.
            samples = calibration_samples(options.calibration, job.files, base)
            return with_checks_at(precision, samples, invocation, job.files)
    return invocation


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


def keeps_own_floats(job: Job, options: QuantizingOptions) -> bool:
    """Tell whether the model is in the config's float precision already, and note it if so.

    Its tolerance assumes that what it keeps in f32, such as its norms, stays so.
    """
    if job.case.precision != options.float_precision:
        return False
    name = f"none: {job.case.precision} already"
    job.steps.append(Step(stage=Stage.QUANTIZE, name=name, seconds=0))
    return True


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
