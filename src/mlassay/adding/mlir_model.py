"""A user's MLIR module. Its references are recorded from a run under one config."""

import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from iree.compiler import ir

from mlassay.adding.mlir_state import CALLER_FILE, MlirState, as_value_type
from mlassay.adding.model import (
    AFTER,
    InputSet,
    Signature,
    UserModel,
    precision_of,
    with_named_dimensions,
    with_sources,
)
from mlassay.adding.request import AddRequest, refuse_unknown
from mlassay.backends.faults import StageError
from mlassay.cases.builder import CaseBuilder, input_values
from mlassay.cases.case import Argument, Invocation, Weights
from mlassay.cases.case_file import WeightFile
from mlassay.config.configs import DEFAULT_CONFIG, Config, find_config, load_config
from mlassay.errors import BadFileError, MlassayError, UnfitError
from mlassay.graphs.mlir_graph import PARAMETER
from mlassay.numerics.compare import Reference, compare
from mlassay.numerics.element_types import DTYPES, Tensor
from mlassay.numerics.tensor_type import TensorType
from mlassay.numerics.tolerance import Tolerance
from mlassay.options import full_path
from mlassay.pipeline.options import RunOptions
from mlassay.pipeline.target import Target
from mlassay.pipeline.workspace import Workspace
from mlassay.references.proof import Checks
from mlassay.storage.cache import Cache
from mlassay.storage.download import Report

_FLOAT_TYPE = re.compile(r"(?<=[x<, ])(?:bf16|f16|f32|f64)\b")
_PYTORCH_CONFIG = "pytorch_cpu_eager"

Run = Callable[[Sequence[Tensor]], list[Tensor]]


