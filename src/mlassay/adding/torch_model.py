"""A PyTorch model, once `torch_reading.py` has made it a pure function of tensors.

It is traced once. IREE gets that program through iree-turbine, and the other stacks get it as ONNX.
Both forms read their weights from one file, and PyTorch itself gives the references.
"""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from iree.turbine import aot
from safetensors.torch import save

from mlassay.adding.model import (
    InputSet,
    Signature,
    UserModel,
    precision_of,
    random_error,
    with_sources,
)
from mlassay.adding.request import as_array
from mlassay.adding.torch_call import FlatModule
from mlassay.adding.torch_export import PYTORCH, Origin, iree_module, mlir_text, weightless_graph
from mlassay.cases.builder import CaseBuilder, input_values, seeded_samples
from mlassay.cases.case_file import RemoteFile, WeightFile
from mlassay.cases.onnx_model import MODEL_FILE
from mlassay.cases.weights import WEIGHTS_FILE
from mlassay.errors import UnfitError
from mlassay.numerics.element_types import DTYPES, Tensor, type_name
from mlassay.numerics.tensor_type import TensorType
from mlassay.references.evaluator import EvaluationError
from mlassay.references.onnx_checks import derive_checks
from mlassay.references.proof import Checks
from mlassay.references.witnesses import Witness
from mlassay.storage.download import Report

_MODULE_FILE = "model.mlir"
_SCOPE = "model"

Places = Mapping[torch.Tensor, Origin]
"""Where each parameter is stored."""


@dataclass(frozen=True)
class Checkpoint:
    """Published files that hold a module's weights, so that its case needs no copy of them."""

    files: Mapping[str, RemoteFile]
    places: Mapping[str, Origin]
    """By a parameter's name. The case stores any parameter that is not here."""


