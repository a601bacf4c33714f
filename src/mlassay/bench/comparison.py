"""Comparing two benchmark runs: `compare_runs` joins their rows, and `judge` judges the times.

`assess` makes one verdict of a row's time and its program.
Baselines and bisection call `judge` too, so one set of rules decides what "slower" means.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property

from mlassay.bench.programs import ProgramComparison, ProgramFacts, compare_programs
from mlassay.bench.results import Benchmark, BenchmarkRun, OutputStatus, hardware_of
from mlassay.bench.statistics import (
    FEWEST_PROCESSES,
    Effect,
    geometric_mean_effect,
    holm,
    paired_effect,
    unpaired_effect,
)
from mlassay.kernels import match_kernels
from mlassay.metrics import TIME
from mlassay.records import Record
from mlassay.storage.cache import digest_of

DEFAULT_THRESHOLD = TIME.slack
_FALSE_VERDICTS = 0.01
"""Of whole tables. At the usual 5%, one pull request in forty would be red on noise."""


class Change(StrEnum):
    SLOWER = "slower"
    NOISY = "too noisy to tell"
    FASTER = "faster"
    SAME = "no change"
    IDENTICAL = "identical binary"
    OTHER_HARDWARE = "other hardware"


class Assessment(StrEnum):
    """What the new side is to the old, all metrics taken together. The gravest comes first."""

    REGRESSED = "regressed"
    MIXED = "mixed"
    UNTIMED = "changed, not yet timed"
    IMPROVED = "improved"
    NO_WORSE = "no regression"
    """Other code that is as fast, or the same figures without a hash to tell more."""
    UNCHANGED = "unchanged"


@dataclass(frozen=True)
class Times:
    """One side of a comparison."""

    per_process_ms: Sequence[float]
    hardware: str | None
    fingerprint: str | None
    pairing: str | None = None
    undisturbed_ms: Sequence[float] = ()
    """Each process's lowest decile. Other processes only add time, so it varies far less."""


@dataclass(frozen=True)
class Judgement:
    change: Change
    effect: Effect | None = None
    times: tuple[Sequence[float], Sequence[float]] = field(default=((), ()), compare=False)
    """The old and the new, one for each process, from which the effect comes."""


@dataclass(frozen=True)
class Overall:
    """The geometric mean of several benchmarks' changes in time."""

    effect: Effect
    count: int
    unchecked: bool
    """They ran unchecked, on one side or both. Otherwise all are verified."""


@dataclass(frozen=True)
class Rules:
    threshold: float = DEFAULT_THRESHOLD
    excuse_identical: bool = True


def fingerprint_of(record: Record) -> str | None:
    """Identify a binary with all that runs it, or return None if either is unknown."""
    stack = record.stack
    if not (record.binary_sha256 and stack and "runtime_sha256" in stack.details):
        return None
    runtime = [stack.details["runtime_sha256"], stack.driver]
    # A stack without run flags has one set of options, such as threads, for both stages.
    flags = record.run_flags or record.compile_flags
    return digest_of([record.binary_sha256, runtime, flags, record.environment])


def judge(pairs: Sequence[tuple[Times, Times]], rules: Rules) -> list[Judgement]:
    """Judge each old and new together, with Holm's correction for the number of rows."""
    effects = [_effect(old, new) for old, new in pairs]
    excuses = [_excuse(old, new, rules) for old, new in pairs]
    p_values = {}
    for row, effect in enumerate(effects):
        if effect and not excuses[row]:
            p_values[row] = effect.p_value
    significant = dict(zip(p_values, holm(list(p_values.values()), _FALSE_VERDICTS), strict=True))
    judgements = []
    for row, effect in enumerate(effects):
        change = excuses[row] or _change(effect, significant.get(row, False), rules.threshold)
        judgements.append(Judgement(change, effect, _compared_times(*pairs[row])))
    return judgements


def with_time(program: ProgramComparison, time: Change | None) -> ProgramComparison:
    """A measured gain in time makes up for a larger binary, as any other gain does."""
    return replace(program, gains=[*program.gains, TIME]) if time is Change.FASTER else program


