"""One attempt at one test: what a back end works with, and where it notes what it did."""

import shutil
import uuid
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from mlassay.backends.faults import StageError, common_fault, stage_error
from mlassay.cases.case import Case, FileFinder, OnnxModel
from mlassay.kernels import Kernel
from mlassay.machine.facts import kills_for_memory, machine_trouble
from mlassay.machine.gpus import Gpu
from mlassay.machine.residents import Resident, Residents
from mlassay.metrics import (
    COMPILE_MEMORY,
    COMPILE_TIME,
    DISPATCHES,
    SIZE,
    SIZE_WITH_WEIGHTS,
    Figures,
    kernel_figures,
)
from mlassay.process.progress import Progress
from mlassay.process.running import Command, Completed, run_tool
from mlassay.records import Failure, FailureKind, Redacted, Stage, Step
from mlassay.storage.cache import Cache, CacheEntry, digest_of

_NOTES_FILE = "notes.json"
# A starved machine can cause any of these. It cannot make a program give wrong numbers.
_MAY_BE_THE_MACHINES = (FailureKind.DIAGNOSTIC, FailureKind.CRASH, FailureKind.TIMEOUT)


@dataclass(frozen=True)
class Program:
    """A compiled case."""

    files: tuple[Path, ...]
    digests: tuple[str, ...]
    dispatch_count: int | None = None
    metrics: Figures = field(default_factory=dict)
    """What else was measured of it, by the names in the table of metrics."""
    kernels: tuple[Kernel, ...] = ()
    kernel_benchmarks: Mapping[Path, str] = field(default_factory=dict)
    """Modules that launch its kernels alone, each with what those kernels' names begin with."""
    external_weight_bytes: int | None = 0
    """Of the weights that it loads from elsewhere than `files`. None if that is not known."""

    def __post_init__(self) -> None:
        with suppress(OSError):  # Now, since the cache may be wiped before the record is made.
            _ = self.size

    @property
    def figures(self) -> Figures:
        figures = {SIZE.name: self.size, **kernel_figures(self.kernels), **self.metrics}
        if self.external_weight_bytes is not None:
            figures[SIZE_WITH_WEIGHTS.name] = self.size + self.external_weight_bytes
        if self.dispatch_count is not None:
            figures[DISPATCHES.name] = self.dispatch_count
        return figures

    @cached_property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    @property
    def sha256(self) -> str:
        return self.digests[0] if len(self.digests) == 1 else digest_of(self.digests)


class _Notes(BaseModel):
    """Kept beside a compile's output, so that a cached compile reports as a fresh one does."""

    steps: list[Step]
    warnings: list[Redacted]
    failure: Failure | None
    run: str = ""
    """The name of the run that made it."""


