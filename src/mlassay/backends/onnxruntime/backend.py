"""ONNX Runtime under one config."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from mlassay.backends import quantization
from mlassay.backends.interface import IR_FOLDER, Backend, Int8Plan, Reproducer, Timing, Toolchains
from mlassay.backends.job import Job, Program
from mlassay.backends.onnxruntime import providers
from mlassay.backends.onnxruntime.config import CPU_PROVIDER, MIGRAPHX_PROVIDER, OnnxRuntimeOptions
from mlassay.backends.onnxruntime.diagnostics import cause_of
from mlassay.backends.onnxruntime.int8 import Int8Preparation, SessionSource
from mlassay.backends.workers import probing
from mlassay.backends.workers.client import Worker, checked_inputs, write_inputs
from mlassay.backends.workers.linking import compile_calls
from mlassay.backends.workers.reproducing import add_requests, result_file
from mlassay.backends.workers.serving import Json
from mlassay.cases.calibration import CASE_PLACEHOLDER
from mlassay.cases.case import Case, Invocation, OnnxModel
from mlassay.config.configs import Config
from mlassay.graphs.onnx_outline import Outline, read_outline
from mlassay.machine.facts import cpu_identity
from mlassay.numerics.element_types import Tensor, from_bytes
from mlassay.records import LOADED_CODE_DIGEST, Stack, Stage
from mlassay.references.precisions import CALIBRATED, QUANTIZED
from mlassay.storage.cache import digest_of

TIMER = "a clock around InferenceSession.run"
_SESSIONS, _QUANTIZER = f"{__package__}.sessions", f"{__package__}.quantizer"
_MODULES = (f"{__package__}.worker", _SESSIONS, _QUANTIZER)


@dataclass(frozen=True, kw_only=True)
class SessionProgram(Program):
    """ONNX Runtime keeps no compiled form, apart from what a provider caches."""

    outline: Outline
    request: Json
    nodes: Json


class OnnxRuntimeBackend(Backend):
    """To compile is to make a session once, and see where its nodes go. Each run makes another."""

    section = OnnxRuntimeOptions

    def __init__(self, config: Config, toolchains: Toolchains) -> None:
        super().__init__(config, toolchains)
        options, environment = config.section(OnnxRuntimeOptions), config.settings.environment
        self._options, self._environment, self._base = options, environment, config.path.parent
        self.precision = options.precision
        self.gpu = providers.gpu_to_lease(options)
        self.compiles_on_gpu = self.gpu is not None
        self.built_on = ("migraphx",) if MIGRAPHX_PROVIDER in options.providers else ()
        self._description: Json | None = None
        # A GPU's runtime is not made to be forked, and its compiles dwarf the start-up anyway.
        preload: tuple[str, ...] = ()
        if options.providers == (CPU_PROVIDER,):
            preload = (_SESSIONS, _QUANTIZER) if options.int8 else (_SESSIONS,)
        placed = providers.with_provider_python(options)
        self._worker = Worker("ONNX Runtime", _MODULES, placed, environment, cause_of, preload)

    def accepts(self, case: Case) -> bool:
        return quantization.accepts(case, self.precision, self._options.error_bound(case))

    def fit_checks(self, job: Job, invocation: Invocation) -> Invocation:
        # A model that stays in float meets an 8-bit tolerance with ease.
        if self._options.provider_quantizes and job.case.precision != QUANTIZED:
            why = f"the provider does not show whether it lowered any operator to {self.precision}"
            invocation = replace(invocation, unchecked=(*invocation.unchecked, why))
        return quantization.fit_checks(job, invocation, self._options, self._base)

    def probe(self, job: Job, cases: Sequence[Case], *, run: bool) -> Stack:
        options = self._options
        providers.refuse_overrides(options, self._environment)
        found = self._describe(job)
        providers.refuse_absent_providers(options, found)
        devices = {CPU_PROVIDER: (cpu_identity()[0], CPU_PROVIDER)}
        if found["gpu"]:
            name, driver = probing.gpu_and_driver(found["gpu"], options.chip)
            devices[MIGRAPHX_PROVIDER] = name, f"{MIGRAPHX_PROVIDER}, {driver}"
        version, commit = found["version"], found["commit"]
        stack = Stack(backend="onnxruntime", compiler_version=version, compiler_commit=commit)
        stack.details["binding"] = "import onnxruntime"
        if run and options.provider_quantizes:
            self._without_quantizing().probe(job, cases, run=True)
        session = self._compile_probe(job)
        if run:
            used = next((name for name in options.providers if name in session.nodes), CPU_PROVIDER)
            stack.device, stack.driver = devices.get(used, (f"the device of {used}", used))
            stack.runtime_version, stack.runtime_commit = version, commit
            stack.details["runtime_sha256"] = digest_of([version, commit, found["libraries"]])
            stack.details[LOADED_CODE_DIGEST] = digest_of(found["checksums"])
            job.enter(Stage.RUN)
            results = self.run(job, session, probing.PROBE_INVOCATION)
            with providers.blaming_own_quantizer(options):
                probing.check_probe_result(results, stack.device)
            if used == CPU_PROVIDER:
                stack.details["uint8_by_int8"] = self._uint8_by_int8(job)
        return stack

    def compile(self, job: Job) -> Program:
        options = self._options
        job.compile_flags = options.as_flags()
        if quantization.keeps_own_floats(job, options):
            options = providers.without_lowering(options, "fp16", "bf16")
        if not job.case.onnx_calls:
            return self._compile_model(job, options, job.onnx_model())
        linked = compile_calls(job, partial(self._compile_model, job, options))
        request = {"parts": [part.request for part in linked.parts], "calls": linked.calls}
        request["session"] = linked.parts[0].request["session"]
        return SessionProgram(
            linked.files, linked.digests, outline=linked.outline, request=request, nodes={}
        )

    def _compile_model(
        self, job: Job, options: OnnxRuntimeOptions, model: OnnxModel
    ) -> SessionProgram:
        outline = read_outline(model.path)
        source = SessionSource(model, outline.data_files)
        if self.precision in CALIBRATED:
            source = self._int8(job).prepare(job, model, outline)
        if self._options.provider_quantizes:
            job.warnings.append(providers.IGNORED_TABLE)
        return self._compile(job, options, source, outline)

    def run(self, job: Job, program: Program, invocation: Invocation) -> list[Tensor | None]:
        return next(self.calls(job, program, invocation, 0))

    def calls(
        self, job: Job, program: Program, invocation: Invocation, spare_seconds: float
    ) -> Iterator[list[Tensor | None]]:
        names = [reference.name for reference in invocation.references if reference]
        request = self._call_request(job, program, invocation, outputs=names)
        for results in self._worker.run(job, request, spare_seconds):
            yield [
                _read_result(results[reference.name]) if reference else None
                for reference in invocation.references
            ]

    def measure(self, job: Job, program: Program, invocation: Invocation, seconds: float) -> Timing:
        request = self._call_request(job, program, invocation, seconds=seconds)
        reply = self._worker.call(job, "measure", request)
        return Timing(TIMER, tuple(reply["latencies_ms"]), reply["kernels_ms"], reply["launches"])

    def reproduce(self, job: Job, reproducer: Reproducer, invocation: Invocation | None) -> None:
        dump = {"dump_to": IR_FOLDER} if reproducer.dump_ir else None
        packages = ["onnxruntime", "onnx"] if self._options.int8 else ["onnxruntime"]
        add_requests(job, reproducer, self._worker, dump, packages)
        if self._options.providers == (CPU_PROVIDER,):  # Others come in packages of other names.
            reproducer.requirements += [f"onnxruntime=={self._describe(job)['version']}", "onnx"]
        if invocation and job.requests[-1][0] == "run":
            written = job.requests[-1][1]["outputs"]  # Only those that have a reference.
            reproducer.results = [
                result_file(job, written.index(reference.name)) if reference else None
                for reference in invocation.references
            ]

    def int8_plan(self, job: Job) -> Int8Plan:
        model = job.onnx_model()
        return self._int8(job).plan(job, model, read_outline(model.path))

    def _call_request(
        self, job: Job, program: Program, invocation: Invocation, **more: object
    ) -> Json:
        assert isinstance(program, SessionProgram)
        inputs = write_inputs(job, checked_inputs(job, invocation, program.outline))
        return program.request | more | {"inputs": inputs}

    def _describe(self, job: Job) -> Json:
        if self._description is None:
            index = providers.device_index(self._options) if self.gpu else None
            found = self._worker.describe(job, {"gpu_index": index})
            self._description = found | {"cpu": cpu_identity()}
        return self._description

    def _without_quantizing(self) -> "OnnxRuntimeBackend":
        """Return the back end that shows whether the device itself computes correctly."""
        plain = copy(self)
        plain._options = providers.without_lowering(self._options, "int8", "fp8")
        return plain

    def _int8(self, job: Job) -> Int8Preparation:
        return Int8Preparation(self._options, self._base, self._worker, self._describe(job))

    def _uint8_by_int8(self, job: Job) -> str:
        """Find out whether the CPU's fast integer kernels saturate, as on x86 without VNNI.

        They are tried, since the CPU's stated features need not be those that ONNX Runtime sees.
        """
        from onnx import TensorProto, helper

        inputs: dict[str, Tensor] = {
            "a": np.full((8, 8), 255, np.uint8),
            "b": np.full((8, 8), 127, np.int8),
        }
        types = {"a": TensorProto.UINT8, "b": TensorProto.INT8, "y": TensorProto.INT32}
        a, b, y = (helper.make_tensor_value_info(name, types[name], (8, 8)) for name in types)
        node = helper.make_node("MatMulInteger", ["a", "b"], ["y"])
        model = probing.stored_model(job, helper.make_graph([node], "probe", [a, b], [y]))
        plain = OnnxRuntimeOptions(providers=(CPU_PROVIDER,), graph_optimization="none")
        request = {
            "model": str(model.path),
            "session": providers.session_settings(plain, None) | {"session_entries": {}},
            "inputs": write_inputs(job, inputs),
            "outputs": ["y"],
        }
        product = _read_result(self._worker.run(job, request, 0)[0]["y"])
        return "exact" if (product == 8 * 255 * 127).all() else "saturating"

    def _compile_probe(self, job: Job) -> SessionProgram:
        model = probing.probe_model(job)
        options, outline, source = self._options, read_outline(model.path), SessionSource(model, ())
        # A user's table, or another choice of operators, says nothing of the trivial model.
        if options.table and CASE_PLACEHOLDER not in options.table:
            self._int8(job).read_table(self._base / options.table)
        elif options.calibrates and (not options.int8 or "MatMul" in options.int8.operators):
            source = self._int8(job).quantize(job, model, outline, probing.PROBE_SAMPLES)
        return self._compile(job, options, source, outline)

    def _compile(
        self, job: Job, options: OnnxRuntimeOptions, source: SessionSource, outline: Outline
    ) -> SessionProgram:
        model = source.model
        table = source.table if options.provider_quantizes else None
        request = {"model": str(model.path), "session": providers.session_settings(options, table)}
        job.enter(Stage.COMPILE)
        # The options are part of the program: the same model under others is other code.
        settings = providers.session_settings(options, None)
        digest = digest_of([model.digest, settings, table and job.cache.file_digest(table)])
        key = [self._describe(job), digest]
        entry, reply = self._worker.call_once(
            job, "compile", request, key, on_gpu=self.compiles_on_gpu
        )
        providers.check_placement(job, options, reply["nodes"])
        return SessionProgram(
            (model.path, *source.data_files),
            (digest,),
            outline=outline,
            request=request | {"entry": str(entry.folder)},
            nodes=reply["nodes"],
        )


def _read_result(result: Json) -> Tensor:
    from mlassay.graphs.onnx_graphs import element_type

    data = Path(result["file"]).read_bytes()
    return from_bytes(data, tuple(result["shape"]), element_type(result["onnx_type"]))
