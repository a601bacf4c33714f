"""Pieces of an MLIR model, with inputs and references that a trusted config computes."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from mlassay.cases.case import Argument, Case, FileFinder, Flag, Invocation
from mlassay.cases.case_file import CaseFile
from mlassay.cases.case_json import JsonCase
from mlassay.cases.flag_values import ValueReader
from mlassay.cases.suite import Suite
from mlassay.errors import UnfitError
from mlassay.graphs.mlir_graph import MlirGraph
from mlassay.graphs.network import Cut
from mlassay.numerics.compare import Reference
from mlassay.numerics.element_types import DTYPES, Tensor
from mlassay.numerics.tensor_type import TensorType
from mlassay.numerics.tolerance import Tolerance
from mlassay.pipeline.target import Target
from mlassay.references import noise
from mlassay.storage.cache import Cache
from mlassay.triage.layers import mlir_case
from mlassay.triage.layers.cutter import CannotCutError, Cutter
from mlassay.triage.layers.reference import Referee
from mlassay.triage.trials import Trials, identity_of

Values = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class _Draft(Case):
    invocation: Invocation

    def load_invocation(
        self, files: FileFinder, config_flags: Sequence[Flag] = (), precision: str | None = None
    ) -> Invocation:
        return self.invocation


class MlirModel:
    """A case's last module, which holds the function that the test calls."""

    def __init__(self, case: Case, cache: Cache, flags: Sequence[Flag], *, runs: bool) -> None:
        """Without `runs`, no input is read and no weight is made."""
        self.case, files = case, FileFinder(case, cache)
        *self._linked, source = (files.locate(name) for name in case.modules)
        self.invocation = case.load_invocation(files, flags) if runs else None
        self.graph = MlirGraph(source, self._function())
        weights = [w.source for w in self.invocation.weights] if self.invocation else []
        files_read = [*self._linked, source, *(w for w in weights if isinstance(w, Path))]
        self.digests = [cache.file_digest(path) for path in files_read]

    def _function(self) -> str | None:
        if self.invocation:
            return self.invocation.function
        return self.case.document.function if isinstance(self.case, JsonCase) else None

    @cached_property
    def arguments(self) -> Values:
        assert self.invocation is not None
        reader, given = ValueReader(Path), []
        for argument in self.invocation.arguments:
            if not isinstance(argument.value, str):
                given.append(argument.value)
            elif (value := reader.read(argument.value)).bare:
                raise UnfitError(
                    f"{self.case.name} takes a scalar, and a piece's inputs must be tensors; "
                    "'mlassay repro' writes a bug report"
                )
            else:
                given += [tensor for tensor in value.tensors if tensor is not None]
        return dict(zip(self.graph.network.inputs, given, strict=True))

    def linked_modules(self, cut: Cut) -> list[Path]:
        """Return the case's other modules, if the piece calls into one."""
        network = self.graph.network
        calls = any("@" in network.nodes[index].operator for index in network.parts(cut).nodes)
        return self._linked if calls else []

    def call(self, values: Values, references: Sequence[Reference | None] = ()) -> Invocation:
        """Return an invocation of a piece, with the model's own weights."""
        return replace(
            self.invocation or Invocation(),
            function=self.graph.function,
            arguments=tuple(Argument(name, value) for name, value in values.items()),
            references=tuple(references),
        )

    def draft(self, cut: Cut, folder: Path, invocation: Invocation) -> Case:
        folder.mkdir(parents=True, exist_ok=True)
        (source := folder / mlir_case.SOURCE_FILE).write_text(self.graph.piece(cut))
        modules = (*map(str, self.linked_modules(cut)), source.name)
        deadline = self.case.suite.settings.model_copy(update={"strict_checks": False})
        suite = Suite(folder, settings=deadline)
        return _Draft(suite, folder, source, modules=modules, invocation=invocation)


@dataclass(frozen=True)
class _Run:
    """A piece's inputs and outputs, in one run of the reference."""

    values: Values
    limits: dict[str, Tolerance | None]
    """For its outputs, where they are to be judged."""


