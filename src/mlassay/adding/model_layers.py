"""Reading the layers of an ONNX model, an MLIR module or a case."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import onnx
from iree.compiler import ir

from mlassay.adding.inputs import choose_inputs
from mlassay.adding.layer_matching import FoundLayers, GraphStep, LayerMatcher
from mlassay.adding.onnx_model import OnnxFile
from mlassay.adding.request import AddRequest, with_zoo_data
from mlassay.cases.builder import input_values
from mlassay.cases.case import Case, FileFinder
from mlassay.cases.suite import MLIR_SUFFIXES
from mlassay.cases.walk import cases_at, locate
from mlassay.errors import BadFileError, UnfitError
from mlassay.graphs import onnx_graphs
from mlassay.graphs.mlir_graph import MlirGraph
from mlassay.numerics.element_types import Tensor, type_name
from mlassay.numerics.tensor_type import TensorType
from mlassay.references.evaluator import onnxruntime_session, upgraded
from mlassay.storage.cache import Cache
from mlassay.storage.download import Report

_Runnable = Callable[[], tuple[Path, Sequence[Tensor]]]
"""Returns a model's file, with its weights, and values for its inputs."""
_LARGEST_SHAPE_CONSTANT = 1024


def layers_of(source: str, request: AddRequest, cache: Cache, report: Report) -> FoundLayers:
    path = locate(source)
    if path.is_dir() and (cases := cases_at(path)):
        if request.sizes:
            raise UnfitError(f"{source} is a case, which has its sizes; leave out --dim")
        return case_layers(cases[0], cache)
    if path.suffix in MLIR_SUFFIXES:
        if not path.is_file():
            raise BadFileError(f"{path} is missing, or is not a file")
        if request.sizes:
            raise UnfitError("with --layers, --dim is for ONNX models; MLIR needs static shapes")
        return _mlir_layers(path, request.function)
    if path.suffix in (".pt", ".pt2", ".pth"):
        raise UnfitError(f"add {source} as a case first, and then give that case with --layers")
    source, request = with_zoo_data(source, request, report)
    model = OnnxFile(source, cache, report)
    test, *others = choose_inputs(model, request)
    if others and request.sizes:
        raise UnfitError("a list holds a model at one size: give --dim one size for each name")
    values, file = input_values(test.inputs), Path(model.origin)
    types = dict(zip(test.inputs, map(TensorType.of, values), strict=True))
    return _onnx_layers(file, types, lambda: (file, values))


def case_layers(case: Case, cache: Cache) -> FoundLayers:
    """Its MLIR is read if it has both forms, since attention is one operation there."""
    if case.problem or case.skip:
        raise BadFileError(case.problem or f"{case.folder} is skipped: {case.skip}")
    files = FileFinder(case, cache)
    if case.modules:
        found = FoundLayers()
        for name in case.modules:
            own = _mlir_layers(files.locate(name), None)
            found.counts += own.counts
            found.skips |= own.skips
        return found
    if case.onnx_calls:
        raise BadFileError(f"{case.name} calls several models; give each one's own case")

    def runnable() -> tuple[Path, list[Any]]:
        arguments = case.load_invocation(files).arguments
        return case.onnx_model(files).path, [argument.value for argument in arguments]

    types = {spec.name: spec.type for spec in case.input_specs}
    return _onnx_layers(files.locate(str(case.onnx)), types, runnable)


def _onnx_layers(path: Path, inputs: dict[str, TensorType], runnable: _Runnable) -> FoundLayers:
    model = upgraded(onnx_graphs.read_graph(path), 0)
    if inputs:
        onnx_graphs.fix_shapes(model, inputs, {}, path)
    types = {}
    for tensor in model.graph.initializer:
        dtype = type_name(onnx_graphs.element_type(tensor.data_type))
        types[tensor.name] = TensorType(tuple(tensor.dims), dtype)
        if tensor.ByteSize() > _LARGEST_SHAPE_CONSTANT:  # Inference would copy it.
            onnx_graphs.point_at(tensor, location="")
    for graph in onnx_graphs.graphs_in(
        onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    ):
        for info in onnx_graphs.declarations(graph):
            if declared := onnx_graphs.declared_type(info):
                types[info.name] = declared

    # Inference gives up on sizes that the graph computes. One run shows them.
    made = [name for node in model.graph.node for name in node.output if name]
    if unknown := [name for name in made if name not in types or not types[name].is_static]:
        types |= _types_in_a_run(*runnable(), unknown)
    steps = []
    for node in onnx_graphs.nodes_in(model.graph):
        attributes = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
        steps.append(
            GraphStep(node.op_type.lower(), tuple(node.input), tuple(node.output), attributes)
        )
    return LayerMatcher(steps, types, {}).find()


def _types_in_a_run(
    path: Path, values: Sequence[Tensor], names: list[str]
) -> dict[str, TensorType]:
    model = deepcopy(upgraded(onnx_graphs.read_graph(path), 0))
    onnx_graphs.set_outputs(model, names)
    feeds = {info.name: value for info, value in zip(model.graph.input, values, strict=True)}
    try:
        results = onnxruntime_session(model, path.parent).run(names, feeds)
    except Exception as error:  # Its many error classes share no other base.
        raise BadFileError(f"{path} must run once to show its sizes, and fails: {error}") from error
    pairs = zip(names, results, strict=True)
    return {name: TensorType.of(result) for name, result in pairs if hasattr(result, "shape")}


def _mlir_layers(path: Path, function: str | None) -> FoundLayers:
    graph = MlirGraph(path, function)
    names: dict[Any, str] = {}
    types: dict[str, TensorType] = {}
    constants: dict[str, Any] = {}

    def name_of(value: Any) -> str:
        if value not in names:
            names[value] = f"%{len(names)}"
            if declared := TensorType.from_mlir(str(value.type)):
                types[names[value]] = declared
        return names[value]

    steps = []
    for op in graph.operations():
        inputs, outputs = tuple(map(name_of, op.operands)), tuple(map(name_of, op.results))
        if op.name in ("torch.constant.int", "torch.constant.bool"):
            constants[outputs[0]] = op.attributes["value"].value
        elif op.name == "torch.prim.ListConstruct" and all(name in constants for name in inputs):
            constants[outputs[0]] = [constants[name] for name in inputs]
        else:
            steps.append(GraphStep(_operator_of(op), inputs, outputs, _attributes_of(op)))
    return LayerMatcher(steps, types, constants).find()


def _operator_of(op: Any) -> str:
    """`torch.aten.add.Tensor`, `torch.operator "onnx.Add"` and `linalg.add` are all `add`."""
    name = op.attributes["name"].value if op.name == "torch.operator" else op.name
    if name == "linalg.generic" and "reduction" in str(op.attributes["iterator_types"]):
        return "generic_contraction" if len(op.operands) > 2 else "generic"
    return str(name.removeprefix("torch.").split(".")[:2][-1].lower())


def _attributes_of(op: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for index in range(len(op.attributes)):
        name, value = (
            op.attributes[index].name.removeprefix("torch.onnx."),
            op.attributes[index].attr,
        )
        if name == "indexing_maps":
            if name in op.get_asm(skip_regions=True, use_local_scope=True):  # Not the default ones.
                found[name] = True
        elif name in ("strides", "dilations", "pads", "perm", "permutation"):
            found[name] = [getattr(item, "value", item) for item in value]
        elif isinstance(value, ir.IntegerAttr | ir.StringAttr):
            found[name] = value.value
    return found
