"""From a module and its arguments, or from a .pt2 file, to a `TorchModel` and its tests' inputs."""

import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

from mlassay.adding.model import dynamic_axes
from mlassay.adding.request import RAW_SUFFIXES, AddRequest, Given, as_array, as_given, read_given
from mlassay.adding.torch_call import (
    CallArguments,
    FlatCall,
    call,
    copied,
    parameter_names,
    tensors_in,
)
from mlassay.adding.torch_export import PYTORCH
from mlassay.adding.torch_model import (
    Checkpoint,
    TorchModel,
    as_tensor,
    running,
    signature_of,
    tensor_inputs,
    varying_axes,
)
from mlassay.errors import BadFileError, UnfitError
from mlassay.numerics.compare import masks_in
from mlassay.numerics.element_types import Tensor
from mlassay.numerics.tensor_type import TensorType
from mlassay.options import full_path
from mlassay.references.noise import rounding_step
from mlassay.storage.download import Report

_FILE_SUFFIXES = (".npy", ".npz", ".pb", *RAW_SUFFIXES)
_SAME_RESULT = 1e-4
"""Of an output's largest value. Two forms of one call may take different kernels."""

Start = tuple[nn.Module, CallArguments]
"""The module and the arguments as they are when a call begins."""


def read_module(
    source: Any,
    request: AddRequest,
    report: Report,
    name: str = "",
    checkpoint: Checkpoint | None = None,
) -> tuple[TorchModel, AddRequest]:
    """Also return the request as it applies to the traced model."""
    if not isinstance(source, nn.Module):
        raise TypeError(f"a model is a path or a torch.nn.Module, not {type(source).__name__}")
    name = name or type(source).__name__
    if hasattr(source, "main_input_name") and not any(one.inputs for one in request.data):
        from mlassay.adding.transformers_inputs import with_examples

        request = with_examples(source, request, name)
    calls = [_arguments(source, one.inputs) for one in request.data]
    if not calls[0] or any(one.keys() != calls[0].keys() for one in calls):
        raise UnfitError(f"{name} needs example inputs, and the same ones in each data set")
    positional = _positional_count(source, list(calls[0]))
    with running(name):
        module, calls = copied((source, calls))
        _prepare(module)
        starts = _starts(module, calls, positional, request.is_sequence)
        flat = FlatCall(*max(starts, key=_size), positional)
    # The state after the last call may be all that shows along which axis a cache grows.
    ends = [(module, calls[-1])] if request.is_sequence else []
    data = _with_missing_state([flat.inputs_of(*one) for one in starts + ends])[: len(starts)]
    _refuse_other_programs(flat, starts, data, name)
    axes = set(request.sizes) | varying_axes(data)
    examples = max(data, key=lambda inputs: sum(values.size for values in inputs.values()))
    model = TorchModel(flat, examples, axes, name, report, checkpoint)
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
    module, (positional, keywords) = program.module(), program.example_inputs
    names = [*parameter_names(module), *(f"input_{n}" for n in range(len(positional)))]
    _prepare(module)
    arguments = _apart(dict(zip(names, positional, strict=False)) | keywords)
    with running(str(path)):
        flat = FlatCall(module, arguments, len(positional))
    (examples,) = _with_missing_state([flat.inputs_of(module, arguments)])
    own = dict(list(examples.items())[: len(tensor_inputs(program))])  # State comes after these.
    return TorchModel(flat, examples, dynamic_axes(signature_of(program, own)), str(path), report)


def _prepare(module: nn.Module) -> None:
    # Attention takes another kernel if it needs gradients, and the exporters disagree on that.
    module.cpu().requires_grad_(False)
    with suppress(NotImplementedError):  # A loaded program keeps the mode that it was saved in.
        module.eval()
    if hasattr(module, "set_experts_implementation"):
        # By default transformers takes an operator that no exporter has.
        module.set_experts_implementation("batched_mm")  # type: ignore[operator,unused-ignore]


