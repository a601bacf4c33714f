"""IREE under one config."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mlassay.backends.faults import StageError
from mlassay.backends.iree import tools
from mlassay.backends.iree.compile_flags import ResolvedFlags, resolve_flags, retirement_notes
from mlassay.backends.iree.compiler import Compiler
from mlassay.backends.iree.devices import describe_device, device_uri
from mlassay.backends.iree.onnx_import import import_onnx
from mlassay.backends.iree.runtime import Runtime
from mlassay.backends.job import Job, Program
from mlassay.backends.protocol import Timing, Toolchains
from mlassay.numerics.compare import Reference, compare
from mlassay.numerics.element_types import Tensor
from mlassay.numerics.tolerance import default_tolerance
from mlassay.records import Stack, Stage
from mlassay.spec.case import Argument, Case, Invocation
from mlassay.spec.config import CaseFlags, Config
from mlassay.spec.flag_file import INVOCATION_FLAGS, parse_flag
from mlassay.system.cache import Cache
from mlassay.system.errors import BadFileError, NoDeviceError, UnfitError

_PROBE = Path(__file__).with_name("probe.mlir")
_PROBE_INPUT = np.array([1, -2, 3, -4], np.float32)


class IreeBackend:
    precision: str | None = None

    def __init__(self, config: Config, toolchains: Toolchains) -> None:
        self._config, self._bin_dir = config, toolchains.iree_bin_dir
        self._environment = config.settings.environment
        texts = config.settings.iree_run_module_flags or ()
        flags = [parse_flag(text, str(config.path)) for text in texts]
        self.invocation_flags = [flag for flag in flags if flag.name in INVOCATION_FLAGS]
        self._device_flags = [flag.text for flag in flags if flag.name not in INVOCATION_FLAGS]
        self._compiler: Compiler | None = None

    def accepts(self, case: Case) -> bool:
        return bool(case.modules or case.onnx)

    def probe(self, job: Job, cases: Sequence[Case], *, run: bool) -> Stack:
        # Old configs name files that lie beside the cases.
        folders = list(dict.fromkeys(case.folder for case in cases))
        for extras in [*([extra] for extra in self._config.settings.case_flags), []]:
            program = self._probe_compile(job, self._compile_flags(extras, folders))
            if run:
                self._probe_run(job, program, self.runtime(extras))
        compiler = tools.compiler_build(self.tool(tools.COMPILER), job.cache)
        stack = Stack(
            backend="iree", compiler_version=compiler.version, compiler_commit=compiler.commit
        )
        if run:
            tool, uri = self.tool(tools.RUNTIME), device_uri(self._device_flags)
            runtime = tools.runtime_build(tool, job.cache)
            stack.runtime_version, stack.runtime_commit = runtime.version, runtime.commit
            stack.details["runtime_sha256"] = runtime.digests[0]
            stack.device, stack.driver = describe_device(tool, uri, self._environment)
        return stack

    def compile(self, job: Job) -> Program:
        case = job.case
        flags = self._compile_flags(self._config.flags_for(case), [case.folder])
        job.compile_flags = flags.flags
        if flags.missing:
            raise BadFileError("\n".join(self._missing_files(flags)))
        sources = [job.files.locate(name) for name in case.modules]
        sources = sources or [import_onnx(job, job.files.locate(str(case.onnx)))]
        return self._get_compiler(job.cache).compile(job, sources, flags)

    def run(self, job: Job, program: Program, invocation: Invocation) -> list[Tensor | None]:
        runtime = self.runtime(self._config.flags_for(job.case))
        job.run_flags = [*runtime.flags, *invocation.run_flags]
        return runtime.run(job, program, invocation)

    def measure(self, job: Job, program: Program, invocation: Invocation, seconds: float) -> Timing:
        from mlassay.backends.iree.timing import measure

        runtime = self.runtime(self._config.flags_for(job.case))
        return measure(
            self.tool("iree-benchmark-module"), runtime, job, program, invocation, seconds
        )

    def tool(self, name: str) -> Path:
        return tools.find_tool(name, self._bin_dir)

    def runtime(self, extras: Sequence[CaseFlags]) -> Runtime:
        flags = [*self._device_flags, *(f for extra in extras for f in extra.iree_run_module_flags)]
        return Runtime(self.tool(tools.RUNTIME), flags, self._environment)

    def _get_compiler(self, cache: Cache) -> Compiler:
        if self._compiler is None:
            tool = self.tool(tools.COMPILER)
            self._compiler = Compiler(tool, tools.compiler_build(tool, cache), self._environment)
        return self._compiler

    def _compile_flags(self, extras: Sequence[CaseFlags], folders: list[Path]) -> ResolvedFlags:
        settings = self._config.settings
        flags = list(settings.iree_compile_flags or ())
        if settings.tuning_spec:
            flags.append(f"--iree-codegen-tuning-spec-path={settings.tuning_spec}")
        flags += [flag for extra in extras for flag in extra.iree_compile_flags]
        return resolve_flags(flags, [self._config.path.parent, *folders])

    def _missing_files(self, flags: ResolvedFlags) -> list[str]:
        return [
            f"{flag.partition('=')[0]} names {name}, which is missing: "
            f"it is neither beside {self._config.path.name} nor in the case's folder"
            for flag, name in flags.missing.items()
        ]

    def _probe_compile(self, job: Job, flags: ResolvedFlags) -> Program:
        job.enter(Stage.COMPILE)
        problems = self._missing_files(flags)
        try:
            program = self._get_compiler(job.cache).compile(job, [_PROBE], flags)
        except StageError as error:
            failure = error.failure
            problems += [
                *retirement_notes(flags.flags, failure.details),
                f"a trivial module does not compile with these flags: {failure.cause}",
                f"{failure.details}\n{failure.command}",
            ]
        # The compiler drops a bad pass pipeline or library with an error, and still succeeds.
        if problems := problems + job.warnings:
            raise UnfitError("\n".join(problems))
        return program

    def _probe_run(self, job: Job, program: Program, runtime: Runtime) -> None:
        job.enter(Stage.RUN)
        squares, uri = _PROBE_INPUT**2, device_uri(runtime.flags)
        dtype = squares.dtype
        reference = Reference("squares", squares.shape, dtype, squares, default_tolerance(dtype))
        invocation = Invocation("main", (Argument("x", _PROBE_INPUT),), (reference,))
        try:
            (result,) = runtime.run(job, program, invocation)
        except StageError as error:
            failure = error.failure
            if "FLAGS ERROR" in failure.details:
                raise UnfitError(f"iree-run-module rejects a flag: {failure.cause}") from error
            raise NoDeviceError(
                f"a trivial module does not run on the device '{uri}': {failure.cause}\n"
                f"{failure.details}"
            ) from error
        assert result is not None
        # A config may lower the whole program's precision, the probe's result included.
        if not (verdict := compare(result.astype(dtype), reference)).matches:
            raise NoDeviceError(
                f"the device '{uri}' gets a trivial module wrong: {verdict.details}"
            )
