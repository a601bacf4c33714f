"""Running, within a budget, every search that applies to one cause of a run's red tests."""

import math
import shlex
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import distribution
from pathlib import Path

from packaging.version import Version

from mlassay.backends.interface import Toolchains, backend_of, create_backend
from mlassay.config.configs import Config
from mlassay.errors import MlassayError, NoDeviceError
from mlassay.pipeline.next_step import (
    command_for,
    form_compiled,
    has_layers,
    name_of,
    name_of_config,
)
from mlassay.pipeline.options import RunOptions
from mlassay.process.progress import Progress
from mlassay.records import Outcome, Record, Stage
from mlassay.text.wording import counted
from mlassay.triage.causes import Cause, case_of, config_of, failed_to_compile, passes_of
from mlassay.triage.flags import bisect_flags
from mlassay.triage.layers.reference import ReferenceChoice
from mlassay.triage.layers.search import bisect_layers
from mlassay.triage.measures import Measure
from mlassay.triage.pip_releases import install_release, published_releases
from mlassay.triage.releases import Candidate, Examiner, bisect_releases
from mlassay.triage.repro import write_reproducer
from mlassay.triage.repro_script import SCRIPT_FILE
from mlassay.triage.settings import settings_of, with_settings
from mlassay.triage.trials import NothingFoundError, Trials, stacks_failure

PIECE_FOLDER, REPRODUCER_FOLDER = "piece", "repro"


class OutOfTime(BaseException):
    """Like an interrupt, it must pass the handlers that turn an error into a test's failure."""


@dataclass(frozen=True)
class Answer:
    """What one search came to, in plain text."""

    question: str
    text: str
    listing: Sequence[str] = ()
    """Lines to show as they are."""


@dataclass
class Explanation:
    cause: Cause
    folder: Path
    answers: list[Answer] = field(default_factory=list)


@dataclass(frozen=True)
class Context:
    """What the searches for all causes share."""

    options: RunOptions
    records: Sequence[Record]
    """Of the whole run, among which to look for a config that passed."""
    earlier_releases: int
    say: Callable[[str], None]
    progress: Progress


def explain(cause: Cause, folder: Path, seconds: float, context: Context) -> Explanation:
    """Look into the cause's smallest test. Its piece and its reproducer go to `folder`."""
    explanation = Explanation(cause, folder)
    if cause.is_the_stacks:
        try:
            inquiry = _Inquiry(cause.records[0], folder, time.monotonic() + seconds, context)
        except MlassayError as error:
            explanation.answers.append(Answer("The case", str(error)))
        else:
            explanation.answers += inquiry.answers()
    return explanation


