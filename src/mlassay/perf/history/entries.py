"""What a history file holds: a header line, then one line for each row."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Literal

from pydantic import AfterValidator

from mlassay.perf.results import Benchmark, BenchmarkRun, Milliseconds, hardware_of
from mlassay.records import Extent, Measured, Outcome, Record, Results, Stored


def in_utc(time: datetime) -> datetime:
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)


Instant = Annotated[datetime, AfterValidator(in_utc)]


class Header(Stored):
    """What the rows of one file share."""

    file_format: Literal["mlassay_history_v1"]
    kind: Literal["benchmarks", "tests", "import", "acceptance"]
    time: Instant
    rows: int
    """Their number, so that a file that was cut short is noticed."""
    config: str = ""
    machine: str = ""
    compiler_version: str | None = None
    compiler_commit: str | None = None
    runtime_version: str | None = None
    tested_commit: str | None = None
    job_url: str | None = None
    incomplete: str | None = None
    reason: str | None = None
    """Why the shifts were accepted."""


class HistoryRow(Measured):
    """One test, one time, or one accepted shift."""

    name: str
    time: Instant | None = None
    """In place of the header's: an imported row's date, or where a baseline restarts."""
    ms: Milliseconds | None = None
    outcome: Outcome | None = None
    extent: Extent | None = None
    cause: str | None = None
    error: float | None = None
    """The largest relative L2 error of the outputs."""
    dispatch_count: int | None = None
    binary_bytes: int | None = None
    metrics: dict[str, int | float] = {}


@dataclass(frozen=True)
class HistoryEntry:
    header: Header
    rows: list[HistoryRow]


def entries_of(run: BenchmarkRun | Results, machine: str | None = None) -> list[HistoryEntry]:
    """Return one entry for each config. The machine is named after its hardware unless given."""
    timed = isinstance(run, BenchmarkRun)
    benchmarks = (
        run.benchmarks
        if isinstance(run, BenchmarkRun)
        else [Benchmark(record=record) for record in run.records]
    )
    groups = defaultdict(list)
    for benchmark in sorted(benchmarks, key=lambda benchmark: benchmark.record.name):
        groups[benchmark.record.config].append(benchmark)
    entries = []
    for config, group in groups.items():
        records = [benchmark.record for benchmark in group]
        probed = next((record for record in records if record.stack), records[0])
        header = Header(
            file_format="mlassay_history_v1",
            kind="benchmarks" if timed else "tests",
            time=run.started,
            rows=len(group),
            config=config,
            machine=machine or hardware_of(probed) or "",
            incomplete=run.incomplete,
        )
        entries.append(HistoryEntry(_with_versions(header, probed), list(map(_row_of, group))))
    return entries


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
    row = HistoryRow(
        name=record.name,
        ms=latency.median_ms if latency else None,
        outcome=record.outcome,
        extent=record.extent,
        cause=f"{record.failure.stage}: {record.failure.cause}" if record.failure else None,
        error=max(errors, default=None),
    )
    row.set_figures(record.figures)
    return row
