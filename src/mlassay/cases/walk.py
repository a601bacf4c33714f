"""Finding cases: one walk offers each folder to every registered case format.

Whatever may hide a case, such as an unreadable file or folder, becomes a `Case` with a `problem` or
a `skip`, so that the results account for it.
"""

import os
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

from mlassay.cases.bare_onnx import bare_models
from mlassay.cases.case import Case
from mlassay.cases.case_json import read_case_folder
from mlassay.cases.flag_files import model_files, undefined_cases
from mlassay.cases.model_lists.case import read_model_list
from mlassay.cases.suite import NO_DIRECTORIES, SUITE_FILE, Directories, Suite, SuiteFinder
from mlassay.config.entry_points import CASE_FORMATS, registered
from mlassay.errors import BadFileError
from mlassay.machine.facts import bundle_root
from mlassay.storage.cache import Cache
from mlassay.storage.files import is_utf8, printable, require_utf8

_GENERATOR_SOURCE = Path(__file__).with_name("onnx_node_tests.py")

CaseFormat = Callable[[Path, Sequence[str], Suite], Sequence[Case]]
"""Takes a folder, the names of its files and its suite, and returns the cases that it defines.

It is called for every folder, so it should first look at the names alone. For a case that cannot
be read, it returns a `Case` with a `problem`, or raises `BadFileError`.
"""


def locate(text: str | os.PathLike[str]) -> Path:
    """Return the full path that a user means: `suites/sdxl` is a bundled one, unless it is here."""
    path = Path(text).expanduser()
    if path.parts[:1] == ("suites",) and not path.exists() and (bundle_root() / path).exists():
        return bundle_root() / path
    return path.absolute()


def find_cases(
    paths: Sequence[Path],
    cache: Cache,
    *,
    unrequested: bool = False,
    directories: Directories = NO_DIRECTORIES,
) -> list[Case]:
    """Return the cases under the paths. With `unrequested`, those of on-request suites too."""
    for path in paths:
        if not path.exists():
            raise BadFileError(f"{path}: no such file or folder")
    finder = SuiteFinder(paths, Path.cwd(), directories)
    named = {Path(os.path.abspath(path)) for path in paths}  # noqa: PTH100
    found: list[Case] = []
    for folder, cases in cases_by_folder(finder, cache, unrequested=unrequested).items():
        # Where each test is a file of its own, naming one does not ask for its neighbours.
        of_files = [case for case in cases if case.file in named]
        if of_files and named.isdisjoint([folder, *folder.parents]):
            found += of_files
        else:
            found += cases
    return found


def cases_by_folder(
    finder: SuiteFinder, cache: Cache, *, unrequested: bool = False
) -> dict[Path, list[Case]]:
    """Return the cases under the finder's paths. A generated suite's are under its own folder."""
    found = {}
    for root in finder.trees:
        for folder, files, cases in walk_folders(root, finder, unrequested=unrequested):
            if SUITE_FILE in files:
                cases += generated_cases(finder.suite_of(folder), cache)
            if cases:
                found[folder] = cases
    for file in dict.fromkeys(finder.modules):
        others = [case for case in found.get(file.parent, ()) if case.file != file]
        found[file.parent] = [*others, lone_module(file, finder.suite_of(file.parent))]
    _make_names_unique(found)
    by_name: dict[str, Path] = {}
    for file in dict.fromkeys(finder.model_lists):
        if (other := by_name.setdefault(file.name, file)) != file:
            raise BadFileError(f"rows go by their list's name, which {other} and {file} share")
        found.setdefault(file.parent, []).extend(rows_of(file, finder.directories))
    return found


def rows_of(file: Path, directories: Directories = NO_DIRECTORIES) -> list[Case]:
    require_utf8(file)
    suite = Suite(file.parent, directories=directories)
    return read_model_list(file, suite, partial(cases_at, directories=directories))


def cases_under(
    root: Path, finder: SuiteFinder, cache: Cache, *, unrequested: bool = False
) -> Iterator[Case]:
    """Yield cases for a caller that may stop early. Generated ones, which take long, come last."""
    suites = []
    for folder, files, cases in walk_folders(root, finder, unrequested=unrequested):
        yield from cases
        if SUITE_FILE in files:
            suites.append(finder.suite_of(folder))
    for suite in suites:
        yield from generated_cases(suite, cache)


def cases_at(folder: Path, directories: Directories = NO_DIRECTORIES) -> list[Case]:
    """Return the cases of one folder that was named on its own."""
    return _cases_in(folder, scan_folder(folder)[0], SuiteFinder([folder], Path.cwd(), directories))


def variants_at(path: Path) -> set[str]:
    """Name the tests of a folder. A path that cannot be read as one has none."""
    try:
        return {case.variant for case in cases_at(path)}
    except (OSError, ValueError, BadFileError):
        return set()


def scan_folder(folder: Path) -> tuple[list[str], list[str]]:
    """Return the names of the folder's files, and of the subfolders that may hold cases."""
    files: list[str] = []
    folders: list[str] = []
    with os.scandir(folder) as entries:
        for entry in entries:
            is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112
            if not is_folder:
                files.append(entry.name)
            elif not entry.name.startswith((".", "__pycache__", "node_modules")):
                folders.append(entry.name)
    if "pyvenv.cfg" in files:
        return [], []
    return files, sorted(folders)