class MlirCutter(Cutter):
    def __init__(self, trials: Trials, target: Target, referee: Referee) -> None:
        def load(case: Case) -> MlirModel:
            flags, runs = target.backend.invocation_flags, not trials.options.skip_all_runs
            return MlirModel(case, trials.workspace.cache, flags, runs=runs)

        self._load, self._referee, self._work = load, referee, trials.workspace.folder
        self._model = self._truth = load(trials.case)
        self.network, self.identity = self._model.graph.network, self._model.digests
        self._judges = False
        self._runs: list[_Run] = []

    def expect_wrong(self, matched: list[bool]) -> None:
        self._judges = True
        if original := self._referee.true_case():
            if not original.modules:
                raise UnfitError(f"--reference must be MLIR too, and {original.name} has none")
            self._truth = self._load(original)
            self._model.graph.align_with(self._truth.graph)
        self.network = self._model.graph.network
        self.identity = [self.identity, self._truth.digests, identity_of(self._referee.target)]
        ours, theirs = self._model.arguments.values(), self._truth.arguments.values()
        for one, other in zip(ours, theirs, strict=True):
            if one.tobytes() != other.tobytes():
                raise UnfitError("the case's inputs are not those of --reference, which may be why")

    def draft(self, cut: Cut, folder: Path, cleanup: ExitStack) -> Case:
        return self._model.draft(cut, folder, self._invocation(cut))

    def write(self, cut: Cut, folder: Path, description: str) -> Case:
        model, invocation = self._model, self._invocation(cut)
        names, types = self.network.parts(cut).inputs, self.network.types
        inputs: list[Tensor | TensorType] = []
        if model.invocation:
            inputs += [x.value for x in invocation.arguments if not isinstance(x.value, str)]
        elif types.keys() >= {*names}:
            inputs += [types[name] for name in names]
        document = CaseFile(
            file_format="mlassay_case_v1",
            description=description,
            precision=model.case.precision,
            modules=(mlir_case.SOURCE_FILE,),
            function=model.graph.function,
        )
        source, linked = model.graph.piece(cut), model.linked_modules(cut)
        return mlir_case.write(folder, document, source, linked, inputs, invocation)

    def _invocation(self, cut: Cut) -> Invocation:
        if self._model.invocation is None:
            return Invocation()
        inputs = self.network.parts(cut).inputs
        if not self._judges:
            return self._model.call(self._true_values(inputs))
        run = self._judged_run(cut, inputs)
        references = [_reference(name, run) for name in cut.outputs]
        if not any(references):
            raise CannotCutError("rounding alone can overturn its outputs")
        return self._model.call({name: run.values[name] for name in inputs}, references)

    def _judged_run(self, cut: Cut, inputs: Sequence[str]) -> _Run:
        """Take all values from one run: another program rounds the same value differently."""
        for run in reversed(self._runs):
            if run.values.keys() >= {*inputs} and run.limits.keys() >= {*cut.outputs}:
                return run
        return self._run_reference(cut.outputs, self._true_values(inputs), with_limits=True)

    def _true_values(self, names: Sequence[str]) -> Values:
        if missing := [name for name in names if name not in self._known()]:
            self._run_reference(missing, self._known(), with_limits=False)
        known = self._known()
        return {name: known[name] for name in names}

    def _known(self) -> Values:
        known = dict(self._truth.arguments)
        for run in self._runs:
            known |= run.values
        return known

    def _run_reference(self, outputs: Sequence[str], given: Values, *, with_limits: bool) -> _Run:
        truth, network = self._truth, self._truth.graph.network
        cut = Cut(tuple(sorted(network.behind(outputs, given=given))), tuple(outputs))
        known = truth.arguments | given
        inputs = {name: known[name] for name in network.parts(cut).inputs}
        unknown = [_placeholder(name, network.types[name].dtype) for name in outputs]
        calls = [truth.call(inputs, unknown)]
        if with_limits:
            calls.append(truth.call(_nudged(inputs), unknown))
        piece = truth.draft(cut, self._work / "reference", calls[0])
        exact, *moved = self._referee.results(piece, calls)
        limits = {}
        if moved:
            steps = self._steps(cut)
            for name, one, other in zip(outputs, exact, moved[0], strict=True):
                limits[name] = noise.limit_for(one, other, steps[name])
        self._runs.append(_Run(given | dict(zip(outputs, exact, strict=True)), limits))
        return self._runs[-1]

    def _steps(self, cut: Cut) -> dict[str, float]:
        """For each value, the rounding step of the narrowest type on the way to it."""
        network = self._truth.graph.network
        steps = {name: noise.rounding_step(DTYPES[t.dtype]) for name, t in network.types.items()}
        for layer in cut.layers:
            inherited = max((steps.get(name, 0) for name in network.needs[layer]), default=0)
            steps |= {name: max(steps[name], inherited) for name in network.nodes[layer].outputs}
        return steps


def _reference(name: str, run: _Run) -> Reference | None:
    values, limit = run.values[name], run.limits[name]
    return Reference(name, values.shape, values.dtype, values, limit) if limit else None


def _placeholder(name: str, element: str) -> Reference:
    """A back end returns a result only where there is a reference."""
    return Reference(name, (), DTYPES[element], np.zeros((), DTYPES[element]), Tolerance())


def _nudged(inputs: Values) -> Values:
    return {name: noise.nudged(inputs[name], seed) for seed, name in enumerate(inputs)}
