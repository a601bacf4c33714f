"""Pieces of an MLIR model, with inputs and references that a trusted config computes.

The limit of a value is measured: the reference runs each piece a second time with its inputs moved
by a rounding error (`references/noise.py`). A value that rounding alone can overturn is not judged.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from iree.runtime import ParameterIndex

from mlassay.cases.builder import CaseBuilder, Inputs, by_name
from mlassay.cases.case import Argument, Case, FileFinder, Flag, Invocation, Weights
from mlassay.cases.case_file import InputSpec, SeededInput, WeightFile
from mlassay.cases.case_json import JsonCase
from mlassay.cases.flag_values import ValueReader
from mlassay.cases.suite import Suite
from mlassay.errors import UnfitError
from mlassay.graphs.mlir_graph import PARAMETER, MlirGraph, tensor_type
from mlassay.graphs.network import Cut
from mlassay.numerics.compare import Reference
from mlassay.numerics.element_types import DTYPES, Tensor, byte_count
from mlassay.numerics.tensor_type import TensorType
from mlassay.numerics.tolerance import Tolerance
from mlassay.pipeline.target import Target
from mlassay.references import noise
from mlassay.storage.cache import Cache
from mlassay.triage.layers.pieces import CannotCutError, Cutter, ReferenceRunner
from mlassay.triage.trials import Trials, identity_of

_SOURCE_FILE = "model.mlir"

Values = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class _MlirTrialCase(Case):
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
        (source := folder / _SOURCE_FILE).write_text(self.graph.piece(cut))
        modules = (*map(str, self.linked_modules(cut)), source.name)
        deadline = self.case.suite.settings.model_copy(update={"strict_checks": False})
        suite = Suite(folder, settings=deadline)
        return _MlirTrialCase(suite, folder, source, modules=modules, invocation=invocation)


@dataclass(frozen=True)
class _ReferenceRun:
    """A piece's inputs and outputs, in one run of the reference."""

    values: Values
    limits: dict[str, Tolerance | None]
    """For its outputs, where they are to be judged."""


class MlirCutter(Cutter):
    """The reference runs each piece for its true inputs and outputs, and its runs are kept."""

    def __init__(self, trials: Trials, target: Target, reference: ReferenceRunner) -> None:
        def load(case: Case) -> MlirModel:
            flags, runs = target.backend.invocation_flags, not trials.options.skip_all_runs
            return MlirModel(case, trials.workspace.cache, flags, runs=runs)

        self._load, self._reference, self._work = load, reference, trials.workspace.folder
        self._model = self._original = load(trials.case)
        self.network, self.identity = self._model.graph.network, self._model.digests
        self._checks_outputs = False
        self._runs: list[_ReferenceRun] = []

    def expect_wrong(self, matched: list[bool]) -> None:
        self._checks_outputs = True
        if case := self._reference.original_case():
            if not case.modules:
                raise UnfitError(f"--reference must be MLIR too, and {case.name} has none")
            self._original = self._load(case)
            self._model.graph.align_with(self._original.graph)
        self.network = self._model.graph.network
        self.identity = [self.identity, self._original.digests, identity_of(self._reference.target)]
        ours, theirs = self._model.arguments.values(), self._original.arguments.values()
        for one, other in zip(ours, theirs, strict=True):
            if one.tobytes() != other.tobytes():
                raise UnfitError("the case's inputs are not those of --reference, which may be why")

    def draft(self, cut: Cut, folder: Path, cleanup: ExitStack) -> Case:
        return self._model.draft(cut, folder, self._invocation(cut))

    def write(self, cut: Cut, folder: Path, description: str) -> Case:
        model, invocation = self._model, self._invocation(cut)
        source, linked = model.graph.piece(cut), model.linked_modules(cut)
        modules = {f"linked_{index}{path.suffix}": path for index, path in enumerate(linked)}
        texts = [source, *(path.read_text(errors="replace") for path in linked)]
        builder = CaseBuilder(
            {**modules, _SOURCE_FILE: source.encode()},
            description=description,
            precision=model.case.precision,
            modules=(*modules, _SOURCE_FILE),
            function=model.graph.function,
            weight_files=_write_weights(folder, "\n".join(texts), invocation.weights),
        )
        builder.set_inputs(self._inputs(cut, invocation))
        checks = {check.name: check for check in invocation.references if check}
        builder.set_outputs({model.case.precision: checks})
        builder.write(folder)
        return builder.case(folder)

    def _inputs(self, cut: Cut, invocation: Invocation) -> Inputs:
        """If the model was only compiled, its inputs have no values, and become zeros."""
        if self._model.invocation:
            values = [x.value for x in invocation.arguments if not isinstance(x.value, str)]
            return {f"input_{index}": value for index, value in enumerate(values)}
        names, types = self.network.parts(cut).inputs, self.network.types
        if not types.keys() >= {*names}:
            return {}
        return by_name([_zeros(f"input_{index}", types[name]) for index, name in enumerate(names)])

    def _invocation(self, cut: Cut) -> Invocation:
        if self._model.invocation is None:
            return Invocation()
        inputs = self.network.parts(cut).inputs
        if not self._checks_outputs:
            return self._model.call(self._true_values(inputs))
        run = self._run_with_limits(cut, inputs)
        references = [_check(name, run) for name in cut.outputs]
        if not any(references):
            raise CannotCutError("rounding alone can overturn its outputs")
        return self._model.call({name: run.values[name] for name in inputs}, references)

    def _run_with_limits(self, cut: Cut, inputs: Sequence[str]) -> _ReferenceRun:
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
        known = dict(self._original.arguments)
        for run in self._runs:
            known |= run.values
        return known

    def _run_reference(
        self, outputs: Sequence[str], given: Values, *, with_limits: bool
    ) -> _ReferenceRun:
        original, network = self._original, self._original.graph.network
        cut = Cut(tuple(sorted(network.behind(outputs, given=given))), tuple(outputs))
        known = original.arguments | given
        inputs = {name: known[name] for name in network.parts(cut).inputs}
        unknown = [_placeholder(name, network.types[name].dtype) for name in outputs]
        calls = [original.call(inputs, unknown)]
        if with_limits:
            calls.append(original.call(_nudged(inputs), unknown))
        piece = original.draft(cut, self._work / "reference", calls[0])
        exact, *moved = self._reference.results(piece, calls)
        limits = {}
        if moved:
            steps = self._steps(cut)
            for name, one, other in zip(outputs, exact, moved[0], strict=True):
                limits[name] = noise.limit_for(one, other, steps[name])
        self._runs.append(_ReferenceRun(given | dict(zip(outputs, exact, strict=True)), limits))
        return self._runs[-1]

    def _steps(self, cut: Cut) -> dict[str, float]:
        """For each value, the rounding step of the narrowest type on the way to it."""
        network = self._original.graph.network
        steps = {name: noise.rounding_step(DTYPES[t.dtype]) for name, t in network.types.items()}
        for layer in cut.layers:
            inherited = max((steps.get(name, 0) for name in network.needs[layer]), default=0)
            steps |= {name: max(steps[name], inherited) for name in network.nodes[layer].outputs}
        return steps


