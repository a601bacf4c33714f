"""Reading an MLIR module's function as a graph, and printing pieces of it as modules.

It goes by types and by the use of values, not by operations' names, so it serves any dialect that
IREE's bindings parse. A loop, a branch and a call into another module are single operations.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from functools import cached_property
from pathlib import Path
from typing import Any

from iree.compiler import ir, passmanager

from mlassay.errors import UnfitError
from mlassay.graphs.network import Cut, Network, Node
from mlassay.numerics.element_types import DTYPES
from mlassay.numerics.tensor_type import TensorType

PARAMETER = re.compile(r'parameter\.named<(?:"([^"]*)"::)?"([^"]*)"[^>]*> : (tensor<[^>]*>)')
"""The scope, name and type of a weight that is given when the program runs."""

_FUNCTIONS = ("func.func", "util.func")
_CALLS = ("func.call", "util.call")
_READS_ONLY_SHAPES = re.compile(r"tensor\.(dim|rank)|onnx\.(Shape|Size)|torch\.aten\.(sym_)?size.*")
_OF_THE_SIGNATURE = re.compile(r"function_type|(arg|res)_attrs|tied_operands|iree\.(abi|refl).*")
_SYMBOL = re.compile(r'@(?:"([^"]+)"|([\w$.-]+))')
_RESOURCE = re.compile(r'dense_resource<"?([^>"]+)')


class MlirGraph:
    def __init__(self, path: Path, function: str | None) -> None:
        self._context = ir.Context()
        with self._context:
            self._module = _parsed(path)
            self.function = _name_of(self._entry(function, path))
            if any(op.name in _CALLS for op in within(self._entry(self.function, path))):
                # With no canonicalization, the operations stay those of the source.
                inliner = passmanager.PassManager.parse("builtin.module(inline{default-pipeline=})")
                inliner.run(self._module.operation)
            self._function = self._entry(self.function, path)
        body, *other_blocks = self._function.regions[0].blocks
        if other_blocks:
            raise UnfitError(f"@{self.function} of {path} has several blocks, and cannot be cut")
        *self._operations, self._return = (op.operation for op in body.operations)
        self._symbols = {_name_of(op): op for op in self._top_level() if _name_of(op)}
        self._values = {f"input_{index}": value for index, value in enumerate(body.arguments)}
        self._inputs = list(self._values)
        for index, op in enumerate(self._operations):
            self._values |= {f"value_{index}_{n}": value for n, value in enumerate(op.results)}

    @cached_property
    def network(self) -> Network:
        return self._read_network()

    def operations(self) -> list[Any]:
        """Return the function's operations, with those in its loops and branches."""
        return [inner for op in self._operations for inner in within(op)]

    def align_with(self, reference: "MlirGraph") -> None:
        """Give the reference's values the names of this graph's, which may have been edited.

        An operation that only one of them has goes with the operations that read it.
        """
        ours, theirs = self.network, reference.network
        if [ours.types.get(x) for x in ours.inputs] != [theirs.types.get(x) for x in theirs.inputs]:
            raise UnfitError("--reference must be the same model, but it takes other inputs")
        pairs = list(_matching_layers(ours, theirs))
        if 2 * len(pairs) < len(ours.layers):
            raise UnfitError("--reference must be the same model, but most operations differ")
        names = {name: name for name in theirs.inputs}
        for own, other in pairs:
            names.update(zip(theirs.nodes[other].outputs, ours.nodes[own].outputs, strict=True))
        reference._values = {
            names.get(name, f"reference_{name}"): value for name, value in reference._values.items()
        }
        self.network = self._read_network({own for own, _ in pairs})
        reference.network = reference._read_network({other for _, other in pairs})

    def piece(self, cut: Cut) -> str:
        """Print a module whose function takes the cut's inputs and returns its outputs."""
        parts = self.network.parts(cut)
        with self._context, ir.Location.unknown():
            module = ir.Module.create()
            for name, attribute in _attributes(self._module.operation):
                module.operation.attributes[name] = attribute
            operations = [self._operations[index] for index in parts.nodes]
            for symbol in self._symbols_needed(operations):
                symbol.clone(ir.InsertionPoint(module.body))
            inputs = [self._values[name] for name in parts.inputs]
            outputs = [self._values[name] for name in cut.outputs]
            body = self._add_function(module, inputs, outputs)
            copies = dict(zip(inputs, body.arguments, strict=True))
            for operation in operations:
                copy = operation.clone(ir.InsertionPoint(body))
                copies.update(zip(operation.results, copy.results, strict=True))
                for inner in within(copy.operation):
                    for index, operand in enumerate(inner.operands):
                        inner.operands[index] = copies.get(operand, operand)
            results = [copies[value] for value in outputs]
            ir.Operation.create(self._return.name, operands=results, ip=ir.InsertionPoint(body))
            return str(module)

    def _add_function(self, module: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
        """Add an empty function like the model's, and return its block."""
        takes, gives = [value.type for value in inputs], [value.type for value in outputs]
        kept = {k: v for k, v in _attributes(self._function) if not _OF_THE_SIGNATURE.fullmatch(k)}
        kept["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(takes, gives))
        function = ir.Operation.create(
            self._function.name, attributes=kept, regions=1, ip=ir.InsertionPoint(module.body)
        )
        return function.regions[0].blocks.append(*takes)

    def _symbols_needed(self, operations: Sequence[Any]) -> list[Any]:
        """Return the globals and functions that the operations name, and all initializers."""
        queue = [*operations, *(op for op in self._top_level() if not _name_of(op))]
        needed: set[str] = set()
        for operation in queue:
            new = (set(_symbols_named(operation)) & self._symbols.keys()) - needed
            needed |= new
            queue += [self._symbols[name] for name in new]
        return [op for op in self._top_level() if not _name_of(op) or _name_of(op) in needed]

    def _top_level(self) -> list[Any]:
        return [op.operation for op in self._module.body.operations]

    def _entry(self, name: str | None, path: Path) -> Any:
        functions = {
            _name_of(op): op
            for op in self._top_level()
            if op.name in _FUNCTIONS and len(op.regions[0].blocks) and not _is_private(op)
        }
        if name is None and functions and "main" not in functions:
            # A case that is only compiled names none, so the largest is the best guess.
            name = max(functions, key=lambda key: sum(1 for _ in within(functions[key])))
        name = name or "main"
        if found := functions.get(name) or functions.get(name.partition(".")[2]):  # MODULE.NAME
            return found
        raise UnfitError(f"{path} has no public function '{name}' to search")

    def _read_network(self, shared: set[int] | None = None) -> Network:
        """`shared` holds the layers that the other graph has too, if there is one."""
        names = {value: name for name, value in self._values.items()}
        declared = {name: tensor_type(str(value.type)) for name, value in self._values.items()}
        types = {name: found for name, found in declared.items() if found}
        nodes = []
        for index, op in enumerate(self._operations):
            operands = (value for inner in within(op) for value in inner.operands)
            outputs = tuple(names[value] for value in op.results)
            operator = _operator_of(op)
            node = Node(
                operator,
                _label_of(op),
                tuple(dict.fromkeys(names[value] for value in operands if value in names)),
                outputs,
                self._weights_of(op),
                reads_only_shapes=bool(_READS_ONLY_SHAPES.fullmatch(operator)),
                can_end_a_piece=all(name in types for name in outputs),
            )
            lacking = shared is not None and index not in shared
            nodes.append(replace(node, can_end_a_piece=False) if lacking else node)
        return Network(nodes, self._inputs, [names[v] for v in self._return.operands], types)

    def _weights_of(self, operation: Any) -> tuple[str, ...]:
        if len(operation.operands):
            return ()
        symbols = [name for name in _symbols_named(operation) if name in self._symbols]
        text = " ".join(map(_brief, [operation, *(self._symbols[name] for name in symbols)]))
        parameters = [name for _, name, _ in PARAMETER.findall(text)]
        return tuple(parameters or symbols or _RESOURCE.findall(text))


def tensor_type(text: str) -> TensorType | None:
    """Return None for a value at which no piece can begin or end, such as a complex tensor."""
    found = TensorType.from_mlir(text)
    return found if found and DTYPES[found.dtype].kind != "c" else None


def _matching_layers(ours: Network, theirs: Network) -> Iterator[tuple[int, int]]:
    def outline(network: Network) -> list[tuple[str, tuple[TensorType, ...]]]:
        nodes = (network.nodes[layer] for layer in network.layers)
        return [(node.operator, tuple(network.types[x] for x in node.outputs)) for node in nodes]

    one, other = outline(ours), outline(theirs)
    if [types for _, types in one] == [types for _, types in other]:
        yield from zip(ours.layers, theirs.layers, strict=True)
        return
    for _, *bounds in SequenceMatcher(None, one, other, autojunk=False).get_opcodes():
        # Of operations that replace others, the last gives the same value.
        own_places, other_places = reversed(range(*bounds[:2])), reversed(range(*bounds[2:]))
        for own, place in zip(own_places, other_places, strict=False):
            if one[own][1] == other[place][1]:
                yield ours.layers[own], theirs.layers[place]


def _parsed(path: Path) -> Any:
    try:
        return ir.Module.parseFile(str(path))
    except ir.MLIRError as error:
        gist = " ".join(str(error).splitlines()[1:2])
        raise UnfitError(f"{path} does not parse, so it cannot be cut: {gist}") from error


def within(operation: Any) -> Iterator[Any]:
    """Yield the operation and all that are nested in it."""
    yield operation
    for region in operation.regions:
        for block in region.blocks:
            for inner in block.operations:
                yield from within(inner.operation)


def _attributes(operation: Any) -> list[tuple[str, Any]]:
    held = operation.attributes
    return [(held[index].name, held[index].attr) for index in range(len(held))]


def _brief(operation: Any) -> str:
    """Spell the attributes, but not the elements of a constant, which can take gigabytes."""
    values = (value for _, value in _attributes(operation))
    return " ".join(str(value) for value in values if not isinstance(value, ir.DenseElementsAttr))


def _symbols_named(operation: Any) -> Iterator[str]:
    for inner in within(operation):
        yield from (quoted or bare for quoted, bare in _SYMBOL.findall(_brief(inner)))


def _text_attribute(operation: Any, name: str) -> str:
    return str(operation.attributes[name].value) if name in operation.attributes else ""


def _name_of(operation: Any) -> str:
    return _text_attribute(operation, "sym_name")


def _is_private(operation: Any) -> bool:
    return _text_attribute(operation, "sym_visibility") == "private"


def _operator_of(operation: Any) -> str:
    if operation.name == "torch.operator":  # The ONNX dialect is spelt with these.
        return _text_attribute(operation, "name")
    callees: list[str] = []
    for inner in within(operation):
        if inner.name in _CALLS:
            callees += _symbols_named(inner)
    return " ".join([operation.name, *(f"@{name}" for name in dict.fromkeys(callees))])


def _label_of(operation: Any) -> str:
    """Give the line in the source, or else the name that an exporter left as the location."""
    location = str(operation.location)
    if found := re.match(r'loc\((?:callsite\()*"([^"]*)"(?::(\d+))?', location):
        return f"{Path(found[1]).name}:{found[2]}" if found[2] else found[1]
    return ""
