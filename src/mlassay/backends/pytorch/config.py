"""The `pytorch` section of a config."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from mlassay.backends.workers.client import WorkerOptions

_CHIP_PREFIXES = {"hip": "gfx", "cuda": "sm_"}


class PyTorchOptions(WorkerOptions):
    """Where PyTorch runs a model, and whether it compiles it first."""

    device: Literal["cpu", "cuda", "hip"]
    """`cuda` is an NVIDIA GPU, and `hip` an AMD one. If there is none, the run exits with 4."""
    chip: Annotated[str, Field(pattern=r"^(gfx[0-9a-f]+|sm_\d+)$")] | None = None
    """The AMD GPU that the config is for, such as `gfx90a`, or the oldest NVIDIA one, such as
    `sm_80`. On another GPU the run exits with 4."""
    compile: Literal["default", "reduce-overhead", "max-autotune"] | None = None
    """The mode of `torch.compile`. Without one, operators run eagerly."""
    threads: PositiveInt | None = None
    """Within one operator on the CPU. By default one for each core."""

    @model_validator(mode="after")
    def _chip_suits_device(self) -> Self:
        if self.chip and not self.chip.startswith(_CHIP_PREFIXES.get(self.device, "none")):
            raise ValueError(f"the chip {self.chip} is not a '{self.device}' device")
        return self
