"""The error of a config that quantizes to int8, simulated in PyTorch.

It is the scheme that `export.onnx.simulation` writes into a graph, for networks whose rewritten
graph would not fit in memory.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mlassay.recipes.sdxl.int8_layers import LARGEST_LEVEL
from mlassay.recipes.sdxl.precision_modes import WideAccumulation


class Int8Products(TorchFunctionMode):
    """Gives each product's operands and result one symmetric scale, and rounds the rest to f16.

    The rest includes what a model computes in f32, such as its sinusoids, as with int8 then fp16.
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
        if isinstance(result, Tensor) and result.dtype == torch.float32:
            return result.half().float()
        return result


def _attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Two products, as ONNX spells it. The UNet's attention has no mask."""
    query, key, value = (_to_levels(operand.float()) for operand in (query, key, value))
    scores = _to_levels(query / query.shape[-1] ** 0.5 @ key.transpose(-1, -2))
    return _to_levels(_to_levels(scores.softmax(-1)) @ value)


def _to_levels(values: Tensor) -> Tensor:
    """Round in place, since the full UNet's attention scores take over a gigabyte."""
    scale = max(-float(values.min()), float(values.max())) / LARGEST_LEVEL
    return values.div_(scale).round_().mul_(scale)
