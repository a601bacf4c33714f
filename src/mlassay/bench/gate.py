"""Holding a run against its baselines."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from mlassay.bench.baselines import Baseline, Baselines, can_be_baseline
from mlassay.bench.changes import Change, Judgement, Rules, Times, judge
from mlassay.bench.comparison import times_of
from mlassay.bench.programs import ProgramComparison, ProgramFacts, compare_programs
from mlassay.bench.results import Benchmark, hardware_of


@dataclass(frozen=True)
class Check:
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
    pairs = {
        index: (_times(baseline, benchmark), times_of(benchmark))
        for index, (benchmark, baseline) in enumerate(zip(benchmarks, found, strict=True))
        if baseline and baseline.process_medians_ms and benchmark.samples_ms
    }
    judged = dict(zip(pairs, judge(list(pairs.values()), rules), strict=True))
    return [Check(b, found[index], judged.get(index)) for index, b in enumerate(benchmarks)]


def _times(baseline: Baseline, benchmark: Benchmark) -> Times:
    per_inference = [time / baseline.batch_size for time in baseline.process_medians_ms]
    return Times(per_inference, hardware_of(benchmark.record), baseline.fingerprint)
