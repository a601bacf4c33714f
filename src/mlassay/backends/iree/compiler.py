"""Compiling a case's sources with `iree-compile`, after importing them if they are ONNX."""

import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, replace
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from mlassay.backends.faults import StageError
from mlassay.backends.iree.compile_flags import ResolvedFlags
from mlassay.backends.iree.diagnostics import PASS_TIME_FLAGS, compiler_errors, split_pass_times
from mlassay.backends.iree.kernel_files import copy_kernel, dump_flag
from mlassay.backends.iree.kernels import (
    IR_PRINTING,
    ModuleFacts,
    benchmark_dump_flags,
    choice_flags,
    exported_kernels,
    merge_benchmarks,
    read_statistics,
    statistics_flags,
    with_choices,
    with_code_facts,
)
from mlassay.backends.iree.tools import Build
from mlassay.backends.job import Job, Program
from mlassay.errors import UnfitError
from mlassay.kernels import Kernel
from mlassay.metrics import PLANNED_MEMORY
from mlassay.process.running import Command
from mlassay.records import FailureKind, Stage
from mlassay.storage.cache import CacheEntry

MODULE_FILE = "module.vmfb"
DUMPS_FOLDER = "dumps"
"""Beside a module: what flags with a relative path had the compiler write."""
ERROR_WITH_EXIT_0 = "iree-compile printed an error but exited with 0"
_FACTS_FILE = "facts.v2.json"
"""Part of the cache key. Raise its number when the facts are read differently."""
_PRINTING_REFUSED = re.compile(rf"(for the |argument ')--{IR_PRINTING}")
_NO_THREADS = "--mlir-disable-threading"
_LARGEST_UNTHREADED = 16 * 1024

_IMPORTER = "iree.compiler.tools.import_onnx"
_PRELOAD = ("onnx", f"{_IMPORTER}.importer_externalization_overrides")
_IMPORTED_FILE = "model.mlir"
# IREE lowers the operators of this opset and later ones, and upgrades older models on request.
_OLDEST_OPSET = 17
UPGRADE = f"--opset-version={_OLDEST_OPSET}"


