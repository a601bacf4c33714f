"""Suites whose cases are made on first use and kept in the cache."""

from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from mlassay.spec.case import Case
from mlassay.spec.discovery import read_case_folder, walk_folders
from mlassay.spec.suite import SUITE_FILE, Suite, SuiteFinder
from mlassay.system.cache import Cache

_GENERATOR_SOURCE = Path(__file__).with_name("onnx_node_tests.py")


def generated_cases(suite: Suite, cache: Cache) -> list[Case]:
    if suite.settings.generator is None:
        return []

    def build(folder: Path) -> None:
        from mlassay.export.onnx_node_tests import write_cases

        write_cases(folder / suite.root.name)

    key = [suite.name, version("onnx"), cache.file_digest(_GENERATOR_SOURCE)]
    made = replace(suite, root=cache.entry("suites", key, build).folder / suite.root.name)
    return [case for path in sorted(made.root.iterdir()) for case in read_case_folder(path, made)]


def cases_under(
    root: Path, finder: SuiteFinder, cache: Cache, *, unrequested: bool = False
) -> Iterator[Case]:
    """Yield every case in the tree. Generated ones come last: a caller may not need them."""
    suites = []
    for folder, files, cases in walk_folders(root, finder, unrequested=unrequested):
        yield from cases
        if SUITE_FILE in files:
            suites.append(finder.suite_of(folder))
    for suite in suites:
        yield from generated_cases(suite, cache)