def can_enter(folder: Path) -> bool:
    return is_utf8(folder.name) and os.access(folder, os.R_OK | os.X_OK)


def walk_folders(
    folder: Path, finder: SuiteFinder, *, unrequested: bool = False
) -> Iterator[tuple[Path, list[str], list[Case]]]:
    """Yield each folder, its files and its cases; with `unrequested`, of on-request suites too."""
    require_utf8(folder)
    files, subfolders = scan_folder(folder)
    finder.note_files(folder, files)
    if not unrequested and finder.is_left_out(folder):
        return
    cases = _cases_in(folder, files, finder)
    # Beside a case, a broken link is one of its files, and its test says so if it needs it.
    cases += _unreadable_entries(
        folder, [] if cases else files, subfolders, finder.suite_of(folder)
    )
    yield folder, files, cases
    for child in (folder / name for name in subfolders):
        loops = child.is_symlink() and folder.resolve().is_relative_to(child.resolve())
        if not loops and can_enter(child):
            yield from walk_folders(child, finder, unrequested=unrequested)


def _unreadable_entries(
    folder: Path, files: list[str], subfolders: list[str], suite: Suite
) -> Iterator[Case]:
    """Account for the links and folders that the walk cannot follow, since they may hide cases."""
    for name in subfolders:
        path = folder / name
        if not is_utf8(name):
            if any(model_files(inside) for *_, inside in os.walk(path)):
                yield _misnamed(folder, name, suite)
        elif not can_enter(path):
            yield Case(suite, folder, path, name, problem=f"{path}: permission denied")
    for name in sorted(filter(is_utf8, files)):
        path = folder / name
        if not name.startswith(".") and path.is_symlink() and not os.path.exists(path):  # noqa: PTH110
            yield Case(suite, folder, path, name, skip="it is a link to nothing")


def _misnamed(folder: Path, name: str, suite: Suite) -> Case:
    path = folder / printable(name)
    return Case(suite, folder, path, path.name, problem=f"{path}: the name is not UTF-8; rename it")


def _cases_in(folder: Path, files: list[str], finder: SuiteFinder) -> list[Case]:
    suite = finder.suite_of(folder)
    formats: dict[str, CaseFormat] = registered(CASE_FORMATS)
    for name in model_files(files):
        if not is_utf8(name):
            return [_misnamed(folder, name, suite)]
    files = list(filter(is_utf8, files))
    if not files:
        return []
    cases: list[Case] = []
    for name, read_cases in formats.items():
        try:
            cases += read_cases(folder, files, suite)
        except BadFileError as error:
            cases.append(Case(suite, folder, folder / min(files), problem=str(error)))
        except Exception as error:
            where = traceback.extract_tb(error.__traceback__)[-1]
            problem = (
                f"the case format '{name}' failed on {folder}: {error!r}, "
                f"at {where.filename}:{where.lineno}"
            )
            cases.append(Case(suite, folder, folder / min(files), name, problem=problem))
    return cases or [*undefined_cases(folder, files, suite), *bare_models(folder, files, suite)]


def lone_module(file: Path, suite: Suite) -> Case:
    skip = (
        f"{file.name} has no inputs or references: --skip-all-runs compiles it, "
        "and 'mlassay add' makes it a case"
    )
    return Case(suite, file.parent, file, file.name, (file.name,), skip=skip, is_lone_module=True)


def _make_names_unique(found: dict[Path, list[Case]]) -> None:
    """Records go by name, so lengthen the names that cases of different suites share."""
    while clashes := _roots_that_share_a_name(found.values()):
        for folder, cases in found.items():
            suite = cases[0].suite
            if suite.root in clashes:
                wider = replace(suite, named_from=(suite.named_from or suite.root).parent)
                found[folder] = [replace(case, suite=wider) for case in cases]


def _roots_that_share_a_name(folders: Iterable[list[Case]]) -> set[Path]:
    firsts = [cases[0] for cases in folders]
    if len({case.suite.root for case in firsts}) < 2:
        return set()
    places: dict[str, dict[Path, Path]] = defaultdict(dict)
    for case in firsts:
        places[case.name][case.folder] = case.suite.root
    clashes: set[Path] = set()
    for roots in places.values():
        if len(roots) > 1:
            clashes.update(roots.values())
    return clashes


def generated_cases(suite: Suite, cache: Cache) -> list[Case]:
    """Return the cases of a suite that makes them on first use, and keeps them in the cache."""
    if suite.settings.generator is None:
        return []

    def build(folder: Path) -> None:
        from mlassay.cases.onnx_node_tests import write_cases

        write_cases(folder / suite.root.name)

    key = [suite.name, version("onnx"), cache.file_digest(_GENERATOR_SOURCE)]
    made = replace(suite, root=cache.entry("suites", key, build).folder / suite.root.name)
    cases = []
    for folder in sorted(made.root.iterdir()):
        cases += read_case_folder(folder, made)
    return cases
