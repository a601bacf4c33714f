"""What every case format produces: a `Case`, and on demand its files and its `Invocation`.

A `Case` is what the walk learns cheaply. The invocation, which needs the data files, is read only
for a test that is going to run.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

from mlassay.cases.case_file import InputSpec, OnnxCall, ParameterManifest
from mlassay.cases.goldens import Golden, TimingRule
from mlassay.cases.suite import Suite
from mlassay.config.reading import did_you_mean
from mlassay.errors import BadFileError, OptionalFileError
from mlassay.numerics.compare import Reference
from mlassay.numerics.element_types import Tensor
from mlassay.records import LayerFacts
from mlassay.references.precisions import QUANTIZED
from mlassay.storage.cache import Cache
from mlassay.storage.download import Report, download

OPT_IN_MARK = "full"
"""Cases with this mark run only when they are asked for."""
PRECISIONS = {
    "fp32": (None, None),
    "fp16": (None, "f16"),
    "bf16": (None, "bf16"),
    "int8": ("int8", None),
    "int8-fp16": ("int8", "f16"),
    "fp8": ("fp8", None),
}
"""Of a model list: what each quantizes to, and what it lowers the other floats to."""
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Remote:
    url: str
    sha256: str | None = None
    optional: bool = True
    """A test may be skipped if the file cannot be had."""
    copy: Path | None = None
    """Where the file already lies, so that it is not downloaded."""


@dataclass(frozen=True)
class OwnConfig:
    """The flags and device that a case carries. It is tested under these, and no other config."""

    settings: Mapping[str, Any]
    """What a config file would hold."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """The variables of the environment by which its format chose them."""


@dataclass(frozen=True)
class ListRow:
    """What a row of a model list adds to its model's case."""

    file: Path
    precision: str
    flags: tuple[str, ...] = ()
    samples: str | None = None
    """An absolute glob of .npz files, which calibrate, and on which accuracy is measured."""
    accuracy: Mapping[str, float | None] = field(default_factory=dict)
    """By the name of each metric to measure, the least value that passes, if there is one."""
    float_model: "Case | None" = None
    """What accuracy is measured against, if that is not the row's own model."""

    @property
    def eight_bits(self) -> str | None:
        return PRECISIONS[self.precision][0]

    @property
    def floats(self) -> str | None:
        return PRECISIONS[self.precision][1]


