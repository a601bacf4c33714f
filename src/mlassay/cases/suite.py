"""Suites: trees of cases. A `suite.json` at the root is optional and sets the tree's defaults."""

import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pydantic import Field, PositiveFloat

from mlassay.config.reading import Document, read_document

SUITE_FILE = "suite.json"
MODEL_LIST_SUFFIXES = (".csv", ".tsv")
MLIR_SUFFIXES = (".mlir", ".mlirbc")
# The harnesses that users come from keep a conftest.py at the root of each suite.
_ROOT_MARKS = (SUITE_FILE, "conftest.py")


class SuiteFile(Document):
    file_format: Literal["mlassay_suite_v1"]
    json_schema: str | None = Field(None, alias="$schema")
    description: str = ""
    strict_checks: bool = False
    """The default of --strict-checks."""
    on_request: bool = False
    """Run only when its own folder, or a path in it, is given."""
    timeout: PositiveFloat | None = None
    """The default of --timeout."""
    gpu_timeout: PositiveFloat | None = None
    """Takes its place under a config for a GPU, where kernels are also built and tuned."""
    generator: Literal["onnx_node_tests"] | None = None
    """Makes the cases, in the cache, on first use."""


_NO_SETTINGS = SuiteFile(file_format="mlassay_suite_v1")


@dataclass(frozen=True)
class Directories:
    """Where the user says that files lie which tests name, for the formats that keep them apart."""

    modules: Path | None = None
    external: Path | None = None
    artifacts: Path | None = None
    """Downloads that another harness has made. It is only read."""


NO_DIRECTORIES = Directories()


@dataclass(frozen=True)
class Suite:
    root: Path
    name: str | None = None
    """The root's name, if it has a `suite.json`."""
    settings: SuiteFile = _NO_SETTINGS
    named_from: Path | None = None
    """A folder above the root, where names must start to differ from another suite's."""
    directories: Directories = NO_DIRECTORIES

    def case_name(self, folder: Path) -> str:
        """Name a case by the trailing parts of its path, so that the name works in a list."""
        if self.named_from:
            return folder.relative_to(self.named_from).as_posix()
        below = folder.parts[len(self.root.parts) :]
        if self.name or not below:
            return "/".join((self.root.name, *below))
        return "/".join(below)


def is_model_list(path: Path) -> bool:
    """A list counts only when it is named: a folder's other spreadsheets are no lists."""
    return path.suffix.lower() in MODEL_LIST_SUFFIXES and path.is_file()


def read_suite(root: Path) -> Suite:
    if not (root / SUITE_FILE).is_file():
        return Suite(root)
    return Suite(root, root.name, read_document(root / SUITE_FILE, SuiteFile))


class SuiteFinder:
    """Tells which suite a folder belongs to, given the paths that the user asked for.

    One is made for each walk. A suite's root is marked by a `suite.json` or a `conftest.py`; the
    finder remembers each folder's answer, and `note_files` saves it from looking for the marks.
    """

    def __init__(
        self, given: Iterable[Path], cwd: Path, directories: Directories = NO_DIRECTORIES
    ) -> None:
        self.given: list[Path] = []
        """The folder of each path."""
        self.modules: list[Path] = []
        """The MLIR files that were named on their own."""
        self.model_lists: list[Path] = []
        self.trees: list[Path] = []
        """The folders to search for cases."""
        for name in given:
            path = Path(os.path.normpath(cwd / name))
            folder = path if path.is_dir() else path.parent
            self.given.append(folder)
            if path.suffix in MLIR_SUFFIXES and path.is_file():
                self.modules.append(path)
            elif is_model_list(path):
                self.model_lists.append(path)
            else:
                self.trees.append(folder)
        self._cwd, self.directories = cwd, directories
        self._marked: dict[Path, Suite | None] = {}

    def suite_of(self, folder: Path) -> Suite:
        """Return the nearest marked root, or else the top of the tree that the user named."""
        if marked := self._marked_suite(folder):
            return marked
        inside = [path for path in self.given if folder.parts[: len(path.parts)] == path.parts]
        top = min(inside, key=lambda path: len(path.parts), default=folder)
        if self._cwd in top.parents:
            top = self._cwd / top.parts[len(self._cwd.parts)]
        return Suite(top.parent if top == folder else top, directories=self.directories)

    def note_files(self, folder: Path, files: Collection[str]) -> None:
        """Take a listing that the caller has anyway: asking for absent files is slow."""
        if folder.parent != folder and not any(mark in files for mark in _ROOT_MARKS):
            self._marked[folder] = self._marked_suite(folder.parent)

    def is_left_out(self, folder: Path) -> bool:
        """Tell whether this is the root of a suite that runs on request, and was not requested."""
        suite = self._marked_suite(folder)
        if not (suite and suite.settings.on_request and suite.root == folder):
            return False
        return not any(path.is_relative_to(folder) for path in self.given)

    def _marked_suite(self, folder: Path) -> Suite | None:
        if folder not in self._marked:
            if any(os.path.isfile(f"{folder}/{mark}") for mark in _ROOT_MARKS):  # noqa: PTH113
                self._marked[folder] = replace(read_suite(folder), directories=self.directories)
            elif folder.parent == folder:
                self._marked[folder] = None
            else:
                self._marked[folder] = self._marked_suite(folder.parent)
        return self._marked[folder]
