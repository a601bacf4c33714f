"""The `onnxruntime` section of a config."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from mlassay.backends.quantization import QuantizingOptions
from mlassay.backends.workers.client import NonEmpty
from mlassay.config.reading import Document, did_you_mean
from mlassay.errors import UnfitError

CPU_PROVIDER = "CPUExecutionProvider"
MIGRAPHX_PROVIDER = "MIGraphXExecutionProvider"
MODEL_CACHE_OPTION = "migraphx_model_cache_dir"
TABLE_OPTION = "migraphx_int8_calibration_table_name"
NATIVE_TABLE_OPTION = "migraphx_int8_use_native_calibration_table"

Setting = bool | int | float | str


class StaticInt8(Document):
    """Static quantization to a model with QuantizeLinear and DequantizeLinear nodes."""

    operators: Annotated[tuple[NonEmpty, ...], Field(min_length=1)] = ("Conv", "Gemm", "MatMul")
    """The operators to quantize."""
    activations: Literal["int8", "uint8"] = "int8"
    """Their type. Weights are always symmetric int8."""
    symmetric: bool = True
    """Activations have no zero point. Weights never have one."""
    per_channel: bool = False
    """Give each channel of a weight a scale of its own. If unset, `sensitivity` may turn it on."""
    table: NonEmpty | None = None
    """Ranges to use instead of calibrating, relative to the config; `{case}` is the case's name."""


