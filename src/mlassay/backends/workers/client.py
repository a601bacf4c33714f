"""The harness's end of a worker: its config keys, starting it, its inputs, and reading its log."""

import hashlib
import json
import math
import os
import re
import sys
import threading
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from mlassay.backends.faults import StageError
from mlassay.backends.job import Job
from mlassay.backends.workers.serving import SECOND_CALL, Json
from mlassay.cases.calibration import Sample
from mlassay.cases.case import Invocation
from mlassay.config.configs import Section
from mlassay.config.reading import did_you_mean
from mlassay.errors import BadFileError, UnfitError
from mlassay.graphs.onnx_outline import Outline
from mlassay.machine.gpus import Gpu
from mlassay.numerics.element_types import Tensor, to_bytes, type_name
from mlassay.numerics.tensor_files import write_raw
from mlassay.process.running import Command, Completed
from mlassay.records import FailureKind, Stage, Step
from mlassay.storage.cache import Cache, CacheEntry

NonEmpty = Annotated[str, Field(min_length=1)]

_SHARED_MODULES = ("mlassay.backends.workers.serving", "mlassay.backends.rocm")
_ARCHIVE_FILE = "worker.pyz"
_FORMAT = "mlassay_worker_reply_v1"
_REPLY_FILE = "reply.json"
_LOG_FILE = "worker.jsonl"
_POLL_SECONDS = 1.0
_SETTING = re.compile("MIGRAPHX_|MIOPEN_|ORT_")

SAMPLES_FILE = "samples.json"


class WorkerOptions(Section):
    chip: Annotated[str, Field(pattern=r"^gfx[0-9a-f]+$")] | None = None
    """The AMD GPU that the config is for, such as `gfx90a`. On another GPU, or with none, the run
    exits with 4. Naming it needs ROCm 6 or later."""
    python: NonEmpty | None = None
    """The interpreter that runs the stack: 3.10 or later. By default it is mlassay's own, or
    `python3` under a launcher."""
    launcher: tuple[NonEmpty, ...] = ()
    """Goes before every command: a container or a chroot that sees the cache and the cases."""

    def as_flags(self) -> list[str]:
        """Spell what the config sets as `key=value`, for the record."""
        settings = self.model_dump(mode="json", exclude_unset=True)
        return [f"{key}={json.dumps(value)}" for key, value in settings.items()]


