"""Testing one case again and again, under changing configs and compilers, with lists off."""

import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from mlassay.backends.interface import Toolchains
from mlassay.cases.case import Case
from mlassay.config.configs import Config
from mlassay.config.lists import ListIndex
from mlassay.errors import NoDeviceError, UnfitError
from mlassay.pipeline.options import RunOptions
from mlassay.pipeline.target import Target
from mlassay.pipeline.workspace import Workspace
from mlassay.process.progress import Progress
from mlassay.records import Failure, FailureKind, Outcome, Record, Stage
from mlassay.storage.cache import digest_of
from mlassay.storage.files import write_atomically
from mlassay.text import wording

_JOURNAL_FORMAT = "mlassay_journal_v1"
_LIKE_ERRORS = 10
"""Errors that differ by more than this factor are taken to have different causes."""

Note = TypeVar("Note", bound=BaseModel)


class Journal:
    """A folder with the result of each finished step, so that an interrupted search can go on.

    The compile cache alone would not do: it keeps neither runs, nor crashes, nor timeouts.
    """

    def __init__(self, work_root: Path, search: Any) -> None:
        """`search` is anything that JSON can hold and that tells this search from others."""
        self._folder = work_root / f"journal-{digest_of([_JOURNAL_FORMAT, search])[:32]}"

    @property
    def resumed(self) -> bool:
        return self._folder.exists()

    def once(
        self,
        step: Any,
        kind: type[Note],
        compute: Callable[[], Note],
        keep: Callable[[Note], bool] = bool,
    ) -> Note:
        """Return the step's stored result, or compute it, and store it if `keep` accepts it."""
        path = self._folder / f"{digest_of(step)[:32]}.json"
        with suppress(OSError, ValidationError):
            return kind.model_validate_json(path.read_bytes())
        if keep(note := compute()):
            write_atomically(path, note.model_dump_json())
        return note

    def discard(self) -> None:
        """Call it when the search has its answer: the next one must look for itself."""
        shutil.rmtree(self._folder, ignore_errors=True)


class NothingFoundError(Exception):
    """The search ran, and there was no failure or difference to explain."""


class Trials:
    """The tests of one search on one case.

    A search gets a probed `target` for each config or build, and calls `test` on it. Each record
    goes to the journal. Whoever made the trials closes `workspace` at the end, and discards
    `journal` unless the search was interrupted.
    """

    def __init__(
        self,
        case: Case,
        options: RunOptions,
        search: Any,
        say: Callable[[str], None],
        progress: Progress | None = None,
    ) -> None:
        """`search` tells this search from others on the same case, for resuming it."""
        self.case, self.say = case, say
        self.options = replace(options, skip_missing_files=False)
        self.workspace = Workspace(self.options, progress)
        self.workspace.check_writable()
        self.journal = Journal(self.workspace.folder.parent, [search, _state_of(case)])
        if self.journal.resumed:
            say("Going on from an unfinished search.")

    def target(self, config: Config, toolchains: Toolchains | None = None) -> Target:
        """Return the config, probed. `UnfitError` means that the stack refuses it."""
        options = replace(self.options, toolchains=toolchains or self.options.toolchains)
        workspace = Workspace(options, self.workspace.progress)
        target = Target(replace(config, lists=ListIndex([])), workspace)
        if not target.backend.accepts(self.case):
            raise UnfitError(f"{self.case.name} has no form that {config.name} can test")
        target.probe([self.case])
        return target

    def first_target(self, config: Config) -> Target:
        """As `target`, but with no device the search goes on as far as compiling."""
        try:
            return self.target(config)
        except NoDeviceError:
            self.do_without_device(config)
            return self.target(config)

    def do_without_device(self, config: Config) -> None:
        self.say(f"There is no device for {config.name} here, so this only compiles.")
        self.compile_only()

    def compile_only(self) -> None:
        self.options = replace(self.options, skip_all_runs=True)

    def test(
        self, target: Target, step: Any = None, case: Callable[[], Case] | None = None
    ) -> Record:
        """Test the search's case, or another that `step` identifies and that is made on demand."""
        options = target.workspace.options
        key = [identity_of(target), options.skip_all_runs, options.timeout, options.repeat, step]
        return self.journal.once(
            key,
            Record,
            lambda: raise_on_harness_error(target.test(case() if case else self.case)),
            keep=lambda record: record.outcome is not Outcome.ERROR,  # The user will mend that.
        )


