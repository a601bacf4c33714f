"""Spreading tests over workers and over the jobs of a matrix."""

import os
from pathlib import Path
from typing import Any

import pytest

from mlassay.pipeline.scheduling import Durations, assign_shards, expected_seconds
from mlassay.plugin.items import CaseItem
from mlassay.records import Shard
from mlassay.system.cache import digest_of

_SHARD_KEY = "mlassay_shard"


class Distribution:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._in_worker = hasattr(config, "workerinput")
        self._durations = Durations.read(config.option.durations_file)
        self.shard: Shard | None = None
        if self._in_worker:
            _keep_retry_plugin_offline(config)
        elif getattr(config.option, "maxschedchunk", 0) is None:
            config.option.maxschedchunk = 1  # Or the first worker would get all the longest tests.
        if getattr(config.option, "tx", None) and not config.option.rsyncdir:
            _send_full_paths(config)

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


def _keep_retry_plugin_offline(config: pytest.Config) -> None:
    """pytest-retry's workers connect to localhost, on a port that only -n sets: --tx would crash.

    The pipeline does the retries and records them, so that connection carries nothing.
    """
    from pytest_retry import retry_plugin, server

    config.workerinput.setdefault("server_port", 0)  # type: ignore[attr-defined]
    setattr(retry_plugin, "ClientReporter", lambda _port: server.OfflineReporter())  # noqa: B010


def _send_full_paths(config: pytest.Config) -> None:
    """Remote workers find the suites at the paths they have here. xdist would insist on rsync."""
    from xdist import workermanage

    def in_full(argument: str) -> str:
        option, equals, value = (
            argument.rpartition("=") if argument[:2] == "--" else ("", "", argument)
        )
        exists = value and os.path.exists(value.partition("::")[0])  # noqa: PTH110
        return f"{option}{equals}{Path.cwd() / value}" if exists else argument

    def rewrite(_roots: object, arguments: list[str]) -> list[str]:
        pairs = zip(["", *arguments], arguments, strict=False)
        given = [text if before in ("-k", "-m") else in_full(text) for before, text in pairs]
        by_default = config.args_source is not pytest.Config.ArgsSource.ARGS
        return [*map(in_full, config.args if by_default else []), *given]

    workermanage.make_reltoroot = rewrite