def _arguments(module: nn.Module, given: Given) -> CallArguments:
    """Arguments go by the names of `forward`'s parameters, or else as `input_N`."""
    names = parameter_names(module)
    names += [f"input_{index}" for index in range(len(names), len(given))]
    names += [key for key in given if isinstance(key, str) and key not in names]
    files, found = {}, {}
    for key, value in given.items():
        is_path = isinstance(value, os.PathLike | str)
        if not is_path or (isinstance(value, str) and not value.endswith(_FILE_SUFFIXES)):
            found[names[key] if isinstance(key, int) else key] = value
        elif Path(value).suffix in RAW_SUFFIXES:
            raise UnfitError(f"{value} is a raw buffer, and a module does not declare its types")
        else:
            files[key] = value
    found |= read_given(files, dict.fromkeys(names, TensorType(None, "f32")), "input")
    for name, value in found.items():
        # Mapping rebuilds a container, and later calls would no longer share it.
        if any(isinstance(leaf, np.ndarray | np.generic) for leaf in pytree.tree_leaves(value)):
            found[name] = pytree.tree_map_only((np.ndarray, np.generic), as_tensor, value)
    return {name: found[name] for name in names if name in found}


def _positional_count(module: nn.Module, names: list[str]) -> int:
    """Arguments go by position up to the first that is left out, and then by keyword."""
    declared, count = parameter_names(module), 0
    while count < len(names) and names[count] in (f"input_{count}", *declared[count : count + 1]):
        count += 1
    return count


def _starts(
    module: nn.Module, calls: Sequence[CallArguments], positional: int, is_sequence: bool
) -> list[Start]:
    """In a sequence, each call finds the module and its arguments as the last one left them."""
    if not is_sequence:
        return [(module, _apart(arguments)) for arguments in calls]
    starts = []
    for arguments in calls:
        starts.append((copied(module, share_parameters=True), _apart(arguments)))
        call(module, arguments, positional)
    return starts


def _apart(arguments: CallArguments) -> CallArguments:
    """Copy the arguments. One example may be given for several inputs, which are still several."""
    return pytree.tree_map(copied, dict(arguments))  # type: ignore[no-any-return,unused-ignore]


def _size(start: Start) -> tuple[int, int]:
    tensors = tensors_in(start).values()
    return len(tensors), sum(tensor.numel() for tensor in tensors)


def _with_missing_state(calls: Sequence[Mapping[str, Any]]) -> list[dict[str, Tensor]]:
    """A cache has no tensors until it is used. It begins as zeros, empty where it grows."""
    data = [{name: as_array(x) for name, x in one.items() if x is not None} for one in calls]
    for name in calls[0]:
        present = [inputs[name] for inputs in data if name in inputs]
        axes = zip(*(values.shape for values in present), strict=False)
        shape = [sizes[0] if len(set(sizes)) == 1 else 0 for sizes in axes]
        for inputs in data:
            inputs.setdefault(name, np.zeros(shape, present[0].dtype))
    return [{name: inputs[name] for name in calls[0]} for inputs in data]


def _refuse_other_programs(
    flat: FlatCall, starts: Sequence[Start], data: Sequence[Mapping[str, Tensor]], origin: str
) -> None:
    """What is not a tensor is a constant of the one program, so it must suit all the calls."""
    if len(starts) == 1:
        return
    for number, (start, inputs) in enumerate(zip(starts, data, strict=True)):
        with running(origin), torch.random.fork_rng(devices=[]):
            wanted = flat.outputs_of(*start)
        with running(origin):
            found = flat.named_outputs(*map(as_tensor, inputs.values()))
        for name, values in found.items():
            if not _are_alike(values, wanted[name]):
                raise UnfitError(
                    f"one program cannot make all these calls of {origin}: '{name}' would be wrong "
                    f"in call {number}. They differ in more than tensors, as in a flag or a "
                    "counter. Make that a tensor, or add each call as a case of its own."
                )


def _are_alike(one: torch.Tensor, other: torch.Tensor | None) -> bool:
    if other is None or one.shape != other.shape:
        return False
    got, wanted = (as_array(tensor).astype(np.complex128) for tensor in (one, other))
    largest = np.abs(wanted[~masks_in(wanted.real)]).max(initial=0)
    step = max(_SAME_RESULT, 4 * rounding_step(as_array(one).dtype))
    return np.allclose(got, wanted, rtol=0, atol=step * largest, equal_nan=True)
