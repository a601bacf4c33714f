"""Any call of a PyTorch module as a pure function: tensors in, tensors out.

Arguments, results and the module itself are trees of containers and objects, such as a dataclass
or a cache. A tensor is known by its path in such a tree, and all else is a constant.

A tensor that the call changes is state. It is an input of the function, and its new value is an
output, so every stack checks it as it checks any result.
"""

import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from types import ModuleType
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from mlassay.adding.model import AFTER

TreePath = tuple[Any, ...]
CallArguments = Mapping[str, Any]
"""By the name of `forward`'s parameter, or else as `input_N`."""
Tree = TypeVar("Tree")

_MODULE, _ARGUMENTS, _RESULTS = "module", "arguments", "results"
_NUMBERS = (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat)
_REGISTRIES = ("_modules", "_parameters", "_buffers")


class FlatModule(nn.Module):
    """A module with tensors in and tensors out, as compilers take it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.named_outputs(*inputs).values())

    def named_outputs(self, *inputs: Tensor) -> dict[str, Tensor]:
        raise NotImplementedError

    def train(self, mode: bool = True) -> Self:
        self.training = mode  # A loaded program refuses to change its mode.
        return self


class FlatCall(FlatModule):
    """One call of a module. Making it tries that call on copies, to see what it changes.

    The first `positional` arguments go by position, and the others by keyword.
    """

    def __init__(self, model: nn.Module, arguments: CallArguments, positional: int) -> None:
        super().__init__(model)
        self._arguments, self._positional = arguments, positional
        start = {_MODULE: model, _ARGUMENTS: arguments}
        trial = copied(start)
        before = tensors_in(trial)
        versions = {path: tensor._version for path, tensor in before.items()}
        with torch.no_grad():
            after = tensors_in(self._call(trial))
        written = []
        for path, original in tensors_in(start).items():
            now = after.get(path, before[path])
            # Some kernels, and a write through `.data`, leave the version as it is.
            is_same = now is before[path] and now._version == versions[path]
            if not (is_same and have_equal_bits(now, original)):
                written.append(path)
        self._inputs = _input_names(tensors_in(start), written)
        self._written = {self._inputs[path] for path in written}
        self._outputs = _output_names(after, before, written, self._inputs.values())

    def inputs_of(self, model: nn.Module, arguments: CallArguments) -> dict[str, Tensor | None]:
        """Return the function's inputs for a call like this one; None for any that it lacks."""
        tensors = tensors_in({_MODULE: model, _ARGUMENTS: arguments})
        return {name: tensors.get(path) for path, name in self._inputs.items()}

    def outputs_of(self, model: nn.Module, arguments: CallArguments) -> dict[str, Tensor | None]:
        """Make such a call on copies of the objects themselves."""
        with torch.no_grad():
            after = tensors_in(self._call(copied({_MODULE: model, _ARGUMENTS: arguments})))
        return {name: after.get(path) for path, name in self._outputs.items()}

    def named_outputs(self, *inputs: Tensor) -> dict[str, Tensor]:
        given = dict(zip(dict.fromkeys(self._inputs.values()), inputs, strict=True))
        given |= {name: tensor.clone() for name, tensor in given.items() if name in self._written}
        model: Any = self._modules["model"]  # While tracing, `self.model` may be a proxy.
        tensors = tensors_in({_MODULE: model, _ARGUMENTS: self._arguments})
        stand_ins = {id(tensor): tensor for tensor in tensors.values()}
        stand_ins |= {id(tensors[path]): given[name] for path, name in self._inputs.items()}
        taken = {id(tensor) for tensor in stand_ins.values()}
        with _scratch_attributes(model, stand_ins):
            start = {_MODULE: self.model, _ARGUMENTS: deepcopy(self._arguments, stand_ins)}
            after = tensors_in(self._call(start) | {_MODULE: model})
        outputs = {}
        for path, name in self._outputs.items():
            # In ONNX a value has one name, so it cannot be two of the inputs and outputs.
            outputs[name] = after[path].clone() if id(after[path]) in taken else after[path]
            taken.add(id(after[path]))
        return outputs

    def _call(self, start: Mapping[str, Any]) -> dict[str, Any]:
        results = call(start[_MODULE], start[_ARGUMENTS], self._positional)
        return {_RESULTS: pytree.tree_map_only(_NUMBERS, _number_as_tensor, results), **start}


