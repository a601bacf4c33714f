"""Timing the kernels that differ between two sides, where the driver cannot profile them."""

from collections.abc import Sequence

from mlassay.backends.faults import StageError
from mlassay.backends.interface import TIME_KERNELS
from mlassay.bench.results import Benchmark
from mlassay.cases.case import Case
from mlassay.errors import MlassayError
from mlassay.kernels import match_kernels
from mlassay.pipeline.target import Target


def time_changed_kernels(
    targets: Sequence[Target], case: Case, benchmarks: Sequence[Benchmark]
) -> None:
    """Fill in both sides' `kernels_ms`. They only explain a row, so a failure is a warning."""
    # A layer's own time is already that of its kernels.
    if len(targets) != 2 or case.layer or not all(map(_can_time, targets, benchmarks)):
        return
    pairs = match_kernels(benchmarks[0].record.kernels, benchmarks[1].record.kernels)
    changed = [pair for pair in pairs if pair.changed]
    sides = [pair.old for pair in changed], [pair.new for pair in changed]
    times: list[dict[str, float]] = []
    for target, kernels in zip(targets, sides, strict=True):
        names = [kernel.name for kernel in kernels if kernel and kernel.launches]
        if not names:
            times.append({})
            continue
        try:
            with target.compiled(case) as attempt:
                times.append(attempt.time_kernels(names))
        except (StageError, MlassayError, OSError) as error:
            benchmarks[1].record.warnings.append(f"its changed kernels were not timed: {error}")
            return
    benchmarks[0].kernels_ms, benchmarks[1].kernels_ms = times


def _can_time(target: Target, benchmark: Benchmark) -> bool:
    toolchains = target.backend.toolchains
    if TIME_KERNELS not in target.backend.options or toolchains.bundle or toolchains.write_bundle:
        return False
    was_timed = bool(benchmark.samples_ms) and benchmark.record.outcome.green
    return was_timed and not benchmark.kernels_ms
