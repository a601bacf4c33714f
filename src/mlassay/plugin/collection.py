"""Turning case folders into pytest's tree: a `CaseFolder`, its `CaseSource`s, their `CaseItem`s.

`CaseItem.runtest` is where a test enters the pipeline.
"""

import os
import re
from collections.abc import Iterator
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from mlassay.cases.case import OPT_IN_MARK, Case
from mlassay.cases.suite import SUITE_FILE
from mlassay.cases.walk import can_enter, scan_folder
from mlassay.pipeline.target import Target
from mlassay.plugin.run_state import RunState
from mlassay.plugin.verdicts import RedTestError, conclude

# pytest and its plugins would skip, excuse or repeat a test with one of these, whatever its record.
_MARKS_THAT_ACT = frozenset(
    {"skip", "skipif", "xfail", "flaky", "timeout", "filterwarnings", "parametrize", "usefixtures"}
)

PYTHON_TEST = pytest.StashKey[tuple[Case, Target]]()
"""Of a test that uses `assay`: a case that stands for it by its name, and its config."""


def subject_of(item: pytest.Item) -> tuple[Case, Target] | None:
    """Return what the item tests, or None for one of the project's other tests."""
    if isinstance(item, CaseItem):
        return item.case, item.target
    return item.stash.get(PYTHON_TEST, None)


class CaseItem(pytest.Item):
    """A test: one case under one config."""

    def __init__(self, *, case: Case, target: Target, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.case, self.target = case, target
        for mark in case.marks:
            if mark not in _MARKS_THAT_ACT:
                self.add_marker(mark)
        # The name that the old harness gave this test, for `-k` in existing scripts.
        self.extra_keyword_matches.add(f"{target.config.name}_{case.variant or 'test'}")
        below = case.folder.parts[len(case.suite.root.parts) :]
        # The name by which that harness's lists, and its script that updates them, know the case.
        self.user_properties.append(("relative_test_directory_name", "/".join(below) or case.name))

    def runtest(self) -> None:
        record = self.target.test(self.case)
        for mark in self.case.marks:
            if mark in _MARKS_THAT_ACT:
                record.warnings.append(
                    f"the mark '{mark}' has no effect: only a config's lists skip or excuse a test"
                )
        conclude(self, [record])

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, RedTestError | pytest.xfail.Exception):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        name = "/".join(filter(None, [self.case.name, self.case.variant]))
        return self.path, 0, f"{name} [{self.target.config.name}]"


