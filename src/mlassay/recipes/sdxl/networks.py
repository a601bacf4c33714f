"""Tensor-in, tensor-out wrappers round SDXL's components: the functions that get compiled."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from mlassay.recipes.sdxl.architectures import (
    TOKENS,
    VAE_SCALING_FACTOR,
    Size,
    checkpoint_key,
    skeleton,
)


class SdxlNetwork(nn.Module):
    """A function whose children are checkpoint components, each named after its scope."""

    self_attention_gain = 1.0
    """Scales the seeded queries of a UNet's self-attention. Less makes it flatter."""

    def scoped_parameters(self) -> Iterator[tuple[str, str, nn.Module, str]]:
        """Each parameter as (scope, checkpoint key, the layer that owns it, its name there)."""
        for scope, component in self.named_children():
            for path, layer in component.named_modules():
                for name, _ in layer.named_parameters(recurse=False):
                    yield scope, checkpoint_key(scope, f"{path}.{name}"), layer, name


class PromptEncoder(SdxlNetwork):
    """Both tokenizers' ids to the UNet's context and pooled embedding."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.text_encoder = skeleton(size, "text_encoder")
        self.text_encoder_2 = skeleton(size, "text_encoder_2")

    def forward(self, token_ids: Tensor, token_ids_2: Tensor) -> tuple[Tensor, Tensor]:
        # The models' own position buffers are not in the checkpoint, so they hold no values here.
        options: dict[str, Any] = {
            "position_ids": torch.arange(TOKENS).unsqueeze(0),
            "output_hidden_states": True,
        }
        first = self.text_encoder(token_ids, **options)
        second = self.text_encoder_2(token_ids_2, **options)
        context = torch.cat([first.hidden_states[-2], second.hidden_states[-2]], dim=-1)
        return context, second.text_embeds


class Unet(SdxlNetwork):
    """One prediction of the noise in a batch of latents."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.unet = skeleton(size, "unet")

    def forward(
        self, latents: Tensor, timestep: Tensor, context: Tensor, pooled: Tensor, time_ids: Tensor
    ) -> Tensor:
        added = {"text_embeds": pooled, "time_ids": time_ids}
        noise: Tensor = self.unet(latents, timestep, context, added_cond_kwargs=added).sample
        return noise


class VaeDecoder(SdxlNetwork):
    """Latents to an image. It is not clamped, since a clamp would hide wrong values."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.vae = skeleton(size, "vae")

    def forward(self, latents: Tensor) -> Tensor:
        image: Tensor = self.vae.decode(latents / VAE_SCALING_FACTOR).sample
        return image