@contextmanager
def _scratch_attributes(module: nn.Module, stand_ins: dict[int, Any]) -> Iterator[None]:
    """Let a call change copies of the module's attributes. `stand_ins` replace objects by `id`.

    The module itself cannot be copied, since the tracer must know each part that is called.
    """
    attributes = {part: vars(part) for part in module.modules()}
    stand_ins |= {id(part): part for part in attributes}
    try:
        for part, own in attributes.items():
            object.__setattr__(part, "__dict__", deepcopy(own, stand_ins))
        yield
    finally:
        for part, own in attributes.items():
            object.__setattr__(part, "__dict__", own)


def call(module: nn.Module, arguments: CallArguments, positional: int) -> Any:
    keywords = dict(list(arguments.items())[positional:])
    return module(*list(arguments.values())[:positional], **keywords)


def parameter_names(module: nn.Module) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    return [one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD]


def tensors_in(tree: Any) -> dict[TreePath, Tensor]:
    return dict(_tensors(tree, (), ()))


def copied(tree: Tree, *, share_parameters: bool = False) -> Tree:
    """Copy the tree to the CPU. `deepcopy` alone refuses a tensor that has a gradient's history."""
    copies: dict[int, Any] = {}
    for tensor in tensors_in(tree).values():
        if not isinstance(tensor, nn.Parameter):
            copies[id(tensor)] = tensor.detach().to("cpu", copy=True)
        elif share_parameters:
            copies[id(tensor)] = tensor
    return deepcopy(tree, copies)


def have_equal_bits(one: Tensor, other: Tensor) -> bool:
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    one, other = (tensor.detach().flatten().contiguous() for tensor in (one, other))
    return not one.numel() or torch.equal(one.view(torch.uint8), other.view(torch.uint8))


def _tensors(tree: Any, path: TreePath, above: Sequence[int]) -> Iterator[tuple[TreePath, Tensor]]:
    if isinstance(tree, Tensor):
        yield path, tree
    elif id(tree) not in above:
        for key, branch in _branches(tree):
            yield from _tensors(branch, (*path, key), (*above, id(tree)))


def _branches(tree: Any) -> list[tuple[Any, Any]]:
    if isinstance(tree, Mapping):
        return list(tree.items())
    if isinstance(tree, list | tuple):
        return list(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
    if isinstance(tree, nn.Module):
        held = [item for name in _REGISTRIES for item in vars(tree)[name].items()]
        # A traced module's graph and notes hold tensors that have no values.
        is_traced = isinstance(tree, torch.fx.GraphModule)
        for name, value in vars(tree).items():
            if isinstance(value, Tensor) or not (is_traced or name in _REGISTRIES):
                held.append((name, value))
        return held
    if callable(tree) or isinstance(tree, ModuleType):
        return []
    names = [*getattr(tree, "__dict__", ()), *getattr(tree, "__slots__", ())]
    return [(name, getattr(tree, name, None)) for name in names]


def _number_as_tensor(number: Any) -> Tensor:
    """A number that the module returns may depend on its inputs."""
    dtype = torch.float32
    if isinstance(number, bool | torch.SymBool):
        dtype = torch.bool
    elif isinstance(number, int | torch.SymInt):
        dtype = torch.int64
    value: Any = number  # The stubs lack the symbolic numbers.
    return torch.scalar_tensor(value, dtype=dtype)


def _dotted(path: TreePath) -> str:
    return ".".join(map(str, path[1:]))


def _input_names(
    tensors: Mapping[TreePath, Tensor], written: Collection[TreePath]
) -> dict[TreePath, str]:
    """The arguments' tensors, and then the module's state. Paths to one tensor share its name."""
    names: dict[int, str] = {}
    for path in [*(path for path in tensors if path[0] == _ARGUMENTS), *written]:
        name = _dotted(path)
        names.setdefault(id(tensors[path]), f"self.{name}" if name in names.values() else name)
    return {
        path: name
        for key, name in names.items()
        for path, tensor in tensors.items()
        if id(tensor) == key
    }


def _output_names(
    after: Mapping[TreePath, Tensor],
    before: Collection[TreePath],
    written: Collection[TreePath],
    inputs: Collection[str],
) -> dict[TreePath, str]:
    """Results go by their keys, or else by position. State that is also returned counts once."""
    state = [p for p in after if p[0] != _RESULTS and (p in written or p not in before)]
    names: dict[TreePath, str] = {}
    for path in after:
        if path[0] == _RESULTS:
            is_keyed = any(isinstance(key, str) for key in path[1:])
            names[path] = _dotted(path) if is_keyed else f"output_{len(names)}"
    seen = {id(after[path]) for path in names}
    for path in state:
        if id(after[path]) not in seen:
            names[path] = _dotted(path)
        seen.add(id(after[path]))
    taken = set(inputs)
    for path in names:
        while names[path] in taken:
            names[path] += AFTER
        taken.add(names[path])
    return names
