"""Grouping a run's red tests by cause, and running each search that applies, within a budget."""

import math
import os
import shlex
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import partial
from importlib.metadata import distribution
from pathlib import Path

from packaging.version import Version

from mlassay.backends.interface import Toolchains, backend_of, create_backend
from mlassay.cases.case import Case
from mlassay.config.configs import Config, load_configs, own_config_of
from mlassay.config.row_settings import for_row
from mlassay.errors import BadFileError, MlassayError, NoDeviceError
from mlassay.machine.facts import bundle_root
from mlassay.pipeline.next_step import (
    command_for,
    form_compiled,
    has_layers,
    name_of,
    name_of_config,
)
from mlassay.pipeline.options import RunOptions
from mlassay.pipeline.outcomes import list_for
from mlassay.process.progress import Progress
from mlassay.records import Extent, FailureKind, Outcome, Record, Stage
from mlassay.storage.cache import Cache
from mlassay.storage.redaction import without_secrets
from mlassay.text import wording
from mlassay.triage.case_names import find_case
from mlassay.triage.flags import DecidingFlags, bisect_flags
from mlassay.triage.layers.pieces import ReferenceChoice
from mlassay.triage.layers.search import FailingPiece, bisect_layers
from mlassay.triage.measures import Measure
from mlassay.triage.releases import (
    Boundary,
    BuildTester,
    Candidate,
    bisect_releases,
    install_release,
    published_releases,
)
from mlassay.triage.repro import Reproduction, write_reproducer
from mlassay.triage.settings import differing_keys, settings_of, with_settings
from mlassay.triage.trials import NothingFoundError, Trials, failure_to_explain

PIECE_FOLDER, REPRODUCER_FOLDER = "piece", "repro"
_WITHOUT_DIAGNOSTIC = (
    FailureKind.WRONG_OUTPUT,
    FailureKind.CRASH,
    FailureKind.MEMORY_FAULT,
    FailureKind.TIMEOUT,
)


@dataclass(frozen=True)
class Cause:
    title: str
    records: list[Record]
    """The smallest first."""

    @property
    def is_compiler_failure(self) -> bool:
        failure = self.records[0].failure
        return failure is not None and list_for(failure) is not None


def group_by_cause(records: Sequence[Record]) -> list[Cause]:
    """Return the largest group first. A diagnostic is one cause wherever it comes up.

    Wrong numbers, crashes and hangs have no diagnostic, so they are grouped for each config.
    """
    causes = []
    for headline, alike in wording.by_cause(records):
        groups = defaultdict(list)
        for record in alike:
            if record.failure and record.failure.kind in _WITHOUT_DIAGNOSTIC:
                groups[f"{headline}, under {record.config}"].append(record)
            else:
                groups[headline].append(record)
        causes += [Cause(title, sorted(group, key=_size)) for title, group in groups.items()]
    return sorted(causes, key=lambda cause: -len(cause.records))


def _size(record: Record) -> tuple[int, float]:
    """A failed compile has no dispatches, so its time stands for its size."""
    return record.dispatch_count or 0, sum(step.seconds for step in record.steps)


def passes_of(failing: Record, records: Sequence[Record]) -> list[Record]:
    """Return the case's tests under the stack's other configs that got past the failed stage."""

    def got_past(record: Record) -> bool:
        if _failed_to_compile(failing):
            return record.extent is not Extent.NOTHING
        # Meeting the same check tells the configs apart, even if it does not verify.
        return bool(record.outputs) and record.failure is None

    return [
        record
        for record in records
        if record.name == failing.name
        and (record.config, record.config_file) != (failing.config, failing.config_file)
        and _backend(record) == _backend(failing)
        and got_past(record)
    ]


def _failed_to_compile(record: Record) -> bool:
    return record.failure is not None and record.failure.stage in (Stage.QUANTIZE, Stage.COMPILE)


def _backend(record: Record) -> str | None:
    return record.stack.backend if record.stack else None