class OnnxRuntimeOptions(QuantizingOptions):
    """Where ONNX Runtime runs a model, and how it is quantized first."""

    providers: Annotated[tuple[NonEmpty, ...], Field(min_length=1)]
    """In order of preference. If one is absent, the run exits with 4 before any test."""
    provider_options: dict[str, dict[str, Setting]] = {}
    """By provider, options that are passed on as they are."""
    allow_cpu_fallback: bool | tuple[NonEmpty, ...] = False
    """Whether nodes may run on the CPU in place of those providers, or which operators may."""
    graph_optimization: Literal["none", "basic", "extended", "all"] = "all"
    """ONNX Runtime's level of graph optimization."""
    threads: PositiveInt | None = None
    """Within one operator. By default one for each core."""
    session_entries: dict[str, Setting] = {}
    """For `SessionOptions.add_session_config_entry`. `session.x64quantprecision` defaults to 1."""
    int8: StaticInt8 | None = None
    """Quantize each model to int8 first. `{}` takes the defaults."""
    write_tables_to: NonEmpty | None = None
    """A folder, relative to this file, that gets each case's calibration tables."""

    @model_validator(mode="after")
    def _options_take_effect(self) -> Self:
        for name in self.provider_options.keys() - set(self.providers):
            hint = did_you_mean(name, self.providers)
            raise ValueError(f"'provider_options' names {name}, which is not in 'providers'{hint}")
        for key in {"calibration", "write_tables_to"} & self.model_fields_set:
            if not self.calibrates:
                raise ValueError(f"'{key}' has no effect: this config does not calibrate")
        if self.chip and MIGRAPHX_PROVIDER not in self.providers:
            raise ValueError(f"'chip' has no effect without {MIGRAPHX_PROVIDER}")
        return self

    @model_validator(mode="after")
    def _migraphx_options_agree(self) -> Self:
        if MODEL_CACHE_OPTION in self.migraphx:
            raise ValueError(f"leave out {MODEL_CACHE_OPTION}: each case gets its own in the cache")
        # Given both of a pair, the provider drops both and carries on.
        for one, other in (("fp16", "bf16"), ("int8", "fp8")):
            if self._enables(one) and self._enables(other):
                raise ValueError(f"give only one of migraphx_{one}_enable, migraphx_{other}_enable")
        if self.int8 and self.provider_quantizes:
            raise ValueError("quantize with 'int8' or in the MIGraphX provider, not with both")
        if TABLE_OPTION in self.migraphx and not self.provider_quantizes:
            raise ValueError(f"{TABLE_OPTION} has no effect without migraphx_int8_enable")
        if self.is_on(NATIVE_TABLE_OPTION) and TABLE_OPTION not in self.migraphx:
            raise ValueError(f"{NATIVE_TABLE_OPTION} needs {TABLE_OPTION}")
        if not str(self.migraphx.get("device_id", 0)).isdecimal():
            raise ValueError("device_id must be a whole number")
        return self

    def for_piece(self) -> Self:
        whole_model_only: Any = {
            "int8": {"table"},
            "write_tables_to": True,
            "provider_options": {MIGRAPHX_PROVIDER: {TABLE_OPTION, NATIVE_TABLE_OPTION}},
        }
        general = super().for_piece().model_dump(exclude_unset=True, exclude=whole_model_only)
        return self.model_validate(general)

    def keys_for_row(
        self, eight_bits: str | None, floats: str | None, samples: str | None
    ) -> dict[str, Any]:
        keys = self._keys_to_lower(eight_bits, floats, samples)
        has_migraphx = MIGRAPHX_PROVIDER in self.providers
        int8 = keys.pop("int8", None) or {"symmetric": has_migraphx}
        if eight_bits == "int8":
            keys["int8"] = int8
        else:
            keys.pop("write_tables_to", None)
        switches = {"f16": "fp16", "bf16": "bf16", "fp8": "fp8"}
        lowering = (*switches.values(), "int8")
        options = {
            name: value
            for name, value in self.migraphx.items()
            if not any(name.startswith(f"migraphx_{word}_") for word in lowering)
        }
        for precision in switches.keys() & {eight_bits, floats}:
            if not has_migraphx:
                raise UnfitError(f"only {MIGRAPHX_PROVIDER} lowers a model to {precision}")
            options[f"migraphx_{switches[precision]}_enable"] = True
        if options or self.migraphx:
            keys.setdefault("provider_options", {})[MIGRAPHX_PROVIDER] = dict(
                sorted(options.items())
            )
        return keys

    def with_channel_scales(self) -> Self | None:
        if self.int8 is None or "per_channel" in self.int8.model_fields_set:
            return None
        settings = self.model_dump(exclude_unset=True)
        settings["int8"]["per_channel"] = True
        return self.model_validate(settings)

    def paths(self) -> list[tuple[str, ...]]:
        providers_table = "provider_options", MIGRAPHX_PROVIDER, TABLE_OPTION
        return [*super().paths(), ("int8", "table"), ("write_tables_to",), providers_table]

    @property
    def why_no_float_nodes(self) -> str | None:
        return None if self.int8 else "only the quantizer that 'int8' selects can exclude nodes"

    @property
    def migraphx(self) -> dict[str, Setting]:
        return self.provider_options.get(MIGRAPHX_PROVIDER, {})

    @property
    def provider_quantizes(self) -> bool:
        return self._enables("int8") or self._enables("fp8")

    @property
    def table(self) -> str | None:
        """The user's calibration table, for whichever of the two quantizes."""
        if self.int8:
            return self.int8.table
        return str(self.migraphx.get(TABLE_OPTION, "")) or None

    @property
    def calibrates(self) -> bool:
        return bool(self.int8 or self.provider_quantizes) and self.table is None

    @property
    def precision(self) -> str | None:
        if self.int8 or self._enables("int8"):
            return "int8"
        return "fp8" if self._enables("fp8") else self.float_precision

    @property
    def float_precision(self) -> str | None:
        if self._enables("fp16"):
            return "f16"
        return "bf16" if self._enables("bf16") else None

    def is_on(self, migraphx_option: str) -> bool:
        return str(self.migraphx.get(migraphx_option)).lower() in ("1", "true")

    def _enables(self, precision: str) -> bool:
        return self.is_on(f"migraphx_{precision}_enable")
