"""The cases made of whole SDXL models, at either size, and `RECIPES`: every case by its name."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from mlassay.cases.case_file import InputSpec, OnnxCall
from mlassay.cases.onnx_model import MODEL_FILE
from mlassay.recipes.sdxl.architectures import (
    BATCH,
    FULL,
    LATENT_CHANNELS,
    PIXELS_PER_LATENT,
    TINY,
    TOKENS,
    Size,
    clip,
)
from mlassay.recipes.sdxl.block_recipes import block_recipes
from mlassay.recipes.sdxl.denoising import (
    STEPS,
    denoise,
    linking_module,
    loop_calls,
    scheduler_graphs,
)
from mlassay.recipes.sdxl.int8_layers import quantize_blocks
from mlassay.recipes.sdxl.networks import PromptEncoder, Unet, VaeDecoder
from mlassay.recipes.sdxl.recipes import (
    TIMESTEP,
    LinkedRecipe,
    Load,
    NetworkRecipe,
    Recipe,
    fixed_input,
    seeded_input,
    time_ids,
)

_START_TOKEN, _END_TOKEN = 49406, 49407
# Ids from CLIP's vocabulary. The negative prompt is empty, so the two rows end at different places.
PROMPT_TOKENS = (320, 1125, 539, 550, 18376, 6765, 320, 4558, 525, 7496)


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


_SHALLOW = Size(
    name="tiny",
    latent_side=8,
    settings={
        "text_encoder": clip(width=8, layers=2, heads=2),
        "text_encoder_2": clip(width=8, layers=2, heads=2) | {"projection_dim": 64},
        "unet": _SHALLOW_UNET,
        "vae": {"block_out_channels": (4, 4, 8, 8), "layers_per_block": 1, "norm_num_groups": 2},
    },
)


class QuantizableUnet(Unet):
    """With the usual queries, most of the weights of an attention over 4,096 keys round to zero."""

    self_attention_gain = 0.5


class Int8Unet(Unet):
    def __init__(self, size: Size) -> None:
        super().__init__(size)
        quantize_blocks(self.unet)


def model_recipes(size: Size, unets: dict[str, str]) -> list[Recipe]:
    """`unets` names the UNet's case for each precision. The f16 one is linked into the others."""
    by_precision = {
        precision: _unet_recipe(size, name, precision) for precision, name in unets.items()
    }
    encoder, decoder = _prompt_encoder(size), _vae_decoder(size)
    scheduled = _scheduled_unet(size, by_precision["f16"])
    pipeline = _pipeline(size, encoder, scheduled, decoder)
    return [encoder, *by_precision.values(), decoder, scheduled, pipeline]


def _smallest_unet(size: Size) -> Recipe:
    """An f32 UNet on a latent so small that MIGraphX's `ref` target runs it in seconds."""
    recipe = _unet_recipe(replace(size, latent_side=8), "unet_8x8", "f32")
    description = f"One step of SDXL's UNet ({size.name}) on an 8x8 latent, as ONNX only."
    # A config that lowers the sinusoids to f16 gets their phase wrong for a large timestep.
    late = fixed_input("timestep", (1,), "f32", [9])
    inputs = tuple(late if item == TIMESTEP else item for item in recipe.inputs)
    return replace(recipe, description=description, inputs=inputs, only_onnx=True)


def _token_ids() -> tuple[InputSpec, ...]:
    def padded(name: str, padding: int) -> InputSpec:
        values = []
        for prompt in ((), PROMPT_TOKENS):
            row = [_START_TOKEN, *prompt, _END_TOKEN]
            values += row + [padding] * (TOKENS - len(row))
        return fixed_input(name, (BATCH, TOKENS), "i64", values)

    # SDXL's first tokenizer pads with the end token, its second with zero.
    return padded("token_ids", _END_TOKEN), padded("token_ids_2", 0)


def _guidance(precision: str) -> InputSpec:
    return fixed_input("guidance_scale", (1,), precision, [5])


def _onnx_call(recipe: Recipe) -> OnnxCall:
    inputs = tuple(item.name for item in recipe.inputs)
    return OnnxCall(model=f"{recipe.name}/{MODEL_FILE}", inputs=inputs, outputs=recipe.output_names)


def _conditioning(size: Size, precision: str) -> tuple[InputSpec, ...]:
    return (
        seeded_input("context", size.context_shape, precision),
        seeded_input("pooled", size.pooled_shape, precision),
        time_ids(size, precision),
    )


def _prompt_encoder(size: Size) -> NetworkRecipe:
    return NetworkRecipe(
        name=f"{size.name}/prompt_encoder",
        module_name="prompt_encoder",
        description=f"SDXL's two CLIP text models ({size.name}), on both prompts of guidance.",
        inputs=_token_ids(),
        output_names=("context", "pooled"),
        skeleton=partial(PromptEncoder, size),
    )


def _unet_recipe(size: Size, name: str, precision: str) -> NetworkRecipe:
    latents = seeded_input("latents", size.latent_shape(BATCH), precision)
    return NetworkRecipe(
        name=f"{size.name}/{name}",
        module_name="unet",
        description=f"One step of SDXL's UNet ({size.name}) for both prompts of guidance.",
        inputs=(latents, TIMESTEP, *_conditioning(size, precision)),
        output_names=("noise",),
        precision=precision,
        for_int8_configs=(size.name, precision) == ("tiny", "f16"),
        skeleton=partial(Unet, size),
    )


def _vae_decoder(size: Size, precision: str = "f16") -> NetworkRecipe:
    return NetworkRecipe(
        name=f"{size.name}/vae_decoder",
        module_name="vae_decoder",
        description=f"SDXL's VAE decoder ({size.name}), to an image {size.image_side} pixels wide.",
        inputs=(seeded_input("latents", size.latent_shape(1), precision),),
        precision=precision,
        output_names=("image",),
        skeleton=partial(VaeDecoder, size),
    )


