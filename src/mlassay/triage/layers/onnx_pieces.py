"""Pieces of an ONNX model, with the inputs that they really get and with references."""

import hashlib
import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, TensorProto

from mlassay.cases.builder import CaseBuilder
from mlassay.cases.case import Case, FileFinder, OnnxModel
from mlassay.cases.case_json import JsonCase
from mlassay.cases.onnx_model import BARE_GRAPH_FILE, MODEL_FILE
from mlassay.cases.values import load_input
from mlassay.errors import UnfitError
from mlassay.graphs import onnx_graphs
from mlassay.graphs.network import Cut
from mlassay.graphs.onnx_cutting import OnnxGraph, declaration
from mlassay.numerics.compare import Reference, compare
from mlassay.numerics.element_types import DTYPES, Tensor, describe, type_name
from mlassay.numerics.tolerance import default_tolerance
from mlassay.pipeline.target import Target
from mlassay.references.evaluator import EvaluationError, Evaluator
from mlassay.references.onnx_checks import Simulator
from mlassay.references.proof import Checks
from mlassay.storage.cache import digest_of
from mlassay.triage.layers.pieces import CannotCutError, Cutter, ReferenceRunner
from mlassay.triage.trials import Trials, identity_of

_WEIGHTS_FILE = "weights.bin"
_SIMULATED_RUNS = 4


@dataclass(frozen=True, kw_only=True)
class _OnnxTrialCase(JsonCase):
    model: OnnxModel

    def onnx_model(self, files: FileFinder) -> OnnxModel:
        return self.model


class OnnxCutter(Cutter):
    """Plain ONNX Runtime computes the pieces' inputs, and by default their references."""

    def __init__(self, trials: Trials, target: Target, reference: ReferenceRunner) -> None:
        case, original = trials.case.onnx_form(), reference.choice.case
        self._files = files = FileFinder(case, trials.workspace.cache)
        self._reference, self._work = reference, trials.workspace.folder
        self._whole = true_model = case.onnx_model(files)
        self._graph = self._original = OnnxGraph(self._whole.path)
        if original:
            if not original.onnx:
                raise UnfitError(f"--reference must be ONNX too, and {original.name} has none")
            true_model = original.onnx_model(replace(files, case=original))
            self._original = OnnxGraph(true_model.path)
            if not self._original.has_nodes_of(self._graph):
                raise UnfitError("--reference must be the same graph, with the same values' names")
        self.network, self.identity = self._graph.network, true_model.digest
        self._values = {spec.name: load_input(spec, files) for spec in case.input_specs}
        """The model's inputs, and whatever has been computed from them."""
        self._seeded_inputs = {spec.name: spec for spec in case.input_specs if spec.file is None}
        """Kept as they are, so that a piece is calibrated on the same samples as the whole."""
        self._precision, self._lowered_to = case.precision, target.backend.precision
        self._final_checks: dict[str, Reference] = {}
        """The case's own, by which its outputs were found wrong. Empty for any other failure."""

    def expect_wrong(self, matched: list[bool]) -> None:
        """Layers are held against ONNX Runtime's, so that must get the outputs right."""
        stated = self._files.case.load_invocation(self._files, (), self._lowered_to).references
        outputs = self.network.outputs
        for by_position, check, right in zip(outputs, stated, matched, strict=False):
            if check and not right:
                self._final_checks[check.name if check.name in outputs else by_position] = check
        if self._has_named_reference:
            self.identity = [self.identity, identity_of(self._reference.target)]
            return
        for name, value in self._true_values(list(self._final_checks)).items():
            if not (verdict := compare(value, self._final_checks[name])).matches:
                raise UnfitError(
                    f"plain ONNX Runtime also gets '{name}' wrong ({verdict.problem}), so the "
                    "weights are not those that the references were made from. To find the one "
                    "that differs, give the original case as --reference."
                )

    def type_text(self, name: str) -> str:
        """An ONNX graph need not declare the types of its inner values."""
        if name in self.network.types:
            return super().type_text(name)
        try:
            value = self._true_values([name])[name]
        except EvaluationError:
            return "?"
        return describe(value.shape, value.dtype)

    def draft(self, cut: Cut, folder: Path, cleanup: ExitStack) -> Case:
        try:
            piece, builder = self._prepared(cut)
        except EvaluationError as error:
            raise CannotCutError(error) from error
        whole, model = self._whole, self._graph.pointing_at_weights(piece.graph)
        builder.files[MODEL_FILE] = content = model.SerializeToString()
        builder.write(folder)
        case = builder.case(folder)
        if len(piece.arguments) == len(case.input_specs):
            return case
        # ONNX allows external data only in the model's own folder, and not through a link.
        beside = whole.path.with_name(f".piece-{uuid.uuid4().hex}.onnx")
        cleanup.callback(beside.unlink, missing_ok=True)
        beside.write_bytes(content)
        bare = folder / BARE_GRAPH_FILE
        onnx.save(_with_parameter_names(piece.graph, whole), bare)
        digest = digest_of([whole.digest, hashlib.sha256(content).hexdigest()])
        own = OnnxModel(beside, digest, bare, len(case.input_specs), whole.weights)
        return _OnnxTrialCase(**vars(case), model=own)

    def write(self, cut: Cut, folder: Path, description: str) -> Case:
        piece, builder = self._prepared(cut)
        return _write_with_weights(piece, builder.copy(description=description), folder)

    @property
    def _has_named_reference(self) -> bool:
        choice = self._reference.choice
        return bool(self._final_checks and (choice.config or choice.build))

    def _true_values(self, names: Sequence[str]) -> dict[str, Tensor]:
        if missing := tuple(name for name in names if name not in self._values):
            network = self._original.network
            cut = Cut(tuple(network.behind(missing, given=self._values)), missing)
            piece = self._original.piece(cut, network.parts(cut), self._values)
            self._values |= _tensors(Evaluator(self._original.path, *piece))
        return {name: self._values[name] for name in names}

    def _prepared(self, cut: Cut) -> tuple[Evaluator, CaseBuilder]:
        """Return the piece, and its case with everything but the model's file."""
        parts = self.network.parts(cut, fold=True)
        given = self._true_values([*parts.inputs, *parts.folded])
        original, piece = (
            Evaluator(graph.path, *graph.piece(cut, parts, given))
            for graph in (self._original, self._graph)
        )
        exact = _tensors(original)
        _declare_outputs(original.graph, exact)
        checks = self._checks(original, exact)
        # A value that rounding alone can overturn proves nothing, so it is left out if it can be.
        judged = checks[self._lowered_to or self._precision]
        if self._final_checks and not judged:
            raise EvaluationError("rounding alone can overturn its outputs")
        exact = {name: exact[name] for name in judged} or exact
        _declare_outputs(piece.graph, exact)
        builder = CaseBuilder(precision=self._precision, onnx=MODEL_FILE)
        builder.set_inputs({x: self._seeded_inputs.get(x, given[x]) for x in parts.inputs})
        checks = {key: _with_defaults(checks[key], exact) for key in checks}
        if self._has_named_reference:
            _declare_outputs(original.graph, exact)
            answers = self._reference_outputs(original, builder.copy(), checks)
            for stated in checks.values():
                stated |= {name: stated[name].with_values(answers[name]) for name in stated}
        builder.set_outputs(checks)
        return piece, builder

    def _reference_outputs(
        self, original: Evaluator, builder: CaseBuilder, checks: dict[str, Checks]
    ) -> dict[str, Tensor]:
        """Return what the reference that the user named makes of the piece."""
        outputs = builder.set_outputs(checks)
        case = _write_with_weights(original, builder, self._work / "reference")
        invocation = case.load_invocation(replace(self._files, case=case), (), self._lowered_to)
        (results,) = self._reference.results(case, [invocation])
        return dict(zip((output.name for output in outputs), results, strict=True))

    def _checks(self, original: Evaluator, exact: dict[str, Tensor]) -> dict[str, Checks]:
        simulator = Simulator(original, self._precision, most_runs=_SIMULATED_RUNS)
        found = {self._precision: simulator.piece_checks(None)}
        if self._lowered_to:
            found[self._lowered_to] = simulator.piece_checks(self._lowered_to)
        for name in filter(self._final_checks.get, exact):
            own = self._final_checks[name].with_values(exact[name])
            found[self._lowered_to or self._precision][name] = own
        return found


