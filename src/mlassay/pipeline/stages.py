"""One attempt at a test: prepare, compile, run, compare, and check the golden values."""

import json
import math
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from mlassay.backends.faults import StageError, stage_error
from mlassay.backends.interface import Backend, Timing
from mlassay.backends.job import Job, Program
from mlassay.cases.case import FileFinder, Invocation
from mlassay.cases.goldens import TimingRule
from mlassay.cases.onnx_model import in_graph_order
from mlassay.errors import BadFileError, MlassayError, OptionalFileError, UnfitError
from mlassay.metrics import TIME, Figures
from mlassay.numerics.compare import Comparison, Reference, accepts_zeros, compare, with_error_bound
from mlassay.numerics.element_types import Tensor
from mlassay.numerics.images import is_image
from mlassay.pipeline.accuracy import measure_accuracy, with_limits_judged
from mlassay.pipeline.devices import DevicePool
from mlassay.pipeline.goldens import judge_goldens
from mlassay.pipeline.reuse import is_as_thorough, run_steps
from mlassay.pipeline.run_key import run_key
from mlassay.pipeline.verification import (
    UNCHECKED_STATE,
    may_keep_state,
    unreturned_state,
    why_unchecked,
)
from mlassay.process.running import Command, Completed, run_tool
from mlassay.records import (
    NO_REFERENCE,
    AccuracyCheck,
    EarlierRun,
    Extent,
    Failure,
    FailureKind,
    GoldenCheck,
    OutputError,
    Record,
    Stack,
    Stage,
    Step,
)

_RunOutputs = list[Tensor | None]
"""One for each reference of an invocation; None where the output has no reference."""
_SECOND_CALL_SHARE = 0.1
_PASSED_TWICE = "second-calls"
"""The kind of the cache's notes of programs whose second call was right."""


class _Compared(NamedTuple):
    result: Tensor | None
    reference: Reference
    comparison: Comparison