@dataclass(frozen=True)
class Worker:
    """How to start one stack's worker. Each call is a fresh process that does one action.

    The request goes on its command line, and tensors in files. The process logs each phase, and
    last its reply or its error. Under another Python or a launcher, it runs from a zip archive of
    `modules` alone. Their content is part of what `describe` returns, and so of every cache key.
    """

    stack: str
    modules: tuple[str, ...]
    """Those of ours that it imports, starting with the one that has `main`."""
    options: WorkerOptions
    environment: Mapping[str, str]
    cause_of: Callable[[str, str], str]
    """Makes one line without particulars from an exception's message and from stderr."""
    preload: tuple[str, ...] = ()
    loader: tuple[str, ...] = ()
    """Goes between the launcher and the program."""
    common: Json = field(default_factory=dict)
    """Part of every request."""

    def command(self, job: Job, action: str, request: Json, folder: Path) -> Command:
        places = {"folder": str(folder), "log": str(job.folder / _LOG_FILE)}
        arguments = [action, json.dumps(self.common | request | places)]
        python = self.options.python
        if python or self.options.launcher:
            archive = str(self._archive(job.cache))
            return self.beside([python or "python3", archive, *arguments], job.device)
        own = self.beside([sys.executable, "-m", self.modules[0], *arguments])
        return replace(own, preload=self.preload)

    def beside(self, argv: Sequence[str], device: Gpu | None = None) -> Command:
        """Return the command that runs a program where the worker runs, on a leased device."""
        launcher = self.options.launcher
        passed_on = {**self.environment, **dict(device.launcher_environment if device else ())}
        if launcher and passed_on:  # A container inherits no variables.
            launcher += ("env", *(f"{name}={value}" for name, value in passed_on.items()))
        return Command([*launcher, *self.loader, *argv], None, self.environment)

    def call(
        self,
        job: Job,
        action: str,
        request: Json,
        folder: Path | None = None,
        limits: Json | None = None,
    ) -> Json:
        """Have the worker do one action, writing into `folder` or else the job's own.

        `limits` go with the request, but not into the command that repeats it.
        """
        if folder is None:
            job.requests.append((action, request, None))
        shown = self.command(job, action, request, job.folder)
        command = self.command(job, action, request | (limits or {}), folder or job.folder)
        log = job.folder / _LOG_FILE
        log.unlink(missing_ok=True)
        try:
            with _reporting_phases(job, log):
                done = job.run_tool(self.stack, command, shown)
        except StageError as error:
            phase = _split_last_step(job, _read_log(log))
            job.second_call = phase.name == SECOND_CALL
            update = {"stage": phase.stage, "details": f"In {phase.name}.\n{error.failure.details}"}
            raise StageError(error.failure.model_copy(update=update)) from error
        events = _read_log(log)
        phase = _split_last_step(job, events)
        if done.exit_code or not events or "reply" not in events[-1]:
            job.stage, job.second_call = phase.stage, phase.name == SECOND_CALL
            raise self._failure(job, events, done)
        reply: Json = events[-1]["reply"]
        return reply

    def run(self, job: Job, request: Json, spare_seconds: float) -> list[Any]:
        """Return the results of one call, or of two in one process if the second is that quick."""
        limits = {"spare_seconds": spare_seconds} if spare_seconds < math.inf else None
        with job.lease_gpu():
            calls: list[Any] = self.call(job, "run", request, limits=limits)["calls"]
        return calls

    def call_once(
        self, job: Job, action: str, request: Json, key: object, *, on_gpu: bool = False
    ) -> tuple[CacheEntry, Json]:
        """Return the cached files and reply of an action, which the worker makes if need be."""

        def build(folder: Path) -> None:
            with job.lease_gpu() if on_gpu else nullcontext():
                reply = self.call(job, action, request, folder)
            (folder / _REPLY_FILE).write_text(json.dumps(reply))

        shown = self.command(job, action, request, job.folder)
        job.requests.append((action, request, None))
        entry = job.compile_once([_FORMAT, self.stack, action, key], build, shown)
        job.requests[-1] = action, request, entry.folder
        job.last_command = str(shown)
        return entry, json.loads((entry.folder / _REPLY_FILE).read_bytes())

    def describe(self, job: Job, request: Json) -> Json:
        """Return all that identifies the stack. No list excuses a failure to find that out."""
        steps, requests = len(job.steps), len(job.requests)
        inherited = {name: value for name, value in os.environ.items() if _SETTING.match(name)}
        ours = {
            "environment": {**inherited, **self.environment},
            "worker": self._digests(job.cache),
        }
        try:
            return self.call(job, "describe", request) | ours
        except StageError as error:
            failure = error.failure
            raise UnfitError(f"{failure.cause}\n{failure.details}\n{failure.command}") from error
        finally:
            del job.steps[steps:], job.requests[requests:]

    def sources(self) -> dict[str, Path]:
        specs = filter(None, map(find_spec, (*self.modules, *_SHARED_MODULES)))
        return {spec.name: Path(str(spec.origin)) for spec in specs}

    def _digests(self, cache: Cache) -> list[str]:
        return [cache.file_digest(path) for path in self.sources().values()]

    def _failure(self, job: Job, events: list[Json], done: Completed) -> StageError:
        details = f"{done.stderr}\n{done.stdout}"
        if events and "fault" in events[-1]:
            kind, message = FailureKind(events[-1]["fault"]), events[-1]["message"]
            if kind is FailureKind.DIAGNOSTIC:
                message = self.cause_of(message, done.stderr)
            return job.fail(kind, message, details)
        if events:
            return job.fail(FailureKind.CRASH, f"{self.stack} ended its process", details)
        cause = f"the {self.stack} worker did not start, or cannot write to {job.work_root}"
        return job.fail(FailureKind.MACHINE, cause, details)

    def _archive(self, cache: Cache) -> Path:
        """Pack the worker alone. Our site-packages would shadow those of another Python."""

        def build(folder: Path) -> None:
            names = {Path(*name.split(".")): path for name, path in self.sources().items()}
            with zipfile.ZipFile(folder / _ARCHIVE_FILE, "w", strict_timestamps=False) as archive:
                archive.writestr("__main__.py", f"from {self.modules[0]} import main\nmain()\n")
                packages: set[Path] = set()
                for name, path in names.items():
                    archive.write(path, f"{name}.py")
                    packages.update(name.parents[:-1])
                for package in packages:
                    archive.writestr(f"{package}/__init__.py", "")

        return cache.entry("workers", self._digests(cache), build).folder / _ARCHIVE_FILE


