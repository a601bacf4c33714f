"""Running a compiled program, in a resident or with `iree-run-module`, and reading its results."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from mlassay.backends.iree import resident
from mlassay.backends.iree.diagnostics import runtime_error
from mlassay.backends.iree.tools import TIMER, find_tool
from mlassay.backends.job import Job, Program
from mlassay.cases.case import Argument, Invocation, Weights
from mlassay.cases.case_file import Parameter, ParameterManifest, splat_value
from mlassay.cases.flag_syntax import INVOCATION_FLAGS
from mlassay.errors import UnfitError
from mlassay.numerics.compare import Reference
from mlassay.numerics.element_types import (
    DTYPES,
    Tensor,
    byte_count,
    describe,
    from_bytes,
    is_integer,
    type_name,
)
from mlassay.numerics.tensor_files import write_raw
from mlassay.process.running import Command, Completed, run_tool
from mlassay.records import FailureKind
from mlassay.storage.cache import Cache

_KEEP_RESULTS = "--enable_output_processing"
TWO_CALLS = ("--benchmark_min_time=2x", "--benchmark_repetitions=1", _KEEP_RESULTS)
"""iree-run-module makes one call. With these the timer makes two, and keeps the second's."""

_EXPORTS = re.compile(r"^Exported Functions:\n((?: .*\n)+)", re.MULTILINE)
_EXPORT = re.compile(r"^ +\[ *\d+\] (?!__)([^($]+)\(", re.MULTILINE)
_CALLED = re.compile(r"^EXEC @(.+)$", re.MULTILINE)
_NO_ELEMENTS = "--output_max_element_count=0"
_PRINTED_TYPE = re.compile(r"^result\[(\d+)\]: hal\.buffer_view\n((?:\d+x)*)(\w+)=", re.MULTILINE)
_NAMES_AN_OUTPUT = re.compile(r"_(output|out|file)$")
# Linux refuses a longer argument, so a long inline value goes through a flag file.
_ARGUMENT_LIMIT = 100_000

_SPLAT_ARCHIVE = "splats.irpa"


@dataclass
class Runtime:
    """One of IREE's run tools, with the flags that select its device."""

    tool: Path
    flags: Sequence[str]
    environment: Mapping[str, str]
    poisons: bool = False
    """Plain tests get poisoned buffers, in the tool too, so that it agrees with a resident."""
    uses_resident: bool = False
    last_function: str | None = None
    """The one that the tool said it called, which saves asking another tool."""

    def run(self, job: Job, program: Program, invocation: Invocation) -> list[Tensor | None]:
        arguments = self.poison_flags(invocation) + invocation_arguments(job, program, invocation)
        job.last_command = str(self._command(job, arguments))
        if (results := self._run_resident(job, program, invocation, twice=False)) is not None:
            return results
        with job.lease_gpu():
            return self._run_tool(job, arguments, invocation)

    def run_twice(
        self, job: Job, program: Program, invocation: Invocation
    ) -> list[Tensor | None] | None:
        """Return the results of a second call in one process, or None if this build cannot.

        It uses the allocator that users get, even where the first call's buffers were poisoned.
        """
        results = self._run_resident(job, program, invocation, twice=True) if job.resident else None
        if results is not None:
            return results
        timer = replace(self, tool=self.tool.with_name(TIMER))
        if not _writes_results(timer.tool):
            return None
        named = replace(invocation, function=self.function_of(job, program, invocation))
        arguments = [*invocation_arguments(job, program, named), *TWO_CALLS]
        with job.lease_gpu():
            return timer._run_tool(job, arguments, invocation)

    def function_of(self, job: Job, program: Program, invocation: Invocation) -> str:
        """iree-run-module finds a module's only function by itself. The timer must be told."""
        if known := invocation.function or self.last_function:
            return known
        argv = [str(self.tool.with_name("iree-dump-module")), str(program.files[-1])]
        exports = _EXPORTS.search(job.run_tool("iree-dump-module", Command(argv)).stdout)
        names: list[str] = _EXPORT.findall(exports[1]) if exports else []
        if len(names) != 1:
            raise job.fail(FailureKind.CASE, "the case must name the function to time (--function)")
        return names[0]

    def _run_resident(
        self, job: Job, program: Program, invocation: Invocation, *, twice: bool
    ) -> list[Tensor | None] | None:
        if not (self.uses_resident and resident.is_plain(self.flags, invocation)):
            return None
        results = resident.run(
            job, program, invocation, self.tool, self.flags, self.environment, twice=twice
        )
        if results is None:
            return None
        return [
            _with_sign(result, reference) if reference else None
            for result, reference in zip(results, invocation.references, strict=False)
        ]

    def poison_flags(self, invocation: Invocation) -> list[str]:
        if self.poisons and resident.is_plain(self.flags, invocation):
            return resident.poison_flags(self.flags)
        return []

    def _run_tool(
        self, job: Job, arguments: list[str], invocation: Invocation
    ) -> list[Tensor | None]:
        if not invocation.references:
            self._call(job, [*arguments, _NO_ELEMENTS])
            return []
        paths = [
            None if reference is None else job.folder / result_name(index, reference)
            for index, reference in enumerate(invocation.references)
        ]
        printed = ""
        if any(path and path.suffix == ".bin" for path in paths):
            # A raw file tells neither shape nor type, and a result is either written or printed.
            printed = self._call(job, [*arguments, _NO_ELEMENTS]).stdout
        for path in filter(None, paths):
            path.unlink(missing_ok=True)
        self._call(job, [*arguments, *map(output_flag, paths)])
        results: list[Tensor | None] = []
        for index, reference in enumerate(invocation.references):
            if reference and (file := paths[index]):
                results.append(_with_sign(_read_result(job, file, index, printed), reference))
            else:
                results.append(None)
        return results

    def _command(self, job: Job, arguments: list[str]) -> Command:
        return Command([str(self.tool), *self.flags, *arguments], job.case.folder, self.environment)

    def _call(self, job: Job, arguments: list[str]) -> Completed:
        shown = self._command(job, arguments)
        done = job.run_tool(self.tool.name, in_scratch_folder(job, shown), shown)
        if done.exit_code:
            raise job.fail(*runtime_error(done), done.stderr)
        if called := _CALLED.search(done.stdout):
            self.last_function = called[1]
        return done


