"""A bundle: the programs that a compile-only run made, for a host that has no compiler.

Programs are filed under their sources and flags, so a bundle made from other cases or other
settings is never run by mistake: it simply lacks the program.
"""

import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from mlassay.backends.faults import StageError
from mlassay.backends.job import Job, Program
from mlassay.config.reading import read_document
from mlassay.errors import BadFileError, UnfitError
from mlassay.kernels import Kernel
from mlassay.records import Failure, Redacted, Step
from mlassay.storage.cache import digest_of
from mlassay.storage.files import write_atomically

_INDEX_FILE = "bundle.json"


class BundleIndex(BaseModel):
    file_format: Literal["mlassay_bundle_v1"] = "mlassay_bundle_v1"
    compiler_version: str | None
    compiler_commit: str | None
    compiler_sha256: str


class _Compiled(BaseModel):
    """What came of one compile, a failure included: the lists are judged where the tests run."""

    modules: dict[str, str] = {}
    """In link order, each file's name and checksum."""
    dispatch_count: int | None = None
    metrics: dict[str, int | float] = {}
    kernels: tuple[Kernel, ...] = ()
    kernel_benchmarks: dict[str, str] = {}
    """By each file's checksum, what the names of its kernels begin with."""
    steps: list[Step]
    warnings: list[Redacted]
    failure: Failure | None = None


class Bundle:
    """A bundle's folder. A writer calls `begin` and then `save`; a reader `index` and `load`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def index(self) -> BundleIndex:
        if not (self._folder / _INDEX_FILE).is_file():
            raise UnfitError(f"{self._folder} is not a bundle; --write-bundle makes one")
        return read_document(self._folder / _INDEX_FILE, BundleIndex)

    def begin(self, index: BundleIndex) -> None:
        """Several runs may add to one bundle, as long as they use one compiler."""
        if (self._folder / _INDEX_FILE).exists() and self.index() != index:
            raise UnfitError(f"{self._folder} holds a bundle from another compiler")
        try:
            write_atomically(self._folder / _INDEX_FILE, index.model_dump_json(indent=2) + "\n")
        except OSError as error:
            raise UnfitError(f"cannot write the bundle {self._folder}: {error.strerror}") from error

    def save(self, job: Job, key: Any, compile_now: Callable[[], Program]) -> Program:
        steps, warnings = len(job.steps), len(job.warnings)

        def note(**facts: Any) -> None:
            compiled = _Compiled(steps=job.steps[steps:], warnings=job.warnings[warnings:], **facts)
            write_atomically(self._notes_file(key), compiled.model_dump_json())

        try:
            program = compile_now()
        except StageError as error:
            note(failure=error.failure)
            raise
        modules, benchmarks = {}, {}
        for file, digest in zip(program.files, program.digests, strict=True):
            modules[name := f"{digest[:32]}{file.suffix}"] = digest
            self._copy(file, self._folder / name)
        for file, prefix in program.kernel_benchmarks.items():
            benchmarks[digest := job.cache.file_digest(file)] = prefix
            self._copy(file, self._benchmark_file(digest))
        note(
            modules=modules,
            dispatch_count=program.dispatch_count,
            metrics=program.metrics,
            kernels=program.kernels,
            kernel_benchmarks=benchmarks,
        )
        return program

    def load(self, job: Job, key: Any) -> Program:
        if not self._notes_file(key).exists():
            raise UnfitError(
                f"the bundle {self._folder} lacks this program: it was written for other tests, "
                "sources or flags, or for another host's CPU"
            )
        compiled = read_document(self._notes_file(key), _Compiled)
        job.steps += [step.model_copy(update={"cached": True}) for step in compiled.steps]
        job.warnings += compiled.warnings
        job.compiled_earlier = True
        if compiled.failure:
            raise StageError(compiled.failure)
        files = {self._folder / name: digest for name, digest in compiled.modules.items()}
        benchmarks = {self._benchmark_file(digest): digest for digest in compiled.kernel_benchmarks}
        for file, digest in (files | benchmarks).items():
            if not file.is_file() or job.cache.file_digest(file) != digest:
                raise BadFileError(f"{file} is missing or damaged; copy the bundle again")
        return Program(
            tuple(files),
            tuple(files.values()),
            compiled.dispatch_count,
            compiled.metrics,
            compiled.kernels,
            {file: compiled.kernel_benchmarks[digest] for file, digest in benchmarks.items()},
        )

    def _copy(self, file: Path, destination: Path) -> None:
        shutil.copyfile(file, self._folder / f".{uuid.uuid4().hex}").replace(destination)

    def _benchmark_file(self, digest: str) -> Path:
        return self._folder / f"{digest[:32]}.kernels"

    def _notes_file(self, key: Any) -> Path:
        return self._folder / "programs" / f"{digest_of(key)[:32]}.json"