@dataclass
class Job:
    """What the pipeline hands a back end for one attempt at one test.

    The pipeline makes it, and moves it from stage to stage with `enter`. The back end starts every
    tool through `run_tool`, caches through `compile_once`, and raises what `fail` returns. The
    steps, warnings and flags that it leaves here go into the test's record.
    """

    label: str
    case: Case
    cache: Cache
    compile_cache: Cache
    work_root: Path
    progress: Progress
    seconds_left: float | None
    """Only tools use it up: downloads, making weights and waiting for a lock do not."""
    stage: Stage = Stage.PREPARE
    steps: list[Step] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    compile_flags: list[str] = field(default_factory=list)
    run_flags: list[str] = field(default_factory=list)
    last_command: str = ""
    deferred_failure: Failure | None = None
    """One that a back end worked round. It fails the test unless a worse one comes first."""
    device: Gpu | None = None
    """The leased device, which is then the only one that its tools see."""
    requests: list[tuple[str, dict[str, Any], Path | None]] = field(default_factory=list)
    """What was asked of a worker, and the cache entry that came of it, for a reproducer."""
    lease_gpu: Callable[[], AbstractContextManager[None]] = nullcontext
    """For `Backend.calls`, and for a compile that uses the GPU. Timing has its lease already."""
    residents: Residents | None = None
    """Without them, each run gets a fresh process."""
    resident: Resident | None = None
    """The one in which it ran, if it did."""
    timed_kernels: Collection[str] = ()
    """The kernels that `Backend.time_kernels` is going to be asked for."""
    second_call: bool = False
    """The second call in one process is under way, or is what failed."""
    _tool_environment: Mapping[str, str] = field(default_factory=dict, init=False)
    compiled_earlier: bool = False
    """Some of its compiling was done by another run, perhaps on another host."""
    _relied_on: set[Path] = field(default_factory=set, init=False)
    """Places in the cache. Once one is gone, a tool's failure says nothing of the stack."""

    @property
    def compile_cost(self) -> Figures:
        """What its compiling tools used, if this run measured all of that."""
        tools = [step for step in self.steps if step.stage is Stage.COMPILE and step.cpu_seconds]
        if self.compiled_earlier or not tools:
            return {}
        cost = {COMPILE_TIME.name: round(sum(step.cpu_seconds or 0 for step in tools), 3)}
        if peak := max(step.peak_memory_bytes or 0 for step in tools):
            cost[COMPILE_MEMORY.name] = peak
        return cost

    @cached_property
    def files(self) -> FileFinder:
        return FileFinder(self.case, self.cache, self.progress.update)

    @cached_property
    def folder(self) -> Path:
        """Scratch space. It is kept when the test is red, since its commands refer to it."""
        # Not by mkdtemp, whose folders the other users of a shared cache could not prune.
        folder = self.work_root / f"{self.case.folder.name[:50]}-{uuid.uuid4().hex[:8]}"
        folder.mkdir(parents=True)
        return folder

    def onnx_model(self) -> OnnxModel:
        return self.case.onnx_model(self.files)

    def discard_folder(self) -> None:
        if folder := self.__dict__.pop("folder", None):
            shutil.rmtree(folder, ignore_errors=True)

    def enter(self, stage: Stage) -> None:
        self.stage = stage
        self._relied_on.add(self.cache.announce_use())
        self.progress.begin(self.label, stage)

    def run_tool(self, name: str, command: Command, shown: Command | None = None) -> Completed:
        """Run a tool within the deadline. A hang, a crash or a machine fault raises.

        `shown` is the command to paste, where that differs from the one that writes the cache.
        """
        self.last_command = str(shown or command)
        command = replace(command, environment=self.on_device(command.environment))
        self.progress.update(f"{self.stage} ({name})")
        self._tool_environment, earlier_kills = command.environment, kills_for_memory()
        return self.note_step(name, run_tool(command, self.seconds_left), earlier_kills)

    def on_device(self, environment: Mapping[str, str]) -> dict[str, str]:
        """Add the variables that make a tool use the leased device."""
        return {**environment, **dict(self.device.environment if self.device else ())}

    def note_step(self, name: str, done: Completed, earlier_kills: int) -> Completed:
        """Charge finished work to the deadline. A hang, a crash or a machine fault raises.

        `earlier_kills` is what `kills_for_memory` gave before the work began.
        """
        if self.seconds_left is not None:
            self.seconds_left -= done.seconds
        self.steps.append(
            Step(
                stage=self.stage,
                name=name,
                seconds=done.seconds,
                cpu_seconds=done.cpu_seconds,
                peak_memory_bytes=done.peak_memory_bytes,
            )
        )
        if done.exit_code and kills_for_memory() > earlier_kills:  # Perhaps of a child of the tool.
            cause = f"{name} failed while processes were killed for lack of memory"
            raise self.fail(FailureKind.MACHINE, cause, done.stderr)
        if fault := common_fault(name, done):
            note = f"Stopped after {done.seconds:.0f} s (--timeout).\n" if done.timed_out else ""
            raise self.fail(*fault, f"{note}{done.stderr}\n{done.stdout}")
        return done

    def fail(self, kind: FailureKind, cause: str, details: str = "") -> StageError:
        """Return the error for a failure of the tool that ran last.

        If the machine lacks disk or memory, it is a machine fault, which is never cached or listed.
        """
        if kind in _MAY_BE_THE_MACHINES:
            folders = [cache.root for cache in (self.cache, self.compile_cache)]
            trouble = machine_trouble(filter(Path.exists, folders), self._tool_environment)
            if not all(map(Path.exists, self._relied_on)):
                trouble = f"files were removed from the cache {self.cache.folder} during the test"
            if trouble:
                kind, cause, details = FailureKind.MACHINE, trouble, f"{cause}\n{details}"
        error = stage_error(self.stage, kind, cause, details, self.last_command)
        if kind is FailureKind.WRONG_OUTPUT:
            error.failure.needs_kind = self.case.wrong_output_needs_kind
        return error

    def compile_once(
        self, key: Any, build: Callable[[Path], object], shown: Command | None = None
    ) -> CacheEntry:
        """Return the cached result of `build`. A diagnostic is cached too, and raised again."""
        steps, warnings = len(self.steps), len(self.warnings)

        def build_with_notes(folder: Path) -> None:
            failure = None
            self._relied_on.add(folder)
            try:
                build(folder)
            except StageError as error:
                if error.failure.kind is not FailureKind.DIAGNOSTIC:
                    raise
                failure = error.failure
            finally:
                self._relied_on.remove(folder)  # It is a draft, and is about to be renamed.
            notes = _Notes(
                steps=self.steps[steps:],
                warnings=self.warnings[warnings:],
                failure=failure,
                run=self.work_root.name,
            )
            (folder / _NOTES_FILE).write_text(notes.model_dump_json())

        self.progress.update(f"{self.stage} (in another worker)")
        entry = self.compile_cache.entry("compiled", key, build_with_notes, share=True)
        self._relied_on.add(entry.folder)
        notes = _Notes.model_validate_json((entry.folder / _NOTES_FILE).read_bytes())
        if entry.reused:
            self.steps += [step.model_copy(update={"cached": True}) for step in notes.steps]
            self.warnings += notes.warnings
            if notes.run != self.work_root.name:
                self.compiled_earlier |= any(step.stage is Stage.COMPILE for step in notes.steps)
        if (remote := self.compile_cache.remote) and remote.problem and not entry.reused:
            self.warnings.append(remote.problem)
        if notes.failure:
            # The entry may have been made from a copy of the case in another place.
            command = str(shown or notes.failure.command)
            raise StageError(notes.failure.model_copy(update={"command": command}))
        return entry
