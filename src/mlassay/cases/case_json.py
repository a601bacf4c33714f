"""mlassay's own case format: a `case.json` beside the model. `case_file.py` has its model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import ClassVar, Self

from mlassay.cases.case import (
    Argument,
    Case,
    FileFinder,
    Flag,
    Invocation,
    OnnxModel,
    Remote,
    Weights,
)
from mlassay.cases.case_file import (
    CASE_FILE,
    CaseFile,
    ParameterManifest,
    TensorEntry,
    WeightsKind,
    WeightsSpec,
)
from mlassay.cases.flag_files import is_case_list
from mlassay.cases.onnx_model import (
    TensorSource,
    assembled_model,
    in_graph_order,
    is_plain,
)
from mlassay.cases.suite import Suite
from mlassay.cases.values import load_input, load_reference
from mlassay.cases.weights import converted_weights, real_weights, seeded_weights
from mlassay.config.reading import read_document, words_under
from mlassay.errors import BadFileError, OptionalFileError
from mlassay.graphs.onnx_outline import read_outline
from mlassay.numerics.element_types import DTYPES, byte_count

UNPINNED = "no real weights are pinned; see 'mlassay export --help'"
_DERIVED_ON_DEMAND = ("bf16", "fp8")
_SIZED = ("batch_size", "inputs", "outputs")


def read_cases(folder: Path, files: Sequence[str], suite: Suite) -> list[Case]:
    if CASE_FILE not in files or is_case_list(folder / CASE_FILE):
        return []
    return read_case_folder(folder, suite)


def read_case_folder(folder: Path, suite: Suite) -> list[Case]:
    file = folder / CASE_FILE
    try:
        return [*cases_of(read_document(file, CaseFile), folder, suite)]
    except BadFileError as error:
        # With its marks, so that the `-m` which was to select it still does.
        return [Case(suite, folder, file, marks=words_under(file, r"mark\w*"), problem=str(error))]


def cases_of(document: CaseFile, folder: Path, suite: Suite) -> list["JsonCase"]:
    """Return one case for each data set, or for each kind of weights."""

    def case(stated: CaseFile, variant: str = "", kind: WeightsKind | None = None) -> JsonCase:
        own_inputs = stated.weights[kind].inputs if kind else None
        return JsonCase(
            suite,
            folder,
            folder / CASE_FILE,
            variant,
            stated.modules,
            stated.onnx,
            onnx_calls=stated.onnx_calls,
            remote_files={name: Remote(f.url, f.sha256) for name, f in stated.remote_files.items()},
            marks=stated.marks,
            batch_size=stated.batch_size,
            weights_kind=kind,
            precision=stated.precision,
            input_specs=stated.inputs if own_inputs is None else own_inputs,
            skip=stated.skip,
            document=stated,
        )

    cases = []
    for data_set in document.data_sets:
        values = {key: getattr(data_set, key) for key in _SIZED}
        cases.append(case(document.model_copy(update=values), data_set.name))
    if not cases:
        cases = [case(document, kind, kind) for kind in document.weights]
    return cases or [case(document)]


@dataclass(frozen=True, kw_only=True)
class JsonCase(Case):
    document: CaseFile
    """With the inputs and outputs of this case's data set."""
    weights_kind: WeightsKind | None = None

    first_variant_is_default: ClassVar[bool] = True

    def load_invocation(
        self, files: FileFinder, config_flags: Sequence[Flag] = (), precision: str | None = None
    ) -> Invocation:
        outputs = self._own_values.outputs
        if self.weights_kind == "real_weights" and not outputs:
            raise OptionalFileError(UNPINNED)
        if precision and self.derives_tolerances(precision):
            precision = None
        unused = "the case has its own inputs; the config's are not used"
        invocation = Invocation(
            function=self.document.function,
            arguments=tuple(
                Argument(item.name, load_input(item, files)) for item in self.input_specs
            ),
            references=tuple(
                load_reference(output, precision or self.precision, files) for output in outputs
            ),
            weights=self._weights(files),
            warnings=(unused,) if config_flags else (),
            returns_state=self.document.returns_state,
        )
        if self.modules or self.onnx_calls:
            return invocation
        return in_graph_order(invocation, files)

    def onnx_model(self, files: FileFinder) -> OnnxModel:
        """A small model that is complete is used where it lies. Any other is assembled."""
        graph = files.locate(str(self.onnx))
        if not self.document.dynamic_shapes and is_plain(graph):
            return super().onnx_model(files)
        keep_dynamic = bool(self.document.data_sets) and not self.document.dynamic_shapes
        return self.assembled(files, keep_dynamic=keep_dynamic)

    def assembled(self, files: FileFinder, *, keep_dynamic: bool) -> OnnxModel:
        files = replace(files, makes_weights=True)  # They become part of the model.
        return assembled_model(
            files.locate(str(self.onnx)),
            self.input_specs,
            self.document.outputs,
            lambda name: self._source(name, str(self.onnx), files),
            files,
            keep_dynamic=keep_dynamic,
        )

    def called_model(self, name: str, files: FileFinder) -> OnnxModel:
        """It shares its place in the cache with a case of that model alone."""
        graph, inputs = files.locate(name), []
        for key, declared in read_outline(graph).inputs.items():
            if not declared.is_static:
                raise BadFileError(f"{graph}: 'onnx_calls' needs a static shape for '{key}'")
            inputs.append(TensorEntry(name=key, shape=declared.sized(1), dtype=declared.dtype))
        source_of = partial(self._source, graph=name, files=files)
        return assembled_model(graph, inputs, (), source_of, files)

    def external_weight_bytes(self, files: FileFinder) -> int | None:
        if not self.modules:
            weights = self.onnx_model(files).weights
            source = weights.source if weights else None
            return source.stat().st_size if isinstance(source, Path) else 0
        size = 0
        for name in self.document.parameters.values():
            manifest = read_document(files.locate(name), ParameterManifest)
            size += sum(byte_count(p.shape, DTYPES[p.dtype]) for p in manifest.parameters)
        return size

    def onnx_form(self) -> Self:
        document = self.document.model_copy(update={"modules": (), "function": None})
        return replace(self, modules=(), document=document)

    def without_references(self) -> Self:
        weights = {
            kind: spec.model_copy(update={"outputs": ()})
            for kind, spec in self.document.weights.items()
        }
        document = self.document.model_copy(update={"outputs": (), "weights": weights})
        return replace(self, document=document)

    def has_tolerances(self, precision: str) -> bool | None:
        outputs = self._own_values.outputs
        if not outputs:  # A kind of weights that compares nothing goes with the kinds that do.
            for spec in self.document.weights.values():
                outputs += spec.outputs
        inexact = [output for output in outputs if output.tolerances]
        if not inexact:
            return None
        stored = all(precision in output.tolerances for output in inexact)
        return stored or self.derives_tolerances(precision)

    def derives_tolerances(self, precision: str) -> bool:
        """Tolerances that were written by hand say that the simulation does not suit the model."""
        if precision not in _DERIVED_ON_DEMAND or self.precision != "f32" or not self.onnx:
            return False
        stated = [output.tolerances for output in self._own_values.outputs if output.tolerances]
        if all(precision in tolerances for tolerances in stated):
            return False
        return all("f32" in tolerances and tolerances["f32"].basis for tolerances in stated)

    @property
    def element_types(self) -> set[str]:
        return super().element_types | {output.dtype for output in self._own_values.outputs}

    @property
    def _own_values(self) -> WeightsSpec:
        if self.weights_kind:
            return self.document.weights[self.weights_kind]
        return WeightsSpec(outputs=self.document.outputs)

    def _weights(self, files: FileFinder) -> tuple[Weights, ...]:
        if self.modules or self.onnx_calls:
            scopes = [*self.document.parameters, *self.document.weight_files]
            return tuple(Weights(scope, self._scope_values(scope, files)) for scope in scopes)
        weights = self.onnx_model(files).weights
        return (weights,) if weights else ()

    def _scope_values(self, scope: str, files: FileFinder) -> TensorSource:
        """Return one scope's values for this kind of weights, making or fetching them."""
        if own := self.document.weight_files.get(scope):
            path = files.locate(own.file)
            return converted_weights(path, own.dtype, files) if own.dtype else path
        path = files.locate(self.document.parameters[scope])
        manifest = read_document(path, ParameterManifest)
        if self.weights_kind == "splats":
            return manifest
        if self.weights_kind == "seeded":
            return seeded_weights(manifest, path, files)
        pin = self._own_values
        if not pin.outputs:
            raise OptionalFileError(UNPINNED)
        if scope not in pin.sources:
            raise BadFileError(f"{self.file}: real_weights has no source for '{scope}'")
        return real_weights(manifest, pin.sources[scope], files)

    def _source(self, location: str, graph: str, files: FileFinder) -> TensorSource:
        """An external tensor's location is a parameter scope, or else a file beside the graph."""
        if location not in self.document.parameters:
            return files.locate(str(Path(graph).parent / location))
        source = self._scope_values(location, files)
        if isinstance(source, Path) and source.suffix != ".safetensors":
            raise OptionalFileError(
                f"the weights are pinned as {source.name}, which only IREE reads"
            )
        return source
