"""What a back end must offer. Its methods raise `StageError` for a failure of the stack."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from mlassay.backends.job import Job, Program
from mlassay.backends.kit import Kit
from mlassay.numerics.element_types import Tensor
from mlassay.records import Stack
from mlassay.spec.case import Case, Invocation
from mlassay.spec.flag_file import Flag


@dataclass(frozen=True)
class Toolchains:
    """Where programs come from and go, when that is not the installed compiler and the cache."""

    iree_bin_dir: Path | None = None
    migraphx_root: Path | None = None
    bundle: Path | None = None
    write_bundle: Path | None = None


@dataclass(frozen=True)
class Timing:
    """What a stack's own timer measured in one process, after warming up."""

    timer: str
    latencies_ms: tuple[float, ...]
    kernels_ms: Mapping[str, float] = field(default_factory=dict)
    """Time per inference by kernel, where the stack reports it."""


class Backend(Protocol):
    """One stack under one config."""

    precision: str | None
    """The precision to which the config lowers every model, if it does."""
    gpu: str | None
    """What a run must lease: `hip` or `cuda` for any such device, or one by its URI."""
    invocation_flags: Sequence[Flag]
    """Inputs and thresholds that the config gives to cases defined by flag files."""

    def accepts(self, case: Case) -> bool:
        """Tell whether the case has a form that this stack reads."""

    def probe(self, job: Job, cases: Sequence[Case], *, run: bool) -> Stack:
        """Try the config on a trivial model, and with `run` its device; or raise `UnfitError`."""

    def compile(self, job: Job) -> Program:
        """Compile the job's case, through `job.compile_once`."""

    def run(self, job: Job, program: Program, invocation: Invocation) -> list[Tensor | None]:
        """Return one result for each of the invocation's references; None where that is None."""

    def measure(self, job: Job, program: Program, invocation: Invocation, seconds: float) -> Timing:
        """Warm up, then time the invocation for about `seconds`, in one fresh process."""

    def reproduce(self, job: Job, kit: Kit, invocation: Invocation | None) -> None:
        """Add the files and commands that repeat a finished job without mlassay."""
