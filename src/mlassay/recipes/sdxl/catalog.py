"""Every case that can be exported, by name."""

from mlassay.recipes.sdxl.architectures import FULL, TINY
from mlassay.recipes.sdxl.block_recipes import block_recipes
from mlassay.recipes.sdxl.int8_recipes import int8_unet, quantizable_unet, shallow_unet
from mlassay.recipes.sdxl.model_recipes import model_recipes, smallest_unet
from mlassay.recipes.sdxl.recipes import Recipe

RECIPES: dict[str, Recipe] = {
    recipe.name: recipe
    for recipe in (
        *model_recipes(TINY, unets={"f32": "unet_f32", "f16": "unet_f16"}),
        smallest_unet(TINY),
        shallow_unet(),
        int8_unet(TINY),
        *block_recipes(),
        *model_recipes(FULL, unets={"f16": "unet"}),
        quantizable_unet(),
        int8_unet(FULL),
    )
}
