"""The denoising loop: in PyTorch on diffusers' own scheduler, as MLIR that links modules, and as
ONNX models that the host calls in turn.
"""

from importlib.resources import files
from string import Template
from typing import Any

import numpy as np
import torch
from diffusers import EulerDiscreteScheduler
from onnx import GraphProto, helper
from torch import Tensor, nn

from mlassay.cases.case_file import OnnxCall
from mlassay.graphs.onnx_builder import GraphBuilder
from mlassay.numerics.element_types import DTYPES, describe
from mlassay.recipes.sdxl.architectures import BATCH, Size

STEPS = 3
_START, _STEP = "start.onnx", "step.onnx"
_STATE = ("latents", "step", "pair", "timestep")
"""What the scheduler gives: its own state, and the UNet's next inputs."""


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


def loop_calls(folder: str, unet: str) -> tuple[OnnxCall, ...]:
    """From `noise` to `latents`. The folder holds the scheduler's graphs."""
    taken: tuple[str, ...] = ("pair", "timestep", "context", "pooled", "time_ids")
    predict = OnnxCall(model=unet, inputs=taken, outputs=("predictions",))
    taken = ("latents", "step", "predictions", "guidance_scale")
    step = OnnxCall(model=f"{folder}/{_STEP}", inputs=taken, outputs=_STATE)
    start = OnnxCall(model=f"{folder}/{_START}", inputs=("noise",), outputs=_STATE)
    return (start, *(predict, step) * STEPS)


def scheduler_graphs(size: Size, precision: str) -> dict[str, bytes]:
    """The scheduler's arithmetic, which is in f32 as in the MLIR form."""
    scheduler, dtype = euler_scheduler(), DTYPES[precision]
    narrow, wide, index = map(
        helper.np_dtype_to_tensor_dtype, (dtype, DTYPES["f32"], DTYPES["i64"])
    )
    sigmas = scheduler.sigmas.numpy()
    timesteps = np.append(scheduler.timesteps.numpy(), np.float32(0))  # The last is never used.
    one, pair = (narrow, size.latent_shape(1)), (narrow, size.latent_shape(BATCH))
    counter = (index, (1,))

    def finished(build: GraphBuilder, inputs: dict[str, Any], latents: str, step: str) -> bytes:
        names = [f"next_{name}" for name in _STATE]
        latents = build("Cast", build("Cast", latents, to=narrow, output=names[0]), to=wide)
        build("Identity", step, output=names[1])
        scaled = build("Div", latents, build("Gather", np.sqrt(sigmas**2 + 1), step))
        build("Concat", *[build("Cast", scaled, to=narrow)] * BATCH, axis=0, output=names[2])
        build("Gather", timesteps, step, output=names[3])
        graph, outputs = build.graph, zip(names, (one, counter, pair, (wide, (1,))), strict=True)
        for declared, values in ((graph.input, inputs.items()), (graph.output, outputs)):
            declared.extend(helper.make_tensor_value_info(name, *kind) for name, kind in values)
        model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 18)])
        return bytes(model.SerializeToString())

    build = GraphBuilder(GraphProto(name="start"), "v")
    latents = build("Mul", build("Cast", "noise", to=wide), np.float32(scheduler.init_noise_sigma))
    start = finished(build, {"noise": one}, latents, build.constant(np.zeros(1, np.int64)))

    build = GraphBuilder(GraphProto(name="step"), "v")
    both = build("Cast", "predictions", to=wide)
    negative, positive = build.several(
        "Split", ["negative", "positive"], both, np.ones(2, np.int64)
    )
    push = build("Mul", build("Cast", "guidance", to=wide), build("Sub", positive, negative))
    change = build("Mul", build("Add", negative, push), build("Gather", np.diff(sigmas), "step"))
    latents = build("Add", build("Cast", "latents", to=wide), change)
    inputs = {"latents": one, "step": counter, "predictions": pair, "guidance": (narrow, (1,))}
    step = finished(build, inputs, latents, build("Add", "step", np.ones(1, np.int64)))
    return {_START: start, _STEP: step}


def _literal(value: float) -> str:
    return np.format_float_positional(np.float32(value), trim="0")
