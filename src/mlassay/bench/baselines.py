"""Baselines, and checking a run against them (`check_all`).

There is one file for each config and hardware, written from a run and never by hand.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Literal, get_args

from pydantic import PositiveInt

from mlassay.bench.comparison import (
    Assessment,
    Change,
    Judgement,
    Rules,
    Times,
    assess,
    fingerprint_of,
    judge,
    times_of,
    with_time,
)
from mlassay.bench.programs import ProgramComparison, ProgramFacts, compare_programs
from mlassay.bench.results import Benchmark, Milliseconds, hardware_of
from mlassay.cases.case_file import WeightsKind
from mlassay.kernels import Kernel
from mlassay.machine.facts import bundle_root
from mlassay.metrics import COMPILE_TIME
from mlassay.records import Measured, Record, Stored, read_stored
from mlassay.storage.cache import digest_of
from mlassay.storage.files import locked, write_atomically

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
    binary_sha256: str | None = None
    fingerprint: str | None = None
    peak_memory_bytes: int | None = None
    batch_size: PositiveInt = 1
    process_medians_ms: list[Milliseconds] = []
    unchecked: bool | None = None
    """The times are of a program that ran unchecked. Earlier releases did not say."""
    compile_host: str | None = None
    """The hardware on which the compile cost was measured."""
    pass_seconds: dict[str, float] = {}
    kernels: list[Kernel] = []

    def program(self, hardware: str | None) -> ProgramFacts:
        return ProgramFacts(
            self.figures,
            self.kernels,
            self.pass_seconds,
            self.compile_host,
            sha256=self.binary_sha256,
            run_memory=self.peak_memory_bytes,
            hardware=hardware,
        )


class BaselineFile(Stored):
    file_format: Literal["mlassay_baseline_v1"]
    config: str
    config_file: str | None = None
    """Tells apart configs that share a name."""
    hardware: str | None
    """None for figures that need no device."""
    cases: dict[str, Baseline] = {}


class Baselines:
    """A folder of baseline files, CONFIG/HARDWARE.json. Each is read once, on first use.

    Names lose their punctuation and case on the way. Where that makes two owners want one file, the
    later one's gets a digest after its name.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: dict[Path, BaselineFile] = {}

    def find(self, record: Record) -> Baseline | None:
        """Return this hardware's baseline, or else the one that needs no device.

        A config without a file of its own takes its namesake's, so a copy cannot escape the gate.
        """
        for hardware in (hardware_of(record), None):
            owner = _empty_file(record, hardware)
            _, file = self._open(owner)
            if file is owner:
                _, file = self._open(owner.model_copy(update={"config_file": None}))
            if found := file.cases.get(_key(record, hardware)):
                return found
        # An earlier release stored one compile-only baseline for all of a case's tests.
        return file.cases.get(record.program_name)

    def update(self, benchmarks: Iterable[Benchmark]) -> list[Path]:
        """Replace the baselines of those that passed, keep all others, and return the files."""
        wanted = list(filter(can_be_baseline, benchmarks))
        if not wanted:
            return []
        self.folder.mkdir(parents=True, exist_ok=True)
        with locked(self.folder):
            self._files.clear()  # Another run may have written since they were read.
            changed = {}
            for benchmark in wanted:
                hardware = hardware_of(benchmark.record)
                owner = _empty_file(benchmark.record, hardware)
                path, file = self._open(owner)
                file.config_file = owner.config_file
                file.cases[_key(benchmark.record, hardware)] = _baseline_of(benchmark)
                changed[path] = self._files[path] = file
            for path, file in changed.items():
                file.cases = dict(sorted(file.cases.items()))
                text = file.model_dump_json(indent=2, exclude_defaults=True)
                write_atomically(path, f"{_kernels_on_one_line(text)}\n")
        return list(changed)

    def _open(self, owner: BaselineFile) -> tuple[Path, BaselineFile]:
        """Return the owner's file, or else `owner` itself and a free place for it."""
        folder = self.folder / _file_name(owner.config)
        stem = _file_name(owner.hardware or _NO_HARDWARE)
        plain = folder / f"{stem}.json"
        places = {plain, *folder.glob(f"{stem}.*.json"), *self._files}
        files = {path: self._read(path) for path in sorted(places) if path.parent == folder}
        own = [(path, file) for path, file in files.items() if file and _belongs_to(file, owner)]
        if own:
            return max(own, key=lambda found: found[1].config_file == owner.config_file)
        digest = digest_of([owner.config, owner.config_file, owner.hardware])[:8]
        return folder / f"{stem}.{digest}.json" if files[plain] else plain, owner

    def _read(self, path: Path) -> BaselineFile | None:
        if path not in self._files and path.exists():
            self._files[path] = read_stored(path, BaselineFile, "a baseline", _REMEDY)
        return self._files.get(path)