class Compiler:
    """One build of `iree-compile`, under one config's environment.

    A module is cached under the build, the source's name and content, and the flags, with each
    file that either names by its content. Its kernels' facts are read once and kept beside it.
    """

    def __init__(self, tool: Path, build: Build, environment: Mapping[str, str]) -> None:
        self._tool, self._environment = tool, environment
        inherited = {
            name: value
            for name, value in os.environ.items()
            if name.startswith(("IREE_", "LLVM_", "MLIR_")) and not name.startswith("IREE_TEST_")
        }
        self._identity = [astuple(build), inherited | dict(environment)]

    def compile(
        self,
        job: Job,
        sources: list[Path],
        each_flags: Sequence[ResolvedFlags],
        *,
        time_kernels: bool = False,
    ) -> Program:
        """With `time_kernels`, compile a benchmark of each kernel, and not only of the job's."""
        entries, counts, planned, kernels = [], [], [], []
        benchmarks: dict[Path, str] = {}
        for source, flags in zip(sources, each_flags, strict=True):
            entries.append(self._compile_module(job, source, flags))
            facts = ModuleFacts.model_validate_json((entries[-1].folder / _FACTS_FILE).read_bytes())
            counts.append(facts.dispatch_count)
            planned.append(facts.planned_bytes)
            prefix = kernel_prefix(source, sources)
            kernels += [k.model_copy(update={"name": prefix + k.name}) for k in facts.kernels]
            timed = [k for k in facts.kernels if prefix + k.name in job.timed_kernels]
            if time_kernels or timed:
                built = self._compile_benchmarks(job, source, flags, timed or facts.kernels)
                benchmarks |= dict.fromkeys(sorted(built.folder.glob("*.vmfb")), prefix)
        if {kernel.tuned for kernel in kernels} - {None} == {False}:
            job.warnings.append("the tuning spec matches none of its kernels")
        return Program(
            tuple(entry.folder / MODULE_FILE for entry in entries),
            tuple(entry.digests[MODULE_FILE] for entry in entries),
            None if None in counts else sum(filter(None, counts)),
            {} if None in planned else {PLANNED_MEMORY.name: sum(filter(None, planned))},
            kernels=tuple(kernels),
            kernel_benchmarks=benchmarks,
        )

    def write_kernel(
        self, job: Job, source: Path, flags: ResolvedFlags, name: str, folder: Path
    ) -> None:
        dumped = job.folder / "executables"
        self._run(job, source, flags, Path(os.devnull), [dump_flag(dumped)])
        copy_kernel(name, dumped, folder)

    def _compile_module(self, job: Job, source: Path, flags: ResolvedFlags) -> CacheEntry:
        def build(folder: Path) -> None:
            module, statistics = folder / MODULE_FILE, folder / "statistics.csv"
            reports = [*statistics_flags(statistics), *PASS_TIME_FLAGS]
            printed = folder / "printed"
            self._run_printing_choices(job, source, flags, module, reports, printed)
            facts = _read_facts(job, source, module, statistics)
            facts.kernels = with_choices(facts.kernels, printed)
            (folder / _FACTS_FILE).write_text(facts.model_dump_json())
            statistics.unlink(missing_ok=True)
            shutil.rmtree(printed, ignore_errors=True)

        shown = self._command(source, flags, "-o", os.devnull)
        return job.compile_once([_FACTS_FILE, *self._key(job, source, flags)], build, shown)

    def _run_printing_choices(
        self,
        job: Job,
        source: Path,
        flags: ResolvedFlags,
        module: Path,
        reports: list[str],
        folder: Path,
    ) -> None:
        """Do without them if the config prints IR itself, or this build lacks one of the passes."""
        if not any(IR_PRINTING in flag for flag in flags.flags):
            printing = choice_flags(folder, has_spec=flags.has_tuning_spec)
            try:
                return self._run(job, source, flags, module, [*reports, *printing])
            except StageError as error:
                if not _PRINTING_REFUSED.search(error.failure.details):
                    raise
                job.steps.pop()
        return self._run(job, source, flags, module, reports)

    def _compile_benchmarks(
        self, job: Job, source: Path, flags: ResolvedFlags, kernels: Sequence[Kernel]
    ) -> CacheEntry:
        def build(folder: Path) -> None:
            dumped = job.folder / f"benchmarks-{folder.stem}"
            self._run(job, source, flags, Path(os.devnull), benchmark_dump_flags(dumped))
            for merged in merge_benchmarks(dumped, kernels):
                self._run(job, merged, flags, folder / f"{merged.stem}.vmfb", [])

        # This is not the case's compile: it adds nothing to its cost, and no list excuses it.
        job.enter(Stage.PREPARE)
        names = [kernel.name for kernel in kernels]
        entry = job.compile_once(["benchmarks", names, *self._key(job, source, flags)], build)
        job.enter(Stage.COMPILE)
        return entry

    def _key(self, job: Job, source: Path, flags: ResolvedFlags) -> list[object]:
        return [
            self._identity,
            source.name,
            job.cache.file_digest(source),
            flags.key(job.cache),
            flags.host_cpu,
            *(job.cache.file_digest(path) for _, path in flags.objects_of(source)),
        ]

    def _command(self, source: Path, flags: ResolvedFlags, *outputs: str) -> Command:
        # The source goes by its bare name: the module holds that name, and must not vary by place.
        name = f"./{source.name}" if source.name.startswith(("-", "@")) else source.name
        argv = [str(self._tool), name, *flags.flags, *_threading(source, flags), *outputs]
        return Command(argv, source.parent, self._environment)

    def _run(
        self, job: Job, source: Path, flags: ResolvedFlags, output: Path, reports: list[str]
    ) -> None:
        command = self._command(source, flags, *reports, "-o", str(output))
        shown = self._command(source, flags, "-o", os.devnull)
        kept = output.name == MODULE_FILE
        dumps = output.with_name(DUMPS_FOLDER) if kept else job.folder / DUMPS_FOLDER / output.name
        with flags.working_folder(source, dumps):
            done = job.run_tool("iree-compile", replace(command, cwd=dumps), shown)
        stderr, job.steps[-1].passes = split_pass_times(done.stderr, done.cpu_seconds)
        errors = compiler_errors(stderr)
        if done.exit_code and errors:
            raise job.fail(FailureKind.DIAGNOSTIC, *errors)
        if done.exit_code or not output.exists():
            cause = f"iree-compile exited with {done.exit_code}, with no module or diagnostic"
            raise job.fail(FailureKind.CRASH, cause, stderr)
        if errors:
            job.warnings.append(f"{ERROR_WITH_EXIT_0}: {errors[1]}")


