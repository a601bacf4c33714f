"""Layers of the full-size UNet as cases of their own, on few positions so that a CPU runs them."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import cache, partial
from typing import Any

from torch import Tensor, nn

from mlassay.cases.case_file import InputSpec
from mlassay.recipes.sdxl.architectures import BATCH, FULL, skeleton
from mlassay.recipes.sdxl.networks import SdxlNetwork
from mlassay.recipes.sdxl.recipes import TIMESTEP, NetworkRecipe, Recipe, seeded_input, time_ids


@cache
def _full_unet() -> Any:
    """It takes most of a second to build, so the blocks copy their parts from one."""
    return skeleton(FULL, "unet")


class Layer(SdxlNetwork):
    """One layer of the UNet, whose parameters keep their keys in the checkpoint."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self.path = path
        self.layer = deepcopy(_full_unet().get_submodule(path))

    def scoped_parameters(self) -> Iterator[tuple[str, str, nn.Module, str]]:
        for _, key, layer, name in super().scoped_parameters():
            yield "unet", f"{self.path}.{key.removeprefix('.')}", layer, name

    def forward(self, *inputs: Tensor) -> Any:
        return self.layer(*inputs)


class TimeEmbedding(SdxlNetwork):
    """The sum of the timestep's embedding and that of the pooled text and the image sizes."""

    def __init__(self) -> None:
        super().__init__()
        used = ("time_proj", "time_embedding", "add_time_proj", "add_embedding")
        unused = [part for name, part in _full_unet().named_children() if name not in used]
        self.unet = deepcopy(_full_unet(), dict.fromkeys(map(id, unused)))  # Each becomes None.

    def forward(self, timestep: Tensor, pooled: Tensor, time_ids: Tensor) -> Any:
        # The UNet reads only the batch size and the type from `sample`.
        time = self.unet.time_embedding(self.unet.get_time_embed(sample=pooled, timestep=timestep))
        added = {"text_embeds": pooled, "time_ids": time_ids}
        return time + self.unet.get_aug_embed(time, None, added)


def block_recipes() -> list[Recipe]:
    # A sum that loses precision shows only on values that are not centered, as real ones are not.
    uncentered = seeded_input("features", (BATCH, 320, 16, 16), center=1.0)
    transformer = "mid_block.attentions.0.transformer_blocks.0"
    return [
        _block(
            "time_embedding",
            "The UNet's sinusoidal embeddings of the timestep and the image sizes, and their MLPs.",
            TimeEmbedding,
            TIMESTEP,
            seeded_input("pooled", FULL.pooled_shape),
            time_ids(FULL),
        ),
        _block(
            "group_norm",
            "A group norm of 320 channels, spelt out with f32 statistics as in the models.",
            partial(Layer, "conv_norm_out"),
            uncentered,
        ),
        _block(
            "group_norm_fused",
            "The same group norm as one operator, which is how torch.export leaves it by default.",
            partial(Layer, "conv_norm_out"),
            uncentered,
            fused_norms=True,
        ),
        _block(
            "resnet",
            "A resnet block from 320 to 640 channels, with its time projection and shortcut.",
            partial(Layer, "down_blocks.1.resnets.0"),
            _image(channels=320, side=8),
            seeded_input("time", (BATCH, 1280)),
        ),
        _block(
            "self_attention",
            "Self-attention with 10 heads of 64 channels.",
            partial(Layer, "down_blocks.1.attentions.0.transformer_blocks.0.attn1"),
            _sequence(length=128, channels=640),
        ),
        _block(
            "cross_attention",
            "Attention with 20 heads of 64 channels, from the image to 77 tokens of text.",
            partial(Layer, f"{transformer}.attn2"),
            _sequence(length=32, channels=1280),
            seeded_input("context", FULL.context_shape),
        ),
        _block(
            "feed_forward",
            "The transformer's GEGLU feed-forward layer of 1,280 channels.",
            partial(Layer, f"{transformer}.ff"),
            _sequence(length=32, channels=1280),
        ),
        _block(
            "downsample",
            "A 3x3 convolution of stride 2 on 320 channels.",
            partial(Layer, "down_blocks.0.downsamplers.0"),
            _image(channels=320, side=16),
        ),
        _block(
            "upsample",
            "Nearest-neighbour doubling and a 3x3 convolution on 640 channels.",
            partial(Layer, "up_blocks.1.upsamplers.0"),
            _image(channels=640, side=4),
        ),
    ]


def _block(
    name: str,
    description: str,
    network: Callable[[], SdxlNetwork],
    *inputs: InputSpec,
    fused_norms: bool = False,
) -> NetworkRecipe:
    return NetworkRecipe(
        name=f"blocks/{name}",
        module_name=name,
        description=description,
        inputs=inputs,
        output_names=("output",),
        skeleton=network,
        fused_norms=fused_norms,
    )


def _image(channels: int, side: int) -> InputSpec:
    return seeded_input("features", (BATCH, channels, side, side))


def _sequence(length: int, channels: int) -> InputSpec:
    return seeded_input("features", (BATCH, length, channels))
