"""IREE's `sharktank_models`: quality tests and benchmarks, one to a JSON file.

A file is named SUBMODEL_BACKEND.json, in a folder named after its model. Variables of the
environment choose the back end, the chip and the SKU. A benchmark defines no module of its own: it
times what the quality test of the same name compiles.

Files of another back end count as skipped. A test without `real_weights` gets zeros, and a SKU
without golden values gets a warning. The artifact folder is $IREE_TEST_FILES/artifacts by default.
"""

import glob
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from pydantic import PositiveInt, model_validator

from mlassay.cases.case import Case
from mlassay.cases.goldens import Figure, Golden, Positive, TimingRule
from mlassay.cases.iree_ci.artifacts import RemoteFiles, Url
from mlassay.cases.iree_ci.model_case import (
    ArchiveWeights,
    ModelCase,
    ModelWeights,
    Module,
    RunFlags,
    SplatWeights,
    compile_flags,
    external_directory,
    files_with_keys,
    own_config,
    read_each,
    sort_run_flags,
    value_flag,
)
from mlassay.cases.suite import Suite
from mlassay.config.lists import ListName
from mlassay.config.reading import Document, read_document
from mlassay.errors import BadFileError
from mlassay.metrics import DISPATCHES, SIZE, TIME
from mlassay.storage.download import file_name_of

_DEFAULTS = {"BACKEND": "cpu", "ROCM_CHIP": "gfx942", "SKU": "mi300"}
_SCOPE = "model"
# Not compiler_flags: with mlir, that is a module of torch_models.
_QUALITY_KEYS = ("mlir", "compile_only", "run_function", "threshold_args", "real_weights")
_BENCHMARK_KEYS = ("function_run", "benchmark_flags", "device", "golden_dispatch", "golden_size")


class _RemoteValue(Document):
    source: Url
    value: str | None = None


class _QualityFile(Document):
    mlir: Url
    compiler_flags: tuple[str, ...] = ()
    tuner_file: dict[str, str] = {}
    pipeline_mlir: Url | None = None
    pipeline_compiler_flags: tuple[str, ...] = ()
    add_pipeline_module: bool = False
    real_weights: Url | None = None
    custom_real_weights_group: str | None = None
    device: str | None = None
    run_function: str | None = None
    inputs: tuple[_RemoteValue, ...] = ()
    outputs: tuple[_RemoteValue, ...] = ()
    threshold_args: tuple[str, ...] = ()
    compile_only: bool = False
    run_test_expecting_to_fail: bool = False
    compile_chip_expecting_to_fail: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not (self.compile_only or (self.device and self.run_function)):
            raise ValueError("give 'device' and 'run_function', or set 'compile_only'")
        if self.add_pipeline_module and not self.pipeline_mlir:
            raise ValueError("'add_pipeline_module' needs a 'pipeline_mlir'")
        return self


