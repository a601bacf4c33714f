"""Finding the one test's case that a user means by a path or a name."""

import os
from pathlib import Path

from mlassay.cases.case import Case, FileFinder
from mlassay.cases.flag_files import mlir_sources
from mlassay.cases.suite import (
    NO_DIRECTORIES,
    SUITE_FILE,
    Directories,
    Suite,
    SuiteFinder,
    is_model_list,
)
from mlassay.cases.walk import cases_at, cases_under, locate, lone_module, rows_of, walk_folders
from mlassay.config.lists import names_path
from mlassay.config.reading import did_you_mean
from mlassay.errors import BadFileError, UnfitError
from mlassay.machine.facts import bundle_root
from mlassay.storage.cache import Cache

_NAMES_SHOWN = 5


def find_case(text: str, cache: Cache, directories: Directories = NO_DIRECTORIES) -> Case:
    """Take a folder, `FOLDER/VARIANT`, a pytest id, an MLIR file, `LIST/ROW` or a bundled name.

    Of a `case.json`'s tests, the first is meant unless one is named.
    """
    place, _, test = text.partition("::")
    path = Path(os.path.normpath(locate(place)))
    if path.name == SUITE_FILE and test:  # The id of a generated case.
        cases = _bundled(f"{path.parent.name}/{test.partition('[')[0]}", cache)
    elif is_model_list(path):
        cases = _with_variant(rows_of(path, directories), test.partition("[")[0], text)
    elif is_model_list(path.parent):
        cases = _with_variant(rows_of(path.parent, directories), path.name, text)
    elif path.is_file():
        beside = cases_at(path.parent, directories)
        if mlir_sources([path.name]) and not _have_module(beside, path):
            return lone_module(path, Suite(path.parent))
        of_file = [case for case in beside if case.file == path]
        cases = _with_variant(of_file or beside, test.partition("[")[0], text)
    elif path.is_dir():
        cases = cases_at(path, directories)
    elif "/" in place and path.parent.is_dir() and (siblings := cases_at(path.parent, directories)):
        cases = _with_variant(siblings, path.name, text)
    else:
        cases = _bundled(place, cache)
    if not cases:
        raise BadFileError(f"{text} is not the folder of one case")
    # The first of a case list may well be one that checks nothing.
    if len(cases) > 1 and not cases[0].first_variant_is_default:
        raise UnfitError(f"name one of {', '.join(f'{text}/{case.variant}' for case in cases)}")
    case = cases[0].prepared(FileFinder(cases[0], cache), None)
    if case.problem or case.skip:
        raise BadFileError(case.problem or f"{text} is skipped: {case.skip}")
    return case


def _have_module(cases: list[Case], source: Path) -> bool:
    return any(source.name in case.modules and not case.skip for case in cases)


def bundled_original(case: Case) -> Case | None:
    """Return the bundled case that this one is a copy of: the one with the same definition."""
    root = bundle_root() / "suites"
    for file in sorted(root.rglob(case.file.name)):
        if not file.samefile(case.file) and file.read_bytes() == case.file.read_bytes():
            return next((x for x in cases_at(file.parent) if x.variant == case.variant), None)
    return None


def _with_variant(cases: list[Case], variant: str, text: str) -> list[Case]:
    if not variant or not cases:
        return cases
    names = [case.variant or "test" for case in cases]
    if variant not in names:
        raise BadFileError(f"{text}: no such test; the case has {', '.join(names)}")
    return [cases[names.index(variant)]]


def _bundled(name: str, cache: Cache) -> list[Case]:
    root = bundle_root() / "suites"
    finder = SuiteFinder([root], Path.cwd())
    known: list[Case] = []
    for *_, cases in walk_folders(root, finder, unrequested=True):
        known += cases
    if not (found := _named(name, known)):  # Generating a suite takes a while, so that comes last.
        known = list(cases_under(root, finder, cache, unrequested=True))
        found = _named(name, known)
    if not found:
        hint = did_you_mean(name, {case.name for case in known} | {c.folder.name for c in known})
        raise BadFileError(f"{name}: no such folder or bundled case{hint}")
    if len(names := sorted({case.name for case in found})) > 1:
        raise UnfitError(f"{name} names {len(names)} cases: {', '.join(names[:_NAMES_SHOWN])}")
    return found


def _named(name: str, cases: list[Case]) -> list[Case]:
    return [case for case in cases if any(names_path(name, path) for path in case.paths)]
