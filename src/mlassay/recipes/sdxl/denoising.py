"""The denoising loop in PyTorch, on diffusers' own scheduler."""

from typing import Any

import torch
from diffusers import EulerDiscreteScheduler
from torch import Tensor, nn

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
