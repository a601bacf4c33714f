"""IREE's `torch_models`: quality, benchmark and compstat tests, one to a JSON file.

A test names its modules, each a JSON file of its own with the URL of its MLIR and its flags.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, NonNegativeInt, model_validator

from mlassay.cases.case import Case
from mlassay.cases.goldens import DEFAULT_TIME_FACTOR, Figure, Golden, Positive, TimingRule
from mlassay.cases.iree_ci.artifacts import Url, by_manifest
from mlassay.cases.iree_ci.model_case import (
    ArchiveWeights,
    ModelCase,
    ModelWeights,
    Module,
    RandomWeights,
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
from mlassay.config.reading import Document, did_you_mean, read_document, words_under
from mlassay.errors import BadFileError
from mlassay.metrics import DISPATCHES, SIZE, TIME

_KEYS = ("type", "markers", "modules", "run_args", "golden_dispatch_count", "golden_binary_size")
# pytest would act on these markers without a record of it, so they become entries of lists.
_MARKER_LISTS = {
    "skip": (ListName.SKIP_COMPILE,),
    "xfail": (ListName.COMPILE_FAILURES, ListName.RUN_FAILURES),
}


class _ModuleFile(Document):
    mlir: Url
    compiler_flags: tuple[str, ...] = ()


class _ValueEntry(Document):
    url: Url | None = None
    value: str | None = None

    @model_validator(mode="after")
    def _is_given(self) -> Self:
        if not (self.url or self.value):
            raise ValueError("give a 'url', a 'value' or both")
        return self


class _WeightsEntry(Document):
    type: Literal["url", "random"]
    scope: str
    url: Url | None = None
    module: str | None = None
    seed: NonNegativeInt | None = None

    @model_validator(mode="after")
    def _has_its_keys(self) -> Self:
        needed = {"url": ("url",), "random": ("module", "seed")}
        for key in needed[self.type]:
            if getattr(self, key) is None:
                raise ValueError(f"weights of the type '{self.type}' need the key '{key}'")
        return self


class _TestType(BaseModel):
    type: Literal["quality", "benchmark", "compstat"]


class _MarkedTest(Document):
    type: str
    markers: tuple[Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w.+-]*$")], ...]


class _CompstatTest(_MarkedTest):
    module: str
    golden_dispatch_count: Figure | None = None
    golden_binary_size: Figure | None = None


class _QualityTest(_MarkedTest):
    modules: Annotated[tuple[str, ...], Field(min_length=1)]
    weights: tuple[_WeightsEntry, ...] = ()
    inputs: tuple[_ValueEntry, ...] = ()
    outputs: tuple[_ValueEntry, ...] = ()
    """Files for the tool to write. They are dropped, as in flag files."""
    expected_outputs: tuple[_ValueEntry, ...] = ()
    run_args: tuple[str, ...] = ()


class _BenchmarkTest(_QualityTest):
    golden_time_ms: Positive | None = None
    tolerance_factor: Positive = DEFAULT_TIME_FACTOR

    @model_validator(mode="after")
    def _promises_no_check(self) -> Self:
        if self.expected_outputs:
            raise ValueError(
                "a benchmark compares nothing: 'expected_outputs' needs a quality test"
            )
        return self


def read_cases(folder: Path, files: Sequence[str], suite: Suite) -> list[Case]:
    tests = files_with_keys(folder, files, _KEYS)
    return read_each(
        tests, suite, lambda file: [_TorchModelReader(file, suite).read()], _legible_marks
    )


def _legible_marks(file: Path) -> tuple[str, ...]:
    """Return the type and the markers of a test that is malformed, as far as its text shows."""
    marks = words_under(file, r"type|mark\w*")
    return tuple(mark for mark in marks if mark not in _MARKER_LISTS)


class _TorchModelReader:
    """Turns one file into its case, and collects the remote files that it names."""

    def __init__(self, file: Path, suite: Suite) -> None:
        self._file, self._suite = file, suite
        self._remote = by_manifest(suite)

    def read(self) -> Case:
        match read_document(self._file, _TestType).type:
            case "compstat":
                return self._compstat(read_document(self._file, _CompstatTest))
            case "quality":
                return self._run(read_document(self._file, _QualityTest))
            case "benchmark":
                return self._run(read_document(self._file, _BenchmarkTest))

    def _compstat(self, test: _CompstatTest) -> Case:
        goldens = []
        for metric, key in ((DISPATCHES, "golden_dispatch_count"), (SIZE, "golden_binary_size")):
            if (value := getattr(test, key)) is not None:
                goldens.append(Golden(metric, value, f"{key} in {self._file.name}"))
        return self._case(test, [test.module], (), compile_only=True, goldens=tuple(goldens))

    def _run(self, test: _QualityTest) -> Case:
        values = [
            *(self._value_flag("input", argument) for argument in test.inputs),
            *(self._value_flag("expected_output", argument) for argument in test.expected_outputs),
        ]
        flags = sort_run_flags([*values, *test.run_args], self._file)
        fields: dict[str, Any] = {
            "invocation_flags": tuple(flags.invocation),
            "weights": tuple(map(self._weights, test.weights)),
        }
        if isinstance(test, _BenchmarkTest):
            fields["timing"] = TimingRule("minimum", tuple(flags.timer))
            if test.golden_time_ms:
                origin = f"golden_time_ms in {self._file.name}"
                golden = Golden(TIME, test.golden_time_ms, origin, test.tolerance_factor)
                fields["goldens"] = (golden,)
        return self._case(test, test.modules, flags.device, **fields)

    def _case(
        self, test: _MarkedTest, names: Sequence[str], device_flags: Sequence[str], **fields: Any
    ) -> Case:
        file, modules = self._file, [self._module(name) for name in names]
        reasons: dict[ListName, str] = {}
        for marker in test.markers:
            reasons |= dict.fromkeys(_MARKER_LISTS.get(marker, ()), f"marked {marker}")
        stems = [modules[0].name.replace("modules/", ""), *(Path(m.name).name for m in modules[1:])]
        return ModelCase(
            self._suite,
            file.parent,
            file,
            file.stem,
            tuple(module.source for module in modules),
            remote_files=self._remote.by_name,
            marks=(test.type, *(marker for marker in test.markers if marker not in _MARKER_LISTS)),
            own_config=own_config("+".join(stems), modules, device_flags, reasons),
            **fields,
        )

    def _module(self, name: str) -> Module:
        definition = read_document(self._module_file(name), _ModuleFile)
        source = self._remote.add(definition.mlir, os.path.normpath(name))
        external = external_directory(self._suite, self._file.parent)
        return Module(name, source, compile_flags(definition.compiler_flags, external))

    def _module_file(self, name: str) -> Path:
        """Without --module-directory, take the nearest folder above the test that has it."""
        given = self._suite.directories.modules
        folders = [given] if given else list(self._file.parents)
        paths = [folder / f"{name.removesuffix('.json')}.json" for folder in folders]
        if found := next(filter(Path.is_file, paths), None):
            return found
        near = []
        for path in paths:
            near += [file.stem for file in path.parent.glob("*")]
        where = f"in {given}" if given else "above the test (see --module-directory)"
        hint = did_you_mean(Path(name).name, near)
        raise BadFileError(f"{self._file}: the module '{name}' is not defined {where}{hint}")

    def _weights(self, weights: _WeightsEntry) -> ModelWeights:
        if weights.type == "url":
            return ArchiveWeights(weights.scope, self._remote.add(str(weights.url)))
        return RandomWeights(weights.scope, self._module(str(weights.module)), weights.seed or 0)

    def _value_flag(self, name: str, argument: _ValueEntry) -> str:
        file = self._remote.add(argument.url) if argument.url else None
        return value_flag(name, argument.value, file)
