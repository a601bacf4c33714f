"""PyTorch under one config."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from mlassay.backends.interface import Backend, Reproducer, Timing, Toolchains
from mlassay.backends.iree.resident import OPTION as RESIDENT_OPTION
from mlassay.backends.job import Job, Program
from mlassay.backends.pytorch.config import PyTorchOptions
from mlassay.backends.pytorch.worker import ARTIFACTS_FILE
from mlassay.backends.workers import probing
from mlassay.backends.workers.client import Worker
from mlassay.backends.workers.reproducing import add_requests, result_file
from mlassay.backends.workers.serving import Json
from mlassay.cases.case import Case, Invocation, Weights
from mlassay.cases.case_file import splat_value
from mlassay.cases.flag_values import ValueReader
from mlassay.config.configs import Config
from mlassay.errors import BadFileError, NoDeviceError, OptionalFileError, UnfitError
from mlassay.machine.facts import cpu_identity, kills_for_memory
from mlassay.numerics.element_types import DTYPES, Tensor, from_bytes, type_name
from mlassay.numerics.tensor_files import write_raw
from mlassay.process.running import Command
from mlassay.records import FailureKind, Stack, Stage
from mlassay.storage.cache import digest_of

TIMER = "a clock around each call, until the device has finished"
_GRAPHS = f"{__package__}.graphs"
_TRANSLATION = Path(__file__).with_name("translation.py")
_PROBE_SOURCE = Path(__file__).with_name("probe.mlir")
_GRAPH_FILE = "graph.json"
_RESIDENT = "resident PyTorch"
_VENDORS = {"hip": "AMD", "cuda": "NVIDIA"}


@dataclass(frozen=True, kw_only=True)
class GraphProgram(Program):
    request: Json


class PyTorchBackend(Backend):
    """To compile is to list the module's operators, and then with `compile` to compile them."""

    section = PyTorchOptions

    def __init__(self, config: Config, toolchains: Toolchains) -> None:
        super().__init__(config, toolchains)
        self._options = options = config.section(PyTorchOptions)
        self.gpu = None if options.device == "cpu" else options.device
        self.compiles_on_gpu = bool(self.gpu and options.compile)
        residency = toolchains.value_of(RESIDENT_OPTION)
        is_wanted = residency == "on" or bool(self.gpu and residency != "off")
        self._uses_resident = is_wanted and not (
            options.compile or options.python or options.launcher
        )
        self._description: Json | None = None
        # Importing torch opens no device, so a GPU's workers can be forked. Its compiler may.
        preload: tuple[str, ...] = (_GRAPHS,)
        if options.compile and not self.gpu:
            preload += ("torch._inductor.compile_fx",)
        self._worker = Worker(
            "PyTorch",
            (f"{__package__}.worker", _GRAPHS, f"{__package__}.fusing"),
            options,
            config.settings.environment,
            _cause_of,
            preload,
            common=options.model_dump(include={"device", "compile", "threads"}),
        )

    def accepts(self, case: Case) -> bool:
        """A module that is yet to be downloaded or made gets the benefit of the doubt."""
        if len(case.modules) != 1:
            return False
        source = case.folder / case.modules[0]
        return not source.is_file() or b"aten." in source.read_bytes()

    def probe(self, job: Job, cases: Sequence[Case], *, run: bool) -> Stack:
        wants_gpu = bool(self.gpu and run) or self.compiles_on_gpu
        found = self._description = self._worker.describe(job, {"wants_gpu": wants_gpu})
        device, driver = self._checked_gpu(found) if wants_gpu else (cpu_identity()[0], "cpu")
        release, commit = found["version"], found["commit"]
        stack = Stack(backend="pytorch", compiler_version=release, compiler_commit=commit)
        program = self._compile(job, _PROBE_SOURCE)
        if run:
            stack.device, stack.driver = device, driver
            stack.runtime_version, stack.runtime_commit = release, commit
            stack.details["runtime_sha256"] = digest_of([release, commit])
            job.enter(Stage.RUN)
            probing.check_probe_result(self.run(job, program, probing.PROBE_INVOCATION), device)
        return stack

    def compile(self, job: Job) -> Program:
        job.compile_flags = self._options.as_flags()
        return self._compile(job, job.files.locate(job.case.modules[0]))

    def run(self, job: Job, program: Program, invocation: Invocation) -> list[Tensor | None]:
        return next(self.calls(job, program, invocation, 0))

    def calls(
        self, job: Job, program: Program, invocation: Invocation, spare_seconds: float
    ) -> Iterator[list[Tensor | None]]:
        references = invocation.references
        request = _request(job, program, invocation)
        calls = None
        if self._uses_resident and job.residents and job.case.layer:
            with job.lease_gpu():
                calls = self._run_in_resident(job, request, spare_seconds)
        for results in calls or self._worker.run(job, request, spare_seconds):
            if references and len(references) != len(results):
                counts = f"{len(references)} results, and the model gives {len(results)}"
                raise BadFileError(f"{job.case.file} expects {counts}")
            yield [
                _read_result(result) if reference else None
                for result, reference in zip(results, references, strict=False)
            ]

    def measure(self, job: Job, program: Program, invocation: Invocation, seconds: float) -> Timing:
        request = _request(job, program, invocation) | {"seconds": seconds}
        return Timing(TIMER, tuple(self._worker.call(job, "measure", request)["latencies_ms"]))

    def shared_timing(self, job: Job, program: Program, invocation: Invocation) -> Json:
        return _request(job, program, invocation)

    def measure_together(self, job: Job, listed: Path, seconds: float) -> list[Timing]:
        request = {"listed": str(listed), "seconds": seconds}
        replies = self._worker.call(job, "measure_together", request)["each"]
        return [Timing(TIMER, tuple(reply["latencies_ms"])) for reply in replies]

    def reproduce(self, job: Job, reproducer: Reproducer, invocation: Invocation | None) -> None:
        for weights in invocation.weights if invocation else ():
            if isinstance(weights.source, Path):
                reproducer.add(weights.source, f"{weights.scope}.safetensors", weights=True)
        add_requests(job, reproducer, self._worker, packages=["torch"])
        if self.gpu is None:  # A GPU's build comes from an index of its own.
            release = self._describe(job)["version"].partition("+")[0]
            reproducer.requirements.append(f"torch=={release}")
        if invocation and job.requests and job.requests[-1][0] == "run":
            for index, reference in enumerate(invocation.references):
                reproducer.results.append(result_file(job, index) if reference else None)

    def _run_in_resident(
        self, job: Job, request: Json, spare_seconds: float
    ) -> list[list[Json]] | None:
        """Loading a GPU's libraries takes far longer than a layer does. None asks for a worker."""
        assert job.residents is not None
        device = job.device.name if job.device else f"cpu-{os.getpid()}"
        environment = job.on_device(self._worker.environment)
        resident = job.residents.of(device, [f"{__package__}.resident"], environment)
        more = {"folder": str(job.folder), "log": str(job.folder / "resident.jsonl")}
        content = self._worker.common | request | more | {"spare_seconds": spare_seconds}
        job.last_command = str(self._worker.command(job, "run", request, job.folder))
        earlier_kills = kills_for_memory()
        try:
            answer = resident.ask(content, job.seconds_left)
        except UnfitError as error:
            job.warnings.append(f"the {_RESIDENT} is not used: {error}")
            return None
        if answer.done.exit_code == 1:  # An exception, whose cause and owner a worker will tell.
            job.warnings.append(f"the {_RESIDENT} is not used: {answer.done.stderr.strip()}")
            return None
        job.resident = resident
        job.requests.append(("run", request, None))
        if job.note_step(_RESIDENT, answer.done, earlier_kills).exit_code:
            raise job.fail(FailureKind.CRASH, "PyTorch ended its process", answer.done.stderr)
        calls: list[list[Json]] = answer.reply["calls"]
        return calls

    def _compile(self, job: Job, source: Path) -> GraphProgram:
        job.enter(Stage.COMPILE)
        graph = _translated(job, source)
        files, request = [graph], {"graph": str(graph)}
        digest = digest_of([job.cache.file_digest(graph), self._worker.common])
        if self._options.compile:
            key = [self._describe(job), cpu_identity(), digest]
            entry, _ = self._worker.call_once(
                job, "compile", request, key, on_gpu=self.compiles_on_gpu
            )
            files.append(entry.folder / ARTIFACTS_FILE)
            request = request | {"artifacts": str(files[-1])}
        return GraphProgram(tuple(files), (digest,), external_weight_bytes=None, request=request)

    def _describe(self, job: Job) -> Json:
        if self._description is None:
            self._description = self._worker.describe(job, {"wants_gpu": self.compiles_on_gpu})
        return self._description

    def _checked_gpu(self, found: Json) -> tuple[str, str]:
        """Name the GPU as IREE does, so that the two stacks' times count as the same hardware's."""
        wanted, vendor = self._options.chip, _VENDORS[self._options.device]
        if "absent" in found:
            raise NoDeviceError(f"no {vendor} GPU can be used: {found['absent']}")
        chip = found["chip"]
        if wanted and wanted.startswith("sm_"):
            suits = int(chip.removeprefix("sm_")) >= int(wanted.removeprefix("sm_"))
        else:
            suits = wanted in (None, chip)
        if not suits:
            raise NoDeviceError(f"the config is for {wanted}, not for {found['name']} ({chip})")
        return found["name"], found["driver"]