class _BenchmarkFile(Document):
    function_run: str
    device: str
    inputs: tuple[str, ...] = ()
    benchmark_flags: tuple[str, ...] = ()
    benchmark_repetitions: PositiveInt | None = None
    benchmark_min_warmup_time: Figure | None = None
    golden_time_ms: dict[str, Figure] = {}
    golden_time_tolerance_multiplier: dict[str, Positive] = {}
    golden_dispatch: dict[str, Figure] = {}
    golden_size: dict[str, Figure] = {}
    specific_chip_to_ignore: tuple[str, ...] = ()
    real_weights_file_name: str | None = None
    modules: tuple[str, ...] = ()
    """Quality tests, as MODEL_SUBMODEL, whose modules the benchmark's own source calls."""
    compilation_required: bool = False
    mlir_file_name: str | None = None
    compile_flags: tuple[str, ...] = ()
    compiled_file_name: Any = None
    """Where the old harness put the module."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if (self.compilation_required or self.modules) and not self.mlir_file_name:
            raise ValueError("'compilation_required' and 'modules' need a 'mlir_file_name'")
        for sku in self.golden_time_ms:
            if sku not in self.golden_time_tolerance_multiplier:
                raise ValueError(f"golden_time_tolerance_multiplier has no entry for '{sku}'")
        return self


def read_cases(folder: Path, files: Sequence[str], suite: Suite) -> list[Case]:
    quality = files_with_keys(folder, files, _QUALITY_KEYS)
    if quality:  # Among these, a file with only a module's keys is a test that lacks the others.
        quality = files_with_keys(folder, files, [*_QUALITY_KEYS, "compiler_flags"])
    timed = [f for f in files_with_keys(folder, files, _BENCHMARK_KEYS) if f not in quality]

    def read(file: Path) -> list[Case]:
        reader = _SharktankReader(file, suite)
        return [reader.benchmark()] if file in timed else reader.quality()

    def marks_of(file: Path) -> tuple[str, ...]:
        return ("quality",) if quality and file not in timed else ("benchmark",)

    return read_each([*quality, *timed], suite, read, marks_of)


@dataclass(frozen=True)
class _Submodel:
    """What a quality test compiles, which benchmarks use too."""

    group: str
    """MODEL_SUBMODEL, by which benchmarks and the artifact folder know it."""
    test: _QualityFile
    module: Module
    weights: ModelWeights


class _SharktankReader:
    """Turns one file into its cases, and collects the remote files that they name."""

    def __init__(self, file: Path, suite: Suite) -> None:
        self._file, self._suite = file, suite
        self._variables = {name: os.environ.get(name) or text for name, text in _DEFAULTS.items()}
        self._chip, self._sku = self._variables["ROCM_CHIP"], self._variables["SKU"]
        self._backend = file.stem.rpartition("_")[2]
        self._external = external_directory(suite, file.parent)
        self._remote = RemoteFiles()

    def quality(self) -> list[Case]:
        submodel = self._submodel(self._file)
        test, modules, beside = submodel.test, [submodel.module], []
        reasons = self._expected_failures(test)
        if test.pipeline_mlir:
            source = self._fetched(test.pipeline_mlir, submodel.group, "pipeline")
            pipeline = Module("pipeline", source, self._flags(test.pipeline_compiler_flags))
            if test.add_pipeline_module:
                modules.append(pipeline)
            else:
                beside.append(self._case("_pipeline", [pipeline], reasons))
        if test.compile_only:
            return [self._case("", modules, reasons), *beside]
        values = []
        for name, entries in (("input", test.inputs), ("expected_output", test.outputs)):
            for entry in entries:
                file = self._fetched(entry.source, submodel.group)
                values.append(value_flag(name, entry.value, file))
        call = [f"--device={test.device}", f"--function={test.run_function}"]
        flags = sort_run_flags([*call, *test.threshold_args, *values], self._file)
        case = self._case("", modules, reasons, flags, weights=(submodel.weights,))
        return [case, *beside]

    def benchmark(self) -> Case:
        test = read_document(self._file, _BenchmarkFile)
        has_own_source = test.modules or test.compilation_required
        groups = test.modules if has_own_source else (_group_of(self._file),)
        submodels = [self._submodel(self._quality_file(group)) for group in groups]
        modules = [submodel.module for submodel in submodels]
        if has_own_source:
            source = str(self._external / str(test.mlir_file_name))
            modules.append(Module("pipeline", source, self._flags(test.compile_flags)))
        texts = [f"--device={test.device}", f"--function={test.function_run}"]
        texts += [f"--input={value}" for value in test.inputs]
        for key in ("benchmark_repetitions", "benchmark_min_warmup_time"):
            if (value := getattr(test, key)) is not None:
                texts.append(f"--{key}={value}")
        flags = sort_run_flags([*texts, *test.benchmark_flags], self._file)
        reasons = {}
        if self._chip in test.specific_chip_to_ignore:
            reasons[ListName.SKIP_COMPILE] = f"specific_chip_to_ignore has {self._chip}"
        case = self._case(
            "_benchmark",
            modules,
            reasons,
            flags,
            weights=tuple(self._timed_weights(test, submodel) for submodel in submodels),
            timing=TimingRule("mean", tuple(flags.timer)),
            goldens=self._goldens(test),
            warnings=self._missing_sku_warnings(test),
        )
        return replace(case, marks=("benchmark",))

    def _case(
        self,
        suffix: str,
        modules: Sequence[Module],
        reasons: Mapping[ListName, str],
        flags: RunFlags | None = None,
        **fields: Any,
    ) -> ModelCase:
        """Without run flags, the test only compiles."""
        file, chosen = self._file, self._variables["BACKEND"]
        target = [self._chip, self._sku] if self._backend == "rocm" else []
        piped = "+pipeline" if modules[-1].name == "pipeline" else ""
        name = ".".join([file.parent.name, file.stem + piped, *target])
        device_flags = flags.device if flags else ()
        return ModelCase(
            self._suite,
            file.parent,
            file,
            file.stem + suffix,
            tuple(module.source for module in modules),
            remote_files=self._remote.by_name,
            marks=("quality",),
            skip=None if chosen in file.name else f"BACKEND={chosen} leaves out {self._backend}",
            own_config=own_config(name, modules, device_flags, reasons, self._variables),
            compile_only=flags is None,
            invocation_flags=tuple(flags.invocation) if flags else (),
            **fields,
        )

    def _submodel(self, file: Path) -> _Submodel:
        test, group = read_document(file, _QualityFile), _group_of(file)
        flags = list(test.compiler_flags)
        if spec := test.tuner_file.get(self._sku):
            flags.append(f"--iree-codegen-transform-dialect-library={spec}")
        module = Module(group, self._fetched(test.mlir, group, group), self._flags(flags))
        if not test.real_weights:
            return _Submodel(group, test, module, SplatWeights(_SCOPE, module))
        archive = self._fetched(test.real_weights, test.custom_real_weights_group or group)
        return _Submodel(group, test, module, ArchiveWeights(_SCOPE, archive))

    def _quality_file(self, group: str) -> Path:
        """Look in the folders beside the benchmarks' own, which IREE calls quality_tests."""
        root = self._file.parent.parent.parent
        for file in sorted(root.glob(f"*/*/*_{glob.escape(self._backend)}.json")):
            named = _group_of(file) == group
            if named and files_with_keys(file.parent, [file.name], _QUALITY_KEYS):
                return file
        raise BadFileError(
            f"{self._file}: no quality test defines the module {group} for {self._backend}; "
            f"it belongs in {root / 'quality_tests'}, as MODEL/SUBMODEL_{self._backend}.json"
        )

    def _timed_weights(self, test: _BenchmarkFile, submodel: _Submodel) -> ModelWeights:
        """A file other than the quality test's has no URL, and must be in the artifact folder."""
        name, url = test.real_weights_file_name, submodel.test.real_weights
        if name in (None, file_name_of(url) if url else "fake_weights.irpa"):
            return submodel.weights
        return ArchiveWeights(_SCOPE, str(self._artifacts / submodel.group / str(name)))

    def _goldens(self, test: _BenchmarkFile) -> tuple[Golden, ...]:
        factor = test.golden_time_tolerance_multiplier.get(self._sku, 1.0)
        rules = [
            (DISPATCHES, "golden_dispatch", 1.0),
            (SIZE, "golden_size", 1.0),
            (TIME, "golden_time_ms", factor),
        ]
        goldens = []
        for metric, key, factor in rules:
            if value := getattr(test, key).get(self._sku):
                origin = f"{key}.{self._sku} in {self._file.name}"
                goldens.append(Golden(metric, value, origin, factor))
        return tuple(goldens)

    def _missing_sku_warnings(self, test: _BenchmarkFile) -> tuple[str, ...]:
        skus = sorted({*test.golden_time_ms, *test.golden_dispatch, *test.golden_size})
        if not skus or self._sku in skus:
            return ()
        return (f"no golden value is for SKU={self._sku}; the test has {', '.join(skus)}",)

    def _expected_failures(self, test: _QualityFile) -> dict[ListName, str]:
        reasons = {}
        if self._chip in test.compile_chip_expecting_to_fail:
            reasons[ListName.COMPILE_FAILURES] = f"compile_chip_expecting_to_fail has {self._chip}"
        if test.run_test_expecting_to_fail:
            reasons[ListName.RUN_FAILURES] = "run_test_expecting_to_fail is set"
        return reasons

    def _flags(self, flags: Sequence[str]) -> tuple[str, ...]:
        chip = [f"--iree-rocm-target={self._chip}"] if self._backend == "rocm" else []
        return compile_flags([*flags, *chip], self._external)

    def _fetched(self, url: str, group: str, stem: str | None = None) -> str:
        return self._remote.add(url, stem, copy=self._artifacts / group / file_name_of(url))

    @property
    def _artifacts(self) -> Path:
        root = Path(os.environ.get("IREE_TEST_FILES", "")).expanduser().absolute()
        return self._suite.directories.artifacts or root / "artifacts"


def _group_of(file: Path) -> str:
    return f"{file.parent.name}_{file.stem.rpartition('_')[0]}"