def _empty_file(record: Record, hardware: str | None) -> BaselineFile:
    is_bundled = Path(record.config_file).absolute().is_relative_to(bundle_root() / "configs")
    is_named = record.config_file and not (record.own_config or is_bundled)
    return BaselineFile(
        file_format="mlassay_baseline_v1",
        config=record.config,
        config_file=record.config_file if is_named else None,
        hardware=hardware,
    )


def _belongs_to(file: BaselineFile, owner: BaselineFile) -> bool:
    """A config that was moved keeps its baseline: only one that is still there can claim it."""
    if (file.config, file.hardware) != (owner.config, owner.hardware):
        return False
    if not (file.config_file and owner.config_file):
        return True
    theirs = Path(file.config_file)
    return not theirs.exists() or theirs.resolve() == Path(owner.config_file).resolve()


def can_be_baseline(benchmark: Benchmark) -> bool:
    record = benchmark.record
    return record.outcome.green and record.failure is None and record.binary_bytes is not None


def _key(record: Record, hardware: str | None) -> str:
    """A case compiles to one binary whatever its weights are, but its time depends on them."""
    only_weights_vary = record.variant in get_args(WeightsKind)
    return record.program_name if only_weights_vary and not hardware else record.name


def _baseline_of(benchmark: Benchmark) -> Baseline:
    record, stack = benchmark.record, benchmark.record.stack
    program = ProgramFacts.of(record)
    baseline = Baseline(
        recorded=record.started.date(),
        compiler_version=stack.compiler_version if stack else None,
        compiler_commit=stack.compiler_commit if stack else None,
        binary_sha256=record.binary_sha256,
        peak_memory_bytes=benchmark.peak_memory_bytes,
        fingerprint=fingerprint_of(record) if benchmark.samples_ms else None,
        batch_size=benchmark.batch_size,
        process_medians_ms=[float(f"{time:.6g}") for time in benchmark.process_medians],
        unchecked=benchmark.unchecked if benchmark.samples_ms else None,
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
    """None unless both have times, and both are verified or both unchecked."""

    @cached_property
    def program(self) -> ProgramComparison:
        if self.baseline is None:
            return ProgramComparison()
        new = ProgramFacts.of_benchmark(self.benchmark)
        # Only the baseline of this very hardware has figures of a run.
        found = compare_programs(self.baseline.program(new.hardware), new)
        if self.benchmark.record.variant and self.baseline.batch_size != self.benchmark.batch_size:
            # The baseline is a sibling test's. Its figures still gate, but its code tells nothing.
            found = replace(found, same_code=None, pairs=[])
        return with_time(found, self._change)

    @property
    def assessment(self) -> Assessment:
        return assess(self.program, self._change)

    @property
    def _change(self) -> Change | None:
        return self.time.change if self.time else None

    @property
    def lacks_baseline(self) -> bool:
        """Whether something was measured that there is nothing to hold against."""
        lacks_time = bool(self.benchmark.samples_ms) and self.time is None
        return can_be_baseline(self.benchmark) and (self.baseline is None or lacks_time)


def check_all(benchmarks: Sequence[Benchmark], baselines: Baselines, rules: Rules) -> list[Check]:
    found = [baselines.find(b.record) if can_be_baseline(b) else None for b in benchmarks]
    pairs = {}
    for index, (benchmark, baseline) in enumerate(zip(benchmarks, found, strict=True)):
        if baseline is None or baseline.unchecked not in (None, benchmark.unchecked):
            continue
        if baseline.process_medians_ms and benchmark.samples_ms:
            pairs[index] = _times(baseline, benchmark), times_of(benchmark)
    judged = dict(zip(pairs, judge(list(pairs.values()), rules), strict=True))
    return [Check(b, found[index], judged.get(index)) for index, b in enumerate(benchmarks)]


def _times(baseline: Baseline, benchmark: Benchmark) -> Times:
    per_inference = [time / baseline.batch_size for time in baseline.process_medians_ms]
    return Times(per_inference, hardware_of(benchmark.record), baseline.fingerprint)
