"""Running a recipe in PyTorch: once for the reference, once more to measure PyTorch's own error."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from mlassay.cases.case_file import Parameter
from mlassay.cases.values import made_input
from mlassay.numerics.element_types import Tensor
from mlassay.recipes.sdxl.networks import SdxlNetwork
from mlassay.recipes.sdxl.recipes import NetworkRecipe, Recipe
from mlassay.recipes.sdxl.references import WIDER, Evaluation
from mlassay.recipes.sdxl.seeding import parameters_by_scope
from mlassay.references.int8 import Levels

WeightReader = Callable[[str, Parameter], Tensor]
"""Returns the values of one parameter of a scope, in the parameter's type."""

TORCH_TYPES = {"f16": torch.float16, "f32": torch.float32, "f64": torch.float64}
_ACCUMULATING = {functional.linear, functional.conv2d, functional.scaled_dot_product_attention}


def evaluate(recipe: Recipe, weights: WeightReader) -> list[Evaluation]:
    narrow = run(recipe, weights, recipe.precision)
    wide = run(recipe, weights, WIDER[recipe.precision])
    return [Evaluation(*output) for output in zip(recipe.output_names, narrow, wide, strict=True)]


def run(recipe: Recipe, weights: WeightReader, precision: str) -> list[Tensor]:
    """The outputs at `precision`, from exactly the weights and inputs that the compiler gets."""
    load = partial(load_network, weights=weights, precision=precision)
    mode = OnlyF64() if precision == "f64" else WideAccumulation()
    with torch.no_grad(), mode:
        outputs = recipe.compute(load, *arguments(recipe, precision))
    return [output.contiguous().numpy() for output in outputs]


def run_as_int8(recipe: Recipe, weights: WeightReader) -> list[Tensor]:
    """The outputs of an f16 recipe as a config that quantizes it to int8 may give them."""
    networks = {item.name: load_network(item, weights, "f16") for item in recipe.networks()}
    inputs = arguments(recipe, "f16")
    with torch.no_grad(), Int8Mode():
        outputs = recipe.compute(lambda item: networks[item.name], *inputs)
    return [output.contiguous().numpy() for output in outputs]


def load_network(recipe: NetworkRecipe, weights: WeightReader, precision: str) -> SdxlNetwork:
    network = recipe.skeleton()
    by_key = {}
    for scope, parameters in parameters_by_scope(network, recipe.precision).items():
        for parameter in parameters:
            by_key[scope, parameter.name] = parameter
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


class WideAccumulation(TorchFunctionMode):
    """Computes f16 matmuls, convolutions and attention in f32, and rounds the results to f16.

    GPU matrix units accumulate in f32 too, and PyTorch's own f16 kernels would take hours for
    the full UNet on most CPUs. Every other operator runs as PyTorch's f16 kernel.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func not in _ACCUMULATING:
            return func(*args, **(kwargs or {}))
        wide_args, wide_kwargs = tree_map_only(torch.Tensor, _widen, (args, kwargs or {}))
        kernel = _linear if func is functional.linear else func
        return kernel(*wide_args, **wide_kwargs).to(args[0].dtype)


class OnlyF64(TorchFunctionMode):
    """Gives f64 wherever a model asks for f32, as diffusers does for its sinusoidal embeddings.

    Otherwise an f64 run would share those rounding errors with the f32 run, and hide them.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        options = dict(kwargs or {})
        if options.get("dtype") == torch.float32:
            options["dtype"] = torch.float64
        if func is torch.Tensor.float:
            func = torch.Tensor.double
        return func(*args, **options)


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype == torch.float16 else tensor


def _linear(
    features: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    # oneDNN is over twice as fast as the default BLAS on AMD CPUs.
    if not torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        return functional.linear(features, weight, bias)
    return functional.linear(features.to_mkldnn(), weight, bias).to_dense()


class Int8Mode(TorchFunctionMode):
    """Gives each product's operands and result one symmetric scale, and rounds the rest to f16.

    The rest includes what a model computes in f32, such as its sinusoids, as with int8 then fp16.
    It is the scheme of `references.simulation`, for networks whose rewritten graph would not fit
    in memory.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is functional.scaled_dot_product_attention:
            return _attention(*args).half()
        if func in (functional.linear, functional.conv2d):
            operands = [_to_levels(operand.float()) for operand in args[:2]]
            with WideAccumulation():
                result = func(*operands, *args[2:], **(kwargs or {}))
            return _to_levels(result).half()
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.dtype == torch.float32:
            return result.half().float()
        return result


def _attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Two products, as ONNX spells it. The UNet's attention has no mask."""
    query, key, value = (_to_levels(operand.float()) for operand in (query, key, value))
    scores = _to_levels(query / query.shape[-1] ** 0.5 @ key.transpose(-1, -2))
    return _to_levels(_to_levels(scores.softmax(-1)) @ value)


def _to_levels(values: torch.Tensor) -> torch.Tensor:
    """Round in place, since the full UNet's attention scores take over a gigabyte."""
    scale = float(Levels.symmetric(max(-float(values.min()), float(values.max()))).scale)
    return values.div_(scale).round_().mul_(scale)
