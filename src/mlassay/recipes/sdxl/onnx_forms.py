"""The ONNX form of an SDXL network. It takes the weights and references of the MLIR form."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from mlassay.adding.torch_to_onnx import traced, weightless_graph
from mlassay.cases.case_file import CaseFile, WeightsSpec
from mlassay.cases.drafts import draft_files, evaluator_of, seeded_samples
from mlassay.cases.stored_outputs import store_tolerances
from mlassay.cases.values import made_input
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
    document: CaseFile, contents: Mapping[str, bytes], report: Report
) -> tuple[CaseFile, dict[str, bytes]]:
    """Give the seeded outputs of an f32 case tolerances for configs that lower its precision."""
    with tempfile.TemporaryDirectory() as draft, draft_files(Path(draft), document) as files:
        for name, content in contents.items():
            Path(draft, name).write_bytes(content)
        evaluator = evaluator_of(files, [made_input(item) for item in document.inputs])
    samples = seeded_samples(document.inputs, evaluator.arguments)
    lower = Simulator(evaluator, document.precision).lower_checks(samples, report)
    outputs, stored = [], dict(contents)
    for output in document.weights["seeded"].outputs:
        checks = {key: sampled(lower[key][output.name], output.sample_step) for key in lower}
        tolerances, bounds = store_tolerances(checks, Path(output.file).stem)
        outputs.append(output.model_copy(update={"tolerances": output.tolerances | tolerances}))
        stored |= bounds
    weights = {**document.weights, "seeded": WeightsSpec(outputs=tuple(outputs))}
    return document.model_copy(update={"weights": weights}), stored