@dataclass(frozen=True)
class Case:
    """A model with its inputs and references. A case format returns instances of its subclass.

    The walk makes one from the case's description alone. When its test runs, the pipeline compiles
    `modules` or `onnx`, which a `FileFinder` locates, and calls `load_invocation` for the data.

    The subclass overrides `load_invocation`. This class itself stands for a case that will not
    run, because it has a `skip` or a `problem`.
    """

    suite: Suite
    folder: Path
    file: Path
    """The file that defines it."""
    variant: str = ""
    """Tells apart the cases of one folder, in names and lists. It has no other meaning."""
    modules: tuple[str, ...] = ()
    """Its MLIR sources, in link order."""
    onnx: str | None = None
    """Its ONNX file."""
    _: KW_ONLY
    onnx_calls: tuple[OnnxCall, ...] = ()
    """In place of `onnx`: ONNX models that the host calls in turn."""
    remote_files: Mapping[str, Remote] = field(default_factory=dict)
    """Files to download when the folder lacks them, by the name that the case uses."""
    marks: tuple[str, ...] = ()
    batch_size: int = 1
    weights_kind: str | None = None
    """For one of several cases that differ only in the values of their weights."""
    precision: str = "f32"
    input_specs: tuple[InputSpec, ...] = ()
    """The inputs, if the format declares them. Calibrating and cutting a model need these."""
    own_config: OwnConfig | None = None
    row: ListRow | None = None
    compile_only: bool = False
    timing: TimingRule | None = None
    goldens: tuple[Golden, ...] = ()
    skip: str | None = None
    is_lone_module: bool = False
    """An MLIR file that was named on its own. Its `skip` is lifted when no run is asked for."""
    problem: str | None = None
    """Why it could not be read. Its tests end in this error, and the other cases still run."""

    first_variant_is_default: ClassVar[bool] = False
    """Whether a command that takes one case may take the first when only the folder is named."""
    wrong_output_needs_kind: ClassVar[bool] = False
    """For a format in whose own harness a listed name excuses only a tool that fails."""

    @property
    def name(self) -> str:
        return self.row.file.name if self.row else self.suite.case_name(self.folder)

    @property
    def program_name(self) -> str:
        """A case's tests share one compile, but each layer and each row of a list has its own."""
        return f"{self.name}/{self.variant}" if self.row or self.layer else self.name

    @property
    def place(self) -> Path:
        """Where records and lists have it. A row is in its list, wherever its model lies."""
        return self.row.file if self.row else self.folder

    @property
    def suite_name(self) -> str | None:
        return None if self.row else self.suite.name

    @property
    def onnx_files(self) -> list[str]:
        if self.onnx:
            return [self.onnx]
        return list(dict.fromkeys(call.model for call in self.onnx_calls))

    @property
    def layer(self) -> LayerFacts | None:
        """What its record says of it, if it is one layer."""
        return None

    @property
    def element_types(self) -> set[str]:
        """The types of the inputs and outputs, as far as the format declares them."""
        return {item.dtype for item in self.input_specs}

    @property
    def paths(self) -> list[tuple[str, ...]]:
        """What a config's pattern may match: the folder, or the folder and the variant."""
        parts = self.folder.parts
        return [parts, (*self.place.parts, self.variant)] if self.variant else [parts]

    @property
    def lone_witness(self) -> str:
        """The one engine that took inputs which nobody chose. It cannot make a stack red."""
        return ""

    def prepared(self, files: "FileFinder", seconds: float | None) -> "Case":
        """Return the case to test, for a format that must first run the model to make it."""
        return self

    def load_invocation(
        self, files: "FileFinder", config_flags: Sequence["Flag"] = (), precision: str | None = None
    ) -> "Invocation":
        """Read the inputs, weights and references, making or downloading what the cache lacks.

        `config_flags` are the inputs and thresholds that the config gives. `precision` is the one
        to which the config lowers every model, if it does. Raises `BadFileError` for a bad case.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define load_invocation")

    def made_file(self, name: str, cache: Cache) -> Path | None:
        """Return one of its files that lies in no folder, because the format makes it on demand."""
        return None

    def onnx_model(self, files: "FileFinder") -> "OnnxModel":
        path = files.locate(str(self.onnx))
        return OnnxModel(path, files.cache.file_digest(path))

    def called_model(self, name: str, files: "FileFinder") -> "OnnxModel":
        """Return one of the models of `onnx_calls`."""
        raise NotImplementedError(f"{type(self).__name__} does not define called_model")

    def external_weight_bytes(self, files: "FileFinder") -> int | None:
        """Return the size of the weights that its MLIR takes as parameters, if the format knows."""
        return None

    def onnx_form(self) -> Self:
        """Return the case without its MLIR, so that every stack reads its ONNX model."""
        return replace(self, modules=())

    def without_references(self) -> Self:
        """Return the case to run unchecked at a precision for which it has no tolerance."""
        return self

    def without_goldens(self) -> Self:
        """Return the case for a command that measures and judges it by rules of its own."""
        return replace(self, timing=None, goldens=())

    def precision_under(self, lowered_to: str | None) -> str:
        """Return the key of its tolerances under a config that lowers models to this precision."""
        if not lowered_to or (self.precision == QUANTIZED and not self.has_tolerances(lowered_to)):
            return self.precision
        return lowered_to

    def has_tolerances(self, precision: str) -> bool | None:
        """Tell whether it says how close its outputs must be once lowered to this precision.

        None means that it needs no tolerance, since no output is floating-point.
        """
        return False

    def derives_tolerances(self, precision: str) -> bool:
        """Tell whether it stores none for this precision, and gets them when it is prepared."""
        return False


@dataclass(frozen=True)
class Argument:
    """An input: a tensor, or text in the syntax of `iree-run-module` that has been checked."""

    name: str
    value: Tensor | str


@dataclass(frozen=True)
class Weights:
    """The values of one parameter scope: a file, or for splats only the manifest."""

    scope: str
    source: Path | ParameterManifest


@dataclass(frozen=True)
class Invocation:
    function: str | None = None
    arguments: tuple[Argument, ...] = ()
    references: tuple[Reference | None, ...] = ()
    """One for each result, None where it is ignored. Empty when nothing is checked."""
    weights: tuple[Weights, ...] = ()
    extra_modules: tuple[Path, ...] = ()
    run_flags: tuple[str, ...] = ()
    """A flag file's other flags, passed on as they are."""
    warnings: tuple[str, ...] = ()
    """What the record should say about how the case was read."""
    unchecked: tuple[str, ...] = ()
    """Why matching all the references would still not verify the call."""
    returns_state: bool = False
    """The call changes state, which its results hold. A second call would give other results."""


@dataclass(frozen=True)
class Flag:
    """A `--name=value` from a flag file or a config, and where it was written."""

    name: str
    value: str
    text: str
    origin: str


@dataclass(frozen=True)
class OnnxModel:
    """A case's ONNX model as a back end needs it: loadable, with all its weights."""

    path: Path
    """An ordinary .onnx file, with any external data beside it."""
    digest: str
    """Of the model and its data."""
    bare_graph: Path | None = None
    """Of an assembled model: the same graph, taking its large weights as further inputs."""
    input_count: int = 0
    """How many of the bare graph's inputs are not weights."""
    weights: Weights | None = None
    """The values of the other inputs, by name. The same file is the model's external data."""


@dataclass(frozen=True)
class FileFinder:
    """Finds the files that a case names, in its folder or by download."""

    case: Case
    cache: Cache
    report: Report = lambda _activity: None
    makes_weights: bool = True
    """If not, weights that the cache would make are only named, for a test that may not run."""

    def locate(self, name: str) -> Path:
        """Return the file with its real content. Only what a test asks for is downloaded."""
        if made := self.case.made_file(name, self.cache):
            return made
        path = Path(os.path.normpath(self.case.folder / name))
        present = path.is_file()
        remote = self.case.remote_files.get(os.path.normpath(name))
        if present and not is_lfs_pointer(path):
            if remote and remote.sha256 and self.cache.file_digest(path) != remote.sha256:
                raise BadFileError(f"{path} does not have the checksum that the case pins")
            return path
        if remote:
            return remote.copy or self._download(remote)
        if present:
            raise OptionalFileError(f"{path} is a Git LFS pointer; run 'git lfs pull'")
        neighbours = [file.name for file in path.parent.glob("*")]
        raise BadFileError(f"{path} is missing{did_you_mean(path.name, neighbours)}")

    def _download(self, remote: Remote) -> Path:
        try:
            return download(remote.url, remote.sha256, self.cache, self.report)
        except OptionalFileError as error:
            if remote.optional:
                raise
            raise BadFileError(str(error)) from error


def is_lfs_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_LFS_POINTER)) == _LFS_POINTER
