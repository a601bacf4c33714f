"""Telling whether a list's entry is for a Python test that uses the `assay` fixture.

Such a test has no folder, so the project's sources decide: nothing is collected when lists are
checked, and a run may be of a part.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Self

from mlassay.cases.walk import can_enter, scan_folder
from mlassay.config.lists import names_path, parts_of

_PYTEST_FILES = ("conftest.py", "pytest.ini", "pytest.toml", "pyproject.toml", "tox.ini")


@dataclass(frozen=True)
class PythonTests:
    """The test functions under a folder. It is read only once an entry is asked about."""

    root: Path | None
    file_patterns: Sequence[str] = ("test_*.py", "*_test.py")
    must_name_fixture: bool = False

    @classmethod
    def around(cls, config_file: Path) -> Self:
        """For commands that know no pytest project: take the one that the config lies in."""
        for folder in config_file.absolute().parents:
            if any((folder / name).is_file() for name in _PYTEST_FILES):
                return cls(folder, must_name_fixture=True)
        return cls(None)

    def include(self, entry: str) -> bool:
        parts = parts_of(entry)
        for end in filter(None, (len(parts), len(parts) - 1)):  # The last may be a variant.
            *file, test = parts[:end]
            words = test.split("-")[:2]  # A class may come first, and parameters follow.
            words += [re.sub(r"_\d+$", "", word) for word in words]
            for path, functions in self._functions.items():
                in_file = not file or names_path("/".join(file), path.with_suffix("").parts)
                if in_file and any(fnmatchcase(name, word) for name in functions for word in words):
                    return True
        return False

    @cached_property
    def _functions(self) -> dict[Path, list[str]]:
        found = {}
        for path in _python_files(self.root) if self.root else ():
            if any(map(path.match, self.file_patterns)) and path.is_file():
                source = path.read_text("latin-1")
                if not self.must_name_fixture or re.search(r"\bassay\b", source):
                    found[path] = re.findall(r"\bdef (\w+)", source)
        return found


def _python_files(folder: Path) -> Iterator[Path]:
    files, subfolders = scan_folder(folder)
    if "pyvenv.cfg" in files:
        return
    yield from (folder / name for name in files if name.endswith(".py"))
    for child in (folder / name for name in subfolders):
        if can_enter(child) and not child.is_symlink():
            yield from _python_files(child)
