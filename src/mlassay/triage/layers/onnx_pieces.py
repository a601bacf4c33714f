"""Making a piece of a model a case, with the inputs that it really gets and with references."""

import hashlib
import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, TensorProto

from mlassay.cases.builder import write_case
from mlassay.cases.case import Case, FileFinder, OnnxModel
from mlassay.cases.case_file import CaseFile, InputSpec
from mlassay.cases.case_json import JsonCase, cases_of, read_case_folder
from mlassay.cases.onnx_model import BARE_GRAPH_FILE, MODEL_FILE
from mlassay.cases.stored_outputs import files_of, npy_bytes, store_checks
from mlassay.cases.suite import Suite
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
from mlassay.references.tolerances import Checks
from mlassay.storage.cache import digest_of
from mlassay.triage.layers.cutter import CannotCutError, Cutter
from mlassay.triage.layers.reference import Referee
from mlassay.triage.trials import Trials, identity_of

_WEIGHTS_FILE = "weights.bin"
_SIMULATED_RUNS = 4


@dataclass(frozen=True, kw_only=True)
class _Draft(JsonCase):
    model: OnnxModel

    def onnx_model(self, files: FileFinder) -> OnnxModel:
        return self.model


class OnnxCutter(Cutter):
    """Plain ONNX Runtime computes the pieces' inputs, and by default their references."""

    def __init__(self, trials: Trials, target: Target, referee: Referee) -> None:
        case, original = trials.case.onnx_form(), referee.choice.case
        self._files = files = FileFinder(case, trials.workspace.cache)
        self._referee, self._work = referee, trials.workspace.folder
        self._whole = true_model = case.onnx_model(files)
        self._graph = self._truth = OnnxGraph(self._whole.path)
        if original:
            if not original.onnx:
                raise UnfitError(f"--reference must be ONNX too, and {original.name} has none")
            true_model = original.onnx_model(replace(files, case=original))
            self._truth = OnnxGraph(true_model.path)
            if not self._truth.has_nodes_of(self._graph):
                raise UnfitError("--reference must be the same graph, with the same values' names")
        self.network, self.identity = self._graph.network, true_model.digest
        self._values = {spec.name: load_input(spec, files) for spec in case.input_specs}
        """The model's inputs, and whatever has been computed from them."""
        self._seeded_inputs = {spec.name: spec for spec in case.input_specs if spec.file is None}
        """Kept as they are, so that a piece is calibrated on the same samples as the whole."""
        self._precision, self._lowered_to = case.precision, target.backend.precision
        self._final_checks: Mapping[str, Reference] = {}
        """The case's own, by which its outputs were found wrong. Empty for any other failure."""

    def expect_wrong(self, matched: list[bool]) -> None:
        """Layers are held against ONNX Runtime's, which is sound only if it gets the end right."""
        stated = self._files.case.load_invocation(self._files, (), self._lowered_to).references
        outputs = self.network.outputs
        self._final_checks = {
            reference.name if reference.name in outputs else by_place: reference
            for by_place, reference, right in zip(outputs, stated, matched, strict=False)
            if reference and not right
        }
        if self._asks_another_stack:
            self.identity = [self.identity, identity_of(self._referee.target)]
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
            piece, document, files = self._prepared(cut)
        except EvaluationError as error:
            raise CannotCutError(error) from error
        whole, model = self._whole, self._graph.pointing_at_weights(piece.graph)
        write_case(folder, document, files | {MODEL_FILE: model.SerializeToString()})
        if len(piece.arguments) == len(document.inputs):
            return read_case_folder(folder, Suite(folder))[0]
        # ONNX allows external data only in the model's own folder, and not through a link.
        beside = whole.path.with_name(f".piece-{uuid.uuid4().hex}.onnx")
        cleanup.callback(beside.unlink, missing_ok=True)
        beside.write_bytes(content := model.SerializeToString())
        onnx.save(_with_parameter_names(piece.graph, whole), bare := folder / BARE_GRAPH_FILE)
        digest = digest_of([whole.digest, hashlib.sha256(content).hexdigest()])
        (case,) = cases_of(document, folder, Suite(folder))
        own = OnnxModel(beside, digest, bare, len(document.inputs), whole.weights)
        return _Draft(**vars(case), model=own)

    def write(self, cut: Cut, folder: Path, description: str) -> Case:
        piece, document, files = self._prepared(cut)
        return _written(
            piece, document.model_copy(update={"description": description}), files, folder
        )

    @property
    def _asks_another_stack(self) -> bool:
        choice = self._referee.choice
        return bool(self._final_checks and (choice.config or choice.build))

    def _true_values(self, names: Sequence[str]) -> dict[str, Tensor]:
        if missing := tuple(name for name in names if name not in self._values):
            network = self._truth.network
            cut = Cut(tuple(network.behind(missing, given=self._values)), missing)
            piece = self._truth.piece(cut, network.parts(cut), self._values)
            self._values |= _tensors(Evaluator(self._truth.path, *piece))
        return {name: self._values[name] for name in names}

    def _prepared(self, cut: Cut) -> tuple[Evaluator, CaseFile, dict[str, bytes]]:
        """Return the piece, the document of its case, and the files that that names."""
        parts = self.network.parts(cut, fold=True)
        given = self._true_values([*parts.inputs, *parts.folded])
        truth, piece = (
            Evaluator(graph.path, *graph.piece(cut, parts, given))
            for graph in (self._truth, self._graph)
        )
        exact = _tensors(truth)
        _declare_outputs(truth.graph, exact)
        checks = self._checks(truth, exact)
        # A value that rounding alone can overturn proves nothing, so it is left out if it can be.
        judged = checks[self._lowered_to or self._precision]
        if self._final_checks and not judged:
            raise EvaluationError("rounding alone can overturn its outputs")
        exact = {name: exact[name] for name in judged} or exact
        _declare_outputs(piece.graph, exact)
        inputs = [self._input(index, name, given[name]) for index, name in enumerate(parts.inputs)]
        files = {spec.file: npy_bytes(given[spec.name]) for spec in inputs if spec.file}
        document = CaseFile(
            file_format="mlassay_case_v1", precision=self._precision, onnx=MODEL_FILE, inputs=inputs
        )
        checks = {key: _with_defaults(checks[key], exact) for key in checks}
        if self._asks_another_stack:
            _declare_outputs(truth.graph, exact)
            answers = self._answers(truth, *_with_outputs(document, files, checks))
            for stated in checks.values():
                stated |= {name: stated[name].with_values(answers[name]) for name in stated}
        return piece, *_with_outputs(document, files, checks)

    def _answers(
        self, truth: Evaluator, document: CaseFile, files: dict[str, bytes]
    ) -> dict[str, Tensor]:
        """Return what the reference that the user named makes of the piece."""
        case = _written(truth, document, files, self._work / "reference")
        invocation = case.load_invocation(replace(self._files, case=case), (), self._lowered_to)
        (results,) = self._referee.results(case, [invocation])
        return dict(zip((output.name for output in document.outputs), results, strict=True))

    def _checks(self, truth: Evaluator, exact: dict[str, Tensor]) -> dict[str, Checks]:
        simulator = Simulator(truth, self._precision, most_runs=_SIMULATED_RUNS)
        found = {self._precision: simulator.piece_checks(None)}
        if self._lowered_to:
            found[self._lowered_to] = simulator.piece_checks(self._lowered_to)
        for name in filter(self._final_checks.get, exact):
            own = self._final_checks[name].with_values(exact[name])
            found[self._lowered_to or self._precision][name] = own
        return found

    def _input(self, index: int, name: str, value: Tensor) -> InputSpec:
        return self._seeded_inputs.get(name) or InputSpec(
            name=name, shape=value.shape, dtype=type_name(value.dtype), file=f"input_{index}.npy"
        )


def _with_outputs(
    document: CaseFile, files: dict[str, bytes], checks: dict[str, Checks]
) -> tuple[CaseFile, dict[str, bytes]]:
    stored = store_checks(checks)
    outputs = tuple(output.spec for output in stored)
    return document.model_copy(update={"outputs": outputs}), files | files_of(stored)


def _written(piece: Evaluator, document: CaseFile, files: dict[str, bytes], folder: Path) -> Case:
    folder.mkdir(parents=True, exist_ok=True)
    _store_weights(piece, len(document.inputs), folder / _WEIGHTS_FILE)
    write_case(folder, document, files | {MODEL_FILE: piece.graph.SerializeToString()})
    return read_case_folder(folder, Suite(folder))[0]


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