def _scheduled_unet(size: Size, unet: NetworkRecipe, folder: str = "") -> LinkedRecipe:
    name, precision = f"{folder or size.name}/scheduled_unet", unet.precision
    return LinkedRecipe(
        name=name,
        module_name="scheduled_unet",
        description=f"{STEPS} guided Euler steps: a loop round SDXL's compiled UNet ({size.name}).",
        inputs=(
            seeded_input("noise", size.latent_shape(1), precision),
            *_conditioning(size, precision),
            _guidance(precision),
        ),
        precision=precision,
        output_names=("latents",),
        calls=(unet,),
        source=partial(linking_module, "scheduled_unet", size),
        reference=lambda load, *inputs: denoise(load(unet), *inputs),
        onnx_calls=loop_calls(name, _onnx_call(unet).model),
        onnx_graphs=partial(scheduler_graphs, size, precision),
    )


def _pipeline(
    size: Size, encoder: Recipe, scheduled: LinkedRecipe, decoder: Recipe
) -> LinkedRecipe:
    def reference(load: Load, ids: Tensor, ids_2: Tensor, noise: Tensor, *rest: Tensor) -> Tensor:
        context, pooled = encoder.compute(load, ids, ids_2)
        (latents,) = scheduled.compute(load, noise, context, pooled, *rest)
        (image,) = decoder.compute(load, latents)
        return image

    precision = scheduled.precision
    noise = seeded_input("noise", size.latent_shape(1), precision)
    return LinkedRecipe(
        name=f"{size.name}/pipeline",
        module_name="pipeline",
        description=f"SDXL ({size.name}) from tokens to an image, linking the compiled modules.",
        inputs=(*_token_ids(), noise, time_ids(size, precision), _guidance(precision)),
        precision=precision,
        output_names=("image",),
        calls=(encoder, scheduled, decoder),
        source=partial(linking_module, "pipeline", size),
        reference=reference,
        onnx_calls=(_onnx_call(encoder), *scheduled.onnx_calls, _onnx_call(decoder)),
    )


def _shallow_unet() -> NetworkRecipe:
    """Every input is seeded, so that each calibration sample varies them all."""
    recipe = _unet_recipe(_SHALLOW, "unet_shallow", "f32")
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


def _shallow_pipeline() -> LinkedRecipe:
    """Small enough for MIGraphX's `ref` target, and in f32, since its f16 rounds toward zero."""
    name = "tiny/pipeline_shallow"
    encoder = replace(_prompt_encoder(_SHALLOW), name=f"{name}/prompt_encoder", precision="f32")
    decoder = replace(_vae_decoder(_SHALLOW, "f32"), name=f"{name}/vae_decoder")
    scheduled = _scheduled_unet(_SHALLOW, _shallow_unet(), name)
    return replace(
        _pipeline(_SHALLOW, encoder, scheduled, decoder),
        name=name,
        description="SDXL from tokens to a 64x64 image, with the shallow UNet, as ONNX only.",
        only_onnx=True,
        takes_checkpoints=False,
    )


def _quantizable_unet() -> NetworkRecipe:
    return replace(
        _unet_recipe(FULL, "unet_quantizable", "f16"),
        description="One step of SDXL's UNet (full), with weights that per-tensor int8 does not "
        "ruin, as ONNX only.",
        skeleton=partial(QuantizableUnet, FULL),
        only_onnx=True,
        for_int8_configs=True,
        takes_checkpoints=False,
    )


def _wide_unet(width: int, height: int) -> NetworkRecipe:
    """At a size that is not square, no level's number of tokens is a power of two."""
    recipe = _unet_recipe(FULL, f"unet_{width}x{height}", "f16")
    sides = (height // PIXELS_PER_LATENT, width // PIXELS_PER_LATENT)
    ids = [height, width, 0, 0, height, width] * BATCH
    resized = {
        "latents": seeded_input("latents", (BATCH, LATENT_CHANNELS, *sides)),
        "time_ids": fixed_input("time_ids", (BATCH, 6), "f16", ids),
    }
    return replace(
        recipe,
        description=f"One step of SDXL's UNet (full) for an image of {width}x{height} pixels.",
        inputs=tuple(resized.get(item.name, item) for item in recipe.inputs),
        only_mlir=True,
        takes_checkpoints=False,
    )


def _int8_unet(size: Size) -> NetworkRecipe:
    """The full one's stored references, like `unet_quantizable`'s, are from torch 2.11 on an H200.

    TF32 was off.
    """
    twin = _unet_recipe(size, "unet_int8", "f16")
    return replace(
        twin,
        float_twin=twin,
        only_mlir=size is FULL,  # The stacks that read ONNX quantize full/unet_quantizable.
        description=f"One step of SDXL's UNet ({size.name}), with int8 weights by channel and "
        "static int8 activations.",
        skeleton=partial(Int8Unet, size),
        quantized=True,
        for_int8_configs=False,
        takes_checkpoints=False,
    )


RECIPES: dict[str, Recipe] = {
    recipe.name: recipe
    for recipe in (
        *model_recipes(TINY, unets={"f32": "unet_f32", "f16": "unet_f16"}),
        _smallest_unet(TINY),
        _shallow_unet(),
        _shallow_pipeline(),
        _int8_unet(TINY),
        *block_recipes(),
        *model_recipes(FULL, unets={"f16": "unet"}),
        _wide_unet(1216, 832),
        _quantizable_unet(),
        _int8_unet(FULL),
    )
}
