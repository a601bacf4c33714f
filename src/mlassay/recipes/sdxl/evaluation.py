"""Running a recipe in PyTorch: once for the reference, once more to measure PyTorch's own error."""

from collections.abc import Callable
from functools import partial

import torch

from mlassay.cases.case_file import Parameter
from mlassay.cases.values import made_input
from mlassay.numerics.element_types import Tensor
from mlassay.recipes.sdxl.int8_simulation import Int8Products
from mlassay.recipes.sdxl.networks import SdxlNetwork
from mlassay.recipes.sdxl.precision_modes import OnlyF64, WideAccumulation
from mlassay.recipes.sdxl.recipes import NetworkRecipe, Recipe
from mlassay.recipes.sdxl.references import WIDER, Evaluation
from mlassay.recipes.sdxl.seeding import parameters_by_scope

Weights = Callable[[str, Parameter], Tensor]
"""Returns the values of one parameter of a scope, in the parameter's type."""

TORCH_TYPES = {"f16": torch.float16, "f32": torch.float32, "f64": torch.float64}


def evaluate(recipe: Recipe, weights: Weights) -> list[Evaluation]:
    narrow = run(recipe, weights, recipe.precision)
    wide = run(recipe, weights, WIDER[recipe.precision])
    return [Evaluation(*output) for output in zip(recipe.output_names, narrow, wide, strict=True)]


def run(recipe: Recipe, weights: Weights, precision: str) -> list[Tensor]:
    """The outputs at `precision`, from exactly the weights and inputs that the compiler gets."""
    load = partial(load_network, weights=weights, precision=precision)
    with torch.no_grad(), OnlyF64() if precision == "f64" else WideAccumulation():
        outputs = recipe.compute(load, *arguments(recipe, precision))
    return [output.contiguous().numpy() for output in outputs]


def run_as_int8(recipe: Recipe, weights: Weights) -> list[Tensor]:
    """The outputs of an f16 recipe as a config that quantizes it to int8 may give them."""
    networks = {item.name: load_network(item, weights, "f16") for item in recipe.networks()}
    inputs = arguments(recipe, "f16")
    with torch.no_grad(), Int8Products():
        outputs = recipe.compute(lambda item: networks[item.name], *inputs)
    return [output.contiguous().numpy() for output in outputs]


def load_network(recipe: NetworkRecipe, weights: Weights, precision: str) -> SdxlNetwork:
    network = recipe.skeleton()
    by_key = {
        (scope, parameter.name): parameter
        for scope, parameters in parameters_by_scope(network, recipe.precision).items()
        for parameter in parameters
    }
    for scope, key, layer, name in list(network.scoped_parameters()):
        values = torch.from_numpy(weights(scope, by_key[scope, key]))
        if values.is_floating_point():
            values = values.to(TORCH_TYPES[precision])
        setattr(layer, name, torch.nn.Parameter(values, requires_grad=False))
    return network


def arguments(recipe: Recipe, precision: str) -> list[torch.Tensor]:
    """The inputs, with those of the case's precision converted to `precision`."""
    tensors = [torch.from_numpy(made_input(spec)) for spec in recipe.inputs]
    own, wanted = TORCH_TYPES[recipe.precision], TORCH_TYPES[precision]
    return [tensor.to(wanted) if tensor.dtype == own else tensor for tensor in tensors]
