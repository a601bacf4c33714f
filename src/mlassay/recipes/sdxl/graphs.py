"""PyTorch modules to MLIR without weights, through iree-turbine.

The graphs are stored as text, since older releases of IREE refuse newer bytecode.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from iree.turbine import aot
from torch import Tensor, nn

from mlassay.adding.torch_export import mlir_text, with_iree_operators
from mlassay.recipes.sdxl.networks import SdxlNetwork

_aten = torch.ops.aten


def network_graph(
    network: SdxlNetwork, arguments: Sequence[Tensor], module_name: str, fused_norms: bool = False
) -> bytes:
    """The network as the function `main`, loading each parameter by scope and checkpoint key."""
    for scope, key, layer, name in network.scoped_parameters():
        aot.ExternalTensorTrait(external_scope=scope, external_name=key).set(getattr(layer, name))
    program = _trace(network, arguments, fused_norms)
    return mlir_text(aot.export(program, module_name=module_name))


def _trace(function: nn.Module, arguments: Sequence[Tensor], fused_norms: bool) -> Any:
    # PyTorch's kernels keep a norm's statistics in f32, but IREE sums the mean of these two
    # operators in f16. Spelling them out lets the models test everything else.
    norms: dict[Any, Any] = {
        _aten.group_norm.default: _group_norm,
        _aten.layer_norm.default: _layer_norm,
    }
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.export.export(function, tuple(arguments))
        return with_iree_operators(program, None if fused_norms else norms)


def _group_norm(
    features: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float = 1e-5, *_: bool
) -> Tensor:
    batch, channels, *sides = features.shape
    grouped = features.reshape(batch, groups, -1)
    normalized = _standardize(grouped, eps).reshape(features.shape)
    per_channel = (channels, *(1 for _side in sides))
    scaled = normalized * weight.float().view(per_channel) + bias.float().view(per_channel)
    return scaled.to(features.dtype)


def _layer_norm(
    features: Tensor, shape: list[int], weight: Tensor, bias: Tensor, eps: float = 1e-5, *_: bool
) -> Tensor:
    normalized = _standardize(features.flatten(-len(shape)), eps).reshape(features.shape)
    return (normalized * weight.float() + bias.float()).to(features.dtype)


def _standardize(features: Tensor, eps: float) -> Tensor:
    wide = features.float()
    centered = wide - wide.mean(-1, keepdim=True)
    return centered * torch.rsqrt((centered * centered).mean(-1, keepdim=True) + eps)