@cache
def _writes_results(timer: Path) -> bool:
    """A local build may lack the timer, and that of an old release ignores --output."""
    return timer.is_file() and _KEEP_RESULTS in run_tool(Command([str(timer), "--help"])).stdout


def in_scratch_folder(job: Job, command: Command) -> Command:
    """Move a command out of the case's folder, so that it writes nothing there.

    A flag that names one of the case's files still finds it.
    """
    argv = []
    for word in command.argv:
        name, _, value = word.removeprefix("--").partition("=")
        if name in INVOCATION_FLAGS or not value or Path(value).is_absolute():
            argv.append(word)
        elif _NAMES_AN_OUTPUT.search(name):
            job.warnings.append(f"{word} is kept only for a red test, unless its path is absolute")
            argv.append(word)
        else:
            path = job.case.folder / value
            argv.append(f"--{name}={path}" if os.path.isfile(path) else word)  # noqa: PTH113
    return replace(command, argv=argv, cwd=job.folder)


def invocation_arguments(job: Job, program: Program, invocation: Invocation) -> list[str]:
    """Return the flags that say what to run, which all of IREE's run tools share."""
    return [
        *(f"--module={path}" for path in [*program.files, *invocation.extra_modules]),
        *([f"--function={invocation.function}"] if invocation.function else []),
        *(_parameters_flag(job, weights) for weights in invocation.weights),
        *write_inputs(job, invocation),
        *invocation.run_flags,
    ]


def write_inputs(job: Job, invocation: Invocation) -> list[str]:
    """Give each tensor its file, and return the flags for all the inputs."""
    return [_input_flag(job, index, value) for index, value in enumerate(invocation.arguments)]


def weights_file(job: Job, weights: Weights) -> Path:
    source = weights.source
    return source if isinstance(source, Path) else splat_archive(source, job.cache)


def result_name(index: int, reference: Reference) -> str:
    """The tool writes .npy files only for numpy's own types."""
    return f"result_{index}.{'npy' if reference.dtype.isbuiltin == 1 else 'bin'}"


def output_flag(file: Path | str | None) -> str:
    """Without a file, the result is dropped."""
    return f"--output=@{file}" if file else "--output="


def _parameters_flag(job: Job, weights: Weights) -> str:
    path = weights_file(job, weights)
    return f"--parameters={weights.scope}={path}" if weights.scope else f"--parameters={path}"


def _input_flag(job: Job, index: int, argument: Argument) -> str:
    value = argument.value
    if isinstance(value, str) and len(value) < _ARGUMENT_LIMIT:
        return f"--input={value}"
    if isinstance(value, str):
        (path := job.folder / f"input_{index}.txt").write_text(f"--input={value}\n")
        return f"--flagfile={path}"
    write_raw(path := resident.input_file(job, index), value)
    return f"--input={describe(value.shape, value.dtype)}=@{path}"


def _read_result(job: Job, path: Path, index: int, printed: str) -> Tensor:
    try:
        if path.suffix == ".npy":
            tensor: Tensor = np.load(path)
            return tensor
        types = {int(found[1]): found for found in _PRINTED_TYPE.finditer(printed)}
        shape, dtype = tuple(map(int, types[index][2].split("x")[:-1])), DTYPES[types[index][3]]
        return from_bytes(path.read_bytes()[: byte_count(shape, dtype)], shape, dtype)
    except (OSError, ValueError, EOFError, KeyError) as error:
        cause = f"iree-run-module exited with 0, but result {index} cannot be read"
        raise job.fail(FailureKind.DIAGNOSTIC, cause, f"{error!r}\n{printed}") from error


def _with_sign(result: Tensor, reference: Reference) -> Tensor:
    """IREE's integers have no sign, so an unsigned result comes back looking signed."""
    signless = type_name(reference.dtype) == f"u{type_name(result.dtype)}"
    return result.view(reference.dtype) if signless else result


def splat_archive(manifest: ParameterManifest, cache: Cache) -> Path:
    """Return weights with one value for each parameter, which take no room on disk."""

    def build(folder: Path) -> None:
        (folder / "flags.txt").write_text("".join(map(_splat_flag, manifest.parameters)))
        tool = find_tool("iree-create-parameters", None)
        done = run_tool(
            Command([str(tool), "--flagfile=flags.txt", f"--output={_SPLAT_ARCHIVE}"], folder)
        )
        if done.exit_code:
            raise UnfitError(f"iree-create-parameters failed: {done.stderr.strip()}")

    return cache.entry("weights", ["splats", manifest.model_dump()], build).folder / _SPLAT_ARCHIVE


def _splat_flag(parameter: Parameter) -> str:
    dtype = DTYPES[parameter.dtype]
    value = splat_value(parameter)
    text = f"{int(value)}" if is_integer(dtype) else f"{value:g}"
    return f"--splat={parameter.name}={describe(parameter.shape or (1,), dtype)}={text}\n"
