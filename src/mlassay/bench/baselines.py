"""Baselines, and checking a run against them (`check_all`).

There is one file for each config and hardware, written from a run and never by hand.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Literal

from pydantic import PositiveInt

from mlassay.bench.comparison import (
    Change,
    Judgement,
    Rules,
    Times,
    fingerprint_of,
    judge,
    times_of,
)
from mlassay.bench.programs import ProgramComparison, ProgramFacts, compare_programs
from mlassay.bench.results import Benchmark, Milliseconds, hardware_of
from mlassay.kernels import Kernel
from mlassay.metrics import COMPILE_TIME
from mlassay.records import Measured, Record, Stored, read_stored
from mlassay.storage.files import write_atomically

_NO_HARDWARE = "compile-only"
_KERNEL = re.compile(r"(?<=\n {8})\{\n.*?\n {8}\}", re.DOTALL)  # Only kernels lie this deep.
_REMEDY = "restore it, or delete it and run 'mlassay bench --update-baseline'"


class Baseline(Measured):
    recorded: date
    compiler_version: str | None = None
    compiler_commit: str | None = None
    dispatch_count: int | None = None
    binary_bytes: int | None = None
    metrics: dict[str, int | float] = {}
    fingerprint: str | None = None
    batch_size: PositiveInt = 1
    process_medians_ms: list[Milliseconds] = []
    compile_host: str | None = None
    """The hardware on which the compile cost was measured."""
    pass_seconds: dict[str, float] = {}
    kernels: list[Kernel] = []

    @property
    def program(self) -> ProgramFacts:
        return ProgramFacts(self.figures, self.kernels, self.pass_seconds, self.compile_host)


class BaselineFile(Stored):
    file_format: Literal["mlassay_baseline_v1"]
    config: str
    hardware: str | None
    """None for figures that need no device."""
    cases: dict[str, Baseline] = {}


class Baselines:
    """A folder of baseline files, CONFIG/HARDWARE.json. Each is read once, on first use."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: dict[Path, BaselineFile] = {}

    def find(self, record: Record) -> Baseline | None:
        """Return this hardware's baseline, or else the one that needs no device."""
        for hardware in (hardware_of(record), None):
            file = self._read(record.config, hardware)
            if file.hardware == hardware and (found := file.cases.get(_key(record, hardware))):
                return found
        return None

    def update(self, benchmarks: Iterable[Benchmark]) -> list[Path]:
        """Replace the baselines of those that passed, keep all others, and return the files."""
        groups = defaultdict(list)
        for benchmark in filter(can_be_baseline, benchmarks):
            record = benchmark.record
            groups[record.config, hardware_of(record)].append(benchmark)
        for (config, hardware), group in groups.items():
            file = self._read(config, hardware)
            fresh = {_key(b.record, hardware): _baseline_of(b) for b in group}
            file.hardware, file.cases = hardware, dict(sorted((file.cases | fresh).items()))
            text = file.model_dump_json(indent=2, exclude_defaults=True)
            write_atomically(self._path(config, hardware), f"{_kernels_on_one_line(text)}\n")
        return [self._path(*key) for key in groups]

    def _path(self, config: str, hardware: str | None) -> Path:
        return self.folder / _file_name(config) / f"{_file_name(hardware or _NO_HARDWARE)}.json"

    def _read(self, config: str, hardware: str | None) -> BaselineFile:
        path = self._path(config, hardware)
        if path in self._files:
            return self._files[path]
        if path.exists():
            self._files[path] = read_stored(path, BaselineFile, "a baseline", _REMEDY)
        else:
            self._files[path] = BaselineFile(
                file_format="mlassay_baseline_v1", config=config, hardware=hardware
            )
        return self._files[path]


def can_be_baseline(benchmark: Benchmark) -> bool:
    record = benchmark.record
    return record.outcome.green and record.failure is None and record.binary_bytes is not None


def _key(record: Record, hardware: str | None) -> str:
    """A case compiles to one binary whatever its weights are, but its time depends on them."""
    return record.name if hardware else record.case


def _baseline_of(benchmark: Benchmark) -> Baseline:
    record, stack = benchmark.record, benchmark.record.stack
    program = ProgramFacts.of(record)
    baseline = Baseline(
        recorded=record.started.date(),
        compiler_version=stack.compiler_version if stack else None,
        compiler_commit=stack.compiler_commit if stack else None,
        fingerprint=fingerprint_of(record) if benchmark.samples_ms else None,
        batch_size=benchmark.batch_size,
        process_medians_ms=[float(f"{time:.6g}") for time in benchmark.process_medians],
        compile_host=program.host if COMPILE_TIME.name in program.figures else None,
        pass_seconds=dict(program.passes),
        kernels=record.kernels,
    )
    baseline.set_figures(record.figures)
    return baseline


def _kernels_on_one_line(text: str) -> str:
    """So that a review of a new baseline shows one changed line for each changed kernel."""
    return _KERNEL.sub(lambda kernel: re.sub(r"\n +", "", kernel[0]), text)


def _file_name(name: str) -> str:
    return re.sub(r"\W+", "-", name).strip("-").lower() or "unnamed"


@dataclass(frozen=True)
class Check:
    """One benchmark against its baseline, if it has one."""

    benchmark: Benchmark
    baseline: Baseline | None = None
    time: Judgement | None = None
    """None unless both have times."""

    @cached_property
    def program(self) -> ProgramComparison:
        if self.baseline is None:
            return ProgramComparison()
        return compare_programs(self.baseline.program, ProgramFacts.of(self.benchmark.record))

    @property
    def regressed(self) -> bool:
        slower = self.time is not None and self.time.change is Change.SLOWER
        return slower or bool(self.program.regressions)

    @property
    def lacks_baseline(self) -> bool:
        """Whether something was measured that there is nothing to hold against."""
        lacks_time = bool(self.benchmark.samples_ms) and self.time is None
        return can_be_baseline(self.benchmark) and (self.baseline is None or lacks_time)


def check_all(benchmarks: Sequence[Benchmark], baselines: Baselines, rules: Rules) -> list[Check]:
    found = [baselines.find(b.record) if can_be_baseline(b) else None for b in benchmarks]
    pairs = {}
    for index, (benchmark, baseline) in enumerate(zip(benchmarks, found, strict=True)):
        if baseline and baseline.process_medians_ms and benchmark.samples_ms:
            pairs[index] = _times(baseline, benchmark), times_of(benchmark)
    judged = dict(zip(pairs, judge(list(pairs.values()), rules), strict=True))
    return [Check(b, found[index], judged.get(index)) for index, b in enumerate(benchmarks)]


def _times(baseline: Baseline, benchmark: Benchmark) -> Times:
    per_inference = [time / baseline.batch_size for time in baseline.process_medians_ms]
    return Times(per_inference, hardware_of(benchmark.record), baseline.fingerprint)