class CaseSource(pytest.File):
    """The file that defines some cases."""

    def __init__(self, *, cases: list[Case], state: RunState, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._cases, self._state = cases, state

    def collect(self) -> Iterator[CaseItem]:
        for case in self._cases:
            for target in self._state.targets_of(case):
                label = _label(case, target)
                # Given as text: --lf finds only ids that pytest has split as it splits its own.
                node_id = f"{self.nodeid}::{label}"
                yield CaseItem.from_parent(
                    self, name=label, nodeid=node_id, case=case, target=target
                )


class CaseFolder(pytest.Directory):
    """Offers only its Python files to other plugins: offering is most of what collecting costs."""

    def __init__(
        self, *, cases: list[Case], others: list[str], state: RunState, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self._cases, self._others, self._state = cases, others, state

    def collect(self) -> Iterator[pytest.Collector]:
        by_file: dict[Path, list[Case]] = {}
        for case in self._cases:
            by_file.setdefault(_source_file(self.path, case), []).append(case)
        for file, cases in by_file.items():
            if _is_ignored(file, self.config):
                continue
            node_id = _file_id(self.nodeid, file)
            yield CaseSource.from_parent(
                self, path=file, nodeid=node_id, cases=cases, state=self._state
            )
        hooks = self.config.hook
        for path in (self.path / name for name in self._others):
            asked = self.session.isinitpath(path, with_parents=True)
            if not asked and hooks.pytest_ignore_collect(collection_path=path, config=self.config):
                continue
            if path.is_dir():
                yield hooks.pytest_collect_directory(path=path, parent=self)
            else:
                yield from self.ihook.pytest_collect_file(file_path=path, parent=self)


class Collection:
    """The hooks that steer pytest to the folders in which the walk found cases."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._marks: set[str] = set()
        self._left_out = 0

    @cached_property
    def _leading_to_cases(self) -> set[Path]:
        folders = set(self._state.cases_by_folder)
        for parent in {folder.parent for folder in folders}:
            folders.update([parent, *parent.parents])
        return folders

    def pytest_ignore_collect(self, collection_path: Path, config: pytest.Config) -> bool | None:
        if collection_path in self._leading_to_cases:
            # pytest's own checks are slow, and would drop cases under `build` without a word.
            return _is_ignored(collection_path, config)
        if not collection_path.is_dir():
            return None
        if not can_enter(collection_path):
            return True  # The walk has accounted for it.
        return True if self._state.finder.is_left_out(collection_path) else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_collect_directory(self, path: Path, parent: pytest.Collector) -> CaseFolder | None:
        if not (cases := self._state.cases_by_folder.get(path)):
            return None
        config, (files, subfolders) = parent.config, scan_folder(path)
        others = sorted(name for name in files if name.endswith(".py")) + subfolders
        for case in cases:
            for mark in set(case.marks) - self._marks:
                self._marks.add(mark)
                config.addinivalue_line("markers", f"{mark}: given by a case")
        node_id = _folder_id(path, config)
        return CaseFolder.from_parent(
            parent, path=path, nodeid=node_id, cases=cases, others=others, state=self._state
        )

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        if self._state.workspace.options.retries:
            # The pipeline retries: it knows which faults are transient, and renews the deadline.
            for item in filter(subject_of, items):
                item.add_marker(pytest.mark.flaky(condition=False))
        if OPT_IN_MARK not in re.findall(r"\w+", config.option.markexpr):
            left_out = [item for item in items if _is_opt_in(item)]
            if left_out:
                self._left_out = len(left_out)
                items[:] = [item for item in items if not _is_opt_in(item)]
                config.hook.pytest_deselected(items=left_out)

    def pytest_report_collectionfinish(self) -> list[str]:
        hint = f"{self._left_out} full-size tests are left out; -m {OPT_IN_MARK} selects them"
        return [hint] if self._left_out else []


def tests_by_id(state: RunState, config: pytest.Config) -> dict[str, tuple[Case, Target]]:
    """For xdist's controller, which collects nothing and is told only the ids of tests."""
    tests: dict[str, tuple[Case, Target]] = {}
    for folder, cases in state.cases_by_folder.items():
        for case in cases:
            file_id = _file_id(_folder_id(folder, config), _source_file(folder, case))
            for target in state.targets_of(case):
                tests[f"{file_id}::{_label(case, target)}"] = case, target
    return tests


def _folder_id(path: Path, config: pytest.Config) -> str:
    """pytest's own names for paths outside its root are not unique."""
    root = config.rootpath.parts
    if path.parts[: len(root)] != root:
        return path.as_posix()
    return "/".join(path.parts[len(root) :]) or "."


def _file_id(folder_id: str, file: Path) -> str:
    return f"{folder_id}/{file.name}".removeprefix("./")


def _source_file(folder: Path, case: Case) -> Path:
    return folder / SUITE_FILE if case.suite.settings.generator else case.file


def _label(case: Case, target: Target) -> str:
    name = case.folder.name if case.suite.settings.generator else case.variant
    return f"{name or 'test'}[{target.config.name}]"


def _is_ignored(path: Path, config: pytest.Config) -> bool:
    """Apply --ignore and --ignore-glob, but not pytest's own patterns, such as `build`."""
    names, globs = config.option.ignore or (), config.option.ignore_glob or ()
    absolute = os.path.abspath
    named = any(str(path) == absolute(name) for name in names)
    return named or any(fnmatch(str(path), absolute(glob)) for glob in globs)


def _is_opt_in(item: pytest.Item) -> bool:
    return isinstance(item, CaseItem) and OPT_IN_MARK in item.case.marks
