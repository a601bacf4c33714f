"""Linear and convolution layers that are quantized already, as IREE's users run SDXL's UNet.

Weights are int8 with a scale for each output channel. An input is rounded to int8 by one static
scale. The product is summed in i32 and scaled back to the input's type.
"""

from abc import ABC, abstractmethod

import torch
import torch.ao.quantization.fx._decomposed  # Defines torch.ops.quantized_decomposed.
from torch import Tensor, nn
from torch.nn import functional

from mlassay.references.int8 import LARGEST_LEVEL

# `Tensor.to` adds an assertion to the graph for each conversion, and these layers have thousands.
_convert = torch.ops.prims.convert_element_type.default


class Int8Layer(nn.Module, ABC):
    """Holds the shapes of a float layer's parameters, and no values."""

    def __init__(self, layer: nn.Linear | nn.Conv2d) -> None:
        super().__init__()
        channels = layer.weight.shape[0]
        self.weight = _parameter(*layer.weight.shape, dtype=torch.int8)
        self.weight_scale = _parameter(channels)
        self.input_scale = _parameter(1)
        self.bias = layer.bias

    def forward(self, features: Tensor) -> Tensor:
        input_scale = _convert(self.input_scale, torch.float32)  # Promotes all that follows.
        levels = torch.round(features / input_scale).clamp(-LARGEST_LEVEL, LARGEST_LEVEL)
        sums = self.product(_convert(levels, torch.int8))
        result = sums * self.by_channel(input_scale * self.weight_scale)
        if self.bias is not None:
            result = result + self.by_channel(self.bias)
        converted: Tensor = _convert(result, features.dtype)
        return converted

    @abstractmethod
    def product(self, levels: Tensor) -> Tensor:
        """Return the exact integer sums."""

    @abstractmethod
    def by_channel(self, values: Tensor) -> Tensor:
        """Shape one value for each output channel so that it broadcasts over the result."""


class Int8Linear(Int8Layer):
    def product(self, levels: Tensor) -> Tensor:
        sums = torch._int_mm(levels.flatten(0, -2), self.weight.t())
        return sums.reshape(*levels.shape[:-1], -1)

    def by_channel(self, values: Tensor) -> Tensor:
        return values


class Int8Conv(Int8Layer):
    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__(layer)
        self.stride, self.padding = layer.stride, layer.padding

    def product(self, levels: Tensor) -> Tensor:
        # PyTorch has no int8 convolution that sums in i32. IREE makes one of this pattern, and
        # PyTorch runs it in f32, which is exact while the sums stay below 2**24.
        levels, weight = _dequantized(levels), _dequantized(self.weight)
        return functional.conv2d(levels, weight, None, self.stride, self.padding)

    def by_channel(self, values: Tensor) -> Tensor:
        return values.view(-1, 1, 1)


def quantize_blocks(unet: nn.Module) -> None:
    """Replace the layers of the UNet's blocks. Its ends and its time embeddings stay in float."""
    for path, layer in list(unet.named_modules()):
        if not path.startswith(("down_blocks", "mid_block", "up_blocks")) or "time_emb" in path:
            continue
        if isinstance(layer, nn.Linear):
            unet.set_submodule(path, Int8Linear(layer))
        elif isinstance(layer, nn.Conv2d):
            unet.set_submodule(path, Int8Conv(layer))


def _dequantized(levels: Tensor) -> Tensor:
    values: Tensor = torch.ops.quantized_decomposed.dequantize_per_tensor(
        levels, 1.0, 0, -LARGEST_LEVEL, LARGEST_LEVEL, torch.int8
    )
    return values


def _parameter(*shape: int, dtype: torch.dtype = torch.float32) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)
