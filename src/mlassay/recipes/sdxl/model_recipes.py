"""The cases made of whole SDXL models, at either size."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from mlassay.cases.case_file import InputSpec
from mlassay.recipes.sdxl.architectures import BATCH, TOKENS, Size
from mlassay.recipes.sdxl.denoising import STEPS, denoise
from mlassay.recipes.sdxl.linking import linking_module
from mlassay.recipes.sdxl.networks import PromptEncoder, Unet, VaeDecoder
from mlassay.recipes.sdxl.recipes import (
    LinkedRecipe,
    Load,
    NetworkRecipe,
    Recipe,
    fixed_input,
    seeded_input,
)

_START_TOKEN, _END_TOKEN = 49406, 49407
# Ids from CLIP's vocabulary. The negative prompt is empty, so the two rows end at different places.
PROMPT_TOKENS = (320, 1125, 539, 550, 18376, 6765, 320, 4558, 525, 7496)

TIMESTEP = fixed_input("timestep", (1,), "f32", [667])
_GUIDANCE = fixed_input("guidance_scale", (1,), "f16", [5])


def model_recipes(size: Size, unets: dict[str, str]) -> list[Recipe]:
    """`unets` names the UNet's case for each precision. The f16 one is linked into the others."""
    by_precision = {
        precision: unet_recipe(size, name, precision) for precision, name in unets.items()
    }
    encoder, decoder = _prompt_encoder(size), _vae_decoder(size)
    scheduled = _scheduled_unet(size, by_precision["f16"])
    pipeline = _pipeline(size, encoder, scheduled, decoder)
    return [encoder, *by_precision.values(), decoder, scheduled, pipeline]


def smallest_unet(size: Size) -> Recipe:
    """An f32 UNet on a latent so small that MIGraphX's `ref` target runs it in seconds."""
    recipe = unet_recipe(replace(size, latent_side=8), "unet_8x8", "f32")
    description = f"One step of SDXL's UNet ({size.name}) on an 8x8 latent, as ONNX only."
    # A config that lowers the sinusoids to f16 gets their phase wrong for a large timestep.
    late = fixed_input("timestep", (1,), "f32", [9])
    inputs = tuple(late if item == TIMESTEP else item for item in recipe.inputs)
    return replace(recipe, description=description, inputs=inputs, only_onnx=True)


def time_ids(size: Size, precision: str = "f16") -> InputSpec:
    """The original size, the crop's corner and the target size, for each prompt."""
    side = size.image_side
    return fixed_input("time_ids", (BATCH, 6), precision, [side, side, 0, 0, side, side] * BATCH)


def _token_ids() -> tuple[InputSpec, ...]:
    def padded(name: str, padding: int) -> InputSpec:
        rows = [[_START_TOKEN, *prompt, _END_TOKEN] for prompt in ((), PROMPT_TOKENS)]
        values = [token for row in rows for token in row + [padding] * (TOKENS - len(row))]
        return fixed_input(name, (BATCH, TOKENS), "i64", values)

    # SDXL's first tokenizer pads with the end token, its second with zero.
    return padded("token_ids", _END_TOKEN), padded("token_ids_2", 0)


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


def unet_recipe(size: Size, name: str, precision: str) -> NetworkRecipe:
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


def _vae_decoder(size: Size) -> NetworkRecipe:
    return NetworkRecipe(
        name=f"{size.name}/vae_decoder",
        module_name="vae_decoder",
        description=f"SDXL's VAE decoder ({size.name}), to an image {size.image_side} pixels wide.",
        inputs=(seeded_input("latents", size.latent_shape(1)),),
        output_names=("image",),
        skeleton=partial(VaeDecoder, size),
    )


def _scheduled_unet(size: Size, unet: NetworkRecipe) -> LinkedRecipe:
    return LinkedRecipe(
        name=f"{size.name}/scheduled_unet",
        module_name="scheduled_unet",
        description=f"{STEPS} guided Euler steps: a loop round SDXL's compiled UNet ({size.name}).",
        inputs=(
            seeded_input("noise", size.latent_shape(1)),
            *_conditioning(size, "f16"),
            _GUIDANCE,
        ),
        output_names=("latents",),
        calls=(unet,),
        source=partial(linking_module, "scheduled_unet", size),
        reference=lambda load, *inputs: denoise(load(unet), *inputs),
    )


def _pipeline(size: Size, encoder: Recipe, scheduled: Recipe, decoder: Recipe) -> LinkedRecipe:
    def reference(load: Load, ids: Tensor, ids_2: Tensor, noise: Tensor, *rest: Tensor) -> Tensor:
        context, pooled = encoder.compute(load, ids, ids_2)
        (latents,) = scheduled.compute(load, noise, context, pooled, *rest)
        (image,) = decoder.compute(load, latents)
        return image

    noise = seeded_input("noise", size.latent_shape(1))
    return LinkedRecipe(
        name=f"{size.name}/pipeline",
        module_name="pipeline",
        description=f"SDXL ({size.name}) from tokens to an image, linking the compiled modules.",
        inputs=(*_token_ids(), noise, time_ids(size), _GUIDANCE),
        output_names=("image",),
        calls=(encoder, scheduled, decoder),
        source=partial(linking_module, "pipeline", size),
        reference=reference,
    )
