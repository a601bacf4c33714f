"""The versioned record of a benchmark run, with the raw samples from which all else follows."""

from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path
from statistics import median
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, Field, PositiveInt, computed_field

from mlassay.bench.statistics import median_interval
from mlassay.errors import BadFileError
from mlassay.records import (
    A_RESULTS_FILE,
    NOT_FINISHED,
    Extent,
    Record,
    Redacted,
    Results,
    Stage,
    Stored,
    read_results,
    read_stored,
)

BENCHMARKS_FORMAT: Literal["mlassay_benchmarks_v1"] = "mlassay_benchmarks_v1"
Milliseconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Samples = Annotated[list[Milliseconds], Field(min_length=1)]


class OutputStatus(StrEnum):
    """What is known of the output behind a time. A wrong program may be fast by doing less."""

    VERIFIED = "verified"
    UNCHECKED = "unchecked"
    WRONG = "wrong"


class Latency(Stored):
    median_ms: float
    """The median of the processes' medians."""
    interval_ms: tuple[float, float] | None
    p95_ms: float
    """Of all samples together."""
    inferences_per_second: float
    """Each item of a batch counts as one inference."""


class Benchmark(Stored):
    """One case under one config: how it was verified, and then timed."""

    record: Record
    batch_size: PositiveInt = 1
    wrong: bool = False
    """Its output did not pass. It is timed all the same, and the record keeps its verdict."""
    timer: str = ""
    command: Redacted = ""
    samples_ms: list[Samples] = []
    """One list for each process. Empty if the case was only compiled, or did not run to its end."""
    precise: bool = False
    """The interval was as tight as asked before the time budget ended."""
    peak_memory_bytes: int | None = None
    """Of the timed process, on the host."""
    kernels_ms: dict[str, float] = {}
    """Each kernel's time in one call, over all its launches."""
    launches: dict[str, int] = {}
    """How often one call launches each kernel, where it is the profile that says so."""
    pairing: str | None = None
    """Shared with the benchmark with which this one took turns."""
    compile_pairing: str | None = None
    """Shared by the sides of one run, whether or not they were timed."""
    kernels_command: Redacted = ""
    """Lists the kernels of this program."""
    against_config: Redacted = ""
    against_build: Redacted = ""
    """The options that make its config and its compiler the old side of such a command."""

    @property
    def process_medians(self) -> list[float]:
        return [median(samples) for samples in self.samples_ms]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def latency(self) -> Latency | None:
        if not (medians := self.process_medians):
            return None
        return Latency(
            median_ms=median(medians),
            interval_ms=median_interval(medians),
            p95_ms=float(np.percentile(np.concatenate(self.samples_ms), 95)),
            inferences_per_second=1000 * self.batch_size / median(medians),
        )

    @computed_field  # type: ignore[prop-decorator]
    @property
    def compile_seconds(self) -> float | None:
        stages = (Stage.QUANTIZE, Stage.COMPILE)
        return sum(step.seconds for step in self.record.steps if step.stage in stages) or None

    @property
    def unchecked(self) -> bool:
        return self.output_status is OutputStatus.UNCHECKED

    @property
    def output_status(self) -> OutputStatus:
        if self.wrong:
            return OutputStatus.WRONG
        is_unchecked = self.record.extent is Extent.RAN_UNCHECKED
        return OutputStatus.UNCHECKED if is_unchecked else OutputStatus.VERIFIED


class BenchmarkRun(Stored):
    file_format: Literal["mlassay_benchmarks_v1"]
    started: datetime
    seconds: float
    incomplete: Redacted | None = None
    benchmarks: list[Benchmark]

    @classmethod
    def unfinished(cls) -> Self:
        return cls(
            file_format=BENCHMARKS_FORMAT,
            started=datetime.now(UTC),
            seconds=0,
            incomplete=NOT_FINISHED,
            benchmarks=[],
        )

    def as_test_results(self) -> Results:
        return Results(
            file_format="mlassay_results_v1",
            started=self.started,
            seconds=self.seconds,
            incomplete=self.incomplete,
            records=[benchmark.record for benchmark in self.benchmarks],
        )


class _Labelled(BaseModel):
    file_format: str


def host_of(record: Record) -> str | None:
    """Name what decides a compile's cost."""
    return f"{record.runner.cpu}, {record.runner.cores} cores" if record.runner else None


def hardware_of(record: Record) -> str | None:
    """Name what decides a time: the device, and the host that drives it. None if nothing ran."""
    if not (record.stack and record.stack.device and record.runner):
        return None
    host = host_of(record)
    return host if record.stack.device == record.runner.cpu else f"{record.stack.device} on {host}"


def read_any_results(path: Path) -> BenchmarkRun | Results:
    """Read what `mlassay bench` or a test run wrote with --results-file."""
    if read_stored(path, _Labelled, A_RESULTS_FILE).file_format.startswith("mlassay_results"):
        return read_results(path)
    return read_stored(path, BenchmarkRun, A_RESULTS_FILE)


def read_run(path: Path) -> BenchmarkRun:
    run = read_any_results(path)
    if isinstance(run, Results):
        raise BadFileError(f"{path} holds tests, not times: write one with 'mlassay bench'")
    return run
