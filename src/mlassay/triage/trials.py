"""Testing one case again and again, under changing configs and compilers, with lists off."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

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
from mlassay.text import wording
from mlassay.triage.journal import Journal


class NothingFoundError(Exception):
    """The search ran, and there was no failure or difference to explain."""


class Trials:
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
        self.count = 0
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
        self.count += 1
        return self.journal.once(
            key,
            Record,
            lambda: sound(target.test(case() if case else self.case)),
            lasts=lambda record: record.outcome is not Outcome.ERROR,  # The user will mend that.
        )


def identity_of(target: Target) -> list[Any]:
    settings, beside = target.config.settings.model_dump(), target.config.path.parent
    named = (beside / word for word in re.findall(r"[\w./-]+\.mlir\w*", str(settings)))
    stamps = [file.stat().st_mtime_ns for file in named if file.is_file()]
    return [settings, stamps, target.stack and target.stack.model_dump()]


def sound(record: Record) -> Record:
    """Stop the search rather than learn from a fault of the machine or the case, or a skip."""
    if record.outcome is Outcome.SKIPPED:
        raise UnfitError(f"{record.name} is skipped under {record.config}: {record.reason}")
    failure, ours = record.failure, (FailureKind.MACHINE, FailureKind.HARNESS)
    if failure and (failure.kind in ours or failure.stage is Stage.PREPARE):
        raise UnfitError(wording.failure_text(record))
    return record


def stacks_failure(record: Record) -> Failure:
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


def describe(record: Record) -> str:
    return wording.headline(record) if record.failure else wording.status_word(record)


def _state_of(case: Case) -> list[Any]:
    files = {*case.folder.iterdir(), *(case.folder / name for name in case.modules)}
    stamps = [(str(file), file.stat().st_mtime_ns) for file in sorted(files) if file.is_file()]
    return [case.variant, stamps]