@dataclass
class Attempt:
    """One pass of a case through the stages.

    For a test, `perform` goes through them all, and leaves what happened in `extent`, `failure`
    and `outputs`. Afterwards the attempt still holds the program, so a benchmark can `measure` it.
    `Target.compiled` calls only `compile` and `run`, which raise `StageError` for a failure.
    """

    job: Job
    backend: Backend
    devices: DevicePool
    stack: Stack | None = None
    reusable: Mapping[str, Record] = field(default_factory=dict)
    """Stored results that may stand for its run, by their keys."""
    run_key: str | None = None
    reused_from: EarlierRun | None = None
    extent: Extent = Extent.NOTHING
    unchecked: list[str] = field(default_factory=list)
    second_call_checked: bool = False
    failure: Failure | None = None
    lacks_optional_file: bool = False
    program: Program | None = None
    invocation: Invocation | None = None
    outputs: list[OutputError] = field(default_factory=list)
    wrong_image: tuple[Tensor, Reference] | None = None
    time_ms: float | None = None
    """Of a test that is timed."""
    goldens: list[GoldenCheck] = field(default_factory=list)
    accuracy: list[AccuracyCheck] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._seconds_allowed = self._seconds_per_run = self.job.seconds_left

    @property
    def figures(self) -> Figures:
        if self.program is None:
            return {}
        figures = {**self.program.figures, **{one.metric: one.value for one in self.accuracy}}
        if self.time_ms is not None:
            figures[TIME.name] = self.time_ms
        return figures

    def perform(
        self, *, runs: int, strict: bool, with_goldens: bool = True, second_call: bool = False
    ) -> None:
        """Go through the stages, stopping at the first failure. With no runs, only compile.

        `second_call` asks for a second call in one process, whatever it costs.
        """
        job = self.job
        with self._noting_failure():
            self._prepare(for_run=runs > 0, strict=strict)
            program = self.compile()
            if self.invocation and job.case.timing:
                self._time(program, self._with_weights(self.invocation), job.case.timing)
            elif self.invocation and not self._reuse(program, self.invocation, runs, second_call):
                invocation = self._with_weights(self.invocation)
                # First, so that the files of the test's own call are those that stay.
                self.accuracy = measure_accuracy(job, invocation, self.run)
                self._run_and_compare(invocation, runs, second_call)
            if with_goldens:
                self.goldens, self.failure = judge_goldens(job, self.backend.config, self.figures)
            self.failure = self.failure or job.deferred_failure
        if with_goldens:
            self.failure = with_limits_judged(job.case, self.failure, self.accuracy)

    def compile(self) -> Program:
        self.job.enter(Stage.COMPILE)
        with self.devices.host(self.job):
            self.program = self.backend.compile(self.job)
        self.extent, self._seconds_per_run = Extent.COMPILED, self.job.seconds_left
        return self.program

    def run(self, invocation: Invocation) -> _RunOutputs:
        """Run the program on a leased device. Each run may take all the time the compile left."""
        with self._running(self._seconds_per_run):
            return next(self._calls(invocation, 0))

    def measure(self, seconds: float) -> Timing:
        """Time the program for about `seconds` in one process, which has a whole test's deadline.

        Afterwards `job.steps` holds the steps of that process alone. A failure raises `StageError`.
        """
        job, program, invocation = self.job, self.program, self.invocation
        assert program is not None
        assert invocation is not None
        return self._measure(lambda: [self.backend.measure(job, program, invocation, seconds)])[0]

    def measure_together(self, calls: Sequence[object], seconds: float) -> list[Timing]:
        """Like `measure`, for what `Backend.shared_timing` gave for any of this target's cases."""
        (listed := self.job.folder / "timed.json").write_text(json.dumps(calls))
        measure = partial(self.backend.measure_together, self.job, listed, seconds)
        return self._measure(measure, len(calls) * seconds)

    def time_kernels(self, names: Sequence[str]) -> dict[str, float]:
        """Compile a benchmark of each of these kernels, and return its time in one call."""
        self.job.timed_kernels = names
        program = self.compile()
        with self._timing(self._seconds_allowed):
            return self.backend.time_kernels(self.job, program)

    def _measure(
        self, measure: Callable[[], list[Timing]], more_seconds: float = 0
    ) -> list[Timing]:
        job, allowed = self.job, self._seconds_allowed
        job.steps = []  # A new list, since the test's record keeps the old one.
        try:
            with self._timing(allowed and allowed + more_seconds):
                timings = measure()
        except (MlassayError, OSError) as error:
            raise stage_error(Stage.RUN, FailureKind.MACHINE, str(error)) from error
        finally:
            job.progress.end()
        for timing in timings:
            if not timing.latencies_ms or not all(0 < ms < math.inf for ms in timing.latencies_ms):
                raise job.fail(FailureKind.DIAGNOSTIC, f"{timing.timer} gave no valid time")
        return timings

    def run_script(self, command: Command, seconds: float | None, *, on_device: bool) -> Completed:
        """Run a command under this test's leases. How it ended is for the caller to judge."""
        job = self.job
        with self.devices.host(job), self.devices.lease(job) if on_device else nullcontext():
            leased = replace(command, environment=job.on_device(command.environment))
            with job.progress.doing(job.label, f"trying {Path(command.argv[-1]).name}"):
                return run_tool(leased, seconds)

    @contextmanager
    def alone_on_host(self) -> Iterator[None]:
        """Keep other jobs off the host between calls of `measure` too."""
        self.job.enter(Stage.RUN)
        with self.devices.host(self.job, alone=True):
            yield

    @contextmanager
    def _running(self, seconds: float | None, *, alone: bool = False) -> Iterator[None]:
        self.job.enter(Stage.RUN)
        self.job.seconds_left = seconds
        with self.devices.host(self.job, alone=alone):
            yield

    @contextmanager
    def _timing(self, seconds: float | None) -> Iterator[None]:
        with self._running(seconds, alone=True), self.devices.lease(self.job):
            yield

    def _calls(self, invocation: Invocation, spare_seconds: float) -> Iterator[_RunOutputs]:
        assert self.program is not None
        self.job.device = None
        for results in self.backend.calls(self.job, self.program, invocation, spare_seconds):
            if self.job.device is None and self.devices.has_gpus:
                raise UnfitError("the back end's `calls` used a GPU without `job.lease_gpu()`")
            yield results

    def _prepare(self, *, for_run: bool, strict: bool) -> None:
        job, case = self.job, self.job.case
        with self._timed(Stage.PREPARE):
            if case.problem:
                raise BadFileError(case.problem)
            for name in case.modules or case.onnx_files:
                if (source := job.files.locate(name)).stat().st_size == 0:
                    raise BadFileError(f"{source} is empty")
            if not for_run:
                return
            self.devices.working()  # With none left, there is no point in compiling.
            files = replace(job.files, makes_weights=not self.reusable)
            self.invocation = self._load_invocation(files)
            job.warnings += self.invocation.warnings
            if strict:
                _refuse_weak_checks(self.invocation)

    def _load_invocation(self, files: FileFinder) -> Invocation:
        job, backend = self.job, self.backend
        bound = backend.config.settings.section.error_bound(job.case)
        precision = None
        if backend.precision and not bound:
            precision = job.case.precision_under(backend.precision)
        invocation = job.case.load_invocation(files, backend.invocation_flags, precision)
        if job.case.onnx and not (job.case.modules or job.case.input_specs):  # A plug-in's format.
            with suppress(BadFileError):  # With other names than the model's, it goes by position.
                invocation = in_graph_order(invocation, files)
        if bound is None:
            return backend.fit_checks(job, invocation)
        references = [
            with_error_bound(reference, bound) if reference else None
            for reference in invocation.references
        ]
        return replace(invocation, references=tuple(references))

    def _with_weights(self, invocation: Invocation) -> Invocation:
        """Make the weights that `_prepare` only named, now that the test is known to run."""
        if self.reusable and invocation.weights:
            with self._timed(Stage.PREPARE):
                self.invocation = invocation = self._load_invocation(self.job.files)
        return invocation

    def _reuse(
        self, program: Program, invocation: Invocation, runs: int, second_call: bool
    ) -> bool:
        """Take a stored result with this run's key, if there is one. Its failure is raised."""
        job, seconds = self.job, self._seconds_per_run
        self.run_key = run_key(job, self.backend, self.stack, program, invocation)
        if job.case.row and job.case.row.samples:  # The key covers no samples or float model.
            return False
        kept = self.reusable.get(self.run_key)
        if not (kept and is_as_thorough(kept, runs=runs, second_call=second_call, seconds=seconds)):
            return False
        self.reused_from, self.extent, self.outputs = kept.reused_from, kept.extent, kept.outputs
        self.unchecked, self.second_call_checked = kept.unchecked, kept.second_call_checked
        job.steps += run_steps(kept)
        job.run_flags = kept.run_flags
        if kept.failure:
            job.second_call = kept.failure.second_call
            raise StageError(kept.failure)
        return True

    def _time(self, program: Program, invocation: Invocation, rule: TimingRule) -> None:
        with self._timing(self._seconds_per_run):
            timing = self.backend.time_once(self.job, program, invocation, rule.flags)
        self.time_ms = rule.time_of(timing.latencies_ms)
        self.extent, self.unchecked = Extent.RAN_UNCHECKED, [NO_REFERENCE]

    def _run_and_compare(self, invocation: Invocation, runs: int, second_call: bool) -> None:
        """Compare each run with the references, and each later run with the first as well."""
        precision = self.job.case.precision_under(self.backend.precision)
        stacks = (self.backend.config.settings.backend, *self.backend.built_on)
        unchecked = why_unchecked(invocation, stacks, precision)
        with self._running(self._seconds_per_run):
            calls = self._calls(invocation, self._spare_seconds(invocation, second_call))
            first = next(calls)
            with self._timed(Stage.COMPARE):
                wrong = self._compare(first, invocation)
            if not (wrong or invocation.returns_state):
                unchecked += self._check_second_call(calls, invocation)
        if UNCHECKED_STATE not in unchecked:
            unchecked += unreturned_state(self.job, self.backend, invocation)
        for number in range(2, runs + 1):
            try:
                results = self.run(invocation)
            except (StageError, MlassayError):
                if wrong:  # A later fault, which may be retried, must not hide wrong numbers.
                    break
                raise
            with self._timed(Stage.COMPARE):
                wrong = wrong or self._compare(results, invocation)
                self._compare_with_first(first, results, invocation, number)
        if wrong:
            raise wrong
        self.unchecked = unchecked
        self.extent = Extent.RAN_UNCHECKED if unchecked else Extent.VERIFIED

    def _spare_seconds(self, invocation: Invocation, second_call: bool) -> float:
        """Return the time that a second call may add.

        A cached compile counts until the second call has passed, or a rerun would turn red green.
        """
        if not any(invocation.references):
            return 0.0
        if second_call:
            return math.inf
        steps = [step for step in self.job.steps if step.stage is not Stage.PREPARE]
        if self.job.compile_cache.has(_PASSED_TWICE, self.run_key):
            steps = [step for step in steps if not step.cached]
        return _SECOND_CALL_SHARE * sum(step.seconds for step in steps)

    def _check_second_call(self, calls: Iterator[_RunOutputs], invocation: Invocation) -> list[str]:
        """Compare the second call, if the back end makes one. Return why it settles nothing."""
        job, first_outputs, first_command = self.job, self.outputs, self.job.last_command
        job.enter(Stage.RUN)
        job.second_call, job.seconds_left = True, self._seconds_per_run
        reasons = []
        try:
            for results in calls:
                with self._timed(Stage.COMPARE):
                    if wrong := self._compare(results, invocation):
                        raise wrong
                self.second_call_checked = bool(self.outputs)
                job.compile_cache.entry(_PASSED_TWICE, self.run_key, lambda _folder: None)
        except StageError as error:
            differs = error.failure.kind is FailureKind.WRONG_OUTPUT
            if not (differs and may_keep_state(job, self.backend, invocation)):
                raise
            reasons, self.wrong_image = [UNCHECKED_STATE], None
        job.second_call, job.last_command, self.outputs = False, first_command, first_outputs
        return reasons

    def _compare(self, results: _RunOutputs, invocation: Invocation) -> StageError | None:
        compared = _compare_all(results, invocation.references)
        self.outputs = [_output_error(output) for output in compared]
        self.wrong_image = _wrong_image(compared)
        return self._mismatch(compared)

    def _compare_with_first(
        self, first: _RunOutputs, results: _RunOutputs, invocation: Invocation, number: int
    ) -> None:
        references = [
            None if reference is None or result is None else reference.with_values(result)
            for reference, result in zip(invocation.references, first, strict=True)
        ]
        if varied := self._mismatch(_compare_all(results, references)):
            details = f"run {number} against run 1:\n{varied.failure.details}"
            raise self.job.fail(FailureKind.WRONG_OUTPUT, "results vary from run to run", details)

    def _mismatch(self, compared: list[_Compared]) -> StageError | None:
        wrong = [output for output in compared if not output.comparison.matches]
        if not wrong:
            return None
        lines = [f"{output.reference.name}: {output.comparison.details}" for output in wrong]
        cause = wrong[0].comparison.problem
        return self.job.fail(FailureKind.WRONG_OUTPUT, cause, "\n".join(lines))

    @contextmanager
    def _timed(self, stage: Stage) -> Iterator[None]:
        self.job.enter(stage)
        started = time.monotonic()
        try:
            yield
        finally:
            self.job.steps.append(Step(stage=stage, name=stage, seconds=time.monotonic() - started))

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except StageError as error:
            self.failure = error.failure.model_copy(update={"second_call": self.job.second_call})
        except (MlassayError, OSError, MemoryError) as error:
            self.lacks_optional_file = isinstance(error, OptionalFileError)
            machine = isinstance(error, UnfitError | OSError | MemoryError)
            kind = FailureKind.MACHINE if machine else FailureKind.CASE
            message = str(error) or "the harness ran out of memory"
            self.failure = Failure(stage=self.job.stage, kind=kind, cause=message)
        except Exception as error:
            cause = f"{type(error).__name__} in mlassay or a plug-in: {error}"
            trace = traceback.format_exc()
            self.failure = stage_error(self.job.stage, FailureKind.HARNESS, cause, trace).failure
        finally:
            self.job.progress.end()


def _refuse_weak_checks(invocation: Invocation) -> None:
    for reference in filter(None, invocation.references):
        if accepts_zeros(reference):
            weakness = f"weak check: an all-zero {reference.name} would pass"
            raise BadFileError(f"{weakness}, which --strict-checks refuses")


def _compare_all(results: _RunOutputs, references: Sequence[Reference | None]) -> list[_Compared]:
    compared = []
    for result, reference in zip(results, references, strict=True):
        if reference is not None:
            comparison = Comparison("no result") if result is None else compare(result, reference)
            compared.append(_Compared(result, reference, comparison))
    return compared


def _wrong_image(compared: list[_Compared]) -> tuple[Tensor, Reference] | None:
    for result, reference, comparison in compared:
        if not comparison.matches and result is not None and is_image(result, reference):
            return result, reference
    return None


def _output_error(output: _Compared) -> OutputError:
    _, reference, comparison = output
    return OutputError(
        name=reference.name,
        matches=comparison.matches,
        largest_error=comparison.largest_error,
        relative_l2=comparison.relative_l2,
        share_off=comparison.share_off,
        reference_source=reference.source,
        unchecked=reference.unchecked,
    )
