"""An ONNX file with no case around it. Its inputs and references are made when it is first tested.

`adding/bare_onnx.py` makes them as `mlassay add` would, in a child process, since an engine may
crash on inputs that nobody chose. They lie in the cache, and the model stays where it is.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from importlib.metadata import version
from pathlib import Path

from mlassay.cases.calibration import sample_files
from mlassay.cases.case import Case, FileFinder, Flag, Invocation
from mlassay.cases.case_file import CASE_FILE, CaseFile
from mlassay.cases.case_json import JsonCase, cases_of
from mlassay.cases.flag_files import onnx_files
from mlassay.cases.onnx_model import graph_names
from mlassay.cases.suite import Suite
from mlassay.config.reading import read_document
from mlassay.errors import BadFileError, MlassayError
from mlassay.process.running import Command, run_tool
from mlassay.storage.cache import Cache, code_digest
from mlassay.storage.download import download

WHY_UNCHECKED_FILE = "unchecked.txt"
UNCHECKABLE = 3
"""The child's exit code for a sound file that can get no references."""
_MAKER = "mlassay.adding.bare_onnx"
_PRELOADED = ("mlassay.adding.add", "mlassay.adding.onnx_model", "onnx.reference.ops")
_PACKAGES = ("adding", "cases", "graphs", "numerics", "references")
_CRASHES = ("SIGABRT", "SIGFPE", "SIGSEGV")


class _UncheckableError(Exception):
    """No inputs were found on which the model has references."""


def bare_models(folder: Path, files: Sequence[str], suite: Suite) -> list[Case]:
    """For a folder that no format claims. A model in a case or beside Python tests is theirs."""
    if not (models := onnx_files(files)):
        return []
    for parent in folder.parents:
        if parent.is_relative_to(suite.root) and (parent / CASE_FILE).is_file():
            return []
    for name in files:
        if name.endswith("_test.py") or (name.startswith("test_") and name.endswith(".py")):
            return []
    cases: list[Case] = []
    for name in models:
        cases.append(BareOnnxCase(suite, folder, folder / name, Path(name).stem, onnx=name))
    return cases


@dataclass(frozen=True)
class InputChoice:
    """The inputs that a row of a model list asks for."""

    batch: int
    sizes: Mapping[str, int]
    samples: str | None
    """A glob. The first batch of them is the input."""
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """By an input's name, the sizes to take where no others are given."""


@dataclass(frozen=True, kw_only=True)
class BareOnnxCase(Case):
    """For a row of a model list, `onnx` may be an address."""

    choice: InputChoice | None = None

    def graph_file(self, files: FileFinder) -> Path:
        if self._is_remote:
            return download(str(self.onnx), None, files.cache, files.report)
        return files.locate(str(self.onnx))

    @property
    def _is_remote(self) -> bool:
        return "://" in str(self.onnx)

    def has_tolerances(self, precision: str) -> bool:
        """Only the prepared case can tell."""
        return True

    def prepared(self, files: FileFinder, seconds: float | None) -> Case:
        try:
            made = self._made_folder(files, seconds)
            folder = made if self._is_remote else self.folder
            (stored,) = cases_of(read_document(made / CASE_FILE, CaseFile), folder, self.suite)
        except _UncheckableError as error:
            return replace(self, skip=f"no reference could be made: {error}")
        except (MlassayError, OSError) as error:
            return replace(self, problem=str(error))
        keys = {key.name: getattr(stored, key.name) for key in fields(stored)}
        return replace(PreparedOnnxCase(**keys, made=made), file=self.file, variant=self.variant)

    def _made_folder(self, files: FileFinder, seconds: float | None) -> Path:
        cache, graph = files.cache, self.graph_file(files)
        source = str(self.onnx if self._is_remote else graph)
        choice = [json.dumps(asdict(self.choice))] if self.choice else []

        def build(folder: Path) -> None:
            arguments = [source, str(folder), str(cache.folder), *choice]
            done = run_tool(Command.python_module(_MAKER, arguments, _PRELOADED), seconds)
            if done.timed_out:
                raise BadFileError(f"making the references of {graph} timed out (--timeout)")
            if done.exit_code == UNCHECKABLE:
                raise _UncheckableError(done.stdout.strip())
            if done.signal_name in _CRASHES:
                raise _UncheckableError(f"an engine crashed on seeded inputs ({done.signal_name})")
            if done.exit_code:
                why = done.stderr.strip() or done.signal_name
                raise BadFileError(f"the references of {graph} cannot be made: {why}")

        # The case that is made from an address pins the checksums of its data.
        locations = [] if self._is_remote else graph_names(graph, files).locations
        data = list(map(files.locate, locations))
        if self.choice and self.choice.samples:
            data += sample_files(self.choice.samples)
        key = [
            [source if self._is_remote else graph.name, *map(cache.file_digest, [graph, *data])],
            choice,
            [version("onnx"), version("onnxruntime"), code_digest(*_PACKAGES)],
        ]
        return cache.entry("references", key, build).folder


@dataclass(frozen=True, kw_only=True)
class PreparedOnnxCase(JsonCase):
    made: Path
    """The folder in the cache with its `case.json` and its references."""

    @property
    def lone_witness(self) -> str:
        return next((out.recorded_by for out in self.document.outputs if out.recorded_by), "")

    def load_invocation(
        self, files: FileFinder, config_flags: Sequence[Flag] = (), precision: str | None = None
    ) -> Invocation:
        invocation = super().load_invocation(files, config_flags, precision)
        if why := self.made_file(WHY_UNCHECKED_FILE, files.cache):
            warning = f"no reference could be made: {why.read_text()}"
            return replace(invocation, warnings=(*invocation.warnings, warning))
        return invocation

    def made_file(self, name: str, cache: Cache) -> Path | None:
        path = self.made / name
        return path if path.is_file() else None
