"""What one pytest process knows of the run: its configs, their probes and the suites asked for."""

import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from mlassay.export.generated_suites import cases_under, generated_cases
from mlassay.pipeline.target import Target
from mlassay.pipeline.workspace import Workspace
from mlassay.plugin.options import run_options
from mlassay.records import Stack
from mlassay.spec.case import Case
from mlassay.spec.config import load_configs
from mlassay.spec.discovery import walk_folders
from mlassay.spec.staleness import stale_entries
from mlassay.spec.suite import SUITE_FILE, SuiteFinder
from mlassay.system.errors import UnfitError
from mlassay.system.machine import bundle_root
from mlassay.system.progress import Progress

_WORKER_KEY = "mlassay"


class RunState:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self.warnings: list[str] = []
        options = run_options(config)
        handed: dict[str, Any] = getattr(config, "workerinput", {}).get(_WORKER_KEY, {})
        self._stacks = {name: Stack(**stack) for name, stack in handed.get("stacks", {}).items()}
        options = replace(options, run_id=handed.get("run_id", options.run_id))
        # Copied before pytest captures it. A local xdist worker shares it with its controller.
        terminal = os.fdopen(os.dup(sys.__stderr__.fileno()), "w") if sys.__stderr__ else None
        self.workspace = Workspace(options, Progress(terminal))

    @cached_property
    def finder(self) -> SuiteFinder:
        cwd = self._config.invocation_params.dir
        paths = [cwd / argument.partition("::")[0] for argument in self._config.args]
        return SuiteFinder([path for path in paths if path.exists()], cwd)

    @cached_property
    def cases_by_folder(self) -> dict[Path, list[Case]]:
        """The cases under the given paths. A generated suite's are under its own folder."""
        found = {}
        for root in self.finder.given:
            for folder, files, cases in walk_folders(root, self.finder):
                if SUITE_FILE in files:
                    cases += generated_cases(self.finder.suite_of(folder), self.workspace.cache)
                if cases:
                    found[folder] = cases
        # Records go by name, so cases of different suites must not share one.
        while clashes := _roots_that_share_a_name(found.values()):
            for cases in found.values():
                if (suite := cases[0].suite).root in clashes:
                    wider = replace(suite, named_from=(suite.named_from or suite.root).parent)
                    cases[:] = [replace(case, suite=wider) for case in cases]
        return found

    @cached_property
    def targets(self) -> list[Target]:
        configs = load_configs(self._config.option.config_files)
        return [Target(c, self.workspace, self._stacks.get(c.name)) for c in configs]

    def check_fitness(self) -> None:
        """Refuse a bad config or an unfit machine, once, before any test runs."""
        self.workspace.check_writable()
        targets = self.targets
        cases = self._given_cases()
        if not cases:
            return
        specs = getattr(self._config.option, "tx", None) or []
        elsewhere = any("popen" not in spec.partition("//")[0] for spec in specs)
        if not (self._config.option.collectonly or elsewhere):
            _probe_all(targets, cases)
        if problems := [target.unfit for target in targets if target.unfit]:
            raise UnfitError("\n\n".join(problems))
        self._check_lists(cases)

    def check_own_machine(self) -> None:
        """A worker on another machine tries its own devices. If one is unfit, its tests say so."""
        if not self._stacks and (cases := self._given_cases()):
            _probe_all(self.targets, cases)

    def hand_to_worker(self, worker_input: dict[str, Any]) -> None:
        stacks = {t.config.name: t.stack.model_dump() for t in self.targets if t.stack}
        worker_input[_WORKER_KEY] = {"stacks": stacks, "run_id": self.workspace.options.run_id}

    def _check_lists(self, cases: list[Case]) -> None:
        suites = {case.suite.root: case.suite for case in cases}
        names = {suite.name for suite in suites.values() if suite.name}
        strict = any(map(self.workspace.options.is_strict, suites.values()))
        bundled = bundle_root() / "suites"

        def whole_suites(with_bundled: bool) -> Iterator[Case]:
            yield from cases
            for root in [*suites, *([bundled] if with_bundled else [])]:
                yield from cases_under(root, self.finder, self.workspace.cache, unrequested=True)

        for target in self.targets:
            ours = target.config.path.parent == bundle_root() / "configs" or strict
            self.warnings += stale_entries(target.config, whole_suites(ours), names)
        if strict and self.warnings:
            remedy = "Remove them, or allow them with --no-strict-checks."
            raise UnfitError("\n".join([*self.warnings, remedy]))

    def _given_cases(self) -> list[Case]:
        return [case for cases in self.cases_by_folder.values() for case in cases]


def _probe_all(targets: list[Target], cases: list[Case]) -> None:
    for target in targets:
        try:
            target.probe(cases)
        except UnfitError as error:
            target.unfit = str(error)


def _roots_that_share_a_name(folders: Iterable[list[Case]]) -> set[Path]:
    firsts = [cases[0] for cases in folders]
    if len({case.suite.root for case in firsts}) < 2:
        return set()
    places: dict[str, dict[Path, Path]] = defaultdict(dict)
    for case in firsts:
        places[case.name][case.folder] = case.suite.root
    return {root for roots in places.values() if len(roots) > 1 for root in roots.values()}