class _Inquiry:
    """Once the layers search has cut out a piece, the other searches work on that."""

    def __init__(self, record: Record, folder: Path, deadline: float, context: Context) -> None:
        self._folder, self._deadline, self._context = folder, deadline, context
        self._options = _options_of(record, context.options)
        self._case = case_of(record, self._options)
        self._config = config_of(record, self._case)
        self._passing = self._nearest_passing(record)
        self._failed_to_compile = failed_to_compile(record)

    def answers(self) -> Iterator[Answer]:
        """Each search may take a share of the time that is left, so the most useful go first."""
        if has_layers(self._case, create_backend(self._config, self._options.toolchains)):
            yield self._ask("Where", "layers", self._layers, 0.7)
        yield self._ask("Reproducer", "repro", self._reproducer, 1)
        if self._passing:
            yield self._ask("Flags", "flags", self._flags, 0.6)
        if self._context.earlier_releases and backend_of(self._config).release_packages:
            yield self._ask("Release", "releases", self._releases, 1)

    def _ask(
        self, question: str, search: str, find: Callable[[Trials, str], Answer], share: float
    ) -> Answer:
        context = self._context
        context.say(f"\n{question}:")
        trials = Trials(self._case, self._options, search, context.say, context.progress)
        try:
            with _time_limit(share * (self._deadline - time.monotonic())):
                answer = find(trials, question)
        except OutOfTime:
            again = [self._command(search)] if search in ("layers", "repro") else []
            return Answer(question, "The budget ran out.", again)
        except (NothingFoundError, MlassayError, OSError) as error:
            answer = Answer(question, str(error))
        finally:
            trials.workspace.close(keep=False)
        trials.journal.discard()
        return answer

    def _command(self, search: str) -> str:
        """Spell the command that goes on from where the search stopped."""
        verb = search if search == "repro" else f"bisect {search}"
        command = command_for(verb, name_of(self._case), self._config, self._options)
        if search == "layers" and (trusted := self._reference.config):
            command += f" --reference-config {shlex.quote(name_of_config(trusted))}"
        return command

    @property
    def _reference(self) -> ReferenceChoice:
        """ONNX Runtime is the better reference for ONNX, since its rounding can be simulated."""
        is_mlir = form_compiled(self._case, create_backend(self._config, Toolchains())) == "MLIR"
        return ReferenceChoice(config=self._passing if is_mlir else None)

    def _layers(self, trials: Trials, question: str) -> Answer:
        folder = self._folder / PIECE_FOLDER
        try:
            found = bisect_layers(trials, self._config, self._reference, folder)
        except NoDeviceError:  # The config that passed ran on another machine.
            found = bisect_layers(trials, self._config, ReferenceChoice(), folder)
        if self._passing:
            general = settings_of(self._passing, self._case, for_piece=True)
            self._passing = with_settings(self._passing, general)
        self._case, self._config = found.piece, found.config
        size = counted(len(found.operations), "operation")
        text = f"{size}, found in {counted(found.compiles, 'compile')}."
        return Answer(question, " ".join([text, *found.notes]), found.lines())

    def _reproducer(self, trials: Trials, question: str) -> Answer:
        folder = self._folder / REPRODUCER_FOLDER
        confirmed = write_reproducer(trials, self._config, folder, dump_ir=False)
        script = f"{self._folder.name}/{REPRODUCER_FOLDER}/{SCRIPT_FILE}"
        verdict = "fails in the same way" if confirmed else "does NOT fail in the same way"
        return Answer(question, f"{script} {verdict}.")

    def _flags(self, trials: Trials, question: str) -> Answer:
        assert self._passing is not None
        if self._failed_to_compile:  # The other config need only have compiled.
            trials.compile_only()
        found = bisect_flags(trials, [self._passing, self._config])
        share = f"{len(found.changes)} of {counted(found.differences, 'difference')}"
        return Answer(question, f"With {share}, {found.passing.name} fails too:", found.changes)

    def _releases(self, trials: Trials, question: str) -> Answer:
        """Search back from the build that fails: an older release may have another fault."""
        stacks_failure(trials.test(trials.first_target(self._config)))
        backend = backend_of(self._config)
        packages, cache = backend.release_packages, trials.workspace.cache
        installed = distribution(packages[0])
        local = backend.build_option and trials.options.toolchains.value_of(backend.build_option)
        ours = Version(installed.version)  # A local build is taken to be newer than that.
        earlier = [x for x in published_releases(packages) if x < ours or (local and x == ours)]
        candidates = [
            Candidate(str(version), partial(install_release, packages, version, cache))
            for version in earlier[-self._context.earlier_releases :]
        ]
        tested = Path(local or str(installed.locate_file("")))  # pip's folder serves as a build.
        candidates.append(Candidate(str(local or installed.version), tested.absolute))
        found = bisect_releases(Examiner(trials, self._config, Measure()), candidates[::-1])
        skipped = (
            f" These could not be judged: {', '.join(found.skipped)}." if found.skipped else ""
        )
        text = f"It changed after {found.first_different}, in {found.last_same}.{skipped}"
        return Answer(question, text)

    def _nearest_passing(self, failing: Record) -> Config | None:
        """The fewer the differences, the shorter the search, and the likelier the same device."""
        own, configs = settings_of(self._config, self._case), []
        for record in passes_of(failing, self._context.records):
            with suppress(MlassayError):
                configs.append(config_of(record, self._case))

        def differences(config: Config) -> int:
            other = settings_of(config, self._case)
            return sum(own.get(key) != other.get(key) for key in own | other)

        return min(configs, key=differences, default=None)


def _options_of(record: Record, given: RunOptions) -> RunOptions:
    """Repeat the test as it ran: without runs if it had none, and a hang with its own deadline."""
    options = replace(given, skip_all_runs=given.skip_all_runs or not record.run_requested)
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