def _write_with_weights(piece: Evaluator, builder: CaseBuilder, folder: Path) -> Case:
    folder.mkdir(parents=True, exist_ok=True)
    _store_weights(piece, len(builder.document.inputs), folder / _WEIGHTS_FILE)
    builder.files[MODEL_FILE] = piece.graph.SerializeToString()
    builder.write(folder)
    return builder.case(folder)


def _with_parameter_names(piece: ModelProto, whole: OnnxModel) -> ModelProto:
    """Have the piece take its weights under the names that they have in the model's file."""
    bare = onnx_graphs.read_graph(whole.bare_graph or whole.path).graph
    parameters = {info.name for info in bare.input[whole.input_count :]}
    renamings = {node.output[0]: node for node in bare.node if parameters & {*node.input}}
    for info in piece.graph.input:
        if renaming := renamings.get(info.name):
            info.name = renaming.input[0]
            piece.graph.node.insert(0, renaming)
    return piece


def _tensors(evaluator: Evaluator) -> dict[str, Tensor]:
    (results,) = evaluator.run()
    for name, value in results.items():
        if not isinstance(value, np.ndarray) or type_name(value.dtype) not in DTYPES:
            raise EvaluationError(f"'{name}' of {evaluator.origin} is not a tensor of numbers")
    return results


def _declare_outputs(model: ModelProto, values: Mapping[str, Tensor]) -> None:
    del model.graph.output[:]
    model.graph.output.extend(declaration(name, value) for name, value in values.items())


def _with_defaults(checks: Checks, exact: Mapping[str, Tensor]) -> Checks:
    return {
        name: checks.get(name)
        or Reference(name, value.shape, value.dtype, value, default_tolerance(value.dtype))
        for name, value in exact.items()
    }


def _store_weights(piece: Evaluator, input_count: int, path: Path) -> None:
    """Weights that were external stay so: a compiler treats a constant in the graph otherwise."""
    graph = piece.graph.graph
    if not (weights := list(zip(graph.input, piece.arguments, strict=True))[input_count:]):
        return
    with path.open("wb") as file:
        for info, values in weights:
            code = info.type.tensor_type.elem_type
            tensor = TensorProto(name=info.name, dims=values.shape, data_type=code)
            onnx_graphs.point_at(
                tensor, location=path.name, offset=file.tell(), length=values.nbytes
            )
            graph.initializer.append(tensor)
            file.write(values.tobytes())
    del graph.input[input_count:]
