"""One config, ready to test cases: its probe, its retries and its records."""

import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property

from mlassay.backends.faults import StageError
from mlassay.backends.interface import create_backend
from mlassay.backends.job import Job
from mlassay.cases.case import Case, FileFinder
from mlassay.cases.suite import Suite
from mlassay.config.configs import Config
from mlassay.config.lists import Listing, ListName
from mlassay.config.row_settings import for_row
from mlassay.errors import BadFileError, MlassayError, NoDeviceError, UnfitError
from mlassay.machine.facts import stack_variables, this_runner
from mlassay.machine.gpus import Gpu, usable_gpus
from mlassay.machine.residents import Residents
from mlassay.numerics.images import save_images
from mlassay.pipeline.devices import DevicePool
from mlassay.pipeline.next_step import triage_command
from mlassay.pipeline.outcomes import (
    Decision,
    Observation,
    decide,
    in_force,
    list_for,
    listed_reason,
    may_retry,
)
from mlassay.pipeline.stages import Attempt
from mlassay.pipeline.workspace import Workspace
from mlassay.records import Failure, FailureKind, Outcome, Record, SkipKind, Stack, Stage
from mlassay.storage.cache import Cache
from mlassay.storage.files import portable, require_utf8

NOT_REPEATED = "only in the resident runtime"
_PROBE_SECONDS = 300.0


