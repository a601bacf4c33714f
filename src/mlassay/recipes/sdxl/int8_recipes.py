"""The UNets that exist for int8: for quantizers to work on, or quantized already."""

from dataclasses import replace
from functools import partial

from mlassay.recipes.sdxl.architectures import BATCH, FULL, TINY, Size
from mlassay.recipes.sdxl.int8_layers import quantize_blocks
from mlassay.recipes.sdxl.model_recipes import unet_recipe
from mlassay.recipes.sdxl.networks import Unet
from mlassay.recipes.sdxl.recipes import NetworkRecipe, seeded_input

# The time that MIGraphX takes to quantize for `ref` grows steeply with the number of nodes.
_SHALLOW_UNET = {
    "block_out_channels": (16, 32),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
    "mid_block_type": None,
    "up_block_types": ("UpBlock2D", "UpBlock2D"),
    "layers_per_block": 1,
    "transformer_layers_per_block": 1,
    "attention_head_dim": 2,
    "norm_num_groups": 4,
    "time_embedding_dim": 32,
    "cross_attention_dim": 16,
    "addition_time_embed_dim": 8,
    "projection_class_embeddings_input_dim": 64 + 6 * 8,
}


class QuantizableUnet(Unet):
    """With the usual queries, most of the weights of an attention over 4,096 keys round to zero."""

    self_attention_gain = 0.5


class Int8Unet(Unet):
    def __init__(self, size: Size) -> None:
        super().__init__(size)
        quantize_blocks(self.unet)


def shallow_unet() -> NetworkRecipe:
    """Every input is seeded, so that each calibration sample varies them all."""
    size = replace(TINY, latent_side=8, settings={**TINY.settings, "unet": _SHALLOW_UNET})
    recipe = unet_recipe(size, "unet_shallow", "f32")
    # A config that lowers the sinusoids to f16 gets their phase wrong for large values.
    small = {
        "timestep": seeded_input("timestep", (1,), "f32", center=8.0),
        "time_ids": seeded_input("time_ids", (BATCH, 6), "f32", center=8.0),
    }
    return replace(
        recipe,
        description="A UNet with each kind of layer of SDXL's, on two levels, as ONNX only.",
        inputs=tuple(small.get(item.name, item) for item in recipe.inputs),
        only_onnx=True,
    )


def quantizable_unet() -> NetworkRecipe:
    return replace(
        unet_recipe(FULL, "unet_quantizable", "f16"),
        description="One step of SDXL's UNet (full), with weights that per-tensor int8 does not "
        "ruin, as ONNX only.",
        skeleton=partial(QuantizableUnet, FULL),
        only_onnx=True,
        for_int8_configs=True,
        takes_checkpoints=False,
    )


def int8_unet(size: Size) -> NetworkRecipe:
    return replace(
        unet_recipe(size, "unet_int8", "f16"),
        description=f"One step of SDXL's UNet ({size.name}), with int8 weights by channel and "
        "static int8 activations.",
        skeleton=partial(Int8Unet, size),
        quantized=True,
        for_int8_configs=False,
        takes_checkpoints=False,
    )
