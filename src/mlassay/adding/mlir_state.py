"""Making the state of an MLIR function into results: its mutable arguments, then its globals.

The function stays as the user wrote it, since the writes in place are what is under test. A second
module, linked after it, calls it and then returns the buffers that it may have written.
"""

from typing import Any

from iree.compiler import ir

from mlassay.graphs.mlir_graph import within

CALLER_FILE = "with_state.mlir"

_MUTABLE, _VALUE = "!torch.tensor<", "!torch.vtensor<"
_LOADS = {"util.global": "util.global.load", "ml_program.global": "ml_program.global_load"}
_STORES = ("util.global.store", "ml_program.global_store")
_VIEW = "!hal.buffer_view"


class MlirState:
    """What one function of a parsed module may write. Use it within the module's context."""

    def __init__(self, module: Any, function: Any) -> None:
        self._module, self._function = module, function
        self._name = function.attributes["sym_name"].value
        self._type = function.attributes["function_type"].value
        self.arguments = [n for n, one in enumerate(self._type.inputs) if _MUTABLE in str(one)]
        symbols, stored = {}, set()
        for op in module.body.operations:
            if "sym_name" in op.attributes:  # An initializer has no name, and runs only once.
                symbols[op.attributes["sym_name"].value] = op.operation
                stored |= {_global_of(one) for one in within(op.operation) if one.name in _STORES}
        self.globals = {name: op for name, op in symbols.items() if name in stored}

    def with_getters(self) -> bytes:
        """Return the module with a function that reads each global, as its caller cannot."""
        getters = []
        for number, (name, op) in enumerate(self.globals.items()):
            held, symbol = op.attributes["type"].value, ir.FlatSymbolRefAttr.get(name)
            getters += [
                f"  util.func public @mlassay_state_{number}() -> {held} {{",
                f"    %value = {_LOADS[op.name]} {symbol} : {held}",
                f"    util.return %value : {held}",
                "  }",
            ]
        # Only the module's own closing brace begins a line. Resources may follow it.
        body, end, resources = str(self._module).partition("\n}")
        return ("\n".join([body, *getters]) + end + resources).encode()

    def caller(self) -> bytes:
        attributes = self._module.operation.attributes
        owner = attributes["sym_name"].value if "sym_name" in attributes else "module"
        arguments = [f"%input_{n}" for n in range(len(self._type.inputs))]
        results = [f"%output_{n}" for n in range(len(self._type.results))]
        calls = {self._name: (arguments, results)}
        for number in range(len(self.globals)):
            calls[f"mlassay_state_{number}"] = [], [f"%global_{number}"]
        imports, body = [], []
        for name, (takes, gives) in calls.items():
            callee, signature = f'@"{owner}.{name}"', f"({_views(takes)}) -> ({_views(gives)})"
            imports.append(f"  util.func private {callee}{signature}")
            assignment = f"{', '.join(gives)} = " if gives else ""
            body.append(f"    {assignment}util.call {callee}({', '.join(takes)}) : {signature}")
        returned = [*results, *(arguments[number] for number in self.arguments)]
        returned += [f"%global_{number}" for number in range(len(self.globals))]
        declared = ", ".join(f"{argument}: {_VIEW}" for argument in arguments)
        lines = [
            "module @mlassay_state {",
            *imports,
            f'  util.func public @"{self._name}"({declared}) -> ({_views(returned)}) {{',
            *body,
            f"    util.return {', '.join(returned)} : {_views(returned)}",
            "  }",
            "}\n",
        ]
        return "\n".join(lines).encode()

    def into_pure_function(self) -> bytes:
        """Rewrite the module in place to return its state, for PyTorch, which links nothing.

        Only writes in the function's own block are followed. PyTorch refuses any that remain.
        """
        block = self._function.regions[0].blocks[0]
        latest: dict[Any, Any] = {block.arguments[n]: block.arguments[n] for n in self.arguments}
        order = [*latest, *self.globals]
        for argument in latest:
            argument.set_type(ir.Type.parse(as_value_type(str(argument.type))))
        *operations, last = (op.operation for op in block.operations)
        for op in operations:
            if op.name == "torch.overwrite.tensor.contents" and op.operands[1] in latest:
                latest[op.operands[1]] = op.operands[0]
            elif op.name in _STORES:
                latest[_global_of(op)] = op.operands[0]
            elif op.name == "torch.copy.to_vtensor" and op.operands[0] in latest:
                op.result.replace_all_uses_with(latest[op.operands[0]])
            elif op.name in _LOADS.values() and _global_of(op) in latest:
                op.result.replace_all_uses_with(latest[_global_of(op)])
            else:
                continue
            op.erase()
        results = [*last.operands, *(latest[key] for key in order if key in latest)]
        ir.Operation.create(last.name, operands=results, ip=ir.InsertionPoint(last))
        last.erase()
        takes, gives = ([value.type for value in values] for values in (block.arguments, results))
        attributes = self._function.attributes
        attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(takes, gives))
        if "res_attrs" in attributes:
            del attributes["res_attrs"]
        return f"{self._module}\n".encode()


def as_value_type(text: str) -> str:
    return text.replace(_MUTABLE, _VALUE)


def _global_of(op: Any) -> str:
    return str(ir.SymbolRefAttr(op.attributes["global"]).value[-1])


def _views(values: list[str]) -> str:
    return ", ".join([_VIEW] * len(values))
