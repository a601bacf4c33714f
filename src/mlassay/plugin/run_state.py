"""What one pytest process knows of the run: its configs, their probes and the suites asked for."""

import os
import sys
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from mlassay.cases.case import Case
from mlassay.cases.suite import SuiteFinder
from mlassay.cases.walk import cases_by_folder
from mlassay.ci.log_stream import as_log
from mlassay.config.configs import load_configs
from mlassay.config.python_tests import PythonTests
from mlassay.pipeline.preflight import check_lists, probe_all, refuse_unfit, targets_for
from mlassay.pipeline.reuse import reusable_records
from mlassay.pipeline.target import Target
from mlassay.pipeline.workspace import Workspace
from mlassay.plugin.options import is_guest, run_options
from mlassay.process.progress import Progress
from mlassay.process.signals import die_with_parent
from mlassay.records import Record, Stack

_WORKER_KEY = "mlassay"


class RunState:
    """One for each pytest process, made when the plugin is configured.

    The first process probes the configs (`check_fitness`) and hands its findings to xdist's workers
    (`hand_to_worker`), so they need not probe. A worker on another machine gets none, and probes
    for itself (`check_own_machine`). Configs that tests carry are probed last (`check_selected`).
    """

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self.warnings: list[str] = []
        self.refusal: str | None = None
        """Why the run was stopped after its session had begun."""
        self._own_targets: dict[tuple[Path, str], Target] = {}
        options = run_options(config)
        handed: dict[str, Any] = getattr(config, "workerinput", {}).get(_WORKER_KEY, {})
        self._stacks = {name: Stack(**stack) for name, stack in handed.get("stacks", {}).items()}
        options = replace(options, run_id=handed.get("run_id", options.run_id))
        # Copied before pytest captures it. A local xdist worker shares it with its controller.
        terminal = os.fdopen(os.dup(sys.__stderr__.fileno()), "w") if sys.__stderr__ else None
        self.workspace = Workspace(options, Progress(terminal and as_log(terminal)))
        if "controller" in handed:
            die_with_parent(handed["controller"])
            # A worker must not read the file: it may be the results file, which is replaced by now.
            kept = handed["reusable"].items()
            self.workspace.reusable = {key: Record.model_validate_json(text) for key, text in kept}
        elif stored := config.option.reuse_results:
            self.workspace.reusable = reusable_records(stored)

    @cached_property
    def finder(self) -> SuiteFinder:
        cwd, directories = self._config.invocation_params.dir, self.workspace.options.directories
        paths = [cwd / argument.partition("::")[0] for argument in self._config.args]
        return SuiteFinder([path for path in paths if path.exists()], cwd, directories)

    @cached_property
    def cases_by_folder(self) -> dict[Path, list[Case]]:
        return cases_by_folder(self.finder, self.workspace.cache)

    @cached_property
    def targets(self) -> list[Target]:
        configs = load_configs(self._config.option.config_files)
        targets = [Target(c, self.workspace, self._stacks.get(c.name)) for c in configs]
        for target in targets:
            if target.stack:  # The controller has probed it.
                target.probed_cases = self._given_cases()
        return targets

    def targets_of(self, case: Case) -> list[Target]:
        key = case.file, case.variant
        if case.own_config and key not in self._own_targets:
            (self._own_targets[key],) = targets_for([], [case], self.workspace)
        return [self._own_targets[key]] if case.own_config else self.targets

    @property
    def runs_here(self) -> bool:
        """Tell whether tests are going to run on this machine."""
        specs = getattr(self._config.option, "tx", None) or []
        elsewhere = any("popen" not in spec.partition("//")[0] for spec in specs)
        return not (self._config.option.collectonly or elsewhere)

    def check_fitness(self) -> None:
        """Refuse a bad config or an unfit machine, once, before any test runs."""
        self.workspace.check_writable()
        targets = self.targets
        cases = self._given_cases()
        if not (cases or self._config.option.test_config_file):  # Its tests are in Python.
            return
        if self.runs_here:
            probe_all(targets, cases)
        refuse_unfit(targets)
        python_tests = None
        if is_guest(self._config):
            python_tests = PythonTests(self._config.rootpath, self._config.getini("python_files"))
        self.warnings += check_lists(targets, cases, self.finder.given, python_tests)

    def check_selected(self, tests: Iterable[tuple[Case, Target]]) -> None:
        """Try the configs that tests carry, which must wait until it is known which are selected.

        A worker refuses nothing: its controller does, or else its tests end in the error.
        """
        own = {target: case for case, target in tests if case.own_config}
        in_worker = hasattr(self._config, "workerinput")
        if not (own and (in_worker or self.runs_here)):
            return
        if given := self._config.option.config_files:
            note = f"tests that carry their own flags and device ignore {', '.join(given)}"
            self.warnings = list(dict.fromkeys([*self.warnings, note]))
        probe_all(list(own), list(own.values()))
        if not in_worker:
            refuse_unfit(list(own))

    def check_own_machine(self) -> None:
        """A worker on another machine tries its own devices. If one is unfit, its tests say so."""
        if not self._stacks and (cases := self._given_cases()):
            probe_all(self.targets, cases)

    def hand_to_worker(self, worker_input: dict[str, Any]) -> None:
        stacks = {t.config.name: t.stack.model_dump() for t in self.targets if t.stack}
        worker_input[_WORKER_KEY] = {
            "stacks": stacks,
            "run_id": self.workspace.options.run_id,
            "controller": os.getpid(),
            "reusable": {key: r.model_dump_json() for key, r in self.workspace.reusable.items()},
        }

    def _given_cases(self) -> list[Case]:
        """Return the cases that run under --config-files."""
        found = (case for cases in self.cases_by_folder.values() for case in cases)
        return [case for case in found if case.own_config is None]


STATE = pytest.StashKey[RunState]()
