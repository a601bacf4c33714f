"""The four networks of SDXL base 1.0, at their real size and at a tiny one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection

# A batch is one image under guidance: the negative prompt, then the prompt.
BATCH = 2
TOKENS = 77
LATENT_CHANNELS = 4
PIXELS_PER_LATENT = 8
VAE_SCALING_FACTOR = 0.13025

_SHARED_SETTINGS: dict[str, dict[str, Any]] = {
    # The checkpoint's `eos_token_id` of 2 makes transformers pool at the highest token id.
    "text_encoder": {"hidden_act": "quick_gelu", "eos_token_id": 2, "bos_token_id": 0},
    "text_encoder_2": {"hidden_act": "gelu", "eos_token_id": 2, "bos_token_id": 0},
    "unet": {"addition_embed_type": "text_time", "use_linear_projection": True},
    "vae": {
        "down_block_types": ("DownEncoderBlock2D",) * 4,
        "up_block_types": ("UpDecoderBlock2D",) * 4,
        "scaling_factor": VAE_SCALING_FACTOR,
        "force_upcast": False,
    },
}


@dataclass(frozen=True)
class Size:
    """One size of SDXL. `settings` holds each component's constructor arguments, by scope."""

    name: str
    latent_side: int
    settings: Mapping[str, Mapping[str, Any]]

    @property
    def image_side(self) -> int:
        return self.latent_side * PIXELS_PER_LATENT

    def latent_shape(self, batch: int) -> tuple[int, ...]:
        return (batch, LATENT_CHANNELS, self.latent_side, self.latent_side)

    @property
    def context_shape(self) -> tuple[int, ...]:
        return (BATCH, TOKENS, self.settings["unet"]["cross_attention_dim"])

    @property
    def pooled_shape(self) -> tuple[int, ...]:
        return (BATCH, self.settings["text_encoder_2"]["projection_dim"])


def clip(width: int, layers: int, heads: int) -> dict[str, int]:
    return {
        "hidden_size": width,
        "projection_dim": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
    }


FULL = Size(
    name="full",
    latent_side=128,
    settings={
        "text_encoder": clip(width=768, layers=12, heads=12),
        "text_encoder_2": clip(width=1280, layers=32, heads=20),
        "unet": {
            "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
            "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
            "block_out_channels": (320, 640, 1280),
            "layers_per_block": 2,
            "transformer_layers_per_block": (1, 2, 10),
            "attention_head_dim": (5, 10, 20),
            "cross_attention_dim": 768 + 1280,
            "addition_time_embed_dim": 256,
            "projection_class_embeddings_input_dim": 1280 + 6 * 256,
        },
        "vae": {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2},
    },
)

# Groups hold several channels: with one each, a group norm would cancel the bias before it,
# and the time embedding with it.
TINY = Size(
    name="tiny",
    latent_side=16,
    settings={
        "text_encoder": clip(width=32, layers=3, heads=2),
        "text_encoder_2": clip(width=64, layers=3, heads=2),
        "unet": {
            # Compile time grows with the number of layers, so each kind of block appears once.
            "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
            "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
            "block_out_channels": (32, 64),
            "layers_per_block": 1,
            "transformer_layers_per_block": 1,
            "attention_head_dim": (1, 2),
            "norm_num_groups": 8,
            # IREE 3.14 cannot compile the 2x128 by 128x32 product of the default for gfx90a.
            "time_embedding_dim": 96,
            "cross_attention_dim": 32 + 64,
            "addition_time_embed_dim": 32,
            "projection_class_embeddings_input_dim": 64 + 6 * 32,
        },
        "vae": {
            "block_out_channels": (8, 16, 32, 32),
            "layers_per_block": 2,
            "norm_num_groups": 4,
        },
    },
)


def construct(size: Size, scope: str) -> Any:
    """The diffusers or transformers model of one component, as its library initializes it."""
    settings = {**_SHARED_SETTINGS[scope], **size.settings[scope]}
    if scope == "unet":
        return UNet2DConditionModel(sample_size=size.latent_side, **settings)
    if scope == "vae":
        return AutoencoderKL(sample_size=size.image_side, **settings)
    model_class = CLIPTextModel if scope == "text_encoder" else CLIPTextModelWithProjection
    return model_class(CLIPTextConfig(**settings))


def skeleton(size: Size, scope: str) -> Any:
    """A component with shapes but no values, which takes no memory."""
    with torch.device("meta"):
        model = construct(size, scope)
    if scope == "vae":
        model.encoder = model.quant_conv = None
    return model.eval().requires_grad_(False)


def checkpoint_key(scope: str, parameter: str) -> str:
    """The key under which the published safetensors hold one of a component's parameters."""
    # transformers 5 dropped this prefix from CLIPTextModel; the checkpoint has it.
    if scope == "text_encoder" and not parameter.startswith("text_model."):
        return f"text_model.{parameter}"
    return parameter
