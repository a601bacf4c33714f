"""The history on disk: its format, and how a run's results become files of it.

A file holds a `Header` line, then one line for each `HistoryRow`. It is added whole, never changed,
and named after its content. So two writers, or two git branches, never write different text to one
file, and adding a run again finds its file already there.
"""

import hashlib
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Required

from pydantic import AfterValidator, Field, RootModel, SerializeAsAny, ValidationError, with_config
from typing_extensions import TypedDict  # Before Python 3.12, pydantic takes no other.

from mlassay.bench.results import Benchmark, BenchmarkRun, Milliseconds, hardware_of, host_of
from mlassay.errors import BadFileError
from mlassay.kernels import Kernel
from mlassay.metrics import RUN_MEMORY, UNVERIFIED_TIME
from mlassay.records import (
    RESULTS_LIMIT,
    Extent,
    Outcome,
    Record,
    Results,
    Shard,
    Stored,
    parse_stored,
    read_stored,
)
from mlassay.storage.files import read_text, write_atomically

_REMEDY = "restore the file from git, or delete it"


def in_utc(time: datetime) -> datetime:
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)


Instant = Annotated[datetime, AfterValidator(in_utc)]


class Key(NamedTuple):
    """Results from different configs or machines are never put in one series."""

    benchmark: str
    config: str
    machine: str

    @property
    def source(self) -> "RunSource":
        return RunSource(self.config, self.machine)

    def __str__(self) -> str:
        where = str(self.source)
        return f"{self.benchmark} [{where}]" if where else self.benchmark


class RunSource(NamedTuple):
    """One config on one machine."""

    config: str
    machine: str

    def __str__(self) -> str:
        return ", ".join(filter(None, self))


class Header(Stored):
    """What the rows of one file share."""

    file_format: Literal["mlassay_history_v1"]
    kind: Literal["benchmarks", "tests", "import", "acceptance"]
    time: Instant
    rows: int
    """Their number, so that a file that was cut short is noticed."""
    config: str = ""
    machine: str = ""
    host: str | None = None
    """The hardware that compiled, for a run that needed no machine because nothing ran."""
    compiler_version: str | None = None
    compiler_commit: str | None = None
    runtime_version: str | None = None
    tested_commit: str | None = None
    job_url: str | None = None
    incomplete: str | None = None
    shard: Shard | None = None
    reason: str | None = None
    """Why the shifts were accepted."""

    def key_of(self, row: "HistoryRow") -> Key:
        return Key(row["name"], self.config, self.machine)


@with_config(Stored.model_config)
class HistoryRow(TypedDict, total=False):
    """One test, one time, or one accepted shift. What is empty is left out of the file.

    A history can hold millions of rows, and a dict is read in half the time of a model.
    """

    name: Required[str]
    time: Instant | None
    """In place of the header's: an imported row's date, or where a baseline restarts."""
    ms: Milliseconds | None
    outcome: Outcome | None
    extent: Extent | None
    cause: str | None
    """Why it failed, was expected to, needed a retry, was skipped or ran unchecked."""
    error: float | None
    """The largest relative L2 error of the outputs."""
    dispatch_count: int | None
    binary_bytes: int | None
    metrics: SerializeAsAny[dict[str, float]]
    """The figures that have no key of their own. A count is written as a whole number."""
    kernels: Annotated[str, Field(pattern="^[0-9a-f]+$")] | None
    """The digest of a benchmark's `KernelList`."""
    kernels_ms: dict[str, float] | None
    """The time of each of a benchmark's kernels, if they were timed."""
    accepted_metric: str | None
    """The metric whose baseline restarts, if it is not time."""
    accepted_since: Instant | None
    """Regressions that were over before this stay open. Without it, they are accepted too."""
    retired: bool
    """It is no longer expected to report."""


FIGURE_KEYS = ("ms", "error", "dispatch_count", "binary_bytes")


class _Row(RootModel[HistoryRow]):
    model_config = Stored.model_config


_Rows = RootModel[list[HistoryRow]]


class KernelList(Stored):
    """A program's kernels. They seldom change, so they have a file that many nights can share."""

    file_format: Literal["mlassay_history_kernels_v1"]
    kernels: list[Kernel]


@dataclass(frozen=True)
class HistoryEntry:
    header: Header
    rows: list[HistoryRow]
    kernel_lists: dict[str, str] = field(default_factory=dict)
    """The text of each `KernelList` that the rows name, by its digest."""


