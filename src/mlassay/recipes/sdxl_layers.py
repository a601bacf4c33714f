"""The layer lists of SDXL, at five of the image sizes that it was trained on.

They are read from the bundled graphs, as `mlassay add --layers` reads them. Those are for 1024x1024
pixels, and every size that follows the image is in proportion to it, so no export is needed.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mlassay.adding.layer_lists import write_list
from mlassay.adding.layer_matching import FoundLayers
from mlassay.adding.model_layers import case_layers
from mlassay.cases.layers.operations import Attention, Conv, GroupNorm, LayerNorm, Matmul, Operation
from mlassay.cases.walk import cases_at
from mlassay.recipes.selection import bundled_suite, select
from mlassay.storage.cache import Cache
from mlassay.storage.download import Report

IMAGE_SIZES = ((1024, 1024), (1152, 896), (1216, 832), (1344, 768), (1536, 640))
"""Width and height."""
_SIDE = 1024
_FEWEST_PIXELS = 32 * 32
"""At the UNet's lowest level. Fewer rows than this are prompts or their tokens."""


def remake_lists(suite: Path, asked: Sequence[str], cache: Cache, report: Report) -> None:
    for model in select(asked, ["prompt_encoder", "unet", "unet_int8", "vae_decoder"]):
        found = case_layers(cases_at(bundled_suite() / "full" / model)[0], cache)
        if model == "unet_int8":  # The others are the f16 UNet's.
            found.counts = Counter({x: n for x, n in found.counts.items() if x.is_quantized})
        lists = {f"{model}_{w}x{h}": resized(found, w, h) for w, h in IMAGE_SIZES}
        for name, layers in ({model: found} if model == "prompt_encoder" else lists).items():
            report(f"making {suite / name}")
            write_list(suite / name, layers, f"Made from sdxl/full/{model}.", name)


def resized(found: FoundLayers, width: int, height: int) -> FoundLayers:
    counts = Counter({_resized(x, width, height): n for x, n in found.counts.items()})
    return FoundLayers(counts, found.skips)


def _resized(layer: Operation, width: int, height: int) -> Operation:
    def tokens(count: int) -> int:
        return count if count < _FEWEST_PIXELS else count * width * height // _SIDE**2

    if isinstance(layer, GroupNorm) and layer.height == 1:  # Its pixels are in one row.
        return replace(layer, width=tokens(layer.width))
    if isinstance(layer, Conv | GroupNorm):
        return replace(
            layer, height=layer.height * height // _SIDE, width=layer.width * width // _SIDE
        )
    if isinstance(layer, Attention):
        return replace(layer, queries=tokens(layer.queries), keys=tokens(layer.keys))
    assert isinstance(layer, Matmul | LayerNorm)
    return replace(layer, m=tokens(layer.m))
