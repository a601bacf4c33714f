"""Suites whose cases are made on first use and kept in the cache."""

from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from mlassay.cases.case import Case
from mlassay.cases.case_json import read_case_folder
from mlassay.cases.suite import Suite
from mlassay.storage.cache import Cache

_GENERATOR_SOURCE = Path(__file__).with_name("onnx_node_tests.py")


def generated_cases(suite: Suite, cache: Cache) -> list[Case]:
    if suite.settings.generator is None:
        return []

    def build(folder: Path) -> None:
        from mlassay.cases.onnx_node_tests import write_cases

        write_cases(folder / suite.root.name)

    key = [suite.name, version("onnx"), cache.file_digest(_GENERATOR_SOURCE)]
    made = replace(suite, root=cache.entry("suites", key, build).folder / suite.root.name)
    return [case for path in sorted(made.root.iterdir()) for case in read_case_folder(path, made)]
