"""Compiling a case's sources with `iree-compile`, each one once."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from mlassay.backends.iree.compile_flags import ResolvedFlags
from mlassay.backends.iree.diagnostics import compiler_errors
from mlassay.backends.iree.tools import Build
from mlassay.backends.job import Job, Program
from mlassay.records import FailureKind
from mlassay.system.cache import CacheEntry
from mlassay.system.command import Command

MODULE_FILE = "module.vmfb"
_STATISTICS_FILE = "statistics.json"
_NO_THREADS = "--mlir-disable-threading"
_LARGEST_UNTHREADED = 16 * 1024


class Compiler:
    def __init__(self, tool: Path, build: Build, environment: Mapping[str, str]) -> None:
        self._tool, self._environment = tool, environment
        inherited = {
            name: value
            for name, value in os.environ.items()
            if name.startswith(("IREE_", "LLVM_", "MLIR_")) and not name.startswith("IREE_TEST_")
        }
        self._identity = [build.version, build.commit, build.digests, inherited | dict(environment)]

    def compile(self, job: Job, sources: list[Path], flags: ResolvedFlags) -> Program:
        entries = [self._compile_module(job, source, flags) for source in sources]
        counts = [_dispatch_count(entry.folder / _STATISTICS_FILE) for entry in entries]
        return Program(
            tuple(entry.folder / MODULE_FILE for entry in entries),
            tuple(entry.digests[MODULE_FILE] for entry in entries),
            None if None in counts else sum(filter(None, counts)),
        )

    def _compile_module(self, job: Job, source: Path, flags: ResolvedFlags) -> CacheEntry:
        # The source goes by its bare name: the module holds that name, and must not vary by place.
        def command(*outputs: str) -> Command:
            name = f"./{source.name}" if source.name.startswith(("-", "@")) else source.name
            argv = [str(self._tool), name, *flags.flags, *_threading(source, flags), *outputs]
            return Command(argv, source.parent, self._environment)

        def build(folder: Path) -> None:
            writes_cache = command(
                "--iree-scheduling-dump-statistics-format=json",
                f"--iree-scheduling-dump-statistics-file={folder / _STATISTICS_FILE}",
                *("-o", str(folder / MODULE_FILE)),
            )
            done = job.run_tool("iree-compile", writes_cache, shown)
            errors = compiler_errors(done.stderr)
            if done.exit_code and errors:
                raise job.fail(FailureKind.DIAGNOSTIC, *errors)
            if done.exit_code or not (folder / MODULE_FILE).exists():
                cause = f"iree-compile exited with {done.exit_code}, with no module or diagnostic"
                raise job.fail(FailureKind.CRASH, cause, done.stderr)
            if errors:
                job.warnings.append(f"iree-compile printed an error but exited with 0: {errors[1]}")

        shown = command("-o", os.devnull)
        key = [
            self._identity,
            source.name,
            job.cache.file_digest(source),
            flags.key(job.cache),
            flags.host_cpu,
        ]
        return job.compile_once(key, build, shown)


def _threading(source: Path, flags: ResolvedFlags) -> list[str]:
    """For an operator or two, threads cost a tenth more than they save. The module is the same."""
    small = source.suffix == ".mlir" and source.stat().st_size <= _LARGEST_UNTHREADED
    chosen = any(_NO_THREADS.lstrip("-") in flag for flag in flags.flags)
    return [_NO_THREADS] if small and not chosen else []


def _dispatch_count(statistics: Path) -> int | None:
    with suppress(OSError, ValueError, KeyError):
        aggregate = json.loads(statistics.read_bytes())["stream-aggregate"]
        return int(aggregate["execution"]["dispatch-count"])
    return None