def _case_of(record: Record, options: RunOptions) -> Case:
    """A bundled case is also found if the run was in another checkout."""
    folder, cache = Path(record.case_folder), Cache(options.cache_dir)
    is_bundled = bool(record.suite) and (bundle_root() / "suites" / str(record.suite)).is_dir()
    if is_bundled and (not folder.is_dir() or folder.is_relative_to(cache.root)):
        return find_case(record.name, cache)
    if not folder.exists():
        raise BadFileError(f"{folder} is not on this machine")
    return find_case(str(folder / record.variant), cache, options.directories)


def _config_of(record: Record, case: Case) -> Config:
    """Return the config with what the test inherited from its shell, where this one differs."""
    config = own_config_of(case) if record.own_config else None
    if config is None:
        here = Path(record.config_file).is_file()
        (config,) = load_configs([record.config_file if here else record.config])
    config = for_row(config, case)
    inherited = without_secrets(record.inherited_environment)
    lacking = {name: value for name, value in inherited.items() if os.environ.get(name) != value}
    if not lacking:
        return config
    environment = lacking | config.settings.environment
    return replace(config, settings=config.settings.model_copy(update={"environment": environment}))


class OutOfTime(BaseException):
    """Like an interrupt, it must pass the handlers that turn an error into a test's failure."""


class Search(StrEnum):
    LAYERS = "layers"
    REPRO = "repro"
    FLAGS = "flags"
    RELEASES = "releases"


SEARCH_TITLES = {
    Search.LAYERS: "Where",
    Search.REPRO: "Reproducer",
    Search.FLAGS: "Flags",
    Search.RELEASES: "Release",
}


@dataclass(frozen=True)
class Unfinished:
    """The search ran out of time."""

    command: str | None
    """Goes on from where it stopped."""


SearchResult = FailingPiece | Reproduction | DecidingFlags | Boundary | Unfinished | Exception
"""An exception says why the search has no answer."""


@dataclass
class ExplainedCause:
    cause: Cause
    folder: Path
    results: dict[Search, SearchResult] = field(default_factory=dict)
    case_error: MlassayError | None = None
    """Why the test's case or config could not be loaded, so that no search ran."""


@dataclass(frozen=True)
class TriageRun:
    """What the searches for all causes share."""

    options: RunOptions
    records: Sequence[Record]
    """Of the whole run, among which to look for a config that passed."""
    earlier_releases: int
    say: Callable[[str], None]
    progress: Progress
    render_bug_report: Callable[[Reproduction], str]


def explain(cause: Cause, folder: Path, seconds: float, context: TriageRun) -> ExplainedCause:
    """Look into the cause's smallest test. Its piece and its reproducer go to `folder`."""
    if not cause.is_compiler_failure:
        return ExplainedCause(cause, folder)
    try:
        searches = _Searches(cause.records[0], folder, time.monotonic() + seconds, context)
    except MlassayError as error:
        return ExplainedCause(cause, folder, case_error=error)
    return ExplainedCause(cause, folder, searches.run_all())