class TorchModel(UserModel):
    """`axes` are the dynamic ones, as INPUT:AXIS."""

    def __init__(
        self,
        module: FlatModule,
        examples: Mapping[str, Tensor],
        axes: Collection[str],
        origin: str,
        report: Report,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        super().__init__(origin, report)
        self._module, self.examples = module.eval(), examples
        results = self._run(module, list(examples.values()))
        if not results:
            raise UnfitError(f"{origin} returns no tensor and changes none")
        program = self._trace(axes)
        self._refuse_training_and_chance(program, results)
        self.inputs = signature_of(program, examples)
        self.outputs = {name: TensorType(None, type_name(x.dtype)) for name, x in results.items()}
        weights = dict(module.model.named_parameters())
        types = {type_name(x.dtype) for x in [*examples.values(), *results.values()]}
        self.precision = precision_of(types | {_type_name(x) for x in weights.values()})
        self.case = case = CaseBuilder(
            description=f"Made from {Path(origin).name} by {PYTORCH}.", precision=self.precision
        )
        places = self._store_weights(weights, checkpoint or Checkpoint({}, {}))
        if self._export(MODEL_FILE, partial(self._as_onnx, program, places)):
            case.keys["onnx"] = MODEL_FILE
        if self._export(_MODULE_FILE, partial(_as_mlir, program, places)):
            case.keys.update(modules=(_MODULE_FILE,), function="main", weight_files={})
            for file, _ in places.values():
                dtype = None if file in case.files else self.precision
                case.keys["weight_files"][_scope_of(file)] = WeightFile(file=file, dtype=dtype)
        elif MODEL_FILE not in case.files:
            problem = f"{origin} can be exported neither by iree-turbine nor to ONNX"
            raise UnfitError("\n".join([problem, *self.warnings]))

    def checks(self, test: InputSet, trusted: str | None) -> dict[str, Checks]:
        """Simulate rounding in the ONNX form. If none runs, check the module as a black box."""
        pytorch = self._pytorch(input_values(test.inputs))
        if MODEL_FILE in self.case.files:
            evaluator = self.case.copy(dynamic_shapes=True).evaluator(test.inputs)
            try:
                return derive_checks(
                    replace(evaluator, origin=Path(self.origin)),
                    self.precision,
                    self.report,
                    lowerable=self.precision == "f32",
                    given=[*test.witnesses, pytorch],
                    trusted=trusted,
                    samples=seeded_samples(test.inputs),
                )
            except EvaluationError as error:
                self.report(f"note: PyTorch is the only witness, since {error}")
        checks = self.black_box_checks(lambda x: [*self._run(self._module, x).values()], test)
        checks = {name: pytorch.vouching_for(check, "") for name, check in checks.items()}
        source = f"{pytorch.title} alone. The model has no ONNX form that runs."
        return {self.precision: with_sources(checks, test, source, pytorch.key)}

    def _pytorch(self, inputs: Sequence[Tensor]) -> Witness:
        """Run an f16 or bf16 model in f32, unless its code insists on the narrow type."""
        if self.precision in ("f16", "bf16"):
            narrow = (DTYPES["f16"], DTYPES["bf16"])
            widened = [x.astype(np.float32) if x.dtype in narrow else x for x in inputs]
            with suppress(UnfitError):
                results = self._run(deepcopy(self._module).float(), widened)
                return Witness("pytorch", f"{PYTORCH} in f32", results)
        return Witness("pytorch", PYTORCH, self._run(self._module, inputs))

    def _run(self, module: FlatModule, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        with running(self.origin):
            results = module.named_outputs(*map(as_tensor, inputs))
        return {name: as_array(value) for name, value in results.items()}

    def _refuse_training_and_chance(self, program: Any, results: Mapping[str, Tensor]) -> None:
        """Some models draw a number that they do not use, so a second run decides on chance."""
        random = []
        for node in program.graph.nodes:
            if not isinstance(node.target, torch._ops.OpOverload):
                continue
            names = [argument.name for argument in node.target._schema.arguments]
            given = dict(zip(names, node.args, strict=False)) | node.kwargs
            trains = given.get("training") or given.get("train")
            if trains and (given.get("running_mean") or given.get("p") or given.get("dropout")):
                raise UnfitError(
                    f"{self.origin} has {node.target} in training mode. Call eval() on the module "
                    "before it is exported, and give self.training to functional layers."
                )
            if torch.Tag.nondeterministic_seeded in node.target.tags and trains is None:
                random += [str(node.target)] if given.get("dropout_p", 1) else []
        if random:
            again = self._run(self._module, list(self.examples.values()))
            if any(again[name].tobytes() != values.tobytes() for name, values in results.items()):
                raise random_error(self.origin, random)

    def _store_weights(self, weights: Mapping[str, Any], checkpoint: Checkpoint) -> Places:
        own = {name: x for name, x in weights.items() if name not in checkpoint.places}
        if own:
            # The library refuses tensors that share memory.
            apart = {name: x.detach().contiguous().clone() for name, x in own.items()}
            self.case.files[WEIGHTS_FILE] = save(apart)
        self.case.keys["remote_files"] = checkpoint.files
        return {x: checkpoint.places.get(name, (WEIGHTS_FILE, name)) for name, x in weights.items()}

    def _trace(self, axes: Collection[str]) -> Any:
        inputs, dynamic = [], []
        for name, values in self.examples.items():
            own = [axis for axis in range(values.ndim) if f"{name}:{axis}" in axes]
            # The tracer takes a size of one for a constant.
            repeats = [1] * values.ndim
            for axis in own:
                if values.shape[axis] == 1:
                    repeats[axis] = 2
            inputs.append(as_tensor(np.tile(values, repeats)))
            dynamic.append(dict.fromkeys(own, torch.export.Dim.DYNAMIC))
        try:
            with warnings.catch_warnings(action="ignore"):
                return torch.export.export(self._module, (*inputs,), dynamic_shapes=((*dynamic,),))
        except Exception as error:  # Its many error classes share no other base.
            raise UnfitError(f"torch.export cannot trace {self.origin}: {error}") from error

    def _export(self, file: str, export: Callable[[], bytes]) -> bool:
        """One form is enough for a case. The stacks that need the other will skip it."""
        try:
            with warnings.catch_warnings(action="ignore"):
                self.case.files[file] = export()
        except Exception as error:  # As in `_trace`.
            # The ONNX exporter wraps the cause in a page of advice.
            cause = str(error.__cause__ or error).strip().partition("\n")[0] or repr(error)
            self.warnings.append(f"the case gets no {file}, since the export fails: {cause}")
        return file in self.case.files

    def _as_onnx(self, program: Any, places: Places) -> bytes:
        parameters = self._module.named_parameters(remove_duplicate=False)
        origins = {name: places[parameter] for name, parameter in parameters}
        graph = weightless_graph(program, list(self.inputs), list(self.outputs), origins)
        return bytes(graph.SerializeToString())


@contextmanager
def running(origin: str) -> Iterator[None]:
    """Run the user's code, which may raise anything."""
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    except Exception as error:
        raise UnfitError(f"PyTorch cannot run {origin}: {error!r}") from error


def varying_axes(data: Sequence[Mapping[str, Tensor]]) -> set[str]:
    """Return each INPUT:AXIS whose size differs between these sets of inputs."""
    axes = set()
    for name in data[0]:
        shapes = [inputs[name].shape for inputs in data]
        for axis, sizes in enumerate(zip(*shapes, strict=False)):
            if len(set(sizes)) > 1:
                axes.add(f"{name}:{axis}")
    return axes


def tensor_inputs(program: Any) -> list[Any]:
    own = program.graph_signature.user_inputs
    nodes = [node for node in program.graph.nodes if node.op == "placeholder" and node.name in own]
    return [node for node in nodes if isinstance(node.meta["val"], torch.Tensor)]


def signature_of(program: Any, examples: Mapping[str, Tensor]) -> Signature:
    """A dynamic dimension is named for the first place that has it, as in `x:0`."""
    symbols: dict[str, str] = {}
    found = {}
    for node, (name, example) in zip(tensor_inputs(program), examples.items(), strict=True):
        shape: list[int | str] = []
        for axis, size in enumerate(map(str, node.meta["val"].shape)):
            if size.isdigit():
                shape.append(int(size))
            else:
                shape.append(symbols.setdefault(size, f"{name}:{axis}"))
        found[name] = TensorType(tuple(shape), type_name(example.dtype))
    return found


def _as_mlir(program: Any, places: Places) -> bytes:
    for parameter, (file, name) in places.items():
        aot.ExternalTensorTrait(external_scope=_scope_of(file), external_name=name).set(parameter)
    return mlir_text(iree_module(program))


def _scope_of(file: str) -> str:
    return _SCOPE if file == WEIGHTS_FILE else file


def _type_name(tensor: torch.Tensor) -> str:
    return type_name(as_array(tensor.new_empty(0)).dtype)


def as_tensor(values: Tensor) -> torch.Tensor:
    """Copy the values. Those of a type that numpy itself lacks go by their bits."""
    values = np.array(values, order="C")
    if values.dtype.isbuiltin == 1:
        return torch.from_numpy(values)
    return torch.from_numpy(values.view(f"i{values.itemsize}")).view(
        getattr(torch, values.dtype.name)
    )
