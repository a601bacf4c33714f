"""A user's MLIR module. Its references are recorded from a run under one config."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from iree.compiler import ir

from mlassay.adding.model import Model, Port, Sample, precision_of, with_sources
from mlassay.adding.tensors import refuse_unknown
from mlassay.backends.faults import StageError
from mlassay.cases.case import Argument, Invocation
from mlassay.cases.case_file import CaseFile
from mlassay.cases.case_json import cases_of
from mlassay.cases.suite import Suite
from mlassay.config.configs import DEFAULT_CONFIG, find_config, load_config
from mlassay.errors import BadFileError, UnfitError
from mlassay.numerics.compare import Reference
from mlassay.numerics.element_types import DTYPES, Tensor
from mlassay.numerics.tolerance import Tolerance
from mlassay.options import full_path
from mlassay.pipeline.options import RunOptions
from mlassay.pipeline.target import Target
from mlassay.pipeline.workspace import Workspace
from mlassay.records import Stage
from mlassay.references.tolerances import Checks
from mlassay.storage.cache import Cache
from mlassay.storage.download import Report

_BUILTIN_TENSOR = re.compile(r"tensor<((?:[\d?]+x)*)(\w+|complex<\w+>)>")
_TORCH_TENSOR = re.compile(r"!torch\.vtensor<\[([\d?,]*)\],(\w+|complex<\w+>)>")
_COMPLEX_TYPES = {"complex<f32>": "cf64", "complex<f64>": "cf128"}
_FLOAT_TYPE = re.compile(r"(?<=[x<, ])(?:bf16|f16|f32|f64)\b")

Run = Callable[[Sequence[Tensor]], list[Tensor]]


class MlirFile(Model):
    def __init__(
        self, source: str, function: str | None, config: str | None, cache: Cache, report: Report
    ) -> None:
        self._path = path = full_path(source)
        self.origin, self.files, self._report = str(path), {path.name: path}, report
        if not path.is_file():
            raise BadFileError(f"{path} is missing, or is not a file")
        self._config = load_config(find_config(config or DEFAULT_CONFIG))
        self._cache = cache
        with ir.Context():
            try:
                module = ir.Module.parse(path.read_bytes())
            except ir.MLIRError as error:
                raise BadFileError(
                    f"{path} is not MLIR that IREE reads, which is bytecode or UTF-8 text with no "
                    f"byte-order mark: {error}"
                ) from error
            function, signature = self._entry_point(module, function)
            self.inputs = self._ports("input", signature.inputs)
            self.outputs = self._ports("output", signature.results)
            text = module.operation.get_asm(large_elements_limit=0, large_resource_limit=0)
        if not self.outputs:
            raise UnfitError(f"{path}: '{function}' returns nothing that could be checked")
        self.document = CaseFile(
            file_format="mlassay_case_v1",
            description=f"Made from {path.name}.",
            precision=precision_of(set(_FLOAT_TYPE.findall(text))),
            modules=(path.name,),
            function=function,
        )

    def checks(self, sample: Sample, trusted: str | None) -> dict[str, Checks]:
        try:
            with self._compiled(sample) as (run, stack):
                checks = self.black_box_checks(run, sample)
        except StageError as error:
            failure = error.failure
            problem = f"{failure.stage} failed under {self._config.name}: {failure.cause}"
            if len(sample.expected) < len(self.outputs):
                raise UnfitError(
                    f"{self.origin} has no reference, since {problem}\n{failure.details}\n"
                    "Give another --reference-config, or every output with --expected."
                ) from error
            self._report(f"note: {problem}; the tolerances allow for the last rounding only")
            checks, stack = self.black_box_checks(lambda _: self._expected(sample), sample), ""
        source = (
            f"{stack} alone, under {self._config.name}. The same compiler is under test, so this "
            "finds changes and differences between targets, and not an error that they share."
        )
        return {self.document.precision: with_sources(checks, sample, source)}

    def _expected(self, sample: Sample) -> list[Tensor]:
        """With no run to go by, a raw file's shape must be in the signature."""
        results = []
        for port in self.outputs:
            values = sample.expected[port.name]
            sides = [side if isinstance(side, int) else -1 for side in port.sides or ()]
            try:
                results.append(values if values.ndim == len(sides) else values.reshape(sides))
            except ValueError as error:
                raise BadFileError(f"the expected '{port.name}' has no shape: {error}") from error
        return results

    @contextmanager
    def _compiled(self, sample: Sample) -> Iterator[tuple[Run, str]]:
        """Yield a function that runs the module, and the name of the stack that does so."""
        draft = self.document.model_copy(update={"inputs": sample.specs})
        (case,) = cases_of(draft, self._path.parent, Suite(self._path.parent.parent))
        workspace = Workspace(RunOptions(cache_dir=self._cache.root))
        target = Target(self._config, workspace)
        if not target.backend.accepts(case):
            raise UnfitError(f"the reference config {self._config.name} does not read MLIR")
        # These only tell the back end which results to fetch.
        wanted = [Reference(p.name, (), p.dtype, np.empty(0), Tolerance()) for p in self.outputs]
        call = Invocation(function=draft.function, references=tuple(wanted))

        def run(values: Sequence[Tensor]) -> list[Tensor]:
            arguments = map(Argument, (port.name for port in self.inputs), values)
            job.enter(Stage.RUN)
            job.seconds_left = seconds
            with target.devices.host(job), target.devices.lease(job):
                results = target.backend.run(job, program, replace(call, arguments=(*arguments,)))
            return [np.array(result) for result in results]

        try:
            stack = target.probe([case])
            seconds = workspace.options.seconds_allowed(case.suite)
            job = workspace.new_job(self._path.name, case, seconds)
            job.enter(Stage.COMPILE)
            with target.devices.host(job):
                program = target.backend.compile(job)
            yield run, f"{stack.backend} {stack.compiler_version}"
        finally:
            workspace.close(keep=False)

    def _entry_point(self, module: Any, asked: str | None) -> tuple[str, Any]:
        public = {}
        for operation in module.body.operations:
            attributes = operation.attributes
            if operation.operation.name in ("func.func", "util.func"):
                if (
                    "sym_visibility" in attributes
                    and attributes["sym_visibility"].value != "public"
                ):
                    continue
                public[attributes["sym_name"].value] = attributes["function_type"].value
        if asked is None and len(public) != 1 and "main" not in public:
            found = ", ".join(public) or "none"
            raise UnfitError(f"{self.origin} needs --function; its public functions are {found}")
        name = asked or ("main" if "main" in public else next(iter(public)))
        refuse_unknown("public function", [name], list(public))
        return name, public[name]

    def _ports(self, what: str, types: Sequence[Any]) -> list[Port]:
        ports = []
        for index, text in enumerate(map(str, types)):
            name = f"{what}_{index}"
            found = _BUILTIN_TENSOR.fullmatch(text) or _TORCH_TENSOR.fullmatch(text)
            dtype = _COMPLEX_TYPES.get(found[2], found[2]) if found else ""
            if found is None or dtype not in DTYPES:
                raise UnfitError(
                    f"{self.origin}: {name} is {text}, but must be a tensor of numbers"
                )
            sides = tuple(
                f"{name}:{axis}" if size == "?" else int(size)
                for axis, size in enumerate(re.findall(r"[\d?]+", found[1]))
            )
            ports.append(Port(name, DTYPES[dtype], sides))
        return ports
