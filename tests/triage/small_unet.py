"""Writes the tiny f16 UNet with diffusers' default width of time embedding, as a case.

IREE 3.14 cannot compile that for gfx90a. By hand: python tests/triage/small_unet.py FOLDER
"""

import sys
from dataclasses import replace
from pathlib import Path

from mlassay.recipes.sdxl.architectures import TINY
from mlassay.recipes.sdxl.catalog import model_recipes
from mlassay.recipes.sdxl.remake import remake_case


def write_small_unet(folder):
    unet = {**TINY.settings["unet"], "time_embedding_dim": None}
    size = replace(TINY, settings={**TINY.settings, "unet": unet})
    _, recipe, *_ = model_recipes(size, unets={"f16": "unet_f16"})
    remake_case(replace(recipe, name=folder.name), folder.parent, None, print)
    return folder


if __name__ == "__main__":
    write_small_unet(Path(sys.argv[1]).absolute())
