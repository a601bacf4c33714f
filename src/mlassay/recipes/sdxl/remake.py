"""Making a case from its recipe: the graph, the manifests and the references for seeded weights."""

import posixpath
from collections.abc import Sequence
from pathlib import Path

from mlassay.cases.builder import CaseBuilder, has_case, read_case, to_json
from mlassay.cases.case_file import WeightsSpec
from mlassay.cases.onnx_model import MODEL_FILE
from mlassay.cases.stored_outputs import StoredOutput
from mlassay.errors import BadFileError, UnfitError
from mlassay.recipes.sdxl.catalog import RECIPES
from mlassay.recipes.sdxl.evaluation import TORCH_TYPES, arguments, evaluate, run_as_int8
from mlassay.recipes.sdxl.graphs import network_graph
from mlassay.recipes.sdxl.onnx_forms import onnx_graph, with_lower_precisions
from mlassay.recipes.sdxl.recipes import LinkedRecipe, NetworkRecipe, Recipe
from mlassay.recipes.sdxl.references import derive_output, output_for_int8_configs, quantized_output
from mlassay.recipes.sdxl.seeding import manifest, parameters_by_scope, seeded_weight
from mlassay.recipes.selection import select
from mlassay.storage.download import Report

_MODULE_FILE = "model.mlir"


def remake_cases(suite: Path, asked: Sequence[str], drop_pins: bool, report: Report) -> None:
    recipes = _with_missing_links([RECIPES[name] for name in select(asked, RECIPES)], suite)
    # Every refusal comes before the first file is replaced.
    pins = [None if drop_pins else _pin_to_keep(recipe, suite) for recipe in recipes]
    for recipe, pin in zip(recipes, pins, strict=True):
        report(f"making {suite / recipe.name}{', keeping its real weights' if pin else ''}")
        remake_case(recipe, suite, pin, report)


def _with_missing_links(recipes: list[Recipe], suite: Path) -> list[Recipe]:
    """Add the cases whose modules these link and the suite lacks, each before its caller."""
    asked = {recipe.name for recipe in recipes}
    needed = {}
    for recipe in recipes:
        for linked in recipe.link_order():
            if not recipe.holds(linked) and (
                linked.name in asked or not has_case(suite / linked.name)
            ):
                needed[linked.name] = linked
    return list(needed.values())


def _pin_to_keep(recipe: Recipe, suite: Path) -> WeightsSpec | None:
    """The real weights pinned in the case being replaced, if their references still hold."""
    folder = suite / recipe.name
    if not has_case(folder):
        return None
    advice = "Give --drop-pins to remake the case without them, then pin them again."
    try:
        old = read_case(folder)
    except BadFileError as error:
        raise UnfitError(f"{error}\nThe file may hold pinned real weights. {advice}") from error
    pin = old.weights.get("real_weights")
    if pin is None or not pin.outputs:
        return None
    same_outputs = tuple(output.name for output in pin.outputs) == recipe.output_names
    if not same_outputs or (old.inputs, old.precision) != (recipe.inputs, recipe.precision):
        raise UnfitError(
            f"{recipe.name} has real weights pinned for other inputs or outputs. {advice}"
        )
    return pin


def remake_case(recipe: Recipe, suite: Path, pin: WeightsSpec | None, report: Report) -> None:
    outputs = _seeded_outputs(recipe)
    case = _start_case(recipe)
    case.set_weights("seeded", outputs)
    if isinstance(recipe, NetworkRecipe) and recipe.only_onnx and recipe.precision == "f32":
        case.set_weights("seeded", with_lower_precisions(case, outputs, report))
    if recipe.group != "blocks" and "mlir" in recipe.forms:
        case.set_weights("splats")
    if pin:
        case.keys["weights"]["real_weights"] = pin
    elif recipe.group == "full" and recipe.takes_checkpoints:
        case.set_weights("real_weights")
    case.write(suite / recipe.name)


def _seeded_outputs(recipe: Recipe) -> list[StoredOutput]:
    name, evaluations = recipe.name, evaluate(recipe, seeded_weight)
    if recipe.quantized:
        return [quantized_output(name, evaluation) for evaluation in evaluations]
    if recipe.for_int8_configs:
        runs = zip(evaluations, run_as_int8(recipe, seeded_weight), strict=True)
        return [output_for_int8_configs(name, evaluation, run) for evaluation, run in runs]
    return [derive_output(name, "seeded", recipe.precision, item) for item in evaluations]


def _start_case(recipe: Recipe) -> CaseBuilder:
    def path(*in_suite: str) -> str:
        return posixpath.relpath(posixpath.join("/", *in_suite), f"/{recipe.name}")

    files, parameters = _model_files(recipe, recipe.forms), {}
    for part in filter(recipe.holds, recipe.link_order()):
        for name, content in _model_files(part, recipe.forms).items():
            files[path(part.name, name)] = content
    for network in recipe.networks():
        for scope in parameters_by_scope(network.skeleton(), network.precision):
            parameters[scope] = path(network.name, _manifest_file(scope))
    case = CaseBuilder(
        files,
        description=recipe.description,
        marks=["full"] if recipe.group == "full" else [],
        precision=recipe.precision,
        parameters=parameters,
        inputs=recipe.inputs,
    )
    if "mlir" in recipe.forms:
        modules = [path(linked.name, _MODULE_FILE) for linked in recipe.link_order()]
        case.keys.update(modules=modules, function="main")
    if isinstance(recipe, LinkedRecipe):
        calls = [call.model_copy(update={"model": path(call.model)}) for call in recipe.onnx_calls]
        case.keys["onnx_calls"] = calls
    elif "onnx" in recipe.forms:
        case.keys["onnx"] = MODEL_FILE
    return case


def _model_files(recipe: Recipe, forms: Sequence[str]) -> dict[str, bytes]:
    if isinstance(recipe, LinkedRecipe):
        return recipe.onnx_graphs() | ({_MODULE_FILE: recipe.source()} if "mlir" in forms else {})
    assert isinstance(recipe, NetworkRecipe)
    # Tracing never touches the values, so these pages are never backed by memory.
    network = recipe.skeleton().to(TORCH_TYPES[recipe.precision]).to_empty(device="cpu")
    inputs = arguments(recipe, recipe.precision)
    files = {
        _manifest_file(scope): to_json(manifest(parameters))
        for scope, parameters in parameters_by_scope(network, recipe.precision).items()
    }
    if "mlir" in forms:
        files[_MODULE_FILE] = network_graph(network, inputs, recipe.module_name, recipe.fused_norms)
    if "onnx" in forms:
        files[MODEL_FILE] = onnx_graph(recipe)
    return files


def _manifest_file(scope: str) -> str:
    return f"{scope}.parameters.json"
