"""Every case that can be exported, by name."""

from mlassay.export.architectures import FULL, TINY
from mlassay.export.block_recipes import block_recipes
from mlassay.export.model_recipes import model_recipes, smallest_unet
from mlassay.export.recipes import Recipe

RECIPES: dict[str, Recipe] = {
    recipe.name: recipe
    for recipe in (
        *model_recipes(TINY, unets={"f32": "unet_f32", "f16": "unet_f16"}),
        smallest_unet(TINY),
        *block_recipes(),
        *model_recipes(FULL, unets={"f16": "unet"}),
    )
}
