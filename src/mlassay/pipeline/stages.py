"""One attempt: prepare, compile, run, compare."""

import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import compress

from mlassay.backends.faults import StageError, stage_error
from mlassay.backends.interface import Backend
from mlassay.backends.job import Job, Program
from mlassay.cases.case import Invocation
from mlassay.cases.goldens import TimingRule
from mlassay.errors import BadFileError, MlassayError, OptionalFileError, UnfitError
from mlassay.metrics import TIME, Figures
from mlassay.numerics.compare import Comparison, Reference, accepts_zeros, compare, with_error_bound
from mlassay.numerics.element_types import Tensor
from mlassay.numerics.images import is_image
from mlassay.pipeline import goldens
from mlassay.pipeline.devices import DevicePool
from mlassay.records import Extent, Failure, FailureKind, GoldenCheck, OutputError, Stage, Step

Outputs = list[Tensor | None]


@dataclass
class Attempt:
    job: Job
    backend: Backend
    devices: DevicePool
    extent: Extent = Extent.NOTHING
    failure: Failure | None = None
    lacks_optional_file: bool = False
    program: Program | None = None
    invocation: Invocation | None = None
    outputs: list[OutputError] = field(default_factory=list)
    wrong_image: tuple[Tensor, Reference] | None = None
    time_ms: float | None = None
    """Of a test that is timed."""
    goldens: list[GoldenCheck] = field(default_factory=list)
    _seconds_per_run: float | None = None

    @property
    def figures(self) -> Figures:
        timed = {} if self.time_ms is None else {TIME.name: self.time_ms}
        return {**self.program.figures, **timed} if self.program else {}

    def perform(self, *, runs: int, strict: bool, judge_goldens: bool = True) -> None:
        """Go through the stages, stopping at the first failure. With no runs, only compile."""
        with self._noting_failure():
            self._prepare(for_run=runs > 0, strict=strict)
            program = self.compile()
            if self.invocation and (rule := self.job.case.timing):
                self._time(program, self.invocation, rule)
                self.extent = Extent.RAN_UNCHECKED
            elif self.invocation:
                self._run_and_compare(self.invocation, runs)
                self.extent = Extent.VERIFIED if self.outputs else Extent.RAN_UNCHECKED
            if judge_goldens:
                self.goldens, self.failure = goldens.judge(
                    self.job, self.backend.config, self.figures
                )
            self.failure = self.failure or self.job.deferred_failure

    def compile(self) -> Program:
        self.job.enter(Stage.COMPILE)
        with self.devices.host(self.job):
            self.program = self.backend.compile(self.job)
        self.extent, self._seconds_per_run = Extent.COMPILED, self.job.seconds_left
        return self.program

    def run(self, invocation: Invocation) -> Outputs:
        """Run the program on a leased device. Each run may take all the time the compile left."""
        assert self.program is not None
        self.job.enter(Stage.RUN)
        self.job.seconds_left = self._seconds_per_run
        with self.devices.host(self.job), self.devices.lease(self.job):
            return self.backend.run(self.job, self.program, invocation)

    def _prepare(self, *, for_run: bool, strict: bool) -> None:
        job, case = self.job, self.job.case
        with self._timed(Stage.PREPARE):
            if case.problem:
                raise BadFileError(case.problem)
            for name in case.modules or [str(case.onnx)]:
                if (source := job.files.locate(name)).stat().st_size == 0:
                    raise BadFileError(f"{source} is empty")
            if not for_run:
                return
            self.devices.working()  # With none left, there is no point in compiling.
            self.invocation = self._load_invocation()
            job.warnings += self.invocation.warnings
            for reference in filter(None, self.invocation.references):
                if accepts_zeros(reference):
                    weakness = f"weak check: an all-zero {reference.name} would pass"
                    if strict:
                        raise BadFileError(f"{weakness}, which --strict-checks refuses")
                    job.warnings.append(weakness)

    def _time(self, program: Program, invocation: Invocation, rule: TimingRule) -> None:
        job = self.job
        job.enter(Stage.RUN)
        with self.devices.host(job, alone=True), self.devices.lease(job):
            timing = self.backend.time_once(job, program, invocation, rule.flags)
        self.time_ms = rule.time_of(timing.latencies_ms)

    def _load_invocation(self) -> Invocation:
        job, backend = self.job, self.backend
        bound = backend.config.settings.section.error_bound(job.case)
        precision = None if bound else backend.precision
        invocation = job.case.load_invocation(job.files, backend.invocation_flags, precision)
        if bound is None:
            return invocation
        references = [check and with_error_bound(check, bound) for check in invocation.references]
        return replace(invocation, references=tuple(references))

    def _run_and_compare(self, invocation: Invocation, runs: int) -> None:
        first: Outputs = []
        wrong: list[StageError] = []
        for number in range(1, runs + 1):
            try:
                results = self.run(invocation)
            except (StageError, MlassayError):
                if wrong:  # A later fault, which may be retried, must not hide wrong numbers.
                    break
                raise
            first = first or results
            with self._timed(Stage.COMPARE):
                verdicts = _compare_all(results, invocation.references)
                if not wrong:
                    self.outputs = [_output_error(*verdict) for verdict in verdicts]
                    wrong += self._mismatch(verdicts)
                    self.wrong_image = _wrong_image(results, invocation, verdicts)
                if number > 1:
                    self._check_repeats(first, results, invocation, number)
        if wrong:
            raise wrong[0]

    def _check_repeats(
        self, first: Outputs, results: Outputs, invocation: Invocation, number: int
    ) -> None:
        references = [
            None if reference is None or result is None else reference.with_values(result)
            for reference, result in zip(invocation.references, first, strict=True)
        ]
        for varied in self._mismatch(_compare_all(results, tuple(references))):
            details = f"run {number} against run 1:\n{varied.failure.details}"
            raise self.job.fail(FailureKind.WRONG_OUTPUT, "results vary from run to run", details)

    def _mismatch(self, verdicts: list[tuple[Reference, Comparison]]) -> list[StageError]:
        wrong = [(reference, verdict) for reference, verdict in verdicts if not verdict.matches]
        if not wrong:
            return []
        details = "\n".join(f"{reference.name}: {verdict.details}" for reference, verdict in wrong)
        return [self.job.fail(FailureKind.WRONG_OUTPUT, wrong[0][1].problem, details)]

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
            self.failure = error.failure
        except (MlassayError, OSError, MemoryError) as error:
            self.lacks_optional_file = isinstance(error, OptionalFileError)
            machine = isinstance(error, UnfitError | OSError | MemoryError)
            kind = FailureKind.MACHINE if machine else FailureKind.CASE
            message = str(error) or "the harness ran out of memory"
            self.failure = Failure(stage=self.job.stage, kind=kind, cause=message)
        except Exception as error:
            cause, trace = f"{type(error).__name__} in mlassay: {error}", traceback.format_exc()
            self.failure = stage_error(self.job.stage, FailureKind.HARNESS, cause, trace).failure
        finally:
            self.job.progress.end()


def _compare_all(
    results: Outputs, references: tuple[Reference | None, ...]
) -> list[tuple[Reference, Comparison]]:
    return [
        (reference, Comparison("no result") if result is None else compare(result, reference))
        for result, reference in zip(results, references, strict=True)
        if reference is not None
    ]


def _wrong_image(
    results: Outputs, invocation: Invocation, verdicts: list[tuple[Reference, Comparison]]
) -> tuple[Tensor, Reference] | None:
    checked = compress(results, invocation.references)
    for result, (reference, verdict) in zip(checked, verdicts, strict=True):
        if not verdict.matches and result is not None and is_image(result, reference):
            return result, reference
    return None


def _output_error(reference: Reference, verdict: Comparison) -> OutputError:
    return OutputError(
        name=reference.name,
        matches=verdict.matches,
        largest_error=verdict.largest_error,
        relative_l2=verdict.relative_l2,
        share_off=verdict.share_off,
        reference_source=reference.source,
        unchecked=reference.unchecked,
    )
