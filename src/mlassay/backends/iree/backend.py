"""IREE under one config."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mlassay.backends.bundle import Bundle, BundleIndex
from mlassay.backends.faults import StageError
from mlassay.backends.interface import (
    COMPILE_FLAG,
    TIME_KERNELS,
    Backend,
    Reproducer,
    Timing,
    Toolchains,
)
from mlassay.backends.iree import reproducing, resident, tools
from mlassay.backends.iree.compile_flags import (
    ResolvedFlags,
    demotion_warnings,
    keeping_f64,
    resolve_flags,
    retirement_notes,
)
from mlassay.backends.iree.compiler import (
    DUMPS_FOLDER,
    ERROR_WITH_EXIT_0,
    Compiler,
    import_onnx,
    kernel_prefix,
)
from mlassay.backends.iree.config import CaseFlags, IreeOptions
from mlassay.backends.iree.kernel_files import BENCHMARK_FILE
from mlassay.backends.iree.resident_messages import NO_POOLS
from mlassay.backends.iree.runtime import TWO_CALLS, Runtime
from mlassay.backends.iree.timing import (
    ROCPROF_OPTION,
    find_profiler,
    measure,
    measure_together,
    shared_timing,
    time_kernels,
    time_once,
)
from mlassay.backends.iree.tools import (
    TIMER,
    describe_device,
    device_uri,
    driver_of,
    run_environment,
)
from mlassay.backends.job import Job, Program
from mlassay.cases.case import Argument, Case, Invocation
from mlassay.cases.flag_syntax import INVOCATION_FLAGS, parse_flag
from mlassay.config.configs import Config
from mlassay.errors import BadFileError, NoDeviceError, UnfitError
from mlassay.numerics.compare import Reference, compare
from mlassay.numerics.element_types import Tensor
from mlassay.numerics.tolerance import Tolerance
from mlassay.options import Option, full_path
from mlassay.records import LOADED_CODE_DIGEST, Stack, Stage
from mlassay.storage.cache import Cache, digest_of
from mlassay.storage.redaction import redact

_BIN_DIR = Option("--iree-bin-dir", type=full_path, metavar="DIR", help="test this build of IREE")

_PROBE_SOURCE = Path(__file__).with_name("probe.mlir")
_PROBE_INPUT = np.array([1, -2, 3, -4], np.float32)
_SQUARES = Reference(
    "squares", _PROBE_INPUT.shape, _PROBE_INPUT.dtype, _PROBE_INPUT**2, Tolerance()
)


class IreeBackend(Backend):
    """Works out each case's flags, and hands the work to `Compiler`, `Runtime` and `timing`.

    With a bundle, programs are loaded from it and no compiler is looked for.
    """

    section = IreeOptions
    options = (_BIN_DIR, COMPILE_FLAG, TIME_KERNELS, resident.OPTION, ROCPROF_OPTION)
    build_option = _BIN_DIR
    release_packages = ("iree-base-compiler", "iree-base-runtime")
    has_bundles = True

    def __init__(self, config: Config, toolchains: Toolchains) -> None:
        super().__init__(config, toolchains)
        self._settings = config.section(IreeOptions)
        self._bin_dir: Path | None = toolchains.value_of(_BIN_DIR)
        self._environment = config.settings.environment
        texts = self._settings.iree_run_module_flags
        flags = [parse_flag(text, str(config.path)) for text in texts]
        self.invocation_flags = [flag for flag in flags if flag.name in INVOCATION_FLAGS]
        self._device_flags = [flag.text for flag in flags if flag.name not in INVOCATION_FLAGS]
        self._check_case_flags()
        uri = device_uri(self._device_flags)
        self.gpu = None if uri.startswith("local") else uri
        self._run_environment = run_environment(uri, self._environment)
        residency = toolchains.value_of(resident.OPTION)
        self._poisons = residency == "on" or driver_of(uri) in NO_POOLS
        self._uses_resident = self._poisons and residency != "off"
        self._compiler: Compiler | None = None
        self._bundle = Bundle(toolchains.bundle) if toolchains.bundle else None
        self._new_bundle = Bundle(toolchains.write_bundle) if toolchains.write_bundle else None

    def accepts(self, case: Case) -> bool:
        return bool(case.modules or case.onnx)

    def probe(self, job: Job, cases: Sequence[Case], *, run: bool) -> Stack:
        stack = self._identify(job.cache, run=run)
        # A config's flags may name files that lie beside the cases.
        folders = list(dict.fromkeys(case.folder for case in cases))
        for module in self._settings.module_compile_flags:
            self._probe_compile(job, self._compile_flags([], folders, module))
        if run and self.toolchains.value_of(ROCPROF_OPTION):
            find_profiler()
        each_alone = [[extra] for extra in self._settings.case_flags]
        for extras in [*each_alone, []]:
            program = self._probe_compile(job, self._compile_flags(extras, folders))
            if run:
                # A resident that is already there would not show whether the device still opens.
                runtime = replace(self.runtime(extras), uses_resident=False)
                self._probe_device(job, program, runtime)
        if run:
            tool, uri = self.tool(tools.RUNTIME), device_uri(self._device_flags)
            described = describe_device(tool, uri, self._run_environment, job.cache)
            stack.device, stack.driver, stack.details[LOADED_CODE_DIGEST] = described
        return stack

    def compile(self, job: Job) -> Program:
        case = job.case
        flags = self._case_compile_flags(case)
        job.compile_flags = flags[0].flags
        missing = []
        for module_flags in flags:
            missing += self._missing_files(module_flags)
        if missing:
            raise BadFileError("\n".join(dict.fromkeys(missing)))
        sources = [job.files.locate(name) for name in case.modules or [str(case.onnx)]]
        timed = bool(self.toolchains.value_of(TIME_KERNELS))
        program = self._program(job, sources, flags, is_onnx=not case.modules, time_kernels=timed)
        if timed and self._bundle and program.kernels and not program.kernel_benchmarks:
            raise UnfitError("the bundle has no kernel benchmarks: write it with --time-kernels")
        for dumps in (module.with_name(DUMPS_FOLDER) for module in program.files):
            if dumps.is_dir():
                job.warnings.append(f"the files that the compiler's flags wrote are in {dumps}")
        return replace(program, external_weight_bytes=case.external_weight_bytes(job.files))

    def run(self, job: Job, program: Program, invocation: Invocation) -> list[Tensor | None]:
        return next(self.calls(job, program, invocation, 0))

    def calls(
        self, job: Job, program: Program, invocation: Invocation, spare_seconds: float
    ) -> Iterator[list[Tensor | None]]:
        runtime, earlier_steps = self.runtime(self._settings.flags_for(job.case)), len(job.steps)
        job.run_flags = [*runtime.flags, *invocation.run_flags]
        results = runtime.run(job, program, invocation)
        seconds = sum(step.seconds for step in job.steps[earlier_steps:])
        yield results
        # After poisoned buffers it is never left out, since it alone meets the usual allocator.
        is_wanted = runtime.poison_flags(invocation) or 2 * seconds < spare_seconds
        if is_wanted and (again := runtime.run_twice(job, program, invocation)) is not None:
            yield again

    def measure(self, job: Job, program: Program, invocation: Invocation, seconds: float) -> Timing:
        return measure(self._timer(job.case), job, program, invocation, seconds)

    def shared_timing(self, job: Job, program: Program, invocation: Invocation) -> object | None:
        has_own_flags = any(x.iree_run_module_flags for x in self._settings.flags_for(job.case))
        if has_own_flags or self.toolchains.value_of(TIME_KERNELS):
            return None
        return shared_timing(self._timer(job.case), job, program, invocation)

    def measure_together(self, job: Job, listed: Path, seconds: float) -> list[Timing]:
        return measure_together(self._timer(job.case), job, listed, seconds)

    def time_kernels(self, job: Job, program: Program) -> dict[str, float]:
        return time_kernels(self._timer(job.case), job, program)

    def time_once(
        self, job: Job, program: Program, invocation: Invocation, flags: Sequence[str]
    ) -> Timing:
        timer = self._timer(job.case)
        job.run_flags = [*timer.flags, *invocation.run_flags, *flags]
        with_rocprof = bool(self.toolchains.value_of(ROCPROF_OPTION))
        return time_once(timer, job, program, invocation, flags, with_rocprof=with_rocprof)

    def reproduce(self, job: Job, reproducer: Reproducer, invocation: Invocation | None) -> None:
        extras = self._settings.flags_for(job.case)
        flags = self._case_compile_flags(job.case)
        compiler = self.tool(tools.COMPILER)
        reproducing.add_requirements(reproducer, compiler)
        sources = reproducing.add_sources(job, reproducer, self._bin_dir)
        reproducing.add_objects(job, reproducer, flags)
        program = reproducing.add_compiles(reproducer, sources, flags)
        reproducer.tool_folders.append(compiler.parent)
        if invocation:
            runtime = self.runtime(extras)
            argv = [tools.RUNTIME, *runtime.flags, *runtime.poison_flags(invocation)]
            if job.second_call:
                function = runtime.function_of(job, self.compile(job), invocation)
                invocation = replace(invocation, function=function)
                argv = [TIMER, *runtime.flags, *TWO_CALLS]
            reproducing.add_run(job, reproducer, program, invocation, argv)
            reproducer.tool_folders.append(runtime.tool.parent)

    def write_kernel(self, job: Job, name: str, folder: Path) -> None:
        if self._bundle:
            raise UnfitError("a kernel's files come from the compiler: drop --bundle")
        case = job.case
        sources = [job.files.locate(module) for module in case.modules or [str(case.onnx)]]
        if not case.modules:
            sources = [import_onnx(job, sources[0], self._bin_dir)]
        for source, flags in zip(sources, self._case_compile_flags(case), strict=True):
            if name.startswith(prefix := kernel_prefix(source, sources)):
                own_name = name.removeprefix(prefix)
                self._the_compiler(job).write_kernel(job, source, flags, own_name, folder)
                if (folder / BENCHMARK_FILE).exists():
                    (folder / "benchmark.sh").write_text(self._benchmark_script(case, flags))

    def _benchmark_script(self, case: Case, flags: ResolvedFlags) -> str:
        timer, module = self._timer(case), "benchmark.vmfb"
        settings = [f"{name}={value}" for name, value in self._run_environment.items()]
        commands = [
            *(["export", setting] for setting in settings),
            [str(self.tool(tools.COMPILER)), BENCHMARK_FILE, *flags.flags, "-o", module],
            [str(timer.tool), f"--module={module}", *timer.flags],
        ]
        lines = ["#!/bin/sh", "set -e", 'cd "$(dirname "$0")"', *map(shlex.join, commands)]
        return redact("\n".join(lines)) + "\n"

    def _the_compiler(self, job: Job) -> Compiler:
        if self._compiler is None:
            tool = self.tool(tools.COMPILER)
            build = tools.compiler_build(tool, job.cache, self._environment)
            self._compiler = Compiler(tool, build, self._environment)
        return self._compiler

    def tool(self, name: str) -> Path:
        return tools.find_tool(name, self._bin_dir)

    def runtime(self, extras: Sequence[CaseFlags]) -> Runtime:
        flags = list(self._device_flags)
        for extra in extras:
            flags += extra.iree_run_module_flags
        tool = self.tool(tools.RUNTIME)
        return Runtime(tool, flags, self._run_environment, self._poisons, self._uses_resident)

    def _check_case_flags(self) -> None:
        for extra in self._settings.case_flags:
            for text in extra.iree_run_module_flags:
                if parse_flag(text, str(self.config.path)).name in (*INVOCATION_FLAGS, "device"):
                    raise BadFileError(
                        f"{self.config.path}: case_flags cannot hold {text}; a config has one "
                        "device, and inputs and thresholds belong to the case"
                    )

    def _timer(self, case: Case) -> Runtime:
        return replace(self.runtime(self._settings.flags_for(case)), tool=self.tool(TIMER))

    def _identify(self, cache: Cache, *, run: bool) -> Stack:
        if self._bundle:
            index = self._bundle.index()
        else:
            build = tools.compiler_build(self.tool(tools.COMPILER), cache, self._environment)
            index = BundleIndex(
                compiler_version=build.version,
                compiler_commit=build.commit,
                compiler_sha256=digest_of(build.digests),
            )
        if self._new_bundle:
            self._new_bundle.begin(index)
        version = index.compiler_version
        stack = Stack(
            backend="iree", compiler_version=version, compiler_commit=index.compiler_commit
        )
        stack.details["compiler_sha256"] = index.compiler_sha256
        if run:
            runtime = tools.runtime_build(self.tool(tools.RUNTIME), cache, self._run_environment)
            stack.runtime_version, stack.runtime_commit = runtime.version, runtime.commit
            stack.details["runtime_sha256"] = digest_of([runtime.digests, runtime.system_digests])
            if self._bundle and version and runtime.version not in (None, version):
                raise UnfitError(
                    f"the bundle was compiled by IREE {version}, but the runtime here is "
                    f"{runtime.version}; install the iree-base-runtime of the same release"
                )
        return stack

    def _program(
        self,
        job: Job,
        sources: list[Path],
        each_flags: Sequence[ResolvedFlags],
        *,
        is_onnx: bool = False,
        time_kernels: bool = False,
    ) -> Program:
        flags, *others = each_flags

        def compile_now() -> Program:
            compiler = self._the_compiler(job)
            modules = [import_onnx(job, sources[0], self._bin_dir)] if is_onnx else sources
            job.warnings += demotion_warnings(modules, flags)
            return compiler.compile(job, modules, each_flags, time_kernels=time_kernels)

        if not (bundle := self._bundle or self._new_bundle):
            return compile_now()
        content = job.onnx_model().digest if is_onnx else [*map(job.cache.file_digest, sources)]
        key: list[object] = [content, flags.key(job.cache), flags.host_cpu, self._environment]
        if any(other != flags for other in others):
            key += [[other.key(job.cache), other.host_cpu] for other in others]
        for source, own in zip(sources, each_flags, strict=True):
            key += [job.cache.file_digest(path) for _, path in own.objects_of(source)]
        return bundle.load(job, key) if self._bundle else bundle.save(job, key, compile_now)

    def _case_compile_flags(self, case: Case) -> list[ResolvedFlags]:
        """Return the flags for each of its sources."""
        extras = self._settings.flags_for(case)
        return [
            keeping_f64(self._compile_flags(extras, [case.folder], name), case)
            for name in case.modules or [str(case.onnx)]
        ]

    def _compile_flags(
        self, extras: Sequence[CaseFlags], folders: list[Path], module: str = ""
    ) -> ResolvedFlags:
        settings = self._settings
        flags = list(settings.module_compile_flags.get(module, settings.iree_compile_flags))
        if settings.tuning_spec:
            flags.append(f"--iree-codegen-tuning-spec-path={settings.tuning_spec}")
        for extra in extras:
            flags += extra.iree_compile_flags
        added = resolve_flags(self.toolchains.value_of(COMPILE_FLAG) or [], [Path.cwd()])
        flags += [*added.flags, *added.missing]
        return resolve_flags(flags, [self.config.path.parent, *folders])

    def _missing_files(self, flags: ResolvedFlags) -> list[str]:
        return [
            f"{flag.partition('=')[0]} names {name}, which is missing: "
            f"it is neither beside {self.config.path.name} nor in the case's folder"
            for flag, name in flags.missing.items()
        ]

    def _probe_device(self, job: Job, program: Program, runtime: Runtime) -> None:
        """A device that fails only with what --resident-runtime asks of it is not to blame."""
        try:
            _probe_run(job, program, runtime)
        except NoDeviceError as error:
            if not runtime.poisons or driver_of(device_uri(runtime.flags)) in NO_POOLS:
                raise
            _probe_run(job, program, replace(runtime, poisons=False))
            raise UnfitError(
                "the device works, but not with the debug allocator that "
                f"'{resident.OPTION.flag} on' needs; leave that option out"
            ) from error

    def _probe_compile(self, job: Job, flags: ResolvedFlags) -> Program:
        job.enter(Stage.COMPILE)
        problems = self._missing_files(flags)
        try:
            program = self._program(job, [_PROBE_SOURCE], [flags])
        except StageError as error:
            failure = error.failure
            problems += [
                *retirement_notes(flags.flags, failure.details),
                f"a trivial module does not compile with these flags: {failure.cause}",
                f"{failure.details}\n{failure.command}",
            ]
        # The compiler drops a bad pass pipeline or library with an error, and still succeeds.
        problems += [warning for warning in job.warnings if warning.startswith(ERROR_WITH_EXIT_0)]
        if problems:
            raise UnfitError("\n".join(problems))
        return program


def _probe_run(job: Job, program: Program, runtime: Runtime) -> None:
    """Try the device on the trivial module."""
    job.enter(Stage.RUN)
    uri = device_uri(runtime.flags)
    try:
        (result,) = runtime.run(
            job, program, Invocation("main", (Argument("x", _PROBE_INPUT),), (_SQUARES,))
        )
    except StageError as error:
        failure = error.failure
        if "FLAGS ERROR" in failure.details:
            raise UnfitError(f"iree-run-module rejects a flag: {failure.cause}") from error
        raise NoDeviceError(
            f"a trivial module does not run on the device '{uri}': {failure.cause}\n"
            f"{failure.details}"
        ) from error
    assert result is not None
    if not (verdict := compare(result, _SQUARES)).matches:
        raise NoDeviceError(f"the device '{uri}' gets a trivial module wrong: {verdict.details}")