class Target:
    """A config with its back end and devices, in one process of a run.

    `probe` comes first: it tries the config on a trivial model, and sets `stack`. A worker is
    handed the `stack` that its controller found. After that, `test` turns each case into exactly
    one record, and `compiled` serves those who want a case's outputs and no verdict.
    """

    def __init__(self, config: Config, workspace: Workspace, stack: Stack | None = None) -> None:
        require_utf8(config.path)
        self.config, self.workspace, self.stack = config, workspace, stack
        self.backend = create_backend(config, workspace.options.toolchains)
        self.unfit: str | None = None
        """Why no test can be tried, where that was found too late to stop the run."""
        self.probed_cases: Sequence[Case] = ()
        """Those of the first probe, even if another process made it. Flags may name files beside
        them, which a probe after a failure must find too."""
        self._options = workspace.options
        self._for_rows: dict[str, Target] = {}

    def probe(self, cases: Sequence[Case] = (), *, run: bool | None = None) -> Stack:
        """Try the flags and the device once, so that their faults never reach a list."""
        self.probed_cases = cases
        run = self.needs_device(cases) if run is None else run
        try:
            self.stack = self._probe_backend(run=run)
        except NoDeviceError as error:
            if not run or not self._compiles_without_device():
                raise UnfitError(f"{self.config.path}: {error}") from error
            remedy = "To compile only, add --skip-all-runs."
            raise NoDeviceError(f"{self.config.path}: {error}\n{remedy}") from error
        except UnfitError as error:
            raise UnfitError(f"{self.config.path}: {error}") from error
        return self.stack

    def needs_device(self, cases: Sequence[Case]) -> bool:
        only_compiles = bool(cases) and all(case.compile_only for case in cases)
        return not (self._options.skip_all_runs or only_compiles)

    @cached_property
    def devices(self) -> DevicePool:
        is_needed = self.backend.compiles_on_gpu or not self._options.skip_all_runs
        uri = self.backend.gpu if is_needed else None
        gpus = usable_gpus(uri, self.config.settings.environment) if uri else []
        return DevicePool(gpus, self.workspace.folder, lambda gpu: self._probe_backend(held=gpu))

    def takes(self, case: Case) -> bool:
        """Tell whether the config suits the case. If not, `test` gives a skip that says why."""
        return bool(
            case.problem or case.skip or self._lacks_settings_of(case)
        ) or self.backend.accepts(case)

    def test(self, case: Case) -> Record:
        return self.test_with_attempt(case)[0]

    def test_with_attempt(
        self, case: Case, *, second_call: bool = False
    ) -> tuple[Record, Attempt | None]:
        """Also return the last attempt, which holds the program for those who go on to use it.

        `second_call` has a second call in one process checked, whatever it costs.
        """
        record, options = self.blank_record(case), self._options
        if self.unfit:
            record.outcome = Outcome.ERROR
            record.failure = Failure(
                stage=Stage.PREPARE, kind=FailureKind.MACHINE, cause=self.unfit
            )
            return record, None

        if case.is_lone_module and options.skip_all_runs and self.backend.accepts(case):
            case = replace(case, skip=None)  # It has no inputs, which compiling does not need.
        listings = in_force(self.config.listings_for(case), self.stack)
        by_list = {listing.list_name: listing for listing in listings}
        if ListName.SKIP_COMPILE not in by_list:
            case = case.prepared(FileFinder(case, self.workspace.cache), self.seconds_allowed(case))
            if self._lacks_settings_of(case) and not (case.problem or case.skip):
                try:
                    target, case = self._for_row(case)
                except UnfitError as error:
                    record.skip_kind, record.reason = SkipKind.UNSUITED, str(error)
                    return record, None
                except BadFileError as error:
                    case = replace(case, problem=str(error))
                else:
                    return target.test_with_attempt(case, second_call=second_call)
        if skip := self._why_skipped(case, by_list.get(ListName.SKIP_COMPILE)):
            record.skip_kind, record.reason = skip
            return record, None

        skip_run = by_list.get(ListName.SKIP_RUN)
        record.run_requested = self.needs_device([case]) and not skip_run
        expected = [] if options.ignore_xfails else listings
        # An entry may be about the second call, so only that call can disprove it.
        second_call |= options.repeat > 1 or ListName.RUN_FAILURES in by_list
        attempt, decision = self._attempt_with_retries(record, case, expected, second_call)
        if attempt.failure and attempt.lacks_optional_file and options.skip_missing_files:
            record.skip_kind, record.reason = SkipKind.MISSING_FILE, attempt.failure.cause
            return record, None

        if reason := _why_no_verdict(case, attempt.failure):
            record.skip_kind, record.reason = SkipKind.CASE, reason
            attempt.job.discard_folder()
            return record, attempt

        _fill(record, attempt, decision)
        if skip_run and not record.reason and not record.failure:
            record.reason = listed_reason(skip_run)
        if record.outcome.green:
            attempt.job.discard_folder()
        else:
            self._add_triage_aids(record, attempt)
            is_wrong = record.failure and record.failure.kind is FailureKind.WRONG_OUTPUT
            if is_wrong and attempt.job.device:
                self.devices.probe_again(attempt.job.device)
        return record, attempt

    @contextmanager
    def compiled(self, case: Case) -> Iterator[Attempt]:
        """Compile the case for a caller that wants its outputs, and no verdict.

            with target.compiled(case) as attempt:
                outputs = attempt.run(invocation)

        The cache, the leases and the deadline are those of a test. No list applies, and nothing is
        compared. A failed compile or run raises `StageError`.
        """
        with self.job(case) as job:
            attempt = Attempt(job, self.backend, self.devices)
            try:
                attempt.compile()
                yield attempt
            except StageError as error:
                if error.failure.kind is not FailureKind.CRASH:
                    raise
                raise StageError(self._confirm_crash(error.failure)) from error

    @contextmanager
    def job(self, case: Case) -> Iterator[Job]:
        """Yield a job with a test's deadline, and remove its scratch files afterwards."""
        job = self._new_job(f"{case.name} [{self.config.name}]", case)
        job.enter(Stage.PREPARE)
        try:
            yield job
        finally:
            job.progress.end()
            job.discard_folder()

    def seconds_allowed(self, case: Case) -> float | None:
        return self._options.seconds_allowed(case.suite, on_gpu=self.backend.gpu is not None)

    def blank_record(self, case: Case) -> Record:
        return Record(
            case=case.name,
            variant=case.variant,
            case_folder=str(case.place),
            suite=case.suite_name,
            layer=case.layer,
            precision=case.row.precision if case.row else "",
            config=self.config.name,
            config_file=portable(self.config.path),
            own_config=self.config.own is not None,
            started=datetime.now(UTC),
            outcome=Outcome.SKIPPED,
            environment=self.config.settings.environment,
            inherited_environment=stack_variables(),
            repeat=self._options.repeat,
            stack=self.stack,
            runner=this_runner(),
        )

    def _lacks_settings_of(self, case: Case) -> bool:
        return case.row is not None and not self.config.has_row_settings

    def _for_row(self, case: Case) -> tuple["Target", Case]:
        """Return a twin with the row's settings, probed so that a bad flag never reaches a list.

        A row without a tolerance for its precision runs unchecked, and so still gets a rate.
        """
        config = for_row(self.config, case)
        key = config.settings.model_dump_json()
        if key not in self._for_rows:
            self._for_rows[key] = twin = Target(config, self.workspace, self.stack)
            twin.probed_cases = self.probed_cases
            try:
                if config.settings.section != self.config.settings.section:
                    twin.probe([case])
            except (MlassayError, OSError) as error:
                twin.unfit = f"with this row's precision and flags, {error}"
        twin = self._for_rows[key]
        return twin, case if twin.takes(case) else case.without_references()

    def _new_job(self, label: str, case: Case) -> Job:
        job = self.workspace.new_job(label, case, self.seconds_allowed(case))
        job.lease_gpu = lambda: self.devices.lease(job)
        return job

    def _why_skipped(self, case: Case, listing: Listing | None) -> tuple[SkipKind, str] | None:
        if listing:
            return SkipKind.LISTED, listed_reason(listing)
        if case.skip:
            return SkipKind.CASE, case.skip
        if self.takes(case):
            return None
        # The reasons name no case, so that a summary can group them.
        backend, precision = self.config.settings.backend, self.backend.precision
        if not precision or not case.onnx_files:
            return SkipKind.UNSUITED, f"the case has no form that {backend} reads"
        if case.has_tolerances(precision) is None:
            return SkipKind.UNSUITED, f"the case has nothing to lower to {precision}"
        reason = f"the case has no tolerance for {precision}"
        if precision == "int8":
            reason += "; 'mlassay sensitivity CASE' measures its error, and needs none"
        return SkipKind.UNSUITED, reason

    def _attempt_with_retries(
        self, record: Record, case: Case, listings: list[Listing], second_call: bool
    ) -> tuple[Attempt, Decision]:
        options, earlier = self._options, record.retried_failures

        def judge(attempt: Attempt) -> Decision:
            seen = Observation(attempt.extent, attempt.failure, case.variant, bool(earlier))
            return decide(seen, listings)

        may_vary = any(listing.entry.intermittent for listing in listings)
        while True:
            reusable = {} if may_vary or earlier else self.workspace.reusable
            attempt = self._attempt(record, case, self.workspace.residents, second_call, reusable)
            failures = [attempt.failure]
            if not judge(attempt).outcome.green and _needs_fresh_process(attempt):
                fresh = self._attempt(record, case, None, second_call, {})
                failures.append(fresh.failure)
                attempt = _choose_attempt(attempt, fresh)
            decision = judge(attempt)
            if attempt.failure is None or decision.outcome.green:
                return attempt, decision
            retryable = all(may_retry(failure) for failure in failures if failure)
            if not retryable or len(earlier) >= options.retries:
                return attempt, decision
            earlier.append(attempt.failure)
            attempt.job.discard_folder()
            time.sleep(options.retry_delay)

    def _attempt(
        self,
        record: Record,
        case: Case,
        residents: Residents | None,
        second_call: bool,
        reusable: Mapping[str, Record],
    ) -> Attempt:
        options = self._options
        job = self._new_job(record.label, case)
        job.residents = residents
        attempt = Attempt(job, self.backend, self.devices, self.stack, reusable)
        attempt.perform(
            runs=options.repeat if record.run_requested else 0,
            strict=options.is_strict(case.suite),
            with_goldens=not options.ignore_goldens,
            second_call=second_call,
        )
        if attempt.failure and attempt.failure.kind is FailureKind.CRASH:
            attempt.failure = self._confirm_crash(attempt.failure)
        return attempt

    def _add_triage_aids(self, record: Record, attempt: Attempt) -> None:
        """Give a red record the command to run next, and pictures of a wrong image."""
        job, options = attempt.job, self._options
        if record.failure:
            record.triage_command = triage_command(
                record.failure, job.case, self.config, self.backend, options
            )
        if attempt.wrong_image:
            name = re.sub(r"[^\w.-]+", "-", f"{record.name}-{record.config}")
            folder = options.images_dir / name if options.images_dir else job.folder
            try:
                record.images = list(map(portable, save_images(*attempt.wrong_image, folder)))
            except (OSError, ImportError) as error:
                record.warnings.append(f"the images were not saved: {error}")

    def _probe_backend(
        self, *, run: bool = True, held: Gpu | None = None, compile_cache: Cache | None = None
    ) -> Stack:
        """`held` is a device whose lease the caller has already."""
        folder = self.config.path.parent
        stand_in = Case(Suite(folder), folder, self.config.path)
        job = self.workspace.new_job(self.config.name, stand_in, _PROBE_SECONDS)
        job.device, job.compile_cache = held, compile_cache or job.compile_cache
        needs_gpu = run or self.backend.compiles_on_gpu
        job.enter(Stage.PREPARE)
        with ExitStack() as stack:
            stack.callback(job.discard_folder)
            stack.callback(job.progress.end)
            if held is None:
                stack.enter_context(self.devices.host(job))
                if needs_gpu:
                    stack.enter_context(self.devices.lease(job))
            try:
                return self.backend.probe(job, self.probed_cases, run=run)
            except StageError as error:
                failure = error.failure
                raise UnfitError(
                    f"a trivial model fails at the {failure.stage} stage: {failure.cause}\n"
                    f"{failure.details}\n{failure.command}"
                ) from error

    def _confirm_crash(self, failure: Failure) -> Failure:
        """A crash gives no reason. It is the stack's only if a trivial model still works."""
        unshared = Cache(self.workspace.folder / f"recheck-{os.getpid()}")
        try:
            self._probe_backend(run=failure.stage is Stage.RUN, compile_cache=unshared)
        except (MlassayError, OSError) as error:
            update = {
                "kind": FailureKind.MACHINE,
                "cause": "the machine is no longer fit: a trivial model fails too",
                "details": f"{failure.cause}\n{failure.details}\n\n{error}",
            }
            return failure.model_copy(update=update)
        finally:
            shutil.rmtree(unshared.root / "compiled", ignore_errors=True)
        return failure

    def _compiles_without_device(self) -> bool:
        try:
            self._probe_backend(run=False)
        except UnfitError:
            return False
        return True


