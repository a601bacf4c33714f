"""A user's MLIR module. Its references are recorded from a run under one config."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from iree.compiler import ir

from mlassay.adding.model import (
    InputSet,
    Signature,
    UserModel,
    precision_of,
    with_named_dimensions,
    with_sources,
)
from mlassay.adding.request import refuse_unknown
from mlassay.backends.faults import StageError
from mlassay.cases.builder import CaseBuilder
from mlassay.cases.case import Argument, Invocation
from mlassay.config.configs import DEFAULT_CONFIG, find_config, load_config
from mlassay.errors import BadFileError, UnfitError
from mlassay.numerics.compare import Reference
from mlassay.numerics.element_types import DTYPES, Tensor
from mlassay.numerics.tensor_type import TensorType
from mlassay.numerics.tolerance import Tolerance
from mlassay.options import full_path
from mlassay.pipeline.options import RunOptions
from mlassay.pipeline.target import Target
from mlassay.pipeline.workspace import Workspace
from mlassay.references.tolerances import Checks
from mlassay.storage.cache import Cache
from mlassay.storage.download import Report

_FLOAT_TYPE = re.compile(r"(?<=[x<, ])(?:bf16|f16|f32|f64)\b")


class MlirFile(UserModel):
    """It cannot be rewritten to simulate rounding, so it is checked as a black box."""

    def __init__(
        self, source: str, function: str | None, config: str | None, cache: Cache, report: Report
    ) -> None:
        self._path = path = full_path(source)
        super().__init__(str(path), report)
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
            self.inputs = self._signature("input", signature.inputs)
            self.outputs = self._signature("output", signature.results)
            text = module.operation.get_asm(large_elements_limit=0, large_resource_limit=0)
        if not self.outputs:
            raise UnfitError(f"{path}: '{function}' returns nothing that could be checked")
        self.precision = precision_of(set(_FLOAT_TYPE.findall(text)))
        self.case = CaseBuilder(
            {path.name: path},
            description=f"Made from {path.name}.",
            precision=self.precision,
            modules=(path.name,),
            function=function,
        )

    def checks(self, test: InputSet, trusted: str | None) -> dict[str, Checks]:
        try:
            checks, stack = self._recorded_checks(test)
        except StageError as error:
            failure = error.failure
            problem = f"{failure.stage} failed under {self._config.name}: {failure.cause}"
            if len(test.expected) < len(self.outputs):
                raise UnfitError(
                    f"{self.origin} has no reference, since {problem}\n{failure.details}\n"
                    "Give another --reference-config, or every output with --expected."
                ) from error
            self.report(f"note: {problem}; the tolerances allow for the last rounding only")
            checks, stack = self.black_box_checks(lambda _: self._expected(test), test), ""
        source = (
            f"{stack} alone, under {self._config.name}. The same compiler is under test, so this "
            "finds changes and differences between targets, and not an error that they share. "
            "It runs unchecked unless the expected outputs are given."
        )
        return {self.precision: with_sources(checks, test, source, self._config.settings.backend)}

    def _recorded_checks(self, test: InputSet) -> tuple[Checks, str]:
        """Compile and run the module. Return its checks, and the name of the stack."""
        draft = self.case.copy()
        draft.set_inputs(test.inputs)
        case = draft.case(self._path.parent)
        workspace = Workspace(RunOptions(cache_dir=self._cache.folder))
        target = Target(self._config, workspace)
        if not target.backend.accepts(case):
            raise UnfitError(f"the reference config {self._config.name} does not read MLIR")
        # These only tell the back end which results to fetch.
        wanted = tuple(
            Reference(name, (), DTYPES[declared.dtype], np.empty(0), Tolerance())
            for name, declared in self.outputs.items()
        )

        def run(values: Sequence[Tensor]) -> list[Tensor]:
            arguments = tuple(map(Argument, self.inputs, values))
            results = attempt.run(Invocation(case.document.function, arguments, wanted))
            return [np.array(result) for result in results]

        try:
            stack = target.probe([case])
            with target.compiled(case) as attempt:
                checks = self.black_box_checks(run, test)
        finally:
            workspace.close(keep=False)
        return checks, f"{stack.backend} {stack.compiler_version}"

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
        """Return the function's name and its type."""
        public = {}
        for operation in module.body.operations:
            if operation.operation.name not in ("func.func", "util.func"):
                continue
            attributes = operation.attributes
            if "sym_visibility" not in attributes or attributes["sym_visibility"].value == "public":
                public[attributes["sym_name"].value] = attributes["function_type"].value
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
            name, declared = f"{what}_{index}", TensorType.from_mlir(text)
            if declared is None:
                raise UnfitError(
                    f"{self.origin}: {name} is {text}, but must be a tensor of numbers"
                )
            found[name] = with_named_dimensions(declared, name)
        return found
