"""Listing a torch-dialect module's operators as JSON. Usage: python -m THIS MODULE.mlir OUT.json

The list has, for each public function:

- `inputs`: each argument's `shape` and `type`. A dynamic size is null.
- `nodes`: each has an `op`, and `operands` that number earlier values. The inputs are the first
  values, and each node adds one. `op` is an operator such as `aten.add.Tensor`, or else `constant`,
  `device`, `list`, `item`, `tensor` or `parameter`. A tensor has its `shape` and `type` too.
- `outputs`: the values that it returns.

It exits with 2, and says why, if the module holds anything that is not PyTorch's.
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

from iree.compiler import ir

from mlassay.backends.workers.serving import Json

NOT_PYTORCH = 2

_OPERATOR = re.compile(r"torch\.((?:aten|prims|quantized_decomposed)\..+)")
_PARAMETER = re.compile(r'parameter\.named<(?:"([^"]*)"::)?"([^"]*)"')
_TORCH_TENSOR = re.compile(r"!torch\.vtensor<\[(.*)\],(.+)>")
_RESOURCE = re.compile(r'dense_resource<"?([^>"]+)')
# The first four bytes of a resource give its alignment.
_RESOURCE_DATA = re.compile(r'^\s*"?([^\s"]+)"?: "0x[0-9A-F]{8}([0-9A-F]*)"', re.MULTILINE)
_CHANGES_ONLY_THE_TYPE = re.compile(
    r"torch_c\.(from|to)_builtin_tensor|torch\.(tensor_static_info_cast|derefine)"
)
_COMPUTES_NOTHING = re.compile(
    r"torch\.(symbolic_int|bind_symbolic_shape|aten\.(_assert_.*|sym_constrain_range.*))"
)
_CONSTANTS = {"torch.constant.int", "torch.constant.float", "torch.constant.str"}


class NotPyTorchError(Exception):
    pass


def translate(path: Path) -> dict[str, Json]:
    with ir.Context():
        module = ir.Module.parseFile(str(path))
        resources = dict(_RESOURCE_DATA.findall(str(module)))
        symbols = {}
        for op in module.body.operations:
            if "sym_name" not in op.attributes:
                raise NotPyTorchError(op.operation.name)
            symbols[op.attributes["sym_name"].value] = op.operation
        functions = {}
        for name, op in symbols.items():
            if op.name == "func.func" and "sym_visibility" not in op.attributes:
                functions[name] = _FunctionTranslator(op, symbols, resources).as_json()
        if not functions:
            raise NotPyTorchError("no public func.func")
        return functions


class _FunctionTranslator:
    def __init__(self, function: Any, symbols: Json, resources: dict[str, str]) -> None:
        self._symbols, self._resources = symbols, resources
        self._body = function.regions[0].blocks[0]
        self._inputs = [_tensor_type(value.type) for value in self._body.arguments]
        self._numbers = {value: number for number, value in enumerate(self._body.arguments)}
        self._nodes: list[Json] = []

    def as_json(self) -> Json:
        *operations, last = (op.operation for op in self._body.operations)
        for op in operations:
            if not _COMPUTES_NOTHING.fullmatch(op.name):
                self._read(op)
        if last.name != "func.return":
            raise NotPyTorchError(last.name)
        outputs = [self._numbers[value] for value in last.operands]
        return {"inputs": self._inputs, "nodes": self._nodes, "outputs": outputs}

    def _read(self, op: Any) -> None:
        operands = [self._numbers[value] for value in op.operands]
        if op.name == "torch.prim.ListUnpack" or _CHANGES_ONLY_THE_TYPE.fullmatch(op.name):
            (number,) = operands
        else:
            number = self._add(self._node(op) | {"operands": operands}, *op.results)
        if len(op.results) == 1 and op.name != "torch.prim.ListUnpack":
            self._numbers[op.result] = number
            return
        for index, result in enumerate(op.results):
            item = {"op": "item", "operands": [number], "index": index}
            self._numbers[result] = self._add(item, result)

    def _add(self, node: Json, *results: Any) -> int:
        if len(results) == 1 and _TORCH_TENSOR.fullmatch(str(results[0].type)):
            node |= _tensor_type(results[0].type)
        self._nodes.append(node)
        return len(self._inputs) + len(self._nodes) - 1

    def _node(self, op: Any) -> Json:
        name = op.attributes["name"].value if op.name == "torch.operator" else op.name
        if (operator := _OPERATOR.fullmatch(name)) and len(op.results):
            return {"op": operator[1]}
        if name in _CONSTANTS:
            return {"op": "constant", "value": op.attributes["value"].value}
        if name == "torch.constant.bool":
            return {"op": "constant", "value": bool(op.attributes["value"].value)}
        if name == "torch.constant.none":
            return {"op": "constant", "value": None}
        if name == "torch.constant.device":
            return {"op": "device"}
        if name == "torch.prim.ListConstruct":
            return {"op": "list"}
        if name == "torch.vtensor.literal":
            return self._tensor(op.attributes["value"], op.result.type)
        if name == "util.global.load":
            declared = self._symbols[op.attributes["global"].value].attributes
            if "initial_value" in declared:
                return self._tensor(declared["initial_value"], op.result.type)
        raise NotPyTorchError(name)

    def _tensor(self, value: Any, declared: Any) -> Json:
        node = {"op": "tensor", **_tensor_type(declared)}
        if isinstance(value, ir.DenseElementsAttr):
            values = [value.get_splat_value().value] if value.is_splat else list(value)
            return node | {"values": values}
        if parameter := _PARAMETER.search(str(value)):
            return node | {"op": "parameter", "scope": parameter[1] or "", "name": parameter[2]}
        if (resource := _RESOURCE.match(str(value))) and resource[1] in self._resources:
            return node | {"hex": self._resources[resource[1]]}
        raise NotPyTorchError("a constant without values")


def _tensor_type(declared: Any) -> Json:
    if isinstance(declared, ir.RankedTensorType):
        sizes, element = [str(size) for size in declared.shape], str(declared.element_type)
    elif found := _TORCH_TENSOR.fullmatch(str(declared)):
        sizes, element = re.findall(r"[^,]+", found[1]), found[2]
    else:
        raise NotPyTorchError(f"a value of the type {declared}")
    shape = [int(size) if size.isdigit() else None for size in sizes]
    return {"shape": shape, "type": element.removeprefix("s")}


def main() -> None:
    source, target = map(Path, sys.argv[1:])
    try:
        target.write_text(json.dumps(translate(source)))
    except NotPyTorchError as error:
        print(f"PyTorch cannot run {source.name}, which holds {error}", file=sys.stderr)
        sys.exit(NOT_PYTORCH)
    except ir.MLIRError as error:
        print(f"{source.name} does not parse\n{error}", file=sys.stderr)
        sys.exit(NOT_PYTORCH)


if __name__ == "__main__":
    main()
