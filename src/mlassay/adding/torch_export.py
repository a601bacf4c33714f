"""PyTorch modules to MLIR, through iree-turbine, and to ONNX. Neither form holds the weights."""

import logging
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir
import torch
from iree.compiler.passmanager import PassManager
from iree.turbine import aot
from onnx import ModelProto, TensorProto
from onnxscript import opset18
from onnxscript.onnx_types import TensorType
from torch import Tensor, nn

from mlassay.graphs.onnx_graphs import dimensions, keep_only, point_at

PYTORCH = f"PyTorch {torch.__version__.partition('+')[0]}"
_FOREIGN_OPERATOR = re.compile(r'torch\.operator "torch\.([^"]+)"')
_OPSET_WITH_FP8 = 21

Origin = tuple[str, str]
"""Where a weight is: a safetensors file or a parameter scope, and its name there."""


def traced(module: nn.Module, arguments: Sequence[Tensor], *, dynamic_batch: bool = False) -> Any:
    batch = torch.export.Dim("batch", max=1024)
    shapes: Any = torch.export.ShapesCollection()  # type: ignore[no-untyped-call,unused-ignore]
    for tensor in arguments:
        shapes[tensor] = {0: batch}
    inputs = tuple(arguments)
    dynamic = shapes.dynamic_shapes(module, inputs) if dynamic_batch else None
    with warnings.catch_warnings(action="ignore"):
        return torch.export.export(module.eval(), inputs, dynamic_shapes=dynamic)


def with_iree_operators(
    program: Any, rewrites: Mapping[Any, Callable[..., Any]] | None = None
) -> Any:
    """Decompose the operators that IREE does not lower, and those that `rewrites` names."""
    table = aot.current_aot_decompositions()
    table[torch.ops.aten.concat.default] = torch.cat  # IREE has no lowering for this alias.
    table.update(rewrites or {})
    return program.run_decompositions(table)


def iree_module(program: Any) -> Any:
    """Export with iree-turbine, decomposing each operator that IREE's dialect lacks."""
    known = {**torch._decomp.decomposition_table, **torch.export.default_decompositions()}
    by_name = {str(operator).removesuffix(".default"): operator for operator in known}
    rewrites: dict[Any, Callable[..., Any]] = {}
    while True:
        exported = aot.export(with_iree_operators(program, rewrites))
        text = exported.mlir_module.get_asm(large_elements_limit=0, large_resource_limit=0)
        lacking = {by_name[name] for name in _FOREIGN_OPERATOR.findall(text) if name in by_name}
        if lacking <= rewrites.keys():
            return exported
        rewrites |= {operator: known[operator] for operator in lacking}


def mlir_text(exported: Any) -> bytes:
    """Not bytecode, which older releases of IREE refuse."""
    module = exported.mlir_module
    # Locations hold the exporting machine's paths. Repeated constants are most of the size.
    PassManager.parse("builtin.module(strip-debuginfo, cse)", module.context).run(module)
    return f"{str(module).rstrip()}\n".encode()


def weightless_graph(
    traced_program: Any,
    input_names: Sequence[str],
    output_names: Sequence[str],
    origins: Mapping[str, Origin],
) -> ModelProto:
    """`origins` goes by the names in the module's state. Their values are never read."""
    program = _export(traced_program, input_names, output_names)
    graph = program.model.graph
    # As inputs, the weights cannot be folded into constants, which no checkpoint would hold.
    for name in [name for name in graph.initializers if name in origins]:
        weight = graph.initializers.pop(name)
        weight.const_value = None
        graph.inputs.append(weight)
    program.optimize()
    model = onnx_ir.to_proto(program.model)
    assert isinstance(model, ModelProto)
    onnx.checker.check_model(model, full_check=True)
    _name_weights(model, origins)
    _strip(model)
    return model


def _export(traced_program: Any, inputs: Sequence[str], outputs: Sequence[str]) -> Any:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It warns that torchvision is absent.
    values = (node.meta.get("val") for node in traced_program.graph.nodes)
    has_fp8 = any("float8" in str(getattr(value, "dtype", "")) for value in values)
    with warnings.catch_warnings(action="ignore"):
        return torch.onnx.export(
            traced_program,
            input_names=list(inputs),
            output_names=list(outputs),
            opset_version=_OPSET_WITH_FP8 if has_fp8 else opset18.version,
            custom_translation_table={torch.ops.aten.concat.default: _concat},
            dynamo=True,
            optimize=False,
            verbose=False,
        )


def _concat(tensors: Sequence[TensorType], dim: int = 0) -> Any:
    """PyTorch promotes a mix of f16 and f32 here, and its exporter does not."""
    values: list[Any] = list(tensors)
    widest = max((value.dtype for value in values), key=lambda dtype: dtype.itemsize)
    for index, value in enumerate(values):
        if value.dtype != widest:
            values[index] = opset18.Cast(value, to=widest)
    return opset18.Concat(*values, axis=dim)


def _name_weights(model: ModelProto, origins: Mapping[str, Origin]) -> None:
    graph = model.graph
    used: set[str] = set()
    for node in graph.node:
        used.update(node.input)
    for info in graph.input:
        if info.name in origins and info.name in used:
            shape = [size for size in dimensions(info) if isinstance(size, int)]
            tensor = TensorProto(
                name=info.name, dims=shape, data_type=info.type.tensor_type.elem_type
            )
            location, key = origins[info.name]
            point_at(tensor, location=location, tensor=key)
            graph.initializer.append(tensor)
    keep_only(graph.input, [info.name not in origins for info in graph.input])


def _strip(model: ModelProto) -> None:
    """Stack traces hold the exporting machine's paths. Shapes can be inferred again."""
    graph = model.graph
    parts: list[Any] = [model, graph, *graph.node, *graph.input, *graph.output, *graph.initializer]
    for part in parts:
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    graph.ClearField("value_info")
