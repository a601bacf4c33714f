"""A recipe says how to make one case: its inputs, its graph and its reference in PyTorch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from mlassay.cases.case_file import InputSpec, OnnxCall, SeededInput
from mlassay.numerics.element_types import Shape
from mlassay.recipes.sdxl.architectures import BATCH, Size
from mlassay.recipes.sdxl.networks import SdxlNetwork

# Uniform values on ±√3 have a variance of one.
UNIT_SPREAD = round(math.sqrt(3), 3)

Load = Callable[["NetworkRecipe"], SdxlNetwork]
"""Returns a recipe's network, holding the weights and the precision of the current run."""


@dataclass(frozen=True, kw_only=True)
class Recipe(ABC):
    name: str
    """The case's folder in the suite, such as `tiny/unet_f16`."""
    module_name: str
    description: str
    inputs: tuple[InputSpec, ...]
    output_names: tuple[str, ...]
    precision: str = "f16"
    quantized: bool = False
    """Its graph rounds values to int8 itself."""
    takes_checkpoints: bool = True
    """Real weights can be pinned to it from a diffusers checkpoint."""
    for_int8_configs: bool = False
    """An f16 case that also has a tolerance for configs that quantize it."""
    only_mlir: bool = False
    only_onnx: bool = False
    """For the stacks that read ONNX. An f32 network then has tolerances for lower precisions."""

    @property
    def group(self) -> str:
        return self.name.partition("/")[0]

    @property
    def forms(self) -> tuple[str, ...]:
        """The languages in which the case holds its model."""
        if self.only_onnx:
            return ("onnx",)
        return ("mlir",) if self.only_mlir else ("mlir", "onnx")

    def holds(self, other: "Recipe") -> bool:
        """Tell whether the other's files lie in this one's folder. It is then no case itself."""
        return other.name.startswith(f"{self.name}/")

    def link_order(self) -> list["Recipe"]:
        """The recipes whose modules this one needs, itself last."""
        return [self]

    def networks(self) -> list["NetworkRecipe"]:
        return [recipe for recipe in self.link_order() if isinstance(recipe, NetworkRecipe)]

    @abstractmethod
    def compute(self, load: Load, *inputs: Tensor) -> tuple[Tensor, ...]:
        """The case's outputs according to PyTorch."""


@dataclass(frozen=True, kw_only=True)
class NetworkRecipe(Recipe):
    """A case that is one exported network."""

    skeleton: Callable[[], SdxlNetwork]
    fused_norms: bool = False
    """Leave group and layer norms as single operators, for the compiler to take apart."""
    float_twin: "NetworkRecipe | None" = None
    """Of one that is quantized: the same network in floats, from which its ONNX form is made."""

    def compute(self, load: Load, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = load(self)(*inputs)
        return outputs if isinstance(outputs, tuple) else (outputs,)


@dataclass(frozen=True, kw_only=True)
class LinkedRecipe(Recipe):
    """A case whose module calls the modules of other cases."""

    calls: tuple[Recipe, ...]
    source: Callable[[], bytes]
    reference: Callable[..., Tensor]
    """Takes a `Load`, then the inputs."""
    onnx_calls: tuple[OnnxCall, ...]
    """Its ONNX form. Models go by their paths in the suite."""
    onnx_graphs: Callable[[], dict[str, bytes]] = dict
    """Makes those of them that are its own, by their files' names."""

    def link_order(self) -> list[Recipe]:
        order = []
        for callee in self.calls:
            order += callee.link_order()
        return [*order, self]

    def compute(self, load: Load, *inputs: Tensor) -> tuple[Tensor, ...]:
        return (self.reference(load, *inputs),)


def seeded_input(name: str, shape: Shape, dtype: str = "f16", center: float = 0.0) -> InputSpec:
    seeded = SeededInput(center=center, spread=UNIT_SPREAD)
    return InputSpec(name=name, shape=shape, dtype=dtype, seeded=seeded)


def fixed_input(name: str, shape: Shape, dtype: str, values: Sequence[float]) -> InputSpec:
    return InputSpec(name=name, shape=shape, dtype=dtype, values=tuple(values))


def time_ids(size: Size, precision: str = "f16") -> InputSpec:
    """The original size, the crop's corner and the target size, for each prompt."""
    side = size.image_side
    return fixed_input("time_ids", (BATCH, 6), precision, [side, side, 0, 0, side, side] * BATCH)


TIMESTEP = fixed_input("timestep", (1,), "f32", [667])
