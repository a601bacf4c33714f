"""Joining two benchmark runs, row by row."""

from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

from mlassay.bench.changes import Change, Rules, Times, fingerprint_of, judge
from mlassay.bench.programs import ProgramComparison, ProgramFacts, compare_programs
from mlassay.bench.results import Benchmark, BenchmarkRun, hardware_of
from mlassay.bench.statistics import Effect
from mlassay.kernels import match_kernels


class Gap(StrEnum):
    """Why a row has no two times to compare."""

    FAILED = "failed"
    MISSING = "missing"
    ADDED = "added"
    UNTIMED = "not timed"
    COMPILED = "compiled only"


@dataclass(frozen=True)
class KernelChange:
    name: str
    old_ms: float | None
    new_ms: float | None

    @property
    def added_ms(self) -> float:
        return (self.new_ms or 0) - (self.old_ms or 0)


@dataclass(frozen=True)
class ComparedBenchmark:
    name: str
    old: Benchmark | None
    new: Benchmark | None
    verdict: Change | Gap
    effect: Effect | None = None

    @cached_property
    def program(self) -> ProgramComparison | None:
        return programs_of(self.old, self.new) if self.old and self.new else None

    def kernel_changes(self) -> list[KernelChange]:
        """Return the largest changes in time first. A kernel goes by its new name."""
        if not (self.old and self.new and self.old.kernels_ms and self.new.kernels_ms):
            return []
        pairs = match_kernels(self.old.record.kernels, self.new.record.kernels)
        renamed = {pair.old.name: pair.new.name for pair in pairs if pair.old and pair.new}
        old = {renamed.get(name, name): ms for name, ms in self.old.kernels_ms.items()}
        new = self.new.kernels_ms
        changes = [KernelChange(name, old.get(name), new.get(name)) for name in old | new]
        return sorted(changes, key=lambda change: -abs(change.added_ms))


@dataclass(frozen=True)
class RunComparison:
    old: BenchmarkRun
    new: BenchmarkRun
    rules: Rules
    rows: list[ComparedBenchmark]

    @property
    def red(self) -> bool:
        bad = any(row.verdict in (Change.SLOWER, Gap.FAILED) for row in self.rows)
        return bad or bool(self.worse_programs) or self.new.incomplete is not None

    @property
    def worse_programs(self) -> list[ComparedBenchmark]:
        return [row for row in self.rows if row.program and row.program.red]

    @property
    def lost_old_times(self) -> list[ComparedBenchmark]:
        """Rows that only seem added: the old run failed on them, or may have stopped before."""
        return [
            row
            for row in self.rows
            if row.verdict is Gap.ADDED
            and (not row.old.record.outcome.green if row.old else self.old.incomplete is not None)
        ]

    @property
    def compared(self) -> bool:
        """Whether any row had two times from the same hardware, or was only to compile."""
        verdicts = {row.verdict for row in self.rows}
        return bool(verdicts & ({*Change, Gap.COMPILED} - {Change.OTHER_HARDWARE}))


def compare_runs(old: BenchmarkRun, new: BenchmarkRun, rules: Rules) -> RunComparison:
    """Join by case and config; by case alone if each run has one config, so that two can differ."""
    by_config = any(len({b.record.config for b in run.benchmarks}) > 1 for run in (old, new))
    olds, news = (_by_name(run, by_config) for run in (old, new))
    gaps = {name: _gap(olds.get(name), news.get(name)) for name in sorted(olds | news)}
    timed = [name for name, gap in gaps.items() if gap is None]
    judged = judge([(times_of(olds[name]), times_of(news[name])) for name in timed], rules)
    rows = [
        ComparedBenchmark(name, olds[name], news[name], judgement.change, judgement.effect)
        for name, judgement in zip(timed, judged, strict=True)
    ]
    rows += [
        ComparedBenchmark(name, olds.get(name), news.get(name), gap)
        for name, gap in gaps.items()
        if gap
    ]
    return RunComparison(old, new, rules, sorted(rows, key=lambda row: row.name))


def programs_of(old: Benchmark, new: Benchmark) -> ProgramComparison | None:
    """Return None unless both compiled, with one back end: stacks count different things."""
    records = old.record, new.record
    backends = {record.stack.backend for record in records if record.stack}
    if len(backends) > 1 or any(record.binary_bytes is None for record in records):
        return None
    found = compare_programs(*map(ProgramFacts.of, records))
    if old.record.config != new.record.config:  # Another target may simply give fewer figures.
        found.lost = []
    return found


def times_of(benchmark: Benchmark) -> Times:
    record = benchmark.record
    # Per inference, so that a change of batch size is not taken for a change of speed.
    per_inference = [time / benchmark.batch_size for time in benchmark.process_medians]
    deciles = [sorted(ms)[len(ms) // 10] / benchmark.batch_size for ms in benchmark.samples_ms]
    hardware, fingerprint = hardware_of(record), fingerprint_of(record)
    return Times(per_inference, hardware, fingerprint, benchmark.pairing, deciles)


def _by_name(run: BenchmarkRun, by_config: bool) -> dict[str, Benchmark]:
    return {b.record.label if by_config else b.record.name: b for b in run.benchmarks}


def _gap(old: Benchmark | None, new: Benchmark | None) -> Gap | None:
    if new and not new.record.outcome.green:
        return Gap.FAILED
    had, has = bool(old and old.samples_ms), bool(new and new.samples_ms)
    if had and has:
        return None
    if had or new is None:
        return Gap.MISSING
    if has or old is None:
        return Gap.ADDED
    if old.record.binary_bytes is not None and new.record.binary_bytes is None:
        return Gap.MISSING
    only_compiled = not (old.record.run_requested or new.record.run_requested)
    return Gap.COMPILED if only_compiled and programs_of(old, new) else Gap.UNTIMED
