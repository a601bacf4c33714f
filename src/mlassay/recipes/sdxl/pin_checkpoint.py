"""Pinning real weights from diffusers safetensors, with references that PyTorch computes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from mlassay.cases.builder import CaseBuilder, copy_case, read_case, recorded_path
from mlassay.cases.case import Case, FileFinder
from mlassay.cases.case_file import CASE_FILE, Parameter, ParameterManifest, WeightsSource
from mlassay.cases.suite import Suite
from mlassay.cases.weights import checkpoint_file, find_component, real_weights
from mlassay.config.reading import read_document
from mlassay.errors import BadFileError, UnfitError
from mlassay.numerics.element_types import Tensor
from mlassay.recipes.sdxl.catalog import RECIPES
from mlassay.recipes.sdxl.evaluation import evaluate
from mlassay.recipes.sdxl.recipes import Recipe
from mlassay.recipes.sdxl.references import derive_output
from mlassay.recipes.selection import bundled_suite, select
from mlassay.storage.cache import Cache
from mlassay.storage.download import Report

EVERY_SCOPE = ""


@dataclass(frozen=True)
class FetchedWeights:
    """A case's real weights by scope: where they came from, and the file that a run would load."""

    sources: dict[str, WeightsSource]
    files: dict[str, Path]

    def values(self, scope: str, parameter: Parameter) -> Tensor:
        with safe_open(self.files[scope], "numpy") as file:
            tensor: Tensor = file.get_tensor(parameter.name)
        return tensor


def pin_checkpoints(
    suite: Path, asked: Sequence[str], checkpoints: Mapping[str, str], cache: Cache, report: Report
) -> None:
    """`checkpoints` holds a source for each scope, or one under `EVERY_SCOPE`."""
    fetched = {}
    # A wrong checkpoint shows here, before the long computation of the first reference.
    pinnable = [name for name, recipe in RECIPES.items() if recipe.takes_checkpoints]
    for name in select(asked, pinnable):
        report(f"reading the weights of {name}")
        copy_case(name, bundled_suite(), suite)
        _refuse_other_inputs(RECIPES[name], suite / name)
        fetched[name] = _fetch(suite / name, checkpoints, cache)
    for name, weights in fetched.items():
        report(f"computing the references of {name}")
        outputs = [
            derive_output(name, "real_weights", RECIPES[name].precision, evaluation)
            for evaluation in evaluate(RECIPES[name], weights.values)
        ]
        case = CaseBuilder.editing(suite / name)
        case.set_weights("real_weights", outputs, weights.sources)
        case.write(suite / name)
        report(f"pinned real weights in {suite / name}")


def _fetch(folder: Path, checkpoints: Mapping[str, str], cache: Cache) -> FetchedWeights:
    """Find, check and convert the weights with the code that a run uses, so that both agree."""
    finder = FileFinder(Case(Suite(folder.parent), folder, folder / CASE_FILE), cache)
    fetched = FetchedWeights({}, {})
    for scope, manifest_file in read_case(folder).parameters.items():
        checkpoint = checkpoints.get(scope) or checkpoints.get(EVERY_SCOPE)
        if checkpoint is None:
            raise UnfitError(f"{folder} also needs --checkpoint {scope}=SOURCE")
        manifest = read_document(finder.locate(manifest_file), ParameterManifest)
        fetched.sources[scope] = source = _source(checkpoint, scope, folder, cache)
        try:
            fetched.files[scope] = real_weights(manifest, source, finder)
        except SafetensorError as error:
            raise BadFileError(f"{checkpoint}: cannot read '{scope}': {error}") from error
    return fetched


def _refuse_other_inputs(recipe: Recipe, folder: Path) -> None:
    document = read_case(folder)
    if (document.inputs, document.precision) != (recipe.inputs, recipe.precision):
        raise UnfitError(
            f"{folder} has other inputs than this release gives {recipe.name}; "
            f"remake it first with 'mlassay export {recipe.name}'"
        )


def _source(checkpoint: str, scope: str, folder: Path, cache: Cache) -> WeightsSource:
    names, revision = find_component(checkpoint, scope)
    if revision is None:
        checkpoint = recorded_path(Path(checkpoint), folder)
    else:
        checkpoint = checkpoint.partition("@")[0]
    paths = {name: checkpoint_file(checkpoint, name, revision, folder) for name in names}
    files = {name: cache.file_digest(path) for name, path in paths.items()}
    return WeightsSource(checkpoint=checkpoint, revision=revision, files=files)
