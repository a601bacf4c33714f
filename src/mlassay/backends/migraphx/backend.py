"""MIGraphX under one config."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from mlassay.backends import quantization
from mlassay.backends.faults import StageError
from mlassay.backends.interface import IR_FOLDER, Backend, Int8Plan, Reproducer, Timing, Toolchains
from mlassay.backends.job import Job, Program
from mlassay.backends.migraphx.config import MigraphxOptions
from mlassay.backends.migraphx.diagnostics import cause_of
from mlassay.backends.migraphx.driver import DRIVER, add_driver_commands
from mlassay.backends.migraphx.installation import HOW_TO_GET, Installation, find_installation
from mlassay.backends.migraphx.timing import fill_flags, kernel_times
from mlassay.backends.migraphx.worker import LOADING, PROGRAM_FILE, TYPE_NAMES
from mlassay.backends.rocm import DEFAULT_FOLDER
from mlassay.backends.workers import probing
from mlassay.backends.workers.client import Worker, checked_inputs, store_samples, write_inputs
from mlassay.backends.workers.linking import compile_calls
from mlassay.backends.workers.reproducing import add_requests, result_file
from mlassay.backends.workers.serving import Json
from mlassay.cases.calibration import Sample
from mlassay.cases.case import Case, Invocation, OnnxModel
from mlassay.config.configs import Config
from mlassay.errors import BadFileError, UnfitError
from mlassay.graphs.onnx_outline import Outline, read_outline
from mlassay.machine.facts import cpu_identity
from mlassay.numerics.element_types import DTYPES, Shape, Tensor, type_name
from mlassay.options import Option, full_path
from mlassay.records import LOADED_CODE_DIGEST, FailureKind, Stack, Stage
from mlassay.storage.cache import digest_of

TIMER = "a clock around program.run"
_CONTROL_FLOW = frozenset({"If", "Loop"})
_MODULES = tuple(f"{__package__}.{name}" for name in ("worker", "bindings"))
_ROOT = Option(
    "--migraphx-root", type=full_path, metavar="DIR", help="test this install of MIGraphX"
)
_ONNX_OPERATORS = {"convolution": ("Conv",), "dot": ("Gemm", "MatMul")}
_ON_THE_HOST = {"offload_copy": True}
"""For models that are called in turn, whose values pass through the host."""
_NO_MODULE = "'binding' asks for MIGraphX's Python module, which is missing. ROCm ships it."

_OUR_NAMES = {theirs: ours for ours, theirs in TYPE_NAMES.items()}
_WIDENED = {"i4": np.int8, "ui4": np.uint8}


@dataclass(frozen=True, kw_only=True)
class MigraphxProgram(Program):
    outline: Outline
    input_dims: Json
    compile_request: Json
    """Empty for several models that are called in turn."""
    load_request: Json
    parameters: list[str]
    counts: list[Json]


class MigraphxBackend(Backend):
    """One worker process compiles and saves a program, and another loads and runs it."""

    section = MigraphxOptions
    options = (_ROOT,)
    build_option = _ROOT

    def __init__(self, config: Config, toolchains: Toolchains) -> None:
        super().__init__(config, toolchains)
        self._options = config.section(MigraphxOptions)
        self._environment = config.settings.environment
        self._base, self._given_root = config.path.parent, toolchains.value_of(_ROOT)
        self.precision = self._options.precision
        self.compiles_on_gpu = self._options.target == "gpu"
        self.gpu = "hip" if self.compiles_on_gpu else None
        self._description: Json | None = None
        self._profiled: set[Path] = set()

    def accepts(self, case: Case) -> bool:
        return quantization.accepts(case, self.precision, self._options.error_bound(case))

    def fit_checks(self, job: Job, invocation: Invocation) -> Invocation:
        return quantization.fit_checks(job, invocation, self._options, self._base)

    def probe(self, job: Job, cases: Sequence[Case], *, run: bool) -> Stack:
        options, found = self._options, self._describe(job)
        device, driver = cpu_identity()[0], f"target {options.target}"
        if options.target == "gpu":
            device, driver = probing.gpu_and_driver(found["gpu"], options.chip)
        details = {"binding": found["binding"], "root": str(self.installation.root)}
        stack = Stack(backend="migraphx", compiler_version=found["version"], details=details)
        job.enter(Stage.COMPILE)
        model = probing.probe_model(job)
        outline = read_outline(model.path)
        samples = None
        if options.quantized_to:
            samples = store_samples(job, probing.PROBE_SAMPLES, outline)
        settings = self._settings({}) | {"exhaustive_tune": False}
        program = self._compile(job, model, outline, settings, samples)
        if run:
            job.enter(Stage.RUN)
            probing.check_probe_result(self.run(job, program, probing.PROBE_INVOCATION), device)
            stack.runtime_version, stack.device, stack.driver = found["version"], device, driver
            digest = digest_of(found["libraries"])
            stack.details["runtime_sha256"] = stack.details[LOADED_CODE_DIGEST] = digest
        return stack

    def compile(self, job: Job) -> Program:
        job.compile_flags = self._options.as_flags()
        if not job.case.onnx_calls:
            program = self._compile_model(job, job.onnx_model())
            quantization.check_lowering(job, program.counts, program.outline)
            return program
        linked = compile_calls(job, partial(self._compile_model, job))
        # A model may have nothing to lower, as a step counter has, so long as another has some.
        with_work = [part for part in linked.parts if any(one["found"] for one in part.counts)]
        for part in with_work or linked.parts:
            quantization.check_lowering(job, part.counts, part.outline)
        request = {"parts": list(map(str, linked.files)), "calls": linked.calls}
        return MigraphxProgram(
            linked.files,
            linked.digests,
            outline=linked.outline,
            input_dims={},
            compile_request={},
            load_request=request | _ON_THE_HOST,
            parameters=[],
            counts=[],
        )

    def _compile_model(self, job: Job, model: OnnxModel) -> MigraphxProgram:
        options, outline, samples = self._options, read_outline(model.path), None
        if job.case.onnx_calls:
            settings = self._settings({}) | _ON_THE_HOST
        else:
            settings = self._settings(self._input_dims(job.case, outline))
        if quantization.keeps_own_floats(job, options):
            settings["float_precision"] = None
        if options.quantized_to and quantization.is_quantized(outline):
            quantization.note_already_quantized(job)
        elif options.quantized_to:
            values = quantization.int8_samples(job, options.calibration, self._base)
            samples = store_samples(job, values, outline)
        return self._compile(job, model, outline, settings, samples)

    def run(self, job: Job, program: Program, invocation: Invocation) -> list[Tensor | None]:
        return next(self.calls(job, program, invocation, 0))

    def calls(
        self, job: Job, program: Program, invocation: Invocation, spare_seconds: float
    ) -> Iterator[list[Tensor | None]]:
        assert isinstance(program, MigraphxProgram)
        values, outputs = checked_inputs(job, invocation, program.outline), program.outline.outputs
        for name, dims in program.input_dims.items():
            if dims != values[name].shape:
                raise BadFileError(
                    f"'input_dims' compiles '{name}' for {list(dims)}, "
                    f"but the case gives {list(values[name].shape)}"
                )
        inputs = _write_inputs(job, values)
        for results in self._results(job, program, inputs, spare_seconds):
            if len(results) != len(outputs):
                cause = f"the program gives {len(results)} of the model's {len(outputs)} outputs"
                raise job.fail(FailureKind.WRONG_OUTPUT, cause)
            # MIGraphX keeps the order of the graph's outputs, but not their names.
            by_name = dict(zip(outputs, results, strict=True))
            yield [
                _read_result(by_name[reference.name], reference.shape) if reference else None
                for reference in invocation.references
            ]

    def measure(self, job: Job, program: Program, invocation: Invocation, seconds: float) -> Timing:
        assert isinstance(program, MigraphxProgram)
        file = program.files[0]
        inputs = _write_inputs(job, checked_inputs(job, invocation, program.outline))
        request = program.load_request | {"inputs": inputs, "seconds": seconds}
        latencies = tuple(self.worker.call(job, "measure", request)["latencies_ms"])
        driver = self._describe(job)["driver"]
        # The driver takes one program, and makes up inputs that may steer a branch or a loop.
        suits_driver = not (job.case.onnx_calls or program.outline.operators & _CONTROL_FLOW)
        if not (driver and suits_driver) or file in self._profiled:
            return Timing(TIMER, latencies)
        self._profiled.add(file)
        options, timed_by = self._options, job.last_command
        argv = [
            *(driver, "perf", str(file), "--migraphx", f"--{options.target}"),
            *(["--enable-offload-copy"] if options.offload_copy else []),
            *fill_flags(invocation, program.parameters),
        ]
        profile = kernel_times(job, self.worker.beside(argv, job.device), seconds, min(latencies))
        job.last_command = timed_by
        return replace(profile, timer=TIMER, latencies_ms=latencies)

    def reproduce(self, job: Job, reproducer: Reproducer, invocation: Invocation | None) -> None:
        self._add_driver_script(job, reproducer, invocation)
        if job.deferred_failure:  # The last request ran the program without saving it.
            *saved, unsaved = job.requests
            job.requests = [unsaved] if reproducer.failed_stage is Stage.COMPARE else saved
        common = self.worker.common  # Whoever gets the folder has MIGraphX in ROCm's usual place.
        libraries = list(dict.fromkeys([*common["libraries"], str(DEFAULT_FOLDER / "lib")]))
        add_requests(
            job, reproducer, replace(self.worker, common=common | {"libraries": libraries})
        )
        if reproducer.dump_ir:  # MIGraphX prints the program after each pass.
            for index, (stage, line) in enumerate(reproducer.commands):
                if stage is Stage.COMPILE or index == 0:
                    name = f"passes_{index + 1}.txt" if index else "passes.txt"
                    traced = f"MIGRAPHX_TRACE_COMPILE=1 {line} >{IR_FOLDER}/{name}"
                    reproducer.commands[index] = stage, traced
        if invocation and job.requests[-1][0] == "run":
            calls = job.case.onnx_calls
            outputs = calls[-1].outputs if calls else read_outline(job.onnx_model().path).outputs
            reproducer.results = [
                result_file(job, outputs.index(reference.name)) if reference else None
                for reference in invocation.references
            ]

    def int8_plan(self, job: Job) -> Int8Plan:
        operators: list[str] = []
        for kind in self._options.int8_operators:
            operators += _ONNX_OPERATORS[kind]
        samples = quantization.int8_samples(job, self._options.calibration, self._base)
        return Int8Plan(samples=samples, operators=operators)

    @cached_property
    def installation(self) -> Installation:
        return find_installation(self._options, self._given_root, self._base)

    @cached_property
    def worker(self) -> Worker:
        options, found = self._options, self.installation
        common = options.model_dump(include={"binding", "target", "offload_copy"}) | {
            "libraries": list(map(str, found.library_folders)),
            "pinned": found.pinned,
        }
        environment = dict(self._environment)
        preload: tuple[str, ...] = ()
        # A GPU's runtime is not made to be forked, and its compiles dwarf the start-up anyway.
        if found.c_library and options.target == "ref" and not options.python:
            environment["MLASSAY_MIGRAPHX_LIBRARY"] = str(found.c_library)
            preload = (f"{__package__}.preload",)
        return Worker(
            "MIGraphX", _MODULES, options, environment, cause_of, preload, found.loader, common
        )

    def _add_driver_script(
        self, job: Job, reproducer: Reproducer, invocation: Invocation | None
    ) -> None:
        driver = self._describe(job)["driver"]
        if not driver or job.case.onnx_calls or job.second_call:
            return
        script = Reproducer(reproducer.folder, failed_stage=reproducer.failed_stage)
        request = job.requests[0][1]
        inputs = read_outline(Path(request["model"])).inputs
        fills = fill_flags(invocation, inputs) if invocation else []
        add_driver_commands(script, self._options, request, fills)
        if script.commands:
            # For trying the script here, where the driver may need a launcher or a loader.
            line = shlex.join(self.worker.beside([driver], job.device).argv)
            (wrapper := job.folder / DRIVER).write_text(f'#!/bin/sh\nexec {line} "$@"\n')
            wrapper.chmod(0o755)
            script.tool_folders, script.large_weights = [job.folder], reproducer.large_weights
            reproducer.with_driver = script

    def _describe(self, job: Job) -> Json:
        if self._description is None:
            root = self.installation.root
            found = self.worker.describe(job, {"root": str(root)})
            if "absent" in found:
                forced = self._options.binding == "python"
                lack = _NO_MODULE if forced else f"MIGraphX is missing. {HOW_TO_GET}"
                raise UnfitError(f"{lack}\nIn {root}, {found['absent']}")
            self._description = found
        return self._description

    def _results(
        self, job: Job, program: MigraphxProgram, inputs: list[Json], spare_seconds: float
    ) -> list[Any]:
        """A program that cannot be loaded again is built anew, so that its numbers still count."""
        request = program.load_request | {"inputs": inputs}
        try:
            return self.worker.run(job, request, spare_seconds)
        except StageError as error:
            is_refusal = error.failure.kind is FailureKind.DIAGNOSTIC
            if not (is_refusal and job.steps[-1].name == LOADING and program.compile_request):
                raise
            note = "The saved program cannot be loaded. Run without saving, its numbers are right."
            details = f"{error.failure.details}\n{note}"
            job.deferred_failure = error.failure.model_copy(update={"details": details})
        job.warnings.append("the saved program cannot be loaded, so it was run without saving")
        unsaved = program.compile_request | {"inputs": inputs}
        return self.worker.run(job, unsaved, spare_seconds)

    def _input_dims(self, case: Case, outline: Outline) -> Json:
        """Unless told, MIGraphX takes 1 for every dimension that is dynamic or 0."""
        unclear = {
            name
            for name, item in outline.inputs.items()
            if not item.is_static or 0 in item.dimensions
        }
        dims = {item.name: item.shape for item in case.input_specs if item.name in unclear}
        dims |= self._options.input_dims
        return {name: shape for name, shape in dims.items() if name in outline.inputs}

    def _settings(self, input_dims: Json) -> Json:
        options = self._options
        keys = {"int8_operators", "float_operators", "fast_math", "exhaustive_tune"}
        lowered = {"quantized_to": options.quantized_to, "float_precision": options.float_precision}
        return options.model_dump(include=keys) | lowered | {"input_dims": input_dims}

    def _compile(
        self, job: Job, model: OnnxModel, outline: Outline, settings: Json, samples: Path | None
    ) -> MigraphxProgram:
        options, found = self._options, self._describe(job)
        request = settings | {"model": str(model.path), "samples": samples and str(samples)}
        stack = [found[key] for key in ("binding", "libraries", "gpu", "environment", "worker")]
        cpu = cpu_identity() if options.target == "cpu" else None
        device = [options.target, options.offload_copy, cpu]
        key = [stack, device, settings, model.digest, samples and samples.parent.name]
        entry, reply = self.worker.call_once(
            job, "compile", request, key, on_gpu=self.compiles_on_gpu
        )
        return MigraphxProgram(
            (entry.folder / PROGRAM_FILE,),
            (entry.digests[PROGRAM_FILE],),
            outline=outline,
            input_dims=settings["input_dims"],
            compile_request=request,
            load_request={"program": str(entry.folder / PROGRAM_FILE)},
            **reply,
        )


def _write_inputs(job: Job, values: Sample) -> list[Json]:
    """MIGraphX holds each 4-bit integer in a byte."""
    widened = {}
    for name, value in values.items():
        widened[name] = value.astype(_WIDENED.get(type_name(value.dtype), value.dtype), copy=False)
    return write_inputs(job, widened)


def _read_result(result: Json, expected: Shape) -> Tensor:
    """MIGraphX's results may have any strides, and a scalar has the shape [1]."""
    dtype, lens = DTYPES[_OUR_NAMES[result["type"]]], result["lens"]
    strides = [stride * dtype.itemsize for stride in result["strides"]]
    tensor: Tensor = np.ndarray(lens, dtype, Path(result["file"]).read_bytes(), strides=strides)
    return tensor.copy().reshape(() if (expected, lens) == ((), [1]) else lens)