def assess(program: ProgramComparison, time: Change | None) -> Assessment:
    if program.red or time is Change.SLOWER:
        return Assessment.REGRESSED
    if program.losses:
        return Assessment.MIXED
    if time is Change.FASTER:
        return Assessment.IMPROVED
    if program.same_code or time is Change.IDENTICAL:
        return Assessment.UNCHANGED
    is_timed = time is Change.SAME
    gains = [m for m in program.gains if is_timed or (m.proves_gain and not m.compile_cost)]
    if gains:
        return Assessment.IMPROVED
    return Assessment.NO_WORSE if is_timed or program.same_code is None else Assessment.UNTIMED


def overall(rows: Sequence[tuple[Judgement | None, OutputStatus]]) -> list[Overall]:
    """Return a mean of the verified rows, and one of the unchecked, where there are several."""
    means = []
    for wanted in (OutputStatus.VERIFIED, OutputStatus.UNCHECKED):
        times = [one.times for one, status in rows if one and one.effect and status is wanted]
        if len(times) > 1:
            unchecked = wanted is OutputStatus.UNCHECKED
            means.append(Overall(geometric_mean_effect(times), len(times), unchecked))
    return means


def _effect(old: Times, new: Times) -> Effect | None:
    fewest = min(len(old.per_process_ms), len(new.per_process_ms))
    if old.hardware != new.hardware or fewest < FEWEST_PROCESSES:
        return None
    test = paired_effect if _took_turns(old, new) else unpaired_effect
    return test(*_compared_times(old, new))


def _compared_times(old: Times, new: Times) -> tuple[Sequence[float], Sequence[float]]:
    if _took_turns(old, new) and old.undisturbed_ms and new.undisturbed_ms:
        return old.undisturbed_ms, new.undisturbed_ms
    return old.per_process_ms, new.per_process_ms


def _took_turns(old: Times, new: Times) -> bool:
    as_many = len(old.per_process_ms) == len(new.per_process_ms)
    return old.pairing is not None and old.pairing == new.pairing and as_many


def _excuse(old: Times, new: Times, rules: Rules) -> Change | None:
    if old.hardware != new.hardware:
        return Change.OTHER_HARDWARE
    identical = old.fingerprint is not None and old.fingerprint == new.fingerprint
    return Change.IDENTICAL if identical and rules.excuse_identical else None


def _change(effect: Effect | None, significant: bool, threshold: float) -> Change:
    if effect is None:
        return Change.NOISY
    if significant and abs(effect.change) >= threshold:
        return Change.SLOWER if effect.change > 0 else Change.FASTER
    ruled_out = -threshold < effect.low and effect.high < threshold
    return Change.SAME if significant or ruled_out else Change.NOISY


class Gap(StrEnum):
    """Why a row has no two times to compare."""

    FAILED = "failed"
    MISSING = "missing"
    UNLIKE = "not comparable"
    """Both have a time, but the outputs behind them differ in their `OutputStatus`."""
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


def kernel_changes(old: Benchmark, new: Benchmark, *, only_changed: bool) -> list[KernelChange]:
    """Return the largest changes in time first. A kernel goes by its new name."""
    if not (old.kernels_ms and new.kernels_ms):
        return []
    pairs = match_kernels(old.record.kernels, new.record.kernels)
    renamed = {pair.old.name: pair.new.name for pair in pairs if pair.old and pair.new}
    before = {renamed.get(name, name): ms for name, ms in old.kernels_ms.items()}
    changed = {pair.kernel.name for pair in pairs if pair.changed}
    changes = []
    for name in before | new.kernels_ms:
        if name in changed or not only_changed:
            changes.append(KernelChange(name, before.get(name), new.kernels_ms.get(name)))
    return sorted(changes, key=lambda change: -abs(change.added_ms))


