"""In the worker: making a PyTorch module of what `translation` listed, and passing it tensors."""

import ctypes
import json
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # Defines the operators of quantized_decomposed.
from torch import Tensor, fx

from mlassay.backends.pytorch.fusing import fuse
from mlassay.backends.workers.serving import CaseError, Json

# By MLIR's name: the type, its number in c10::ScalarType, and its name in a safetensors file.
_TYPES = {
    "ui8": (torch.uint8, 0, "U8"),
    "i8": (torch.int8, 1, "I8"),
    "i16": (torch.int16, 2, "I16"),
    "i32": (torch.int32, 3, "I32"),
    "i64": (torch.int64, 4, "I64"),
    "f16": (torch.float16, 5, "F16"),
    "f32": (torch.float32, 6, "F32"),
    "f64": (torch.float64, 7, "F64"),
    "i1": (torch.bool, 11, "BOOL"),
    "bf16": (torch.bfloat16, 15, "BF16"),
    "f8E5M2": (torch.float8_e5m2, 23, "F8_E5M2"),
    "f8E4M3FN": (torch.float8_e4m3fn, 24, "F8_E4M3"),
    "f8E5M2FNUZ": (torch.float8_e5m2fnuz, 25, ""),
    "f8E4M3FNUZ": (torch.float8_e4m3fnuz, 26, ""),
}
_TYPE_NAMES = {dtype: name for name, (dtype, _, _) in _TYPES.items()}
_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last)
# MLIR passes these as numbers.
_ENUMS: dict[str, dict[int, Any]] = {
    "ScalarType": {number: dtype for dtype, number, _ in _TYPES.values()},
    "Layout": {0: torch.strided},
    "MemoryFormat": dict(enumerate((*_FORMATS, torch.channels_last_3d))),
}
_STAND_INS: dict[str, Callable[..., Any]] = {
    # A view needs the strides that the exporting device gave, and this one may give others.
    "aten.view": torch.reshape,
    "aten._unsafe_view": torch.reshape,
    # torch.compile traces arithmetic on sizes only as Python's.
    "aten.size.int": Tensor.size,
    "aten.add.int": operator.add,
    "aten.sub.int": operator.sub,
    "aten.mul.int": operator.mul,
    "aten.floordiv.int": operator.floordiv,
}
_TOUCH_FILES = ("from_file", "save")
_HEADER_LENGTH_BYTES = 8


def build_module(function: Json, weight: Callable[[Json], Tensor], device: str) -> fx.GraphModule:
    """`weight` gives a parameter's values. The module returns a list of tensors."""
    graph, root = fx.Graph(), torch.nn.Module()
    values: list[Any] = [graph.placeholder(f"x{n}") for n in range(len(function["inputs"]))]
    for node in function["nodes"]:
        operands = [values[number] for number in node["operands"]]
        if node["op"] in ("tensor", "parameter"):
            tensor = weight(node) if node["op"] == "parameter" else _literal(node)
            root.register_buffer(name := f"tensor{len(values)}", tensor.to(device))
            values.append(graph.get_attr(name))
        elif node["op"] == "constant":
            values.append(node["value"])
        elif node["op"] == "device":
            values.append(torch.device(device))
        elif node["op"] == "list":
            values.append(operands)
        elif node["op"] == "item":
            values.append(graph.call_function(operator.getitem, (*operands, node["index"])))
        else:
            values.append(_call(graph, node["op"], operands, device))
    for value, declared in zip(values, function["inputs"] + function["nodes"], strict=True):
        if isinstance(value, fx.Node):
            value.meta.update(shape=declared.get("shape", [None]), type=declared.get("type"))
    # A result is laid out as declared, as other stacks' are, and is not just a view of another.
    graph.output([graph.call_method("contiguous", (values[n],)) for n in function["outputs"]])
    fuse(graph)
    return fx.GraphModule(root, graph)


