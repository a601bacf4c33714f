"""Recognising case folders of every kind."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import ConfigDict

from mlassay.spec.case import Case, Remote
from mlassay.spec.case_file import CASE_FILE, CaseFile
from mlassay.spec.documents import Document, read_document
from mlassay.spec.suite import Suite, SuiteFinder
from mlassay.system.download import file_name_of
from mlassay.system.errors import BadFileError
from mlassay.system.files import TEXT_LIMIT, read_bytes

FLAG_FILES = ("run_module_io_flags.txt", "test_data_flags.txt")
_CASE_LIST_FILE = "test_cases.json"
_CASE_LIST_FORMAT = b"test_cases_v0"


class _ListedCase(Document):
    name: str
    runtime_flagfile: str
    remote_files: tuple[str, ...] = ()


class _CaseList(Document):
    # Users keep notes beside the two keys, and a misspelling of either is still caught.
    model_config = ConfigDict(extra="ignore")

    file_format: Literal["test_cases_v0"]
    test_cases: tuple[_ListedCase, ...]


def cases_in(folder: Path, files: list[str], finder: SuiteFinder) -> list[Case]:
    """Return the cases that a folder with these files defines. One that is broken says so."""
    sources = sorted(
        name
        for name in files
        if name.endswith((".mlir", ".mlirbc"))
        and not name.endswith("_spec.mlir")
        and not name.startswith(".")
    )
    flag_files = [name for name in FLAG_FILES if name in files]
    if not (sources or flag_files or CASE_FILE in files or _CASE_LIST_FILE in files):
        return []
    suite = finder.suite_of(folder)
    case_lists = [name for name in sorted(files) if _is_case_list(folder, name)]
    if CASE_FILE in files and CASE_FILE not in case_lists:
        return read_case_folder(folder, suite)
    cases = [Case(suite, folder, folder / name, flag_file=name) for name in flag_files[:1]]
    for name in case_lists:
        cases += _read_case_list(Case(suite, folder, folder / name))
    if not cases and suite.name is None and sources:
        # Counted, so that a misnamed flag file cannot make a case vanish.
        reason = f"{sources[0]} has no {' or '.join(FLAG_FILES)} or {_CASE_LIST_FILE} beside it"
        cases = [Case(suite, folder, folder / sources[0], skip=reason)]
    return [_with_source(case, sources) for case in cases]


def cases_at(folder: Path) -> list[Case]:
    """Return the cases of one folder that was named on its own."""
    return cases_in(folder, scan_folder(folder)[0], SuiteFinder([folder], Path.cwd()))


def read_case_folder(folder: Path, suite: Suite) -> list[Case]:
    """Read a `case.json`: one case for each kind of weights, or for each batch size."""
    case = Case(suite, folder, folder / CASE_FILE)
    try:
        document = read_document(case.file, CaseFile)
    except BadFileError as error:
        return [replace(case, problem=str(error))]
    case = replace(
        case,
        document=document,
        modules=document.modules,
        onnx=document.onnx,
        skip=document.skip,
        remote_files={name: Remote(f.url, f.sha256) for name, f in document.remote_files.items()},
    )
    if document.batches:
        sized = [document, *(document.model_copy(update=dict(b)) for b in document.batches)]
        return [replace(case, variant=f"batch_{one.batch_size}", document=one) for one in sized]
    return [replace(case, variant=kind) for kind in document.weights] or [case]


def scan_folder(folder: Path) -> tuple[list[str], list[str]]:
    """Return the names of the folder's files, and of the subfolders that may hold cases."""
    files: list[str] = []
    folders: list[str] = []
    with os.scandir(folder) as entries:
        for entry in entries:
            (folders if entry.is_dir() else files).append(entry.name)
    if "pyvenv.cfg" in files:
        return [], []
    return files, sorted(
        n for n in folders if not n.startswith((".", "__pycache__", "node_modules"))
    )


def walk_folders(
    folder: Path, finder: SuiteFinder, *, unrequested: bool = False
) -> Iterator[tuple[Path, list[str], list[Case]]]:
    """Yield each folder, its files and its cases; with `unrequested`, of on-request suites too."""
    files, subfolders = scan_folder(folder)
    finder.note_files(folder, files)
    if not unrequested and finder.is_left_out(folder):
        return
    yield folder, files, cases_in(folder, files, finder)
    for child in (folder / name for name in subfolders):
        loops = child.is_symlink() and folder.resolve().is_relative_to(child.resolve())
        if not loops and os.access(child, os.R_OK):
            yield from walk_folders(child, finder, unrequested=unrequested)


def _is_case_list(folder: Path, name: str) -> bool:
    if name == _CASE_LIST_FILE or not name.endswith(".json"):
        return name == _CASE_LIST_FILE
    path = folder / name
    readable = path.is_file() and path.stat().st_size <= TEXT_LIMIT
    return readable and _CASE_LIST_FORMAT in read_bytes(path)


def _read_case_list(case: Case) -> list[Case]:
    try:
        listed = read_document(case.file, _CaseList).test_cases
    except BadFileError as error:
        return [replace(case, problem=str(error))]
    names = [entry.name for entry in listed]
    if not names or len(set(names)) < len(names):
        return [replace(case, problem=f"{case.file}: 'test_cases' needs cases with distinct names")]
    return [
        replace(
            case,
            variant=entry.name,
            flag_file=entry.runtime_flagfile,
            remote_files={file_name_of(url): Remote(url) for url in entry.remote_files},
        )
        for entry in listed
    ]


def _with_source(case: Case, local: list[str]) -> Case:
    remote = [name for name in case.remote_files if name.endswith((".mlir", ".mlirbc"))]
    sources = local or [name for name in remote if not name.endswith("_spec.mlir")]
    if len(sources) == 1 or case.skip or case.problem:
        return replace(case, modules=tuple(sources[:1]))
    found = " and ".join(sources) or "none"
    problem = f"{case.folder} must hold one .mlir or .mlirbc file, but holds {found}"
    return replace(case, problem=problem)