def _why_no_verdict(case: Case, failure: Failure | None) -> str:
    """With one witness, its values or the inputs themselves may be what is wrong."""
    if not (case.lone_witness and failure and list_for(failure)) or failure.second_call:
        return ""
    if failure.stage not in (Stage.RUN, Stage.COMPARE):
        return ""
    return (
        f"the stack differs from a reference that only '{case.lone_witness}' gave, "
        f"so either may be wrong: {failure.cause}"
    )


def _needs_fresh_process(attempt: Attempt) -> bool:
    """A red result from a resident runtime is repeated, as the record's command would repeat it.

    A test that has killed one device is not given another.
    """
    job = attempt.job
    return job.resident is not None and not attempt.devices.is_lost(job.device)


def _choose_attempt(in_resident: Attempt, fresh: Attempt) -> Attempt:
    """Return the fresh process's attempt, unless it would hide a failure in the resident."""
    failure = in_resident.failure
    if failure is None or (fresh.failure and fresh.failure.kind is failure.kind):
        in_resident.job.discard_folder()
        return fresh
    fresh.job.discard_folder()
    assert in_resident.job.resident is not None
    in_resident.job.resident.replace()  # An earlier test may have damaged it.
    instead = f"ended otherwise: {fresh.failure.cause}" if fresh.failure else "passed"
    note = (
        f"This did not repeat: in a fresh process, the command below {instead}. The fault is "
        "intermittent, or it needs a device that has run other tests."
    )
    cause, details = f"{failure.cause} ({NOT_REPEATED})", f"{note}\n{failure.details}"
    in_resident.failure = failure.model_copy(update={"cause": cause, "details": details})
    in_resident.run_key = None
    return in_resident


def _fill(record: Record, attempt: Attempt, decision: Decision) -> None:
    job = attempt.job
    record.outcome, record.reason = decision.outcome, decision.reason
    record.intermittent = decision.intermittent
    record.extent, record.failure, record.outputs = attempt.extent, attempt.failure, attempt.outputs
    record.steps, record.warnings = job.steps, list(dict.fromkeys(job.warnings))
    record.compile_flags, record.run_flags = job.compile_flags, job.run_flags
    record.goldens, record.unchecked = attempt.goldens, attempt.unchecked
    record.accuracy = attempt.accuracy
    record.second_call_checked = attempt.second_call_checked
    record.run_key, record.reused_from = attempt.run_key, attempt.reused_from
    record.leased_device = job.device.name if job.device else None
    if program := attempt.program:
        record.binary_sha256 = program.sha256
        record.kernels = list(program.kernels)
        record.set_figures({**attempt.figures, **job.compile_cost})
