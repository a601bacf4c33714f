"""The ONNX form of an SDXL network. It takes the weights and references of the MLIR form."""

from collections.abc import Sequence
from pathlib import Path

from mlassay.adding.torch_export import traced, weightless_graph
from mlassay.cases.builder import CaseBuilder, by_name, seeded_samples
from mlassay.cases.stored_outputs import StoredOutput, store_tolerances
from mlassay.recipes.sdxl.evaluation import TORCH_TYPES, arguments
from mlassay.recipes.sdxl.recipes import NetworkRecipe
from mlassay.references.onnx_checks import Simulator
from mlassay.references.tolerances import sampled
from mlassay.storage.download import Report


def onnx_graph(recipe: NetworkRecipe) -> bytes:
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
