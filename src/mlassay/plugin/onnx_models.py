"""Running the Python tests of iree-test-suites' `onnx_models`, without its conftest.py.

This gives them their fixture, and holds them to a config's `tests_and_expected_outcomes`.
"""

import os
from collections.abc import Callable
from pathlib import Path

import pytest

from mlassay.cases.case import Case
from mlassay.config.configs import CONFIG_FILES_VARIABLE, Config
from mlassay.config.lists import ListEntry, Listing, ListName, parts_of
from mlassay.numerics.element_types import DTYPES, is_integer
from mlassay.plugin.collection import subject_of
from mlassay.plugin.fixture import Assay, split_config
from mlassay.plugin.run_state import STATE

_FIXTURE = "compare_between_iree_and_onnxruntime"
_ZOO = "hf://onnxmodelzoo/legacy_models/"
_LISTS = {
    "fail-import": ListName.COMPILE_FAILURES,
    "fail-compile": ListName.COMPILE_FAILURES,
    "fail-run": ListName.RUN_FAILURES,
}


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "size_large: a large model of onnx_models")


@pytest.hookimpl(tryfirst=True)
def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    """`mlassay run` imports no Python file but those that ask for the fixture."""
    if not config.option.cases_only or collection_path.is_dir():
        return None
    is_test = collection_path.name.endswith("_test.py") and collection_path.is_file()
    if is_test and _FIXTURE.encode() in collection_path.read_bytes():
        return None
    return True


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    names_config = config.option.config_files or os.environ.get(CONFIG_FILES_VARIABLE)
    for item in items:
        if not names_config and _FIXTURE in getattr(item, "fixturenames", ()):
            # A run of a whole checkout must not fetch gigabytes that nobody asked for.
            item.add_marker(pytest.mark.skip("it downloads its model: give --test-config-file"))
        elif subject := subject_of(item):
            case, target = subject
            if target.config.settings.tests_and_expected_outcomes is not None:
                _expect(item, case, target.config)


def _expect(item: pytest.Item, case: Case, config: Config) -> None:
    """Turn the test's outcome into a skip or a list's entry, for the pipeline to judge."""
    outcomes = config.settings.tests_and_expected_outcomes or {}
    name, key = split_config(item.name, [config.name])[0], "default"
    for test_id in outcomes:
        file, _, test = test_id.partition("::")
        if test == name and item.path.parts[-len(parts_of(file)) :] == parts_of(file):
            key = test_id
    outcome = outcomes.get(key, "skip")
    if outcome == "skip":  # Before the model is downloaded.
        how = "does not name it" if key == "default" else "skips it"
        why = f"tests_and_expected_outcomes of {config.path.name} {how}"
        item.add_marker(pytest.mark.skip(why))
    elif outcome != "pass":
        entry = ListEntry(case="/".join(filter(None, [case.name, case.variant])), reason=outcome)
        place = f"the outcome '{outcome}' of '{key}'"
        config.lists.add(Listing(entry, _LISTS[outcome], -1, config.path, place=place))


@pytest.fixture
def compare_between_iree_and_onnxruntime(
    assay: Assay, pytestconfig: pytest.Config
) -> Callable[..., None]:
    """Test a model, given its address or its path in the ONNX Model Zoo."""
    from mlassay.adding.model import dynamic_axes
    from mlassay.adding.onnx_model import OnnxFile

    def compare(model_url: str, artifacts_subdir: str = "") -> None:
        __tracebackhide__ = True
        url = model_url if "://" in model_url else _ZOO + model_url
        inputs = OnnxFile(url, pytestconfig.stash[STATE].workspace.cache, lambda _line: None).inputs
        floats = [name for name, one in inputs.items() if not is_integer(DTYPES[one.dtype])]
        # As that suite does, so that its outcomes hold: dynamic dimensions stay, and are given 1.
        sizes = dict.fromkeys(dynamic_axes(inputs), 1)
        assay(url, dims=sizes, dynamic=True, ranges=dict.fromkeys(floats, (0.0, 1.0)))

    return compare
