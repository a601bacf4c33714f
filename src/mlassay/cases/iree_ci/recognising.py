"""Telling a format's tests from the other JSON files of a folder, and reading each on its own."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from mlassay.cases.case import Case
from mlassay.cases.case_file import CASE_FILE
from mlassay.cases.iree_ci.artifacts import has_content
from mlassay.cases.suite import Suite
from mlassay.config.malformed import rough_text
from mlassay.config.reading import parse_json5
from mlassay.errors import BadFileError
from mlassay.storage.files import MIB, read_text

# These tests take a few kilobytes. Larger files are results and data, and slow to search.
_LARGEST_TEST = MIB
_KEY = re.compile(r"""(\w+)["']?\s*:""")
_FEWEST_KEYS = 2


def files_with_keys(folder: Path, names: Sequence[str], keys: Iterable[str]) -> Iterator[Path]:
    """Yield the JSON files that have two or more of a format's keys at their top level.

    These formats have no marker of their own. Going by any two keys means that one misspelt key, or
    a slip in the syntax, makes a test an error and does not make it vanish.
    """
    wanted = set(keys)
    for path in (folder / name for name in sorted(names) if name.endswith(".json")):
        small = path.is_file() and path.stat().st_size <= _LARGEST_TEST
        is_candidate = small and path.name != CASE_FILE and not path.name.startswith(".")
        if is_candidate and _has_keys(path, wanted):
            yield path


def read_each(
    files: Iterable[Path],
    suite: Suite,
    read: Callable[[Path], Sequence[Case]],
    marks_of: Callable[[Path], tuple[str, ...]],
) -> list[Case]:
    """A file that cannot be read is one test that ends in an error. Its neighbours still run.

    `marks_of` gives such a test its marks, so that the `-m` which was to select it still does.
    """
    files, cases = list(files), list[Case]()
    # An empty file has no keys to be known by, but among tests it is one that lost its text.
    neighbours = sorted(files[0].parent.glob("[!.]*.json")) if files else []
    for file in [
        *files,
        *(path for path in neighbours if path.is_file() and not has_content(path)),
    ]:
        try:
            cases += read(file)
        except BadFileError as error:
            marks = marks_of(file)
            cases.append(Case(suite, file.parent, file, file.stem, marks=marks, problem=str(error)))
    return cases


def _has_keys(path: Path, wanted: set[str]) -> bool:
    letters = rough_text(path)
    if sum(key in letters for key in wanted) < _FEWEST_KEYS:
        return False
    try:
        data = parse_json5(read_text(path), path)
    except BadFileError:
        data = dict.fromkeys(_KEY.findall(letters))
    is_object = isinstance(data, dict) and "file_format" not in data
    return is_object and len(wanted & data.keys()) >= _FEWEST_KEYS
