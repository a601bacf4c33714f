"""Seeded weights, with spreads that keep activations near one at any width and depth.

Values are uniform, and come from the seed and the parameter's name. Matrices and filters have a
variance of 1 / fan-in, norm scales are 1 ± 0.25, and biases are ± 0.2.
"""

import math
from collections import defaultdict

from torch import nn

from mlassay.cases.case_file import Parameter, ParameterManifest, seeded_checksum
from mlassay.numerics.element_types import DTYPES, Tensor
from mlassay.numerics.seeded import seeded_tensor
from mlassay.recipes.sdxl.architectures import VAE_SCALING_FACTOR
from mlassay.recipes.sdxl.int8_layers import Int8Layer
from mlassay.recipes.sdxl.networks import SdxlNetwork
from mlassay.recipes.sdxl.recipes import UNIT_SPREAD
from mlassay.references.int8 import LARGEST_LEVEL

SEED = 0
_BIAS_SPREAD = 0.2
_NORM_SPREAD = 0.25
_INT8_INPUT_LIMIT = 4.0  # Activations are near one, so only the largest are clipped.
_SCALE_SPREAD = 0.25  # Scales differ, so that a swapped one shows.
_GAINS = {
    # Scores then have a deviation near 1.5: attention favours some keys without picking one.
    **dict.fromkeys(("to_q", "to_k", "q_proj", "k_proj"), 1.25),
    # Undoes the division of the latents, which would otherwise drown the first resnet blocks.
    "post_quant_conv": VAE_SCALING_FACTOR,
}


def parameters_by_scope(network: SdxlNetwork, precision: str) -> dict[str, tuple[Parameter, ...]]:
    found = defaultdict(list)
    for scope, key, layer, name in network.scoped_parameters():
        values = getattr(layer, name)
        shape, dtype = tuple(values.shape), precision if values.is_floating_point() else "i8"
        center, spread = _distribution(key, layer, shape)
        if key.endswith("attn1.to_q.weight"):
            spread *= network.self_attention_gain
        found[scope].append(
            Parameter(name=key, shape=shape, dtype=dtype, center=center, spread=spread)
        )
    return {scope: tuple(parameters) for scope, parameters in found.items()}


def manifest(parameters: tuple[Parameter, ...]) -> ParameterManifest:
    checksum = seeded_checksum(parameters, SEED)
    return ParameterManifest(seed=SEED, sha256=checksum, parameters=parameters)


def seeded_weight(scope: str, parameter: Parameter) -> Tensor:
    name, shape, dtype = parameter.name, parameter.shape, DTYPES[parameter.dtype]
    return seeded_tensor(SEED, name, shape, dtype, parameter.center, parameter.spread)


def _distribution(key: str, layer: nn.Module, shape: tuple[int, ...]) -> tuple[float, float]:
    """The center and the spread of one parameter's values."""
    *_, layer_name, name = key.split(".")
    if name == "bias":
        return 0.0, _BIAS_SPREAD
    if isinstance(layer, nn.GroupNorm | nn.LayerNorm):
        return 1.0, _NORM_SPREAD
    if isinstance(layer, nn.Embedding):
        return 0.0, 1.0
    if isinstance(layer, Int8Layer):
        return _int8_distribution(name, _weight_spread(layer_name, layer.weight.shape))
    return 0.0, _three_digits(_weight_spread(layer_name, shape))


def _int8_distribution(name: str, weight_spread: float) -> tuple[float, float]:
    """Weights use every level, and their scales bring them to the spread of a float layer's."""
    if name == "weight":
        return 0.5, LARGEST_LEVEL + 0.5  # Seeded integers are rounded down.
    limit = weight_spread if name == "weight_scale" else _INT8_INPUT_LIMIT
    scale = limit / LARGEST_LEVEL
    return _three_digits(scale), _three_digits(scale * _SCALE_SPREAD)


def _weight_spread(layer_name: str, shape: tuple[int, ...]) -> float:
    return _GAINS.get(layer_name, 1.0) * UNIT_SPREAD / math.sqrt(math.prod(shape[1:]))


def _three_digits(value: float) -> float:
    return float(f"{value:.3g}")
