"""The small MLIR modules that call the compiled networks: the loop and the pipeline."""

from importlib.resources import files
from string import Template

import numpy as np

from mlassay.numerics.element_types import DTYPES, describe
from mlassay.recipes.sdxl.architectures import Size
from mlassay.recipes.sdxl.denoising import STEPS, euler_scheduler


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
