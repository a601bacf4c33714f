"""Spreading tests over workers and over the jobs of a matrix."""

from dataclasses import astuple
from typing import Any

import pytest

from mlassay.pipeline.scheduling import Durations, assign_shards, expected_seconds
from mlassay.plugin import patches
from mlassay.plugin.items import CaseItem
from mlassay.records import Shard
from mlassay.storage.cache import digest_of

_SHARD_KEY = "mlassay_shard"
_DURATIONS_KEY = "mlassay_durations"


class Distribution:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._in_worker = hasattr(config, "workerinput")
        # A worker must not read the file: it may be the results file, which is replaced by now.
        handed = getattr(config, "workerinput", {}).get(_DURATIONS_KEY)
        self._durations = (
            Durations(*handed) if handed else Durations.read(config.option.durations_file)
        )
        self.shard: Shard | None = None
        if self._in_worker:
            patches.keep_retry_plugin_offline(config)
        elif getattr(config.option, "maxschedchunk", 0) is None:
            config.option.maxschedchunk = 1  # Or the first worker would get all the longest tests.
        if getattr(config.option, "tx", None) and not config.option.rsyncdir:
            patches.send_full_paths(config)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        ours = [item for item in items if isinstance(item, CaseItem)]
        if self._config.option.shard:
            ours = self._take_shard(ours, items)
        if self._in_worker:
            tests = [(item.case, item.target.config.name) for item in ours]
            seconds: dict[pytest.Item, float] = dict(
                zip(ours, expected_seconds(tests, self._durations), strict=True)
            )
            items.sort(key=lambda item: -seconds.get(item, 0.0))

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[_DURATIONS_KEY] = astuple(self._durations)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if shard := getattr(node, "workeroutput", {}).get(_SHARD_KEY):
            self.shard = Shard(**shard)

    def _take_shard(self, ours: list[CaseItem], items: list[pytest.Item]) -> list[CaseItem]:
        index, count = self._config.option.shard
        tests = [(item.case, item.target.config.name) for item in ours]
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
        return [item for item in ours if item not in others]