def _check(name: str, run: _ReferenceRun) -> Reference | None:
    values, limit = run.values[name], run.limits[name]
    return Reference(name, values.shape, values.dtype, values, limit) if limit else None


def _placeholder(name: str, element: str) -> Reference:
    """A back end returns a result only where there is a reference."""
    return Reference(name, (), DTYPES[element], np.zeros((), DTYPES[element]), Tolerance())


def _nudged(inputs: Values) -> Values:
    return {name: noise.nudged(inputs[name], seed) for seed, name in enumerate(inputs)}


def _zeros(name: str, declared: TensorType) -> InputSpec:
    shape = declared.sized(1)
    return InputSpec(name=name, shape=shape, dtype=declared.dtype, seeded=SeededInput(spread=0))


def _write_weights(folder: Path, source: str, given: Sequence[Weights]) -> dict[str, WeightFile]:
    """Write one archive for each scope, with only the weights that the source reads."""
    folder.mkdir(parents=True, exist_ok=True)
    files = {}
    for scope, sizes in _sizes_by_scope(source).items():
        files[scope] = WeightFile(file=f"{scope.replace('/', '_') or 'weights'}.irpa")
        of_scope = [weights for weights in given if weights.scope == scope]
        _write_archive(folder / files[scope].file, sizes, of_scope)
    return files


def _sizes_by_scope(source: str) -> dict[str, dict[str, int]]:
    """Return the bytes of each parameter that the source names."""
    scopes: dict[str, dict[str, int]] = defaultdict(dict)
    for scope, name, text in PARAMETER.findall(source):
        if not (declared := tensor_type(text)):
            raise UnfitError(f"the weight '{name}' is of a type that a case cannot hold: {text}")
        shape = declared.sized(0)
        scopes[scope][name] = byte_count(shape, DTYPES[declared.dtype])
    return scopes


def _write_archive(path: Path, sizes: Mapping[str, int], weights: Sequence[Weights]) -> None:
    """A weight that is in no file, as after a compile, is stored as a splat of zeros."""
    whole, part = ParameterIndex(), ParameterIndex()
    for each in weights:
        if isinstance(each.source, Path):
            whole.load(str(each.source))
    entries = dict(whole.items())
    for name, size in sizes.items():
        entry = entries.get(name)
        if entry and entry.is_file:
            part.add_buffer(name, bytes(entry.file_view))
        else:
            part.add_splat(name, entry.splat_pattern if entry else b"\0", size)
    part.create_archive_file(str(path))
    path.chmod(0o644)  # IREE makes it unreadable to other users.