def _translated(job: Job, source: Path) -> Path:
    """MLIR is read by mlassay's own Python, since the worker's may have nothing but torch."""

    def build(folder: Path) -> None:
        arguments = [str(source), str(folder / _GRAPH_FILE)]
        module = f"{__package__}.{_TRANSLATION.stem}"
        command = Command.python_module(module, arguments, ("iree.compiler.ir",))
        done = job.run_tool("list operators", command)
        if done.exit_code:
            kind = FailureKind.HARNESS if done.exit_code == 1 else FailureKind.CASE
            raise job.fail(kind, done.stderr.partition("\n")[0], done.stderr)

    digests = [job.cache.file_digest(path) for path in (source, _TRANSLATION)]
    key = ["mlassay_torch_graph_v1", digests, version("iree-base-compiler")]
    return job.compile_once(key, build).folder / _GRAPH_FILE


def _request(job: Job, program: Program, invocation: Invocation) -> Json:
    assert isinstance(program, GraphProgram)
    inputs: list[Json] = []
    for name, value in _input_tensors(job, invocation):
        write_raw(file := job.folder / f"input_{len(inputs)}.bin", value)
        types = {"shape": value.shape, "type": type_name(value.dtype)}
        inputs.append({"name": name, "file": str(file), **types})
    scopes = {weights.scope: _weights_source(weights) for weights in invocation.weights}
    return program.request | {"function": invocation.function, "inputs": inputs, "weights": scopes}


def _input_tensors(job: Job, invocation: Invocation) -> list[tuple[str, Tensor]]:
    reader, tensors = ValueReader(job.files.locate), []
    for argument in invocation.arguments:
        value = argument.value
        for tensor in reader.read(value).tensors if isinstance(value, str) else [value]:
            if tensor is None:
                raise BadFileError(f"{job.case.file}: the input {argument.name} is not a tensor")
            tensors.append((argument.name, tensor))
    return tensors


def _weights_source(weights: Weights) -> Json:
    source = weights.source
    if not isinstance(source, Path):
        return {"splats": {one.name: splat_value(one) for one in source.parameters}}
    if source.suffix != ".safetensors":
        raise OptionalFileError(f"the weights are in {source.name}, which only IREE reads")
    return {"file": str(source)}


def _read_result(result: Json) -> Tensor:
    data = Path(result["file"]).read_bytes()
    return from_bytes(data, tuple(result["shape"]), DTYPES[result["type"]])


def _cause_of(message: str, _stderr: str) -> str:
    """The later lines give advice on debugging."""
    return re.sub(r"^backend='inductor' raised:\s+", "", message).partition("\n")[0]
