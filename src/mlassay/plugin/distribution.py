"""Spreading tests over the shards of a CI matrix, and starting the longest first on workers."""

import zlib
from collections import defaultdict
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from statistics import median
from typing import Any, Self

import pytest

from mlassay.cases.case import Case
from mlassay.plugin import patches
from mlassay.plugin.collection import CaseItem, subject_of
from mlassay.plugin.run_state import STATE
from mlassay.records import Shard, Stage, read_results
from mlassay.storage.cache import digest_of

_SHARD_KEY = "mlassay_shard"
_DURATIONS_KEY = "mlassay_durations"
# Roughly what IREE gets through in a second. It only has to rank tests that have no known time.
_SOURCE_BYTES_PER_SECOND = 10_000

_Test = tuple[Case, str]
"""A case and a config's name."""
_Group = tuple[str, str]
"""A case's and a config's name: the tests that share a compile, whatever their weights."""


class Distribution:
    """The hooks that keep this job's shard and order its tests.

    Under xdist only the workers collect. The controller hands them the earlier run's times, and
    learns of the shard from them when they end.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._in_worker = hasattr(config, "workerinput")
        # A worker must not read the file: it may be the results file, which is replaced by now.
        if handed := getattr(config, "workerinput", {}).get(_DURATIONS_KEY):
            self._durations = Durations(*handed)
        else:
            self._durations = Durations.read(config.option.durations_file)
        self.shard: Shard | None = None
        if self._in_worker:
            patches.keep_retry_plugin_offline(config)
        elif getattr(config.option, "maxschedchunk", 0) is None:
            config.option.maxschedchunk = 1  # Or the first worker would get all the longest tests.
        if getattr(config.option, "tx", None) and not config.option.rsyncdir:
            patches.send_full_paths(config)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        if self._config.option.shard:
            self._take_shard(items)
        if self._in_worker:
            ours = [item for item in items if isinstance(item, CaseItem)]
            tests = [(item.case, item.target.config.name) for item in ours]
            seconds: dict[pytest.Item, float] = dict(
                zip(ours, expected_seconds(tests, self._durations), strict=True)
            )
            # Ties are mixed, so that some workers compile while others wait for the GPU.
            places = {item: zlib.crc32(item.nodeid.encode()) for item in seconds}
            items.sort(key=lambda item: (-seconds.get(item, 0.0), places.get(item, 0)))

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[_DURATIONS_KEY] = astuple(self._durations)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if shard := getattr(node, "workeroutput", {}).get(_SHARD_KEY):
            self.shard = Shard(**shard)

    def _take_shard(self, items: list[pytest.Item]) -> None:
        index, count = self._config.option.shard
        ours = {item: subject for item in items if (subject := subject_of(item))}
        tests = [(case, target.config.name) for case, target in ours.values()]
        shards = assign_shards(tests, count, self._durations)
        plan = sorted(
            (case.name, case.variant, config, shard)
            for (case, config), shard in zip(tests, shards, strict=True)
        )
        self.shard = Shard(index=index, count=count, tests_in_all=len(plan), plan=digest_of(plan))
        if self._in_worker:
            self._config.workeroutput[_SHARD_KEY] = self.shard.model_dump()  # type: ignore[attr-defined]
        others = {item for item, shard in zip(ours, shards, strict=True) if shard != index}
        items[:] = [item for item in items if item not in others]
        self._config.hook.pytest_deselected(items=list(others))


class LostWorkers:
    """The controller's hooks that carry on without a worker, and account for every test."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._collected: Sequence[str] | None = None
        self._ended: set[str] = set()
        self._any_lost = False

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        patches.ignore_lost_connection(node)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._collected = ids

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, error: object) -> None:
        self._any_lost |= error is not None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "teardown" or report.failed:
            self._ended.add(report.nodeid)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        patches.go_on_without_lost_workers(self._config)
        result = yield
        if self._any_lost:
            if self._collected is None:  # pytest would say that there are no tests.
                why = "A worker was lost before it had collected the tests, and none was left."
                self._config.stash[STATE].refusal = why
                raise pytest.Session.Failed(why)
            for test in self._collected:
                if test not in self._ended:
                    self._report_not_run(test)
        return result

    def _report_not_run(self, test: str) -> None:
        file, why = test.partition("::")[0], "a worker was lost, and no other was left to run it"
        report = pytest.TestReport(test, (file, None, test), {}, "failed", why, "setup")
        self._config.hook.pytest_runtest_logreport(report=report)


@dataclass(frozen=True)
class Durations:
    compile_seconds: dict[_Group, float]
    run_seconds: dict[tuple[_Group, str], float]

    @classmethod
    def read(cls, results_file: Path | None) -> Self:
        """Take the times from an earlier run's results. A cached compile has its original time."""
        durations = cls({}, {})
        if results_file is None:
            return durations
        for record in read_results(results_file).records:
            if record.steps:
                group = record.program_name, record.config
                total = sum(step.seconds for step in record.steps)
                building = (Stage.QUANTIZE, Stage.COMPILE)
                compiling = sum(step.seconds for step in record.steps if step.stage in building)
                durations.compile_seconds[group] = compiling
                durations.run_seconds[group, record.variant] = total - compiling
        return durations


def assign_shards(tests: Sequence[_Test], count: int, durations: Durations) -> list[int]:
    """Return each test's shard, from 1. It depends on names and times only, not on the machine."""
    groups = [(case.program_name, config) for case, config in tests]
    if not durations.compile_seconds:
        return [zlib.crc32("::".join(group).encode()) % count + 1 for group in groups]
    typical = median(durations.compile_seconds.values())
    seconds = {group: durations.compile_seconds.get(group, typical) for group in groups}
    variants = [case.variant for case, _ in tests]
    # Sorted, since a sum of floats depends on its order, and every shard must get the same one.
    for group, variant in sorted(zip(groups, variants, strict=True)):
        seconds[group] += durations.run_seconds.get((group, variant), 0.0)
    loads, shard_of = [0.0] * count, {}
    for group in sorted(seconds, key=lambda group: (-seconds[group], group)):
        lightest = loads.index(min(loads))
        loads[lightest] += seconds[group]
        shard_of[group] = lightest + 1
    return [shard_of[group] for group in groups]


def expected_seconds(tests: Sequence[_Test], durations: Durations) -> list[float]:
    """Charge each module to one test, so that those which reuse it start late and need not wait."""
    seconds = [0.0] * len(tests)
    claimed: dict[str, set[Path]] = defaultdict(set)
    for index in sorted(range(len(tests)), key=lambda index: len(tests[index][0].modules)):
        case, config = tests[index]
        group = case.program_name, config
        sources = {(case.folder / name).resolve() for name in case.modules or case.onnx_files}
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