def kernel_prefix(source: Path, sources: Sequence[Path]) -> str:
    """Each module numbers its kernels from 0, so among several their names need its own."""
    return f"{source.parent.name}/{source.stem}:" if len(sources) > 1 else ""


def _threading(source: Path, flags: ResolvedFlags) -> list[str]:
    """For an operator or two, threads cost a tenth more than they save. The module is the same."""
    small = source.suffix == ".mlir" and source.stat().st_size <= _LARGEST_UNTHREADED
    chosen = any(_NO_THREADS.lstrip("-") in flag for flag in flags.flags)
    return [_NO_THREADS] if small and not chosen else []


def _read_facts(job: Job, source: Path, module: Path, statistics: Path) -> ModuleFacts:
    """Leave out what cannot be read. A baseline that has the figure then makes it an error."""
    facts = ModuleFacts()
    with suppress(OSError, ValueError, IndexError):
        facts = read_statistics(statistics.read_text())
    if facts.dispatch_count == 0 and (exported := exported_kernels(source)):
        facts = ModuleFacts(dispatch_count=len(exported), kernels=exported)
    try:
        facts.kernels = with_code_facts(facts.kernels, module)
    except ValueError as error:
        job.warnings.append(f"the kernels' facts cannot be read from the module: {error}")
    return facts


def import_onnx(job: Job, model: Path, bin_dir: Path | None = None) -> Path:
    """Import the case's model. Weights that lie in a file of their own stay there, as parameters.

    The importer then never holds them, and has no need for its temporary files beside the model.
    """
    model, options = importer_input(job, model)
    # An unpacked wheel brings its own importer, which is then part of what is under test.
    wheels = sorted(bin_dir.glob("iree_base_compiler-*.dist-info")) if bin_dir else []
    environment = {"PYTHONPATH": str(bin_dir)} if wheels else {}

    def command(output: Path, *flags: str) -> Command:
        arguments = [str(model), *flags, *options, "-o", str(output)]
        return Command.python_module(_IMPORTER, arguments, _PRELOAD, environment=environment)

    def build(folder: Path) -> None:
        output = folder / _IMPORTED_FILE
        done = job.run_tool("iree-import-onnx", command(output, UPGRADE), shown)
        if done.exit_code and "version_converter" in done.stderr:
            # The upgrade is our request, so its failure says nothing of the compiler.
            done = job.run_tool("iree-import-onnx", command(output), command(Path("/dev/null")))
        if done.exit_code:
            raise job.fail(*_import_error(done.stderr), done.stderr)

    shown = command(Path("/dev/null"), UPGRADE)
    key = [_IMPORTER, _importer_versions(), _OLDEST_OPSET, job.cache.file_digest(model), *options]
    key += [job.cache.file_digest(wheel / "RECORD") for wheel in wheels]
    return job.compile_once(key, build, shown).folder / _IMPORTED_FILE


def importer_input(job: Job, model: Path) -> tuple[Path, list[str]]:
    """Return the graph that the importer reads, and the options that it needs for it."""
    assembled = job.onnx_model()
    if not assembled.weights:
        return assembled.bare_graph or model, []
    return assembled.bare_graph or model, [
        "--externalize-params",
        "--no-save-params",
        f"--params-scope={assembled.weights.scope}",
        f"--externalize-inputs-threshold={assembled.input_count}",
        f"--num-elements-threshold={sys.maxsize}",
    ]


def _import_error(stderr: str) -> tuple[FailureKind, str]:
    if "unrecognized arguments" in stderr:
        cause = "this iree-import-onnx is too old for the options that the case needs"
        return FailureKind.CASE, cause
    raised = re.findall(r"^[\w.]*?(\w+(?:Error|Exception)\b.*)", stderr, re.MULTILINE)
    cause = f"iree-import-onnx: {raised[-1] if raised else 'failed'}"
    if re.search(r"\b(Import|ModuleNotFound|Decode)Error", cause):
        return FailureKind.CASE, cause
    return FailureKind.DIAGNOSTIC, cause


@cache
def _importer_versions() -> list[str]:
    try:
        return [version("iree-base-compiler"), version("onnx")]
    except PackageNotFoundError as error:
        raise UnfitError(f"ONNX cases need the Python package {error.name}") from error
