"""Grouping a run's red tests by cause, and choosing the test of each group to look into."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mlassay.cases.case import Case
from mlassay.config.configs import Config, load_configs, own_config_of
from mlassay.errors import BadFileError
from mlassay.machine.facts import bundle_root
from mlassay.pipeline.options import RunOptions
from mlassay.pipeline.outcomes import list_for
from mlassay.records import Extent, FailureKind, Record, Stage
from mlassay.storage.cache import Cache
from mlassay.text import wording
from mlassay.triage.case_names import find_case

_READ_ALIKE = (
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
    def is_the_stacks(self) -> bool:
        failure = self.records[0].failure
        return failure is not None and list_for(failure) is not None


def group_by_cause(records: Sequence[Record]) -> list[Cause]:
    """Return the largest group first. A diagnostic is one cause wherever it comes up.

    Wrong numbers, crashes and hangs all read alike, so they are grouped for each config.
    """
    causes = []
    for headline, alike in wording.by_cause(records):
        groups = defaultdict(list)
        for record in alike:
            telling = record.failure is None or record.failure.kind not in _READ_ALIKE
            groups[headline if telling else f"{headline}, under {record.config}"].append(record)
        causes += [Cause(title, sorted(group, key=_size)) for title, group in groups.items()]
    return sorted(causes, key=lambda cause: -len(cause.records))


def _size(record: Record) -> tuple[int, float]:
    """A failed compile has no dispatches, so its time stands for its size."""
    return record.dispatch_count or 0, sum(step.seconds for step in record.steps)


def passes_of(failing: Record, records: Sequence[Record]) -> list[Record]:
    """Return the case's tests under the stack's other configs that got past the failed stage."""

    def got_past(record: Record) -> bool:
        if failed_to_compile(failing):
            return record.extent is not Extent.NOTHING
        # Numbers can be verified in spite of a failure that the back end worked round.
        return record.extent is Extent.VERIFIED and record.failure is None

    return [
        record
        for record in records
        if record.name == failing.name
        and (record.config, record.config_file) != (failing.config, failing.config_file)
        and _backend(record) == _backend(failing)
        and got_past(record)
    ]


def failed_to_compile(record: Record) -> bool:
    return record.failure is not None and record.failure.stage in (Stage.QUANTIZE, Stage.COMPILE)


def _backend(record: Record) -> str | None:
    return record.stack.backend if record.stack else None


def case_of(record: Record, options: RunOptions) -> Case:
    """A bundled case is also found if the run was in another checkout."""
    folder, cache = Path(record.case_folder), Cache(options.cache_dir)
    is_bundled = bool(record.suite) and (bundle_root() / "suites" / str(record.suite)).is_dir()
    if is_bundled and (not folder.is_dir() or folder.is_relative_to(cache.root)):
        return find_case(record.name, cache)
    if not folder.is_dir():
        raise BadFileError(f"{folder} is not on this machine")
    return find_case(str(folder / record.variant), cache, options.directories)


def config_of(record: Record, case: Case) -> Config:
    if record.own_config and (own := own_config_of(case)):
        return own
    here = Path(record.config_file).is_file()
    return load_configs([record.config_file if here else record.config])[0]