def digest_of(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def entries_of(run: BenchmarkRun | Results, machine: str | None = None) -> list[HistoryEntry]:
    """Return one entry for each config. The machine is named after its hardware unless given."""
    shared = Header(
        file_format="mlassay_history_v1",
        kind="benchmarks",
        time=run.started,
        rows=0,
        incomplete=run.incomplete,
    )
    if isinstance(run, BenchmarkRun):
        benchmarks = run.benchmarks
    else:
        # A reused result belongs to the night on which it ran.
        benchmarks = [Benchmark(record=r) for r in run.records if not r.reused_from]
        shared.kind, shared.shard = "tests", run.shard
    if not benchmarks and (shared.incomplete or shared.shard):
        return [HistoryEntry(shared, [])]  # It shows an unfinished run, or an empty shard.

    groups = defaultdict(list)
    for benchmark in sorted(benchmarks, key=lambda benchmark: benchmark.record.name):
        groups[benchmark.record.config].append(benchmark)
    entries = []
    for config, group in groups.items():
        records = [benchmark.record for benchmark in group]
        probed = next((record for record in records if record.stack), records[0])
        header = shared.model_copy(update={"rows": len(group), "config": config})
        header.machine = machine or hardware_of(probed) or ""
        header.host = None if header.machine else host_of(probed)
        entry = HistoryEntry(_with_versions(header, probed), list(map(_row_of, group)))
        if header.kind == "benchmarks":  # The kernels of thousands of tests take too much room.
            _add_kernels(entry, records)
        entries.append(entry)
    return entries


def _add_kernels(entry: HistoryEntry, records: list[Record]) -> None:
    for row, record in zip(entry.rows, records, strict=True):
        if record.kernels:
            listed = KernelList(file_format="mlassay_history_kernels_v1", kernels=record.kernels)
            text = listed.model_dump_json(exclude_defaults=True) + "\n"
            row["kernels"] = digest = digest_of(text)
            entry.kernel_lists[digest] = text


def _with_versions(header: Header, record: Record) -> Header:
    if stack := record.stack:
        header.compiler_version = stack.compiler_version
        header.compiler_commit = stack.compiler_commit
        header.runtime_version = stack.runtime_version
    if runner := record.runner:
        header.tested_commit, header.job_url = runner.tested_commit, runner.job_url
    return header


def _row_of(benchmark: Benchmark) -> HistoryRow:
    record, latency = benchmark.record, benchmark.latency
    errors = [output.relative_l2 for output in record.outputs if output.relative_l2 is not None]
    figures: dict[str, Any] = record.figures
    if benchmark.peak_memory_bytes and not benchmark.wrong:
        figures[RUN_MEMORY.name] = benchmark.peak_memory_bytes
    kernels_ms = {} if benchmark.wrong else benchmark.kernels_ms
    if latency and benchmark.wrong:
        figures[UNVERIFIED_TIME.name], latency = latency.median_ms, None
    return HistoryRow(
        name=record.name,
        ms=figures.pop("ms", latency.median_ms if latency else None),
        outcome=record.outcome,
        extent=record.extent,
        cause=_cause_of(record),
        error=max(errors, default=None),
        dispatch_count=figures.pop("dispatch_count", None),
        binary_bytes=figures.pop("binary_bytes", None),
        metrics=figures,
        kernels=None,
        kernels_ms={name: float(f"{ms:.4g}") for name, ms in kernels_ms.items()},
    )


def _cause_of(record: Record) -> str | None:
    if failure := record.failure or next(iter(record.retried_failures), None):
        return f"{failure.stage}: {failure.cause}"
    return record.reason or "; ".join(record.unchecked) or None


def add_entry(folder: Path, entry: HistoryEntry) -> bool:
    """Store the entry, and tell whether it was new."""
    header = entry.header
    lines = [header.model_dump_json(exclude_defaults=True), *map(_line_of, entry.rows)]
    text = "\n".join(lines) + "\n"
    digest = digest_of(text)
    path = folder / f"{header.time:%Y-%m}" / f"{header.time:%dT%H%M%S}-{header.kind}-{digest}.jsonl"
    if path.exists():
        return False
    for name, kernels in entry.kernel_lists.items():  # First, so that no row names a missing one.
        if not _kernels_path(folder, name).exists():
            write_atomically(_kernels_path(folder, name), kernels)
    write_atomically(path, text)
    return True


def _line_of(row: HistoryRow) -> str:
    filled: Any = {key: value for key, value in row.items() if value not in (None, {})}
    return _Row.model_construct(filled).model_dump_json()


def stored_files(folder: Path) -> list[Path]:
    """Return the files, oldest first. What a killed writer left has another suffix."""
    return sorted(folder.glob("[0-9]*-[0-9][0-9]/[0-9]*.jsonl"))


def read_file(path: Path) -> tuple[Header, list[HistoryRow]]:
    first, *lines = read_text(path, RESULTS_LIMIT).rstrip().split("\n")
    header = parse_stored(first, Header, f"{path}:1: not a history's header", _REMEDY)
    if len(lines) != header.rows:
        raise BadFileError(f"{path}: has {len(lines):,} of its {header.rows:,} rows; {_REMEDY}")
    return header, _rows(path, lines)


def read_kernels(folder: Path, digest: str) -> list[Kernel]:
    """Return no kernels if their file has been deleted, which is a way to save room."""
    if not (path := _kernels_path(folder, digest)).exists():
        return []
    return read_stored(path, KernelList, "a history's list of kernels", _REMEDY).kernels


def _kernels_path(folder: Path, digest: str) -> Path:
    return folder / "kernels" / f"{digest}.json"


def _rows(path: Path, lines: list[str]) -> list[HistoryRow]:
    try:
        return _Rows.model_validate_json(f"[{','.join(lines)}]").root
    except ValidationError:  # One at a time is slower, but names the line.
        return [
            parse_stored(line, _Row, f"{path}:{number}: not a history's row", _REMEDY).root
            for number, line in enumerate(lines, 2)
        ]
