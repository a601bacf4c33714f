"""The `assay` fixture: a Python test hands over a model, and it is tested under each config."""

import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest
from pytest_timeout import get_env_settings

from mlassay.api import add
from mlassay.cases.case_json import read_case_folder
from mlassay.cases.suite import Suite
from mlassay.pipeline.preflight import probe_all
from mlassay.pipeline.target import Target
from mlassay.plugin.collection import RedTestError, conclude
from mlassay.plugin.run_state import STATE
from mlassay.records import Record

_TARGET = "_assay_target"


class Assay:
    """Call it with a model, and any keyword of `mlassay.add` but `to`. It returns the records.

    The case is named FILE/TEST, which is also how a config's lists refer to it. A further call in
    the same test adds `_2`, `_3` and so on. The test ends at the first call that is not a pass.
    """

    def __init__(self, item: pytest.Function, target: Target) -> None:
        self._item, self._target, self._calls = item, target, 0

    def __call__(self, model: Any, **keywords: Any) -> list[Record]:
        __tracebackhide__ = True
        target, workspace = self._target, self._target.workspace
        # It lies with the run's scratch files, which are kept for the commands of a red test.
        workspace.folder.mkdir(parents=True, exist_ok=True)
        root = Path(tempfile.mkdtemp(prefix="assay-", dir=workspace.folder))
        keywords.setdefault("cache_dir", workspace.options.cache_dir)
        folder = add(model, to=root / self._next_name(), **keywords)
        cases = read_case_folder(folder, Suite(root))
        with self._pausing_pytest_timeout():
            if target.stack is None and target.unfit is None:
                probe_all([target], cases)
            records = [target.test(case) for case in cases]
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
        item = self._item
        test = f"{item.cls.__name__}::{item.name}" if item.cls else item.name
        name, _ = case_and_config(item.path, test, [self._target.config.name])
        return f"{name}_{self._calls}" if self._calls > 1 else name


def case_and_config(file: Path, test: str, configs: Iterable[str]) -> tuple[str, str]:
    """Take the config out of a test's name, so that the case has one name under every config.

    The config is empty if the test's parameters hold none of `configs`.
    """
    config = ""
    for name in sorted(configs, key=len, reverse=True):
        test, found = re.subn(rf"(?<=[\[-]){re.escape(name)}(-|(?=\]))", "", test, count=1)
        if found:
            config = name
            break
    # A parameter keeps its minus sign, or the tests for 1 and -1 would be one case.
    words = re.findall(r"(?:(?<=[\[-])-)?[\w.]+", test)
    return f"{file.stem}/{'-'.join(words)}", config


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if _TARGET in metafunc.fixturenames:
        targets = metafunc.config.stash[STATE].targets
        metafunc.parametrize(_TARGET, targets, ids=[target.config.name for target in targets])


@pytest.fixture
def assay(request: pytest.FixtureRequest, _assay_target: Target) -> Assay:
    """Test a model under each of --config-files, and put it in the job summary."""
    return Assay(request.node, _assay_target)
