"""Making a piece of a model a case, with the inputs that it really gets and with references."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto

from mlassay.cases.case_json import read_case_folder
from mlassay.export.case_folder import write_case
from mlassay.export.onnx.evaluator import EvaluationError, Evaluator
from mlassay.export.onnx.tolerances import Simulator
from mlassay.export.references import Checks, files_of, npy_bytes, store_checks
from mlassay.numerics.compare import Reference
from mlassay.numerics.element_types import DTYPES, Tensor, type_name
from mlassay.numerics.tolerance import default_tolerance
from mlassay.spec.case_file import CaseFile, InputSpec
from mlassay.spec.cases import Case
from mlassay.spec.suite import Suite
from mlassay.tensors import onnx_graphs
from mlassay.tensors.onnx_model import MODEL_FILE
from mlassay.triage.layers.network import Cut, Network, declaration

_WEIGHTS_FILE = "weights.bin"
_SIMULATED_RUNS = 4


@dataclass
class Cutter:
    network: Network
    truth: Network
    """The same graph, whose results in ONNX Runtime are the references."""
    values: dict[str, Tensor]
    """The model's inputs, and whatever has been computed from them."""
    precision: str
    lowered_to: str | None
    """The precision to which the config lowers every model."""
    seeded_inputs: Mapping[str, InputSpec] = field(default_factory=dict)
    """Kept as they are, so that a piece is calibrated on the same samples as the whole."""
    final_checks: Mapping[str, Reference] = field(default_factory=dict)
    """The case's own, by which its outputs were found wrong. Empty for any other failure."""

    def true_values(self, names: Sequence[str]) -> dict[str, Tensor]:
        if missing := tuple(name for name in names if name not in self.values):
            cut = Cut(tuple(self.truth.behind(missing, given=self.values)), missing)
            parts = self.truth.parts(cut, fold=False)
            self.values |= _tensors(self.truth.piece(cut, parts, self.values))
        return {name: self.values[name] for name in names}

    def write(self, cut: Cut, folder: Path, description: str = "") -> Case:
        """Raises `EvaluationError` for a cut that no case can express."""
        parts = self.network.parts(cut)
        given = self.true_values([*parts.inputs, *parts.folded])
        truth, piece = (net.piece(cut, parts, given) for net in (self.truth, self.network))
        exact = _tensors(truth)
        _declare_outputs(truth.graph, exact)
        checks = self._checks(truth, exact)
        # A value that rounding alone can overturn proves nothing, so it is left out if it can be.
        judged = checks[self.lowered_to or self.precision]
        if self.final_checks and not judged:
            raise EvaluationError("rounding alone can overturn its outputs")
        exact = {name: exact[name] for name in judged} or exact
        _declare_outputs(piece.graph, exact)
        inputs = [self._input(index, name, given[name]) for index, name in enumerate(parts.inputs)]
        stored = store_checks({key: _with_defaults(checks[key], exact) for key in checks})
        outputs = [output.spec for output in stored]
        files = {spec.file: npy_bytes(given[spec.name]) for spec in inputs if spec.file}
        files |= files_of(stored)
        folder.mkdir(parents=True, exist_ok=True)
        _store_weights(piece, len(inputs), folder / _WEIGHTS_FILE)
        document = CaseFile(
            file_format="mlassay_case_v1",
            description=description,
            precision=self.precision,
            onnx=MODEL_FILE,
            inputs=inputs,
            outputs=outputs,
        )
        write_case(folder, document, files | {MODEL_FILE: piece.graph.SerializeToString()})
        return read_case_folder(folder, Suite(folder))[0]

    def _checks(self, truth: Evaluator, exact: dict[str, Tensor]) -> dict[str, Checks]:
        simulator = Simulator(truth, self.precision, most_runs=_SIMULATED_RUNS)
        found = {self.precision: simulator.piece_checks(None)}
        if self.lowered_to:
            found[self.lowered_to] = simulator.piece_checks(self.lowered_to)
        for name in filter(self.final_checks.get, exact):
            own = self.final_checks[name].with_values(exact[name])
            found[self.lowered_to or self.precision][name] = own
        return found

    def _input(self, index: int, name: str, value: Tensor) -> InputSpec:
        return self.seeded_inputs.get(name) or InputSpec(
            name=name, shape=value.shape, dtype=type_name(value.dtype), file=f"input_{index}.npy"
        )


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