def identity_of(target: Target) -> list[Any]:
    """Return what a result depends on: the settings, the files that they name, and the stack."""
    settings, beside = target.config.settings.model_dump(), target.config.path.parent
    named = (beside / word for word in re.findall(r"[\w./-]+\.mlir\w*", str(settings)))
    stamps = [file.stat().st_mtime_ns for file in named if file.is_file()]
    return [settings, stamps, target.stack.model_dump() if target.stack else None]


def raise_on_harness_error(record: Record) -> Record:
    """Return the record. A skip, or a fault of the machine or the case, stops the search."""
    if record.outcome is Outcome.SKIPPED:
        raise UnfitError(f"{record.name} is skipped under {record.config}: {record.reason}")
    failure, ours = record.failure, (FailureKind.MACHINE, FailureKind.HARNESS)
    if failure and (failure.kind in ours or failure.stage is Stage.PREPARE):
        raise UnfitError(wording.failure_text(record))
    return record


def failure_to_explain(record: Record) -> Failure:
    """Return the failure that a search is to explain."""
    if record.outcome is Outcome.ERROR:
        raise UnfitError(f"the case is at fault, not the stack.\n{wording.failure_text(record)}")
    if record.failure is None:
        raise NothingFoundError(f"{record.name} does not fail here: {describe(record)}.")
    return record.failure


def same_failure(one: Failure | None, other: Failure) -> bool:
    """Wrong numbers are one failure, whether they end as a NaN or not. So are golden values."""
    if one is None or (one.stage, one.kind) != (other.stage, other.kind):
        return False
    return one.kind in (FailureKind.WRONG_OUTPUT, FailureKind.GOLDEN) or one.cause == other.cause


def says_mostly(text: str, cause: str) -> bool:
    """A cause has lost its particulars and gained the tool's name, so half its words will do."""
    words = re.findall(r"\w{3,}", cause)
    return 2 * sum(word in text for word in words) >= len(words)


@dataclass(frozen=True)
class Symptom:
    """How a whole case fails, for telling whether it fails in the same way under other settings."""

    failure: Failure
    error: float | None = None
    """Of wrong numbers: the worst output's relative L2 error. It is 1 at most, and for a NaN."""

    def is_like(self, other: "Symptom | None") -> bool:
        if other is None or not same_failure(other.failure, self.failure):
            return False
        if self.error and other.error:
            return 1 / _LIKE_ERRORS <= self.error / other.error <= _LIKE_ERRORS
        return True


def symptom_of(record: Record) -> Symptom | None:
    if record.failure is None:
        return None
    errors = [
        min(1.0, output.relative_l2 or 1.0) for output in record.outputs if not output.matches
    ]
    return Symptom(record.failure, max(errors, default=None))


def end_alike(one: Record, other: Record) -> bool:
    """Tell whether two builds both pass, or fail in one way. Releases reword their diagnostics."""
    first, second = symptom_of(one), symptom_of(other)
    if first is None or second is None:
        return first is second
    causes = first.failure.cause, second.failure.cause
    is_reworded = says_mostly(*causes) or says_mostly(*reversed(causes))
    if first.failure.kind is not FailureKind.DIAGNOSTIC or is_reworded:
        second = replace(second, failure=second.failure.model_copy(update={"cause": causes[0]}))
    return first.is_like(second)


def describe(record: Record) -> str:
    return wording.headline(record) if record.failure else wording.status_word(record)


def _state_of(case: Case) -> list[Any]:
    files = {*case.folder.iterdir(), *(case.folder / name for name in case.modules)}
    stamps = [(str(file), file.stat().st_mtime_ns) for file in sorted(files) if file.is_file()]
    return [case.variant, stamps]
