"""The denoising loop: in PyTorch on diffusers' own scheduler, and as MLIR that links modules."""

from importlib.resources import files
from string import Template
from typing import Any

import numpy as np
import torch
from diffusers import EulerDiscreteScheduler
from torch import Tensor, nn

from mlassay.numerics.element_types import DTYPES, describe
from mlassay.recipes.sdxl.architectures import Size

STEPS = 3


def euler_scheduler() -> Any:
    """The scheduler of SDXL base 1.0, set to `STEPS` steps."""
    scheduler = EulerDiscreteScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        timestep_spacing="leading",
        steps_offset=1,
    )
    scheduler.set_timesteps(STEPS)
    return scheduler


def denoise(
    unet: nn.Module,
    noise: Tensor,
    context: Tensor,
    pooled: Tensor,
    time_ids: Tensor,
    guidance: Tensor,
) -> Tensor:
    scheduler = euler_scheduler()
    latents: Tensor = noise * scheduler.init_noise_sigma
    for timestep in scheduler.timesteps:
        pair = scheduler.scale_model_input(torch.cat([latents, latents]), timestep)
        negative, positive = unet(pair, timestep, context, pooled, time_ids).chunk(2)
        guided = negative + guidance * (positive - negative)
        latents = scheduler.step(guided, timestep, latents).prev_sample
    return latents


def linking_module(name: str, size: Size) -> bytes:
    """Fill `templates/NAME.mlir` with the size's shapes and the scheduler's constants."""
    scheduler = euler_scheduler()
    sigmas = [_literal(sigma) for sigma in scheduler.sigmas.tolist()]
    template = Template(files(__package__).joinpath("templates", f"{name}.mlir").read_text())
    return template.substitute(
        side=size.latent_side,
        image_side=size.image_side,
        context=describe(size.context_shape, DTYPES["f16"]),
        pooled=describe(size.pooled_shape, DTYPES["f16"]),
        steps=STEPS,
        timesteps=scheduler.timesteps.tolist(),
        sigmas=f"[{', '.join(sigmas[:-1])}]",
        next_sigmas=f"[{', '.join(sigmas[1:])}]",
        noise_scale=_literal(float(scheduler.init_noise_sigma)),
    ).encode()


def _literal(value: float) -> str:
    return np.format_float_positional(np.float32(value), trim="0")
