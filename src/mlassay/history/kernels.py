"""The kernels behind a shift: what the stored runs either side of it say about them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from statistics import median
from typing import NamedTuple

from mlassay.bench.programs import kernel_rises
from mlassay.history.entries import HistoryRow
from mlassay.history.findings import Finding
from mlassay.history.series import History, Run
from mlassay.history.store import read_file, read_kernels
from mlassay.kernels import Kernel, KernelPair, match_kernels
from mlassay.metrics import TIME

_RUNS_A_SIDE = 3
_LEAST_SHARE = 0.05
"""Of the largest change in a kernel's time. Smaller ones are left out as noise."""


@dataclass(frozen=True)
class KernelChange:
    name: str
    pair: KernelPair | None = None
    """Its facts either side, if they were recorded."""
    before_ms: float | None = None
    after_ms: float | None = None

    @property
    def growth_ms(self) -> float:
        return (self.after_ms or 0) - (self.before_ms or 0)


class _Program(NamedTuple):
    kernels: list[Kernel]
    times: dict[str, float]


def changed_kernels(history: History, finding: Finding) -> list[KernelChange]:
    """Return the kernels that differ across the shift. If they were timed, the slowed go first."""
    if finding.key not in history.with_kernels:
        return []
    name, shift = finding.key.benchmark, finding.shift
    old = _programs(name, finding.runs[: shift.earliest][::-1][:_RUNS_A_SIDE])
    new = _programs(name, finding.runs[shift.latest :][:_RUNS_A_SIDE])
    if not (old and new):
        return []
    pairs = []
    if old[0].kernels and new[0].kernels:
        pairs = match_kernels(old[0].kernels, new[0].kernels)
    if finding.metric.of_kernel:
        pairs = [rise.pair for rise in kernel_rises(finding.metric, pairs)]
    elif finding.metric is TIME and (timed := _changed_times(old, new, pairs)):
        return timed
    return [KernelChange(pair.kernel.name, pair) for pair in pairs if pair.changed]


def _changed_times(
    old: Sequence[_Program], new: Sequence[_Program], pairs: Sequence[KernelPair]
) -> list[KernelChange]:
    before, after = _median_times(old), _median_times(new)
    if not (before and after):
        return []
    # A name holds a number that shifts from compile to compile, so the pairs go first.
    changes = []
    for pair in pairs:
        before_ms = before.pop(pair.old.name, None) if pair.old else None
        after_ms = after.pop(pair.new.name, None) if pair.new else None
        changes.append(KernelChange(pair.kernel.name, pair, before_ms, after_ms))
    for name in after | before:
        changes.append(KernelChange(name, None, before.get(name), after.get(name)))
    least = _LEAST_SHARE * max(abs(change.growth_ms) for change in changes)
    changes = [change for change in changes if abs(change.growth_ms) > least]
    return sorted(changes, key=lambda change: -change.growth_ms)


def _median_times(programs: Sequence[_Program]) -> dict[str, float]:
    """Use only the programs that name their kernels as the first does."""
    times = defaultdict(list)
    for program in programs:
        if program.kernels == programs[0].kernels:
            for name, ms in program.times.items():
                times[name].append(ms)
    return {name: median(of_kernel) for name, of_kernel in times.items()}


def _programs(name: str, runs: Sequence[Run]) -> list[_Program]:
    """Kernels are read again here, since few of a history's rows are ever asked for them."""
    programs = []
    for run in (run for run in runs if run.header.kind == "benchmarks"):
        row = _rows(run.path)[name]
        if row.kernels or row.kernels_ms:
            kernels = read_kernels(run.path.parents[1], row.kernels) if row.kernels else []
            programs.append(_Program(kernels, row.kernels_ms or {}))
    return programs


@lru_cache(maxsize=16)
def _rows(path: Path) -> dict[str, HistoryRow]:
    """A stored file never changes, and many findings fall on the same nights."""
    return {row.name: row for row in read_file(path)[1]}