class MlirFile(UserModel):
    """It cannot be rewritten to simulate rounding, so it is checked as a black box."""

    def __init__(self, source: str, request: AddRequest, cache: Cache, report: Report) -> None:
        self._path = path = full_path(source)
        super().__init__(str(path), report)
        if not path.is_file():
            raise BadFileError(f"{path} is missing, or is not a file")
        self._config = load_config(find_config(request.reference_config or DEFAULT_CONFIG))
        self._cache = cache
        with ir.Context(), ir.Location.unknown():
            try:
                module = ir.Module.parse(path.read_bytes())
            except ir.MLIRError as error:
                raise BadFileError(
                    f"{path} is not MLIR that IREE reads, which is bytecode or UTF-8 text with no "
                    f"byte-order mark: {error}"
                ) from error
            name, function = self._entry_point(module, request.function)
            signature = function.attributes["function_type"].value
            self.inputs = self._signature("input", signature.inputs)
            self.outputs = self._signature("output", signature.results)
            text = module.operation.get_asm(large_elements_limit=0, large_resource_limit=0)
            self.precision = precision_of(set(_FLOAT_TYPE.findall(text)))
            self.case = CaseBuilder(
                {path.name: path},
                description=f"Made from {path.name}.",
                precision=self.precision,
                modules=(path.name,),
                function=name,
            )
            self._add_archives({scope for scope, _, _ in PARAMETER.findall(text)}, request)
            self._pure_case = self.case.copy()
            """With one module that returns the state, as PyTorch needs it."""
            self._add_state(MlirState(module, function))
        self._is_pytorch = "torch.aten." in text and bool(find_spec("torch"))
        if not self.outputs:
            raise UnfitError(f"{path}: '{name}' returns nothing that could be checked")

    def checks(self, test: InputSet, trusted: str | None) -> dict[str, Checks]:
        checks, stack = self._recorded_checks(test)
        source = (
            f"{stack} alone, under {self._config.name}. The same compiler is under test, so this "
            "finds changes and differences between targets, and not an error that they share. "
            "It runs unchecked unless the expected outputs are given."
        )
        checks = with_sources(checks, test, source, self._config.settings.backend)
        if self._is_pytorch and any(check.recorded_by == "iree" for check in checks.values()):
            checks |= self._confirmed_by_pytorch(checks, test, stack)
        return {self.precision: checks}

    def _add_archives(self, scopes: set[str], request: AddRequest) -> None:
        archives = dict(request.parameters)
        if len(scopes) == 1 and "" in archives:
            archives[min(scopes)] = archives.pop("")
        refuse_unknown("parameter scope", archives, sorted(scopes))
        if lacking := sorted(scopes - archives.keys()):
            options = " ".join(f"--parameters {f'{scope}=' * bool(scope)}FILE" for scope in lacking)
            raise UnfitError(f"{self.origin} takes its weights from an archive; add {options}")
        weights = self.case.keys["weight_files"] = {}
        for scope, file in archives.items():
            if not file.is_file():
                raise BadFileError(f"{file} is missing, or is not a file")
            if self.case.files.setdefault(file.name, file) != file:
                raise UnfitError(f"two of the files are named {file.name}; rename one")
            weights[scope] = WeightFile(file=file.name)

    def _add_state(self, state: MlirState) -> None:
        types = {f"input_{n}": self.inputs[f"input_{n}"] for n in state.arguments}
        for name, op in state.globals.items():
            if declared := TensorType.from_mlir(str(op.attributes["type"].value)):
                types[name] = with_named_dimensions(declared, name)
        others = sorted(state.globals.keys() - types.keys())
        if others:
            self.warnings.append(f"the case runs unchecked, since @{others[0]} is not a tensor")
            state.globals = {name: op for name, op in state.globals.items() if name in types}
        if not types:
            return
        self.outputs = {**self.outputs, **{name + AFTER: one for name, one in types.items()}}
        case, name = self.case, self._path.name
        if state.globals:
            del case.files[name]
            name = f"{self._path.stem}.with_getters.mlir"
            case.files[name] = state.with_getters()
        case.files[CALLER_FILE] = state.caller()
        case.keys.update(modules=(name, CALLER_FILE), returns_state=not others)
        self._pure_case.files[self._path.name] = state.into_pure_function()

    def _recorded_checks(self, test: InputSet) -> tuple[Checks, str]:
        """Return the checks from runs under the reference config, and the name of its stack."""
        has_all = len(test.expected) == len(self.outputs)
        try:
            with self._compiled(self._config, test) as (run, stack):
                if not has_all or self._has_expected_nan(run(input_values(test.inputs)), test):
                    return self.black_box_checks(run, test), stack
            problem = f"{stack} has NaN in other places than the expected outputs"
        except StageError as error:
            failure = error.failure
            problem = f"{failure.stage} failed under {self._config.name}: {failure.cause}"
            if not has_all:
                raise UnfitError(
                    f"{self.origin} has no reference, since {problem}\n{failure.details}\n"
                    "Give another --reference-config, or every output with --expected."
                ) from error
        self.report(f"note: {problem}; the tolerances allow for the last rounding only")
        return self.black_box_checks(lambda _: self._expected(test), test), ""

    def _has_expected_nan(self, results: Sequence[Tensor], test: InputSet) -> bool:
        for name, result in zip(self.outputs, results, strict=True):
            if not np.array_equal(np.isnan(result).ravel(), np.isnan(test.expected[name]).ravel()):
                return False
        return True

    def _confirmed_by_pytorch(self, checks: Checks, test: InputSet, stack: str) -> Checks:
        """PyTorch runs a module of its own operators, and so is a second witness."""
        try:
            with self._compiled(load_config(find_config(_PYTORCH_CONFIG)), test) as (run, pytorch):
                results = run(input_values(test.inputs))
        except (StageError, MlassayError) as error:
            cause = error.failure.cause if isinstance(error, StageError) else error
            self.report(f"note: PyTorch confirms no reference: {cause}")
            return {}
        confirmed = {}
        for (name, check), result in zip(checks.items(), results, strict=True):
            if check.recorded_by and compare(result, check).matches:
                source = f"{stack}, confirmed by {pytorch}."
                confirmed[name] = replace(check, source=source, recorded_by="")
            elif check.recorded_by:
                self.warnings.append(
                    f"{pytorch} and {stack} disagree on '{name}', which runs unchecked; to take "
                    f"PyTorch's answer, add --reference-config {_PYTORCH_CONFIG}"
                )
        return confirmed

    @contextmanager
    def _compiled(self, config: Config, test: InputSet) -> Iterator[tuple[Run, str]]:
        """Yield a function that runs the module, and the name of the stack."""
        draft = (self._pure_case if config.settings.backend == "pytorch" else self.case).copy()
        draft.set_inputs(test.inputs)
        # These only tell the back end which results to fetch.
        wanted = tuple(
            Reference(name, (), DTYPES[declared.dtype], np.empty(0), Tolerance())
            for name, declared in self.outputs.items()
        )
        weights = tuple(
            Weights(scope, Path(str(draft.files[one.file])))
            for scope, one in draft.document.weight_files.items()
        )

        def run(values: Sequence[Tensor]) -> list[Tensor]:
            arguments = tuple(map(Argument, self.inputs, values))
            results = attempt.run(Invocation(draft.document.function, arguments, wanted, weights))
            return [np.array(result) for result in results]

        with ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mlassay-")))
            modules = []
            for name in draft.document.modules:
                if isinstance(content := draft.files[name], bytes):
                    (scratch / name).write_bytes(content)
                modules.append(name if isinstance(content, Path) else str(scratch / name))
            case = draft.copy(modules=tuple(modules)).case(self._path.parent)
            workspace = Workspace(RunOptions(cache_dir=self._cache.folder))
            stack.callback(workspace.close, keep=False)
            target = Target(config, workspace)
            if not target.backend.accepts(case):
                raise UnfitError(f"the reference config {config.name} does not read this MLIR")
            found = target.probe([case])
            attempt = stack.enter_context(target.compiled(case))
            yield run, f"{found.backend} {found.compiler_version}"

    def _expected(self, test: InputSet) -> list[Tensor]:
        """With no run to go by, a raw file's shape must be in the signature."""
        results = []
        for name, declared in self.outputs.items():
            values, shape = test.expected[name], declared.sized(-1)
            try:
                results.append(values if values.ndim == len(shape) else values.reshape(shape))
            except ValueError as error:
                raise BadFileError(f"the expected '{name}' has no shape: {error}") from error
        return results

    def _entry_point(self, module: Any, asked: str | None) -> tuple[str, Any]:
        """Return the function's name and the function."""
        public = {}
        for operation in module.body.operations:
            if operation.operation.name not in ("func.func", "util.func"):
                continue
            attributes = operation.attributes
            if "sym_visibility" not in attributes or attributes["sym_visibility"].value == "public":
                public[attributes["sym_name"].value] = operation.operation
        if asked:
            name = asked
        elif "main" in public:
            name = "main"
        elif len(public) == 1:
            (name,) = public
        else:
            found = ", ".join(public) or "none"
            raise UnfitError(f"{self.origin} needs --function; its public functions are {found}")
        refuse_unknown("public function", [name], list(public))
        return name, public[name]

    def _signature(self, what: str, types: Sequence[Any]) -> Signature:
        found = {}
        for index, text in enumerate(map(str, types)):
            name, declared = f"{what}_{index}", TensorType.from_mlir(as_value_type(text))
            if declared is None:
                raise UnfitError(
                    f"{self.origin}: {name} is {text}, but must be a tensor of numbers"
                )
            found[name] = with_named_dimensions(declared, name)
        return found