@dataclass(frozen=True)
class ComparedBenchmark:
    name: str
    old: Benchmark | None
    new: Benchmark | None
    verdict: Change | Gap
    judgement: Judgement | None = None

    @property
    def effect(self) -> Effect | None:
        return self.judgement.effect if self.judgement else None

    @property
    def output_status(self) -> OutputStatus:
        """That of the side of which less is known."""
        sides = [side.output_status for side in (self.old, self.new) if side]
        return max(sides, key=list(OutputStatus).index)

    @cached_property
    def program(self) -> ProgramComparison | None:
        program = programs_of(self.old, self.new) if self.old and self.new else None
        return program and with_time(program, self._time)

    @property
    def assessment(self) -> Assessment | None:
        """None if there is neither a program nor a time to compare."""
        if self.verdict is Gap.FAILED:
            return Assessment.REGRESSED
        if self.program is None and self._time is None:
            return None
        return assess(self.program or ProgramComparison(), self._time)

    @property
    def _time(self) -> Change | None:
        return self.judgement.change if self.judgement else None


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
    def overall(self) -> list[Overall]:
        return overall([(row.judgement, row.output_status) for row in self.rows])

    @property
    def worse_programs(self) -> list[ComparedBenchmark]:
        return [row for row in self.rows if row.program and row.program.red]

    @property
    def lost_old_times(self) -> list[ComparedBenchmark]:
        """Rows that only seem added: the old run failed on them, or may have stopped before."""
        lost = []
        for row in self.rows:
            if row.old:
                old_is_missing = not row.old.record.outcome.green
            else:
                old_is_missing = self.old.incomplete is not None
            if row.verdict is Gap.ADDED and old_is_missing:
                lost.append(row)
        return lost

    @property
    def compared(self) -> bool:
        """Whether any row had two times from the same hardware, or was only to compile."""
        verdicts = {row.verdict for row in self.rows}
        return bool(verdicts & ({*Change, Gap.COMPILED} - {Change.OTHER_HARDWARE}))


def compare_runs(old: BenchmarkRun, new: BenchmarkRun, rules: Rules) -> RunComparison:
    """Join by case and config; by case alone if each run has one config, so that two can differ."""
    by_config = _has_several_configs(old) or _has_several_configs(new)
    olds, news = _by_name(old, by_config), _by_name(new, by_config)
    rows, timed = [], []
    for name in sorted(olds | news):
        if gap := _gap(olds.get(name), news.get(name)):
            rows.append(ComparedBenchmark(name, olds.get(name), news.get(name), gap))
        else:
            timed.append(name)
    judgements = judge([(times_of(olds[name]), times_of(news[name])) for name in timed], rules)
    for name, judged in zip(timed, judgements, strict=True):
        rows.append(ComparedBenchmark(name, olds[name], news[name], judged.change, judged))
    return RunComparison(old, new, rules, sorted(rows, key=lambda row: row.name))


def programs_of(old: Benchmark, new: Benchmark) -> ProgramComparison | None:
    """Return None unless both compiled, with one back end: stacks count different things."""
    records = old.record, new.record
    backends = {record.stack.backend for record in records if record.stack}
    if len(backends) > 1 or any(record.binary_bytes is None for record in records):
        return None
    in_turns = old.compile_pairing is not None and old.compile_pairing == new.compile_pairing
    found = compare_programs(*map(ProgramFacts.of_benchmark, (old, new)), in_turns=in_turns)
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


def _has_several_configs(run: BenchmarkRun) -> bool:
    return len({benchmark.record.config for benchmark in run.benchmarks}) > 1


def _by_name(run: BenchmarkRun, by_config: bool) -> dict[str, Benchmark]:
    return {b.record.label if by_config else b.record.name: b for b in run.benchmarks}


def _are_alike(old: Benchmark, new: Benchmark) -> bool:
    """Another stack may be unchecked only because the references are its own."""
    backends = {side.record.stack.backend for side in (old, new) if side.record.stack}
    return old.output_status is new.output_status or (
        len(backends) > 1 and not (old.wrong or new.wrong)
    )


def _gap(old: Benchmark | None, new: Benchmark | None) -> Gap | None:
    if new and not new.record.outcome.green:
        return Gap.FAILED
    had, has = bool(old and old.samples_ms), bool(new and new.samples_ms)
    if old and new and had and has:
        return None if _are_alike(old, new) else Gap.UNLIKE
    if had or new is None:
        return Gap.MISSING
    if has or old is None:
        return Gap.ADDED
    if old.record.binary_bytes is not None and new.record.binary_bytes is None:
        return Gap.MISSING
    only_compiled = not (old.record.run_requested or new.record.run_requested)
    return Gap.COMPILED if only_compiled and programs_of(old, new) else Gap.UNTIMED
