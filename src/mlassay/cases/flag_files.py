"""The format of iree-test-suites' operator cases: one MLIR file, and flags for `iree-run-module`.

The flags are in one flag file, or in several that a `test_cases_v0` list names.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pydantic import ConfigDict

from mlassay.cases.case import Case, FileFinder, Flag, Invocation, Remote
from mlassay.cases.case_file import CASE_FILE
from mlassay.cases.flag_syntax import read_flag_file, read_invocation
from mlassay.cases.suite import MLIR_SUFFIXES, Suite
from mlassay.config.reading import Document, read_document, rough_text
from mlassay.errors import BadFileError
from mlassay.storage.download import file_name_of

FLAG_FILES = ("run_module_io_flags.txt", "test_data_flags.txt")
_CASE_LIST_FILE = "test_cases.json"
_CASE_LIST_FORMAT = "test_cases_v0"


class _ListedCase(Document):
    name: str
    runtime_flagfile: str
    remote_files: tuple[str, ...] = ()


class _CaseList(Document):
    # Users keep notes beside the two keys, and a misspelling of either is still caught.
    model_config = ConfigDict(extra="ignore")

    file_format: Literal["test_cases_v0"]
    test_cases: tuple[_ListedCase, ...]


@dataclass(frozen=True, kw_only=True)
class FlagFileCase(Case):
    flag_file: str

    def load_invocation(
        self, files: FileFinder, config_flags: Sequence[Flag] = (), precision: str | None = None
    ) -> Invocation:
        own = read_flag_file(files.locate(self.flag_file))
        return read_invocation([*config_flags, *own], files.locate)


def read_cases(folder: Path, files: Sequence[str], suite: Suite) -> list[Case]:
    sources = mlir_sources(files)
    flag_files = [name for name in FLAG_FILES if name in files]
    if not (sources or flag_files or CASE_FILE in files or _CASE_LIST_FILE in files):
        return []
    case_lists = [name for name in sorted(files) if is_case_list(folder / name)]
    if CASE_FILE in files and CASE_FILE not in case_lists:
        reason = f"the {CASE_FILE} beside it takes its place; give each a folder of its own"
        return [
            Case(suite, folder, folder / name, Path(name).stem, skip=reason)
            for name in [*flag_files, *case_lists]
        ]
    cases: list[Case] = []
    for name in flag_files:
        variant = Path(name).stem if len(flag_files) > 1 else ""
        cases.append(FlagFileCase(suite, folder, folder / name, variant, flag_file=name))
    for name in case_lists:
        cases += _read_case_list(folder / name, suite)
    return [_with_source(case, sources) for case in cases]


def undefined_cases(folder: Path, files: Sequence[str], suite: Suite) -> list[Case]:
    """Count a source that no format claims, so that a misnamed flag file cannot hide a case."""
    if not (sources := mlir_sources(files)):
        return []
    reason = f"{sources[0]} has no {' or '.join(FLAG_FILES)} or {_CASE_LIST_FILE} beside it"
    return [Case(suite, folder, folder / sources[0], modules=(sources[0],), skip=reason)]


def model_files(files: Sequence[str]) -> list[str]:
    return [*mlir_sources(files), *onnx_files(files)]


def onnx_files(files: Sequence[str]) -> list[str]:
    return sorted(name for name in files if name.endswith(".onnx") and not name.startswith("."))


def mlir_sources(files: Sequence[str]) -> list[str]:
    return sorted(
        name
        for name in files
        if name.endswith(MLIR_SUFFIXES)
        and not name.endswith("_spec.mlir")
        and not name.startswith(".")
    )


def is_case_list(path: Path) -> bool:
    if path.name == _CASE_LIST_FILE:
        return True
    return path.suffix == ".json" and path.is_file() and _CASE_LIST_FORMAT in rough_text(path)


def _read_case_list(file: Path, suite: Suite) -> list[Case]:
    try:
        listed = read_document(file, _CaseList).test_cases
    except BadFileError as error:
        return [Case(suite, file.parent, file, problem=str(error))]
    names = [entry.name for entry in listed]
    if not names or len(set(names)) < len(names):
        problem = f"{file}: 'test_cases' needs cases with distinct names"
        return [Case(suite, file.parent, file, problem=problem)]
    return [
        FlagFileCase(
            suite,
            file.parent,
            file,
            entry.name,
            flag_file=entry.runtime_flagfile,
            remote_files={file_name_of(url): Remote(url) for url in entry.remote_files},
        )
        for entry in listed
    ]


def _with_source(case: Case, local: list[str]) -> Case:
    sources = local or mlir_sources(list(case.remote_files))
    if len(sources) == 1 or case.skip or case.problem:
        return replace(case, modules=tuple(sources[:1]))
    found = " and ".join(sources) or "none"
    problem = f"{case.folder} must hold one .mlir or .mlirbc file, but holds {found}"
    return replace(case, problem=problem)
