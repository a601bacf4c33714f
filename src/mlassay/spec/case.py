"""The one case model, into which every kind of case folder is read.

A `Case` is what discovery learns cheaply. Its `Invocation`, which needs the data files, is read
only for a test that is going to run.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from mlassay.numerics.compare import Reference
from mlassay.numerics.element_types import Tensor
from mlassay.spec.case_file import CaseFile, ParameterManifest
from mlassay.spec.suite import Suite

OPT_IN_MARK = "full"
"""Cases with this mark run only when they are asked for."""


@dataclass(frozen=True)
class Remote:
    url: str
    sha256: str | None = None


@dataclass(frozen=True)
class Case:
    suite: Suite
    folder: Path
    file: Path
    """The file that defines it."""
    variant: str = ""
    """Its kind of weights, its batch size (`batch_4`), or its name in a `test_cases_v0` file."""
    modules: tuple[str, ...] = ()
    onnx: str | None = None
    remote_files: Mapping[str, Remote] = field(default_factory=dict)
    document: CaseFile | None = None
    flag_file: str | None = None
    """Holds the invocation when there is no `document`."""
    skip: str | None = None
    problem: str | None = None
    """Why it could not be read. Its tests end in this error, and the other cases still run."""

    @property
    def name(self) -> str:
        return self.suite.case_name(self.folder)

    @property
    def marks(self) -> tuple[str, ...]:
        return self.document.marks if self.document else ()

    @property
    def paths(self) -> list[tuple[str, ...]]:
        """What a config's pattern may match: the folder, or the folder and the variant."""
        parts = self.folder.parts
        return [parts, (*parts, self.variant)] if self.variant else [parts]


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