def _call(graph: fx.Graph, name: str, operands: list[Any], device: str) -> fx.Node:
    if name in _STAND_INS:
        return graph.call_function(_STAND_INS[name], tuple(operands))
    target = _find_operator(name)
    arguments, keywords = [], {}
    # MLIR gives every argument by position. A newer PyTorch may have more, with defaults.
    for declared, value in zip(target._schema.arguments, operands, strict=False):
        kind = str(declared.real_type).removeprefix("Optional[").removesuffix("]")
        if kind == "Device":
            value = torch.device(device)
        elif kind in _ENUMS and value is not None:
            value = _ENUMS[kind][value]
        if declared.kwarg_only:
            keywords[declared.name] = value
        else:
            arguments.append(value)
    return graph.call_function(target, tuple(arguments), keywords)


def _find_operator(name: str) -> Any:
    namespace, base, overload, *_ = [*name.split("."), "default"]
    if base in _TOUCH_FILES:
        raise CaseError(f"the model calls {name}, and a case may not read or write files")
    found = getattr(getattr(getattr(torch.ops, namespace), base, None), overload, None)
    if not isinstance(found, torch._ops.OpOverload):
        raise CaseError(f"the model calls {name}, which PyTorch {torch.__version__} does not have")
    return found


class ParameterSource:
    """By scope, a safetensors `file`, or under `splats` one value for each name."""

    def __init__(self, scopes: Json) -> None:
        self._scopes, self._headers = scopes, dict[str, tuple[Json, int]]()

    def __call__(self, node: Json) -> Tensor:
        name, source = node["name"], self._scopes.get(node["scope"], {"splats": {}})
        if name in source.get("splats", ()):
            return filled(node, source["splats"][name])
        header, start = self._header(source["file"]) if "file" in source else ({}, 0)
        entry = header.get(name, {})
        if [entry.get("shape"), entry.get("dtype")] != [node["shape"], _TYPES[node["type"]][2]]:
            raise CaseError(f"the weights lack '{name}' as {node['type']} {node['shape']}")
        return read_tensor(node | source, start + entry["data_offsets"][0])

    def _header(self, path: str) -> tuple[Json, int]:
        if path not in self._headers:
            with Path(path).open("rb") as file:
                length = int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")
                self._headers[path] = json.loads(file.read(length)), file.tell()
        return self._headers[path]


def filled(declared: Json, value: float) -> Tensor:
    """A dynamic size becomes 2, since PyTorch treats 1 as a special case."""
    shape = [2 if size is None else size for size in declared["shape"]]
    return torch.full(shape, value, dtype=_dtype(declared))


def read_tensor(entry: Json, offset: int = 0) -> Tensor:
    tensor = torch.empty(entry["shape"], dtype=_dtype(entry))
    with Path(entry["file"]).open("rb") as file:
        file.seek(offset)
        if file.readinto(_memory_of(tensor)) != tensor.nbytes:
            raise CaseError(f"{entry['file']} is cut short")
    return tensor


def write_tensor(result: Tensor, path: Path) -> Json:
    tensor = result.cpu()
    path.write_bytes(_memory_of(tensor))
    return {"file": str(path), "shape": list(tensor.shape), "type": _TYPE_NAMES[tensor.dtype]}


def free_memory() -> None:
    torch.cuda.empty_cache()


def _literal(node: Json) -> Tensor:
    if "values" in node:
        values = torch.tensor(node["values"], dtype=_dtype(node))
        return values.reshape(node["shape"]) if len(values) != 1 else filled(node, values.item())
    tensor = torch.empty(node["shape"], dtype=_dtype(node))
    _memory_of(tensor)[:] = bytes.fromhex(node["hex"])
    return tensor


def _dtype(entry: Json) -> torch.dtype:
    if entry["type"] not in _TYPES:
        raise CaseError(f"the PyTorch back end takes no tensor of {entry['type']}")
    return _TYPES[entry["type"]][0]


def _memory_of(tensor: Tensor) -> Any:
    """By its bytes, since numpy has no type for several of PyTorch's."""
    if not tensor.nbytes:
        return bytearray()
    return (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