def _read_log(path: Path) -> list[Json]:
    with suppress(FileNotFoundError):
        *whole_lines, _ = path.read_text().split("\n")
        return [json.loads(line) for line in whole_lines]
    return []


def _split_last_step(job: Job, events: list[Json]) -> Step:
    """Replace the step of the whole process by its phases, and return the last one begun."""
    process = job.steps.pop()
    begun = [event for event in events if "phase" in event]
    ended = [event for event in events if "seconds" in event]
    rest = max(process.seconds - sum(event["seconds"] for event in ended), 0)
    if len(ended) < len(begun):  # The process ended within its last phase.
        ended, rest = [*ended, {"seconds": rest}], 0
    phases = [
        Step(stage=Stage(start["stage"]), name=start["phase"], device=start["device"], **end)
        for start, end in zip(begun, ended, strict=True)
    ]
    # Each phase starts the count of peak memory afresh, so the process reports only the last.
    # Each stage bears its own cost, so calibrating is no part of a compile's.
    peaks = [s.peak_memory_bytes or 0 for s in (process, *phases) if s.stage is process.stage]
    process.peak_memory_bytes = max(peaks) or None
    if process.cpu_seconds:
        in_phases = sum(phase.cpu_seconds or 0 for phase in phases)
        process.cpu_seconds = max(process.cpu_seconds - in_phases, 0)
    process.name, process.seconds = "worker start-up", rest
    job.steps += [process, *phases]
    return job.steps[-1]


@contextmanager
def _reporting_phases(job: Job, log: Path) -> Iterator[None]:
    def report() -> None:
        while not ended.wait(_POLL_SECONDS):
            if begun := [event for event in _read_log(log) if "phase" in event]:
                job.progress.update(begun[-1]["phase"])

    ended = threading.Event()
    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def checked_inputs(job: Job, invocation: Invocation, outline: Outline) -> Sample:
    """Return the inputs, after checking them against the model, so that no stack is blamed."""
    values = {arg.name: arg.value for arg in invocation.arguments if not isinstance(arg.value, str)}
    outline.check_inputs(values, str(job.case.file))
    for reference in filter(None, invocation.references):
        if reference.name not in outline.outputs:
            raise BadFileError(
                f"{job.case.file} expects the output '{reference.name}', which the model lacks"
                f"{did_you_mean(reference.name, outline.outputs)}"
            )
    return values


def write_inputs(job: Job, values: Sample) -> list[Json]:
    written = _write_tensors(values, job.folder, "input")
    return [entry | {"file": str(job.folder / entry["file"])} for entry in written]


def store_samples(job: Job, samples: Sequence[Sample], outline: Outline) -> Path:
    """Return a file that lists the samples' files. Its folder is named for their content."""

    def build(folder: Path) -> None:
        listed = [
            _write_tensors(sample, folder, f"sample_{index}")
            for index, sample in enumerate(samples)
        ]
        (folder / SAMPLES_FILE).write_text(json.dumps(listed))

    key = []
    for sample in samples:
        outline.check_inputs(sample, f"the calibration sample for {job.case.name}")
        for name, value in sample.items():
            digest = hashlib.sha256(to_bytes(value)).hexdigest()
            key.append((name, value.shape, type_name(value.dtype), digest))
    return job.cache.entry("calibration", ["mlassay_samples_v1", key], build).folder / SAMPLES_FILE


def _write_tensors(values: Mapping[str, Tensor], folder: Path, stem: str) -> list[Json]:
    from onnx.helper import np_dtype_to_tensor_dtype

    entries = []
    for index, (name, value) in enumerate(values.items()):
        file = f"{stem}_{index}.bin"
        write_raw(folder / file, value)
        types = {"type": type_name(value.dtype), "onnx_type": np_dtype_to_tensor_dtype(value.dtype)}
        entries.append({"name": name, "file": file, "shape": value.shape, **types})
    return entries
