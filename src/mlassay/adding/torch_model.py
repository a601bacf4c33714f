"""A user's PyTorch model: a module, or a program saved as .pt2.

It is traced once. IREE gets that program through iree-turbine, and the other stacks get it as ONNX.
Both forms read their weights from one file, and PyTorch itself gives the references.
"""

import inspect
import os
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from iree.turbine import aot
from safetensors.numpy import save
from torch import nn
from torch.utils import _pytree as pytree

from mlassay.adding.model import (
    InputSet,
    Signature,
    UserModel,
    dynamic_axes,
    precision_of,
    with_sources,
)
from mlassay.adding.request import (
    RAW_SUFFIXES,
    AddRequest,
    UserData,
    as_array,
    as_given,
    read_given,
)
from mlassay.adding.torch_export import PYTORCH, mlir_text, weightless_graph, with_iree_operators
from mlassay.cases.builder import CaseBuilder, input_values, seeded_samples
from mlassay.cases.case_file import RemoteFile, WeightFile
from mlassay.cases.onnx_model import MODEL_FILE
from mlassay.cases.weights import WEIGHTS_FILE
from mlassay.errors import BadFileError, UnfitError
from mlassay.numerics.element_types import DTYPES, Tensor, type_name
from mlassay.numerics.tensor_type import TensorType
from mlassay.options import full_path
from mlassay.references.evaluator import EvaluationError
from mlassay.references.onnx_checks import derive_checks
from mlassay.references.tolerances import Checks
from mlassay.references.witnesses import Witness
from mlassay.storage.download import Report

_MODULE_FILE = "model.mlir"
_SCOPE = "model"

Arrange = Callable[[Sequence[torch.Tensor]], tuple[Sequence[Any], Mapping[str, Any]]]
"""Turns the flat inputs into the positional and keyword arguments of a module."""


