"""The `migraphx` section of a config."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from mlassay.backends.quantization import QuantizingOptions
from mlassay.backends.workers.client import NonEmpty


class MigraphxOptions(QuantizingOptions):
    """How MIGraphX parses, quantizes and compiles a model."""

    target: Literal["ref", "cpu", "gpu"]
    """MIGraphX's target. `ref` is its slow reference implementation, which needs no GPU."""
    int8: bool = False
    """Calibrate and quantize. With `fp16` or `bf16`, this comes first."""
    fp8: bool = False
    """As `int8`, but to E4M3 and for every operator's operands. Native from gfx942 on."""
    fp16: bool = False
    """Lower floating-point operators to f16."""
    bf16: bool = False
    """Lower floating-point operators to bf16."""
    int8_operators: Annotated[tuple[Literal["convolution", "dot"], ...], Field(min_length=1)] = (
        "convolution",
        "dot",
    )
    """The operators to quantize. MIGraphX 2.14 refuses just one of the two, which stops the run at
    its start."""
    float_operators: Annotated[tuple[NonEmpty, ...], Field(min_length=1)] = ("all",)
    """MIGraphX's names of the operators to lower to fp16 or bf16."""
    exhaustive_tune: bool = False
    """MIGraphX's compile option of that name: try more variants of each kernel."""
    fast_math: bool = True
    """MIGraphX's compile option of that name: allow approximate math functions."""
    offload_copy: bool = True
    """The program copies to and from the GPU itself, so its time includes the copies."""
    input_dims: dict[str, tuple[PositiveInt, ...]] = {}
    """By an input's name, the shape to compile for; by default the case's. A case runs only at its
    own shapes, so another one is for `--skip-all-runs`."""
    binding: Literal["auto", "python", "c"] = "auto"
    """`python` uses `import migraphx`, and `c` uses `libmigraphx_c`. `auto` tries them in that
    order."""
    root: NonEmpty | None = None
    """The install or build to use, relative to this file. `--migraphx-root` overrides it. Under a
    launcher it is `/opt/rocm` by default."""

    @model_validator(mode="after")
    def _options_take_effect(self) -> Self:
        if self.fp16 and self.bf16:
            raise ValueError("give only one of 'fp16' and 'bf16'")
        if self.int8 and self.fp8:
            raise ValueError("give only one of 'int8' and 'fp8'")
        needs = {
            "calibration": (self.int8 or self.fp8, "'int8' or 'fp8'"),
            "int8_operators": (self.int8, "'int8'"),
            "float_operators": (self.fp16 or self.bf16, "'fp16' or 'bf16'"),
            "chip": (self.target == "gpu", "the target 'gpu'"),
        }
        for key, (met, need) in needs.items():
            if key in self.model_fields_set and not met:
                raise ValueError(f"'{key}' has no effect without {need}")
        if self.calibration.method != "min_max":
            raise ValueError("MIGraphX calibrates only by the method 'min_max'")
        return self

    def keys_for_row(
        self, eight_bits: str | None, floats: str | None, samples: str | None
    ) -> dict[str, Any]:
        keys = self._keys_to_lower(eight_bits, floats, samples)
        wanted = {"int8": "int8", "fp8": "fp8", "fp16": "f16", "bf16": "bf16"}
        for key, precision in wanted.items():
            keys.pop(key, None)
            if precision in (eight_bits, floats):
                keys[key] = True
        if eight_bits != "int8":
            keys.pop("int8_operators", None)
        if not floats:
            keys.pop("float_operators", None)
        return keys

    def paths(self) -> list[tuple[str, ...]]:
        return [*super().paths(), ("root",)]

    @property
    def why_no_float_nodes(self) -> str:
        return (
            "MIGraphX's quantizer cannot exclude single nodes. ONNX Runtime's can, and "
            "onnxruntime_gfx90a_int8 hands its result to MIGraphX"
        )

    @property
    def float_precision(self) -> str | None:
        if self.fp16:
            return "f16"
        return "bf16" if self.bf16 else None

    @property
    def precision(self) -> str | None:
        return self.quantized_to or self.float_precision

    @property
    def quantized_to(self) -> str | None:
        if self.int8:
            return "int8"
        return "fp8" if self.fp8 else None
