"""The ONNX form of an SDXL network. It takes the weights and references of the MLIR form."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto

from mlassay.adding.torch_export import traced, weightless_graph
from mlassay.cases.builder import CaseBuilder, by_name, seeded_samples
from mlassay.cases.stored_outputs import StoredOutput, store_tolerances
from mlassay.graphs.onnx_builder import rebuilding
from mlassay.graphs.onnx_graphs import external_data, point_at
from mlassay.recipes.sdxl.evaluation import TORCH_TYPES, arguments
from mlassay.recipes.sdxl.recipes import NetworkRecipe
from mlassay.recipes.sdxl.seeding import parameters_by_scope
from mlassay.references.int8 import PRODUCTS
from mlassay.references.onnx_checks import Simulator
from mlassay.references.sampling import sampled
from mlassay.storage.download import Report


def onnx_graph(recipe: NetworkRecipe) -> bytes:
    if recipe.float_twin:
        return quantized_graph(recipe, onnx_graph(recipe.float_twin))
    # Tracing never touches the values, so these pages are never backed by memory.
    network = recipe.skeleton().to(TORCH_TYPES[recipe.precision]).to_empty(device="cpu")
    paths = {id(parameter): path for path, parameter in network.named_parameters()}
    origins = {
        paths[id(getattr(layer, name))]: (scope, key)
        for scope, key, layer, name in network.scoped_parameters()
    }
    names = [item.name for item in recipe.inputs]
    program = traced(network, arguments(recipe, recipe.precision))
    graph = weightless_graph(program, names, recipe.output_names, origins)
    return bytes(graph.SerializeToString())


def quantized_graph(recipe: NetworkRecipe, float_graph: bytes) -> bytes:
    """Give the float twin's graph the recipe's int8 layers, in the QDQ form that stacks fuse.

    As in PyTorch, the scales and the products are in f32. An input may also take the level -128.
    """
    model = onnx.load_model_from_string(float_graph)
    parameters = parameters_by_scope(recipe.skeleton(), recipe.precision)["unet"]
    in_int8 = {parameter.name for parameter in parameters if parameter.dtype == "i8"}
    copy, build = rebuilding(model, "q")
    layers, zero = {}, build.constant(np.int8(0))

    def scale(layer: str, name: str, count: int) -> str:
        tensor = TensorProto(name=build.fresh_name(), dims=[count], data_type=TensorProto.FLOAT16)
        point_at(tensor, location="unet", tensor=f"{layer}.{name}")
        copy.graph.initializer.append(tensor)
        return build("Cast", tensor.name, to=TensorProto.FLOAT)

    restored = {}
    for weight in list(copy.graph.initializer):
        if (key := external_data(weight).get("tensor", "")) in in_int8:
            weight.data_type, layer = TensorProto.INT8, key.removesuffix(".weight")
            scales = scale(layer, "weight_scale", weight.dims[0])
            # Spelt out, as quantizers do: ONNX Runtime's optimizer would add one of a wrong shape.
            zeros = np.zeros(weight.dims[0], np.int8)
            restored[weight.name] = build("DequantizeLinear", weight.name, scales, zeros, axis=0)
            layers[restored[weight.name]] = layer
    for node in model.graph.node:
        node.input[:] = [restored.get(name, name) for name in node.input]
        if node.op_type == "Transpose" and node.input[0] in layers:
            layers[node.output[0]] = layers[node.input[0]]
        if node.op_type not in PRODUCTS or node.input[1] not in layers:
            copy.graph.node.append(node)
            continue
        for place in range(0, len(node.input), 2):  # The input, and any bias.
            node.input[place] = build("Cast", node.input[place], to=TensorProto.FLOAT)
        encoding = scale(layers[node.input[1]], "input_scale", 1), zero
        levels = build("QuantizeLinear", node.input[0], *encoding)
        node.input[0] = build("DequantizeLinear", levels, *encoding)
        result, node.output[0] = node.output[0], build.fresh_name()
        copy.graph.node.append(node)
        build("Cast", node.output[0], to=TensorProto.FLOAT16, output=result)
    return bytes(copy.SerializeToString())


def with_lower_precisions(
    case: CaseBuilder, outputs: Sequence[StoredOutput], report: Report
) -> list[StoredOutput]:
    """Give the seeded outputs of an f32 case tolerances for configs that lower its precision."""
    inputs = by_name(case.document.inputs)
    simulator = Simulator(case.evaluator(inputs), case.document.precision)
    lower = simulator.lower_checks(seeded_samples(inputs), report)
    stored = []
    for output in outputs:
        spec = output.spec
        checks = {key: sampled(lower[key][spec.name], spec.sample_step) for key in lower}
        tolerances, bounds = store_tolerances(checks, Path(spec.file).stem)
        spec = spec.model_copy(update={"tolerances": spec.tolerances | tolerances})
        stored.append(StoredOutput(spec, output.files | bounds))
    return stored