class FlatModule(nn.Module):
    """A module with tensors in and tensors out, as compilers take it."""

    def __init__(self, model: nn.Module, arrange: Arrange) -> None:
        super().__init__()
        self.model, self._arrange = model, arrange

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.named_outputs(*inputs).values())

    def named_outputs(self, *inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        """An output goes by its key if the module returns a mapping, and else by its position."""
        arguments, keywords = self._arrange(inputs)
        results = self.model(*arguments, **keywords)
        found: dict[str, torch.Tensor] = {}
        for path, value in pytree.tree_flatten_with_path(results)[0]:
            if value is not None:
                key = getattr(path[0], "key", None) if len(path) == 1 else None
                found[str(key or f"output_{len(found)}")] = value
        return found

    def train(self, mode: bool = True) -> Self:
        self.training = mode  # A loaded program refuses to change its mode.
        return self


class TorchModel(UserModel):
    """`axes` are the dynamic ones, as INPUT:AXIS.

    With a `checkpoint`, the case names that file in place of a copy of the weights, so the module's
    parameters must have the checkpoint's names.
    """

    def __init__(
        self,
        module: FlatModule,
        examples: Mapping[str, Tensor],
        axes: Collection[str],
        origin: str,
        report: Report,
        checkpoint: RemoteFile | None = None,
    ) -> None:
        super().__init__(origin, report)
        self._module, self.examples = module.eval(), examples
        results = self._run(module, list(examples.values()))
        program = self._trace(axes)
        self.inputs = _signature(program, examples)
        self.outputs = {name: TensorType(None, type_name(x.dtype)) for name, x in results.items()}
        weights = {name.removeprefix("model."): p for name, p in module.named_parameters()}
        arrays = {name: as_array(parameter) for name, parameter in weights.items()}
        tensors = [*arrays.values(), *examples.values(), *results.values()]
        self.precision = precision_of({type_name(tensor.dtype) for tensor in tensors})
        self.case = case = CaseBuilder(
            description=f"Made from {Path(origin).name} by {PYTORCH}.", precision=self.precision
        )
        if checkpoint:
            case.keys["remote_files"] = {WEIGHTS_FILE: checkpoint}
        elif arrays:
            case.files[WEIGHTS_FILE] = save(arrays)
        if self._export(MODEL_FILE, partial(self._as_onnx, program, weights)):
            case.keys["onnx"] = MODEL_FILE
        if self._export(_MODULE_FILE, partial(_as_mlir, program, weights)):
            case.keys.update(modules=(_MODULE_FILE,), function="main")
            if arrays:
                dtype = self.precision if checkpoint else None
                case.keys["weight_files"] = {_SCOPE: WeightFile(file=WEIGHTS_FILE, dtype=dtype)}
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
        try:
            with torch.no_grad():
                results = module.named_outputs(*map(_as_tensor, inputs))
        except Exception as error:  # It is the user's code.
            raise UnfitError(f"PyTorch cannot run {self.origin}: {error!r}") from error
        for name, value in results.items():
            if not isinstance(value, torch.Tensor):
                raise UnfitError(f"{self.origin} returns a {type(value).__name__} as '{name}'")
        return {name: as_array(value) for name, value in results.items()}

    def _trace(self, axes: Collection[str]) -> Any:
        inputs, dynamic = [], []
        for name, values in self.examples.items():
            own = [axis for axis in range(values.ndim) if f"{name}:{axis}" in axes]
            # The tracer takes a size of one for a constant.
            repeats = [1] * values.ndim
            for axis in own:
                if values.shape[axis] == 1:
                    repeats[axis] = 2
            inputs.append(_as_tensor(np.tile(values, repeats)))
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
            self.warnings.append(f"the case gets no {file}, since the export fails: {error}")
        return file in self.case.files

    def _as_onnx(self, program: Any, weights: Mapping[str, nn.Parameter]) -> bytes:
        keys = {id(parameter): name for name, parameter in weights.items()}
        origins = {
            name: (WEIGHTS_FILE, keys[id(parameter)])
            for name, parameter in self._module.named_parameters(remove_duplicate=False)
        }
        graph = weightless_graph(program, list(self.inputs), list(self.outputs), origins)
        return bytes(graph.SerializeToString())


def read_module(source: Any, request: AddRequest, report: Report) -> tuple[TorchModel, AddRequest]:
    """Also return the request as it applies to the traced model."""
    if not isinstance(source, nn.Module):
        raise TypeError(f"a model is a path or a torch.nn.Module, not {type(source).__name__}")
    name, module = type(source).__name__, deepcopy(source).cpu().eval()
    data = [_named_inputs(module, one) for one in request.data]
    if not data[0] or any(one.keys() != data[0].keys() for one in data):
        raise UnfitError(f"{name} needs example inputs, and the same ones in each data set")
    axes = set(request.sizes) | varying_axes(data)
    examples = max(data, key=lambda inputs: sum(values.size for values in inputs.values()))
    flat = FlatModule(module, _arranger(module, list(examples)))
    model = TorchModel(flat, examples, axes, name, report)
    if len(data) == 1:  # They are the model's examples now, which `dims` may resize.
        data = [{}]
    given = [
        replace(one, inputs=as_given(own)) for one, own in zip(request.data, data, strict=True)
    ]
    return model, replace(request, data=given)


def read_program(source: str, report: Report) -> TorchModel:
    path = full_path(source)
    if not path.is_file():
        raise BadFileError(f"{path} is missing, or is not a file")
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.export.load(path)
    except Exception as error:  # Its many error classes share no other base.
        raise BadFileError(f"{path} is not a program that {PYTORCH} reads: {error}") from error
    if program.example_inputs is None:
        raise BadFileError(f"{path} was saved without its example inputs")
    leaves, layout = pytree.tree_flatten(program.example_inputs)
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    names = [node.name for node in _tensor_inputs(program)]
    examples = {name: as_array(leaves[place]) for name, place in zip(names, places, strict=True)}
    axes = dynamic_axes(_signature(program, examples))

    def arrange(inputs: Sequence[torch.Tensor]) -> Any:
        arguments = list(leaves)  # What is not a tensor stays as in the example.
        for place, tensor in zip(places, inputs, strict=True):
            arguments[place] = tensor
        return pytree.tree_unflatten(arguments, layout)

    return TorchModel(FlatModule(program.module(), arrange), examples, axes, str(path), report)


def _parameter_names(module: nn.Module) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    return [one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD]


def _named_inputs(module: nn.Module, data: UserData) -> dict[str, Tensor]:
    """Inputs go by the names of `forward`'s parameters, or else as `input_N`."""
    for source in data.inputs.values():
        if isinstance(source, str | os.PathLike) and Path(source).suffix in RAW_SUFFIXES:
            raise UnfitError(f"{source} is a raw buffer, and a module does not declare its types")
    names = _parameter_names(module)
    names += [f"input_{index}" for index in range(len(names), len(data.inputs))]
    names += [key for key in data.inputs if isinstance(key, str) and key not in names]
    found = read_given(data.inputs, dict.fromkeys(names, TensorType(None, "f32")), "input")
    return {name: found[name] for name in names if name in found}


def _arranger(module: nn.Module, names: list[str]) -> Arrange:
    declared = _parameter_names(module)
    count = 0  # Inputs go by position up to the first that is left out, and then by keyword.
    while count < len(names) and names[count] in (f"input_{count}", *declared[count : count + 1]):
        count += 1
    return lambda inputs: (inputs[:count], dict(zip(names[count:], inputs[count:], strict=True)))


def varying_axes(data: Sequence[Mapping[str, Tensor]]) -> set[str]:
    """Return each INPUT:AXIS whose size differs between these sets of inputs."""
    axes = set()
    for name in data[0]:
        shapes = [inputs[name].shape for inputs in data]
        for axis, sizes in enumerate(zip(*shapes, strict=False)):
            if len(set(sizes)) > 1:
                axes.add(f"{name}:{axis}")
    return axes


def _tensor_inputs(program: Any) -> list[Any]:
    own = program.graph_signature.user_inputs
    nodes = [node for node in program.graph.nodes if node.op == "placeholder" and node.name in own]
    return [node for node in nodes if isinstance(node.meta["val"], torch.Tensor)]


def _signature(program: Any, examples: Mapping[str, Tensor]) -> Signature:
    """A dynamic dimension is named for the first place that has it, as in `x:0`."""
    symbols: dict[str, str] = {}
    found = {}
    for node, (name, example) in zip(_tensor_inputs(program), examples.items(), strict=True):
        shape: list[int | str] = []
        for axis, size in enumerate(map(str, node.meta["val"].shape)):
            if size.isdigit():
                shape.append(int(size))
            else:
                shape.append(symbols.setdefault(size, f"{name}:{axis}"))
        found[name] = TensorType(tuple(shape), type_name(example.dtype))
    return found


def _as_mlir(program: Any, weights: Mapping[str, nn.Parameter]) -> bytes:
    for name, parameter in weights.items():
        aot.ExternalTensorTrait(external_scope=_SCOPE, external_name=name).set(parameter)
    return mlir_text(aot.export(with_iree_operators(program)))


def _as_tensor(values: Tensor) -> torch.Tensor:
    """Copy the values, since a module may write to its input."""
    if values.dtype == DTYPES["bf16"]:
        return torch.from_numpy(values.astype(np.float32)).bfloat16()
    return torch.from_numpy(np.array(values, order="C"))
