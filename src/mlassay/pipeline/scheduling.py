"""Which shard a test belongs to, and in which order tests should start."""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Self

from mlassay.cases.case import Case
from mlassay.records import Stage, read_results

# Roughly what IREE gets through in a second. It only has to rank tests that have no known time.
_SOURCE_BYTES_PER_SECOND = 10_000

Test = tuple[Case, str]
"""A case and a config's name."""
Group = tuple[str, str]
"""A case's and a config's name: the tests that share a compile, whatever their weights."""


@dataclass(frozen=True)
class Durations:
    compile_seconds: dict[Group, float]
    run_seconds: dict[tuple[Group, str], float]

    @classmethod
    def read(cls, results_file: Path | None) -> Self:
        """Take the times from an earlier run's results. A cached compile has its original time."""
        durations = cls({}, {})
        for record in read_results(results_file).records if results_file else ():
            if record.steps:
                group, total = (record.case, record.config), sum(s.seconds for s in record.steps)
                building = (Stage.QUANTIZE, Stage.COMPILE)
                compiling = sum(step.seconds for step in record.steps if step.stage in building)
                durations.compile_seconds[group] = compiling
                durations.run_seconds[group, record.variant] = total - compiling
        return durations


def assign_shards(tests: Sequence[Test], count: int, durations: Durations) -> list[int]:
    """Return each test's shard, from 1. It depends on names and times only, not on the machine."""
    groups = [(case.name, config) for case, config in tests]
    if not durations.compile_seconds:
        return [zlib.crc32("::".join(group).encode()) % count + 1 for group in groups]
    cost = {group: durations.compile_seconds.get(group) for group in groups}
    typical = median(durations.compile_seconds.values())
    seconds = {group: typical if known is None else known for group, known in cost.items()}
    for group, variant in sorted(
        (g, case.variant) for g, (case, _) in zip(groups, tests, strict=True)
    ):
        seconds[group] += durations.run_seconds.get((group, variant), 0.0)
    loads, shard_of = [0.0] * count, {}
    for group in sorted(seconds, key=lambda group: (-seconds[group], group)):
        lightest = loads.index(min(loads))
        loads[lightest] += seconds[group]
        shard_of[group] = lightest + 1
    return [shard_of[group] for group in groups]


def expected_seconds(tests: Sequence[Test], durations: Durations) -> list[float]:
    """Charge each module to one test, so that those which reuse it start late and need not wait."""
    seconds = [0.0] * len(tests)
    claimed: dict[str, set[Path]] = defaultdict(set)
    for index in sorted(range(len(tests)), key=lambda index: len(tests[index][0].modules)):
        case, config = tests[index]
        group = case.name, config
        sources = {(case.folder / name).resolve() for name in case.modules or [case.onnx or ""]}
        seconds[index] = durations.run_seconds.get((group, case.variant), 0.0)
        if not sources & claimed[config]:
            guess = sum(map(_size, sources)) / _SOURCE_BYTES_PER_SECOND
            seconds[index] += durations.compile_seconds.get(group, guess)
        claimed[config] |= sources
    return seconds


def _size(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0