class _Searches:
    """The searches for one failing test, which share a deadline.

    Once the layer search has cut out a piece, the case and the configs are those of the piece, and
    the other searches work on that.
    """

    def __init__(self, record: Record, folder: Path, deadline: float, context: TriageRun) -> None:
        self._folder, self._deadline, self._context = folder, deadline, context
        self._options = _options_of(record, context.options)
        self._case = _case_of(record, self._options)
        self._config = _config_of(record, self._case)
        self._passing = self._nearest_passing(record)
        self._failed_to_compile = _failed_to_compile(record)
        self._results: dict[Search, SearchResult] = {}

    def run_all(self) -> dict[Search, SearchResult]:
        """Each search may take a share of the time that is left, so the most useful go first."""
        if has_layers(self._case, create_backend(self._config, self._options.toolchains)):
            self._run(Search.LAYERS, self._layers, share=0.7)
        self._run(Search.REPRO, self._reproducer, share=1)
        if self._passing:
            self._run(Search.FLAGS, self._flags, share=0.6)
        if self._context.earlier_releases and backend_of(self._config).release_packages:
            self._run(Search.RELEASES, self._releases, share=1)
        return self._results

    def _run(self, search: Search, find: Callable[[Trials], SearchResult], share: float) -> None:
        context = self._context
        context.say(f"\n{SEARCH_TITLES[search]}:")
        trials = Trials(self._case, self._options, search, context.say, context.progress)
        try:
            with _time_limit(share * (self._deadline - time.monotonic())):
                self._results[search] = find(trials)
        except OutOfTime:
            self._results[search] = Unfinished(self._command(search))
            return  # The journal stays, for that command.
        except (NothingFoundError, MlassayError, OSError) as error:
            self._results[search] = error
        finally:
            trials.workspace.close(keep=False)
        trials.journal.discard()

    def _command(self, search: Search) -> str | None:
        """Spell the command that goes on from where the search stopped."""
        verb = {Search.LAYERS: "bisect layers", Search.REPRO: "repro"}.get(search)
        if verb is None:
            return None
        command = command_for(verb, name_of(self._case), self._config, self._options)
        if search is Search.LAYERS and (trusted := self._reference.config):
            command += f" --reference-config {shlex.quote(name_of_config(trusted))}"
        return command

    @property
    def _reference(self) -> ReferenceChoice:
        """ONNX Runtime is the better reference for ONNX, since its rounding can be simulated."""
        is_mlir = form_compiled(self._case, create_backend(self._config, Toolchains())) == "MLIR"
        return ReferenceChoice(config=self._passing if is_mlir else None)

    def _layers(self, trials: Trials) -> FailingPiece:
        folder = self._folder / PIECE_FOLDER
        try:
            found = bisect_layers(trials, self._config, self._reference, folder)
        except NoDeviceError:  # The config that passed ran on another machine.
            found = bisect_layers(trials, self._config, ReferenceChoice(), folder)
        if self._passing:
            general = settings_of(self._passing, self._case, for_piece=True)
            self._passing = with_settings(self._passing, general)
        self._case, self._config = found.piece, found.config
        return found

    def _reproducer(self, trials: Trials) -> Reproduction:
        folder = self._folder / REPRODUCER_FOLDER
        return write_reproducer(trials, self._config, folder, self._context.render_bug_report)

    def _flags(self, trials: Trials) -> DecidingFlags:
        assert self._passing is not None
        if self._failed_to_compile:  # The other config need only have compiled.
            trials.compile_only()
        return bisect_flags(trials, [self._passing, self._config])

    def _releases(self, trials: Trials) -> Boundary:
        """Search back from the build that fails: an older release may have another fault."""
        failure_to_explain(trials.test(trials.first_target(self._config)))
        backend = backend_of(self._config)
        packages, cache = backend.release_packages, trials.workspace.cache
        installed = distribution(packages[0])
        option = backend.build_option
        local = trials.options.toolchains.value_of(option) if option else None
        ours = Version(installed.version)  # A local build is taken to be newer than that.
        earlier = [x for x in published_releases(packages) if x < ours or (local and x == ours)]
        candidates = [
            Candidate(str(version), partial(install_release, packages, version, cache))
            for version in earlier[-self._context.earlier_releases :]
        ]
        tested = Path(local or str(installed.locate_file("")))  # pip's folder serves as a build.
        candidates.append(Candidate(str(local or installed.version), tested.absolute))
        return bisect_releases(BuildTester(trials, self._config, Measure()), candidates[::-1])

    def _nearest_passing(self, failing: Record) -> Config | None:
        """The fewer the differences, the shorter the search, and the likelier the same device."""
        own, configs = settings_of(self._config, self._case), []
        for record in passes_of(failing, self._context.records):
            with suppress(MlassayError):
                configs.append(_config_of(record, self._case))

        def differences(config: Config) -> int:
            return len(differing_keys(own, settings_of(config, self._case)))

        return min(configs, key=differences, default=None)


def _options_of(record: Record, given: RunOptions) -> RunOptions:
    """Repeat the test as it ran: with as many runs, and a hang with its own deadline."""
    compiles_only = given.skip_all_runs or not record.run_requested
    options = replace(given, skip_all_runs=compiles_only, repeat=max(given.repeat, record.repeat))
    if record.outcome is Outcome.TIMEOUT and given.timeout is None:
        tools = (step for step in record.steps if step.stage is not Stage.PREPARE)
        options = replace(options, timeout=math.ceil(sum(x.seconds for x in tools if not x.cached)))
    return options


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    def expire(*_: object) -> None:
        raise OutOfTime

    if seconds <= 0:
        raise OutOfTime
    previous = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
