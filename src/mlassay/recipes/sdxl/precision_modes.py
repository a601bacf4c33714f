"""Modes that set the precision in which a PyTorch model's operators run."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

_ACCUMULATING = {functional.linear, functional.conv2d, functional.scaled_dot_product_attention}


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
        wide_args, wide_kwargs = tree_map_only(Tensor, _widen, (args, kwargs or {}))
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
        return (Tensor.double if func is Tensor.float else func)(*args, **options)


def _widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.float16 else tensor


def _linear(features: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # oneDNN is over twice as fast as the default BLAS on AMD CPUs.
    if not torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        return functional.linear(features, weight, bias)
    return functional.linear(features.to_mkldnn(), weight, bias).to_dense()
