"""The `assay` fixture: a Python test hands over a model, and it is tested under each config."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import pytest
from pytest_timeout import get_env_settings

from mlassay.api import add
from mlassay.cases.case import Case
from mlassay.cases.case_json import read_case_folder
from mlassay.cases.suite import Suite
from mlassay.pipeline.preflight import probe_all
from mlassay.pipeline.target import Target
from mlassay.plugin.collection import PYTHON_TEST
from mlassay.plugin.run_state import STATE
from mlassay.plugin.verdicts import RECORDS, RedTestError, conclude
from mlassay.records import Outcome, Record

_TARGET = "_assay_target"
_NAMES = pytest.StashKey[set[str]]()


class Assay:
    """Call it with a model, and any keyword of `mlassay.add` but `to`. It returns the records.

    The case is named FOLDERS/FILE/TEST, from pytest's root folder, and a config's lists refer to it
    by the end of that. A further call in the same test adds `_2`, `_3` and so on. The test ends at
    the first call that is not a pass.
    """

    def __init__(self, item: pytest.Item) -> None:
        self._item, self._calls = item, 0
        self._stand_in, self._target = item.stash[PYTHON_TEST]
        # A `flaky` mark has had the test run again.
        self._earlier = [r.failure for r in item.stash.get(RECORDS, []) if r.failure]
        item.stash[RECORDS] = []

    def __call__(self, model: Any, **keywords: Any) -> list[Record]:
        __tracebackhide__ = True
        target, workspace = self._target, self._target.workspace
        # It lies with the run's scratch files, which are kept for the commands of a red test.
        workspace.folder.mkdir(parents=True, exist_ok=True)
        root = Path(tempfile.mkdtemp(prefix="assay-", dir=workspace.folder))
        keywords.setdefault("cache_dir", workspace.options.cache_dir)
        folder = add(model, to=root / self._next_name(), **keywords)
        cases = [
            replace(case, variant=".".join(filter(None, [self._stand_in.variant, case.variant])))
            for case in read_case_folder(folder, Suite(root))
        ]
        with self._pausing_pytest_timeout():
            if target.stack is None and target.unfit is None:
                probe_all([target], cases)
            records = [target.test(case) for case in cases]
        for record in records:
            if self._earlier and record.outcome is Outcome.PASSED:
                record.outcome, record.retried_failures = Outcome.FLAKY, self._earlier
        try:
            conclude(self._item, records)
        except RedTestError as red:
            raise pytest.fail.Exception(str(red), pytrace=False) from None
        return records

    @contextmanager
    def _pausing_pytest_timeout(self) -> Iterator[None]:
        """Leave --timeout to the pipeline, which records a hang. A `timeout` mark still applies."""
        item, config = self._item, self._item.config
        if not self._target.workspace.options.timeout or item.get_closest_marker("timeout"):
            yield
            return
        config.hook.pytest_timeout_cancel_timer(item=item)
        try:
            yield
        finally:
            config.hook.pytest_timeout_set_timer(item=item, settings=get_env_settings(config))

    def _next_name(self) -> str:
        self._calls += 1
        name = self._stand_in.name
        if self._calls == 1:
            return name
        while f"{name}_{self._calls}" in self._item.config.stash[_NAMES]:  # Another test's own.
            self._calls += 1
        return f"{name}_{self._calls}"


def case_and_config(file: Path, test: str, configs: Iterable[str]) -> tuple[str, str]:
    """Take the config out of a test's name, so that the case has one name under every config.

    `file` is relative. The config is empty if the test's parameters hold none of `configs`.
    """
    test, config = split_config(test, configs)
    # A parameter keeps its minus sign, or the tests for 1 and -1 would be one case.
    words = re.findall(r"(?:(?<=[\[-])-)?[\w.]+", test)
    return (file.parent / file.stem / "-".join(words)).as_posix(), config


def split_config(test: str, configs: Iterable[str]) -> tuple[str, str]:
    """Return the name that the test would have without `assay`, and its config."""
    for name in sorted(configs, key=len, reverse=True):
        rest, found = re.subn(rf"(?<=[\[-]){re.escape(name)}(-|(?=\]))", "", test, count=1)
        if found:
            return rest.removesuffix("[]"), name
    return test, ""


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if _TARGET in metafunc.fixturenames:
        targets = metafunc.config.stash[STATE].targets
        metafunc.parametrize(_TARGET, targets, ids=[target.config.name for target in targets])


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> Generator[None]:
    """Name the tests before any is deselected. Those that share a name get a numbered variant."""
    root = config.rootpath
    namesakes: dict[tuple[str, Target], list[pytest.Item]] = defaultdict(list)
    for item in items:
        if isinstance(item, pytest.Function) and _TARGET in item.fixturenames:
            target = cast(Target, item.callspec.params[_TARGET])
            file = item.path.relative_to(root if root in item.path.parents else item.path.parent)
            test = f"{item.cls.__name__}::{item.name}" if item.cls else item.name
            name, _ = case_and_config(file, test, [target.config.name])
            namesakes[name, target].append(item)
    config.stash[_NAMES] = {name for name, _ in namesakes}
    for (name, target), tests in namesakes.items():
        for number, item in enumerate(tests, start=1):
            variant = str(number) if len(tests) > 1 else ""
            # Its folder is relative, since there is none until the test hands over a model.
            stand_in = Case(Suite(Path()), Path(name), item.path, variant)
            item.stash[PYTHON_TEST] = stand_in, target
    return (yield)


@pytest.fixture
def assay(request: pytest.FixtureRequest, _assay_target: Target) -> Assay:
    """Test a model under each of --config-files, and put it in the job summary."""
    return Assay(request.node)
