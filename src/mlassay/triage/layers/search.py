"""From a failing case to a small one that fails in the same way, and a description of that."""

import shutil
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from pathlib import Path

from mlassay.cases.case import Case
from mlassay.config.configs import Config
from mlassay.errors import UnfitError
from mlassay.graphs.network import Cut, Layers, Network, Node
from mlassay.kernels import match_kernels
from mlassay.pipeline.next_step import form_compiled
from mlassay.pipeline.target import Target
from mlassay.records import Failure, FailureKind, OutputError, Record, Stage
from mlassay.storage.redaction import without_secrets
from mlassay.text.wording import counted
from mlassay.triage.layers.pieces import (
    CannotCutError,
    Cutter,
    ReferenceChoice,
    ReferenceRunner,
    piece_target,
)
from mlassay.triage.layers.wrong_numbers import WrongNumberSearch, relative_error
from mlassay.triage.reduction import minimize
from mlassay.triage.settings import settings_of
from mlassay.triage.trials import (
    NothingFoundError,
    Trials,
    describe,
    failure_to_explain,
    same_failure,
)

MOST_TRIALS = 150


@dataclass(frozen=True)
class FailingOperation:
    operator: str
    label: str
    number: str
    """Its place among the layers, as in "45 of 1,567"."""
    place: str
    """The module that it belongs to, or the nearest before it, going by the weights' names."""
    inputs: list[str]
    weights: list[str]
    outputs: list[str]


@dataclass(frozen=True)
class FailingPiece:
    piece: Case
    record: Record
    """Of the piece."""
    config: Config
    """Under which the piece fails."""
    operations: list[FailingOperation]
    kernels: list[str]
    notes: list[str]
    compiles: int
    """The different programs that the search needed: the whole model's and the reference's too."""


def bisect_layers(
    trials: Trials, config: Config, choice: ReferenceChoice, folder: Path
) -> FailingPiece:
    """Search the form that the config compiles, and write the piece to `folder`."""
    whole = trials.test(trials.first_target(config))
    failure = failure_to_explain(whole)
    if failure.kind is FailureKind.GOLDEN:
        raise NothingFoundError(f"No operation of {whole.name} fails: {failure.cause}.")
    trials.say(f"The whole model: {describe(whole)}")
    if failure.stage in (Stage.QUANTIZE, Stage.COMPILE):
        trials.compile_only()
    target = piece_target(trials, config)
    search = _PieceSearch(trials, target, ReferenceRunner(trials, target, choice), whole)
    if settings_of(target.config, trials.case) != settings_of(config, trials.case):
        search.notes.append("The config's calibration files and tables do not apply to pieces.")
    if all(output.matches for output in whole.outputs):
        cut = search.reduce(failure)
    else:
        cut = search.find_wrong()
    piece, record = search.write(cut, folder, f"Cut out of {whole.name}, under {config.name}.")
    is_in_no_file = config.own or config.has_row_settings
    if is_in_no_file or settings_of(config, piece) != settings_of(target.config, piece):
        config = replace(target.config, path=folder / "config.json", own=None)
        public = without_secrets(config.settings.environment)
        shown = config.settings.model_copy(update={"environment": public})
        config.path.write_text(shown.model_dump_json(exclude_unset=True, indent=2))
    operations = [_operation(search.cutter, layer) for layer in cut.layers]
    if any("@" in operation.operator for operation in operations):
        search.notes.append("It calls another module. To look inside, search that module's case.")
    kernels = _kernels_of(record, whole)
    return FailingPiece(piece, record, config, operations, kernels, search.notes, search.compiles)


def _cutter(trials: Trials, target: Target, reference: ReferenceRunner) -> Cutter:
    """Each form's module takes a while to import."""
    if form_compiled(trials.case, target.backend) == "MLIR":
        from mlassay.triage.layers.mlir_pieces import MlirCutter

        return MlirCutter(trials, target, reference)
    from mlassay.triage.layers.onnx_pieces import OnnxCutter

    if trials.case.onnx_calls:
        raise UnfitError(f"{trials.case.name} calls several models; search each one's own case")
    if not trials.case.input_specs:
        raise UnfitError(f"{trials.case.name} does not declare its inputs, so it cannot be cut")
    return OnnxCutter(trials, target, reference)


class _PieceSearch:
    """Tests pieces of one model, each once. `reduce` or `find_wrong` chooses one, for `write`."""

    def __init__(
        self, trials: Trials, target: Target, reference: ReferenceRunner, whole: Record
    ) -> None:
        self._trials, self._target, self._reference, self._whole = trials, target, reference, whole
        self.cutter = _cutter(trials, target, reference)
        if not self.cutter.network.layers:
            raise NothingFoundError(
                "No operation computes a tensor from the inputs, so there is nothing to cut. "
                "'mlassay repro' writes a bug report."
            )
        self.notes: list[str] = []
        self._tested: dict[Cut, Record | None] = {}

    @property
    def compiles(self) -> int:
        records = [self._whole, *filter(None, self._tested.values())]
        programs = {record.binary_sha256 or str(index) for index, record in enumerate(records)}
        return len(programs | self._reference.programs)

    def reduce(self, failure: Failure) -> Cut:
        """Shrink the first window that fails alike, or the whole if the fault spans several."""
        if failure.kind is FailureKind.WRONG_OUTPUT:  # Its results vary from run to run.
            self.cutter.expect_wrong([output.matches for output in self._whole.outputs])
        network = self.cutter.network

        def fails(layers: Layers) -> bool:
            record = self._test(network.cut(layers))
            return record is not None and same_failure(record.failure, failure)

        windows = list(network.windows())
        failing = network.layers
        if len(windows) > 1:
            failing = next(filter(fails, windows), failing)
        return network.cut(minimize(failing, fails))

    def find_wrong(self) -> Cut:
        outputs = self._whole.outputs
        self.cutter.expect_wrong([output.matches for output in outputs])
        final_error = max(relative_error(output) for output in outputs if not output.matches)
        search = WrongNumberSearch(self.cutter.network, self._measure, final_error)
        if not (cut := search.smallest_wrong_piece()):
            raise NothingFoundError(self._reference.why_nothing_differs())
        if len(cut.layers) > 1 and search.is_hidden_by_exposing(cut):
            self.notes.append(
                "Exposing the values between these operations hides the fault, "
                "so it is likely in their fusion."
            )
        elif len(cut.layers) > 1:
            self.notes.append("The last one is within its limit alone, but not after the others.")
        return cut

    def write(self, cut: Cut, folder: Path, description: str) -> tuple[Case, Record]:
        record = self._test(cut)
        assert self._whole.failure is not None
        if record is None or not same_failure(record.failure, self._whole.failure):
            raise NothingFoundError("No piece of the model fails as the whole does.")
        return self.cutter.write(cut, folder, description), record

    def _measure(self, cut: Cut) -> list[OutputError]:
        record = self._test(cut)
        return record.outputs if record else []

    def _test(self, cut: Cut) -> Record | None:
        """Return None for a piece that cannot be made, and for all once the search is too long."""
        if cut not in self._tested and len(self._tested) < MOST_TRIALS:
            self._tested[cut] = self._test_anew(cut)
            if len(self._tested) == MOST_TRIALS:
                self.notes.append(f"Stopped after {MOST_TRIALS} pieces; a smaller one may fail.")
        return self._tested.get(cut)

    def _test_anew(self, cut: Cut) -> Record | None:
        trials = self._trials
        folder = trials.workspace.folder / f"piece_{len(self._tested)}"
        step = [self.cutter.identity, cut.layers, cut.outputs]
        with ExitStack() as cleanup:
            cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            try:
                draft = partial(self.cutter.draft, cut, folder, cleanup)
                record = trials.test(self._target, step, draft)
            except CannotCutError as error:
                trials.say(f"  {self._extent(cut)}: cannot be cut out: {error}")
                return None
        verdict = describe(record)
        if record.failure and record.failure.kind is FailureKind.WRONG_OUTPUT:
            wrong = sum(not output.matches for output in record.outputs)
            verdict += f" in {wrong} of {counted(len(record.outputs), 'value')}"
        trials.say(f"  {self._extent(cut)}: {verdict}")
        return record

    def _extent(self, cut: Cut) -> str:
        first, last = (self.cutter.network.layers.index(cut.layers[end]) + 1 for end in (0, -1))
        if first == last:
            return f"operation {first:,}"
        if last - first + 1 == len(cut.layers):
            return f"operations {first:,} to {last:,}"
        return f"{len(cut.layers):,} of the operations {first:,} to {last:,}"


def _kernels_of(piece: Record, whole: Record) -> list[str]:
    """Name the piece's kernels, each with the model's kernel that does the same matrix operation.

    Any other operation is fused into a neighbour there, which its kernel's name does not tell.
    """
    names = []
    for pair in match_kernels(whole.kernels, piece.kernels):
        if pair.new and pair.old and pair.new.matrix_operation:
            names.append(f"{pair.new.name}, like {pair.old.name} in the whole model")
        elif pair.new:
            names.append(pair.new.name)
    return names


def _operation(cutter: Cutter, layer: int) -> FailingOperation:
    network, node = cutter.network, cutter.network.nodes[layer]
    # These compute from the inputs too, but cannot end a piece, so they go with their reader.
    carried = []
    for other in _nodes_of(network, layer):
        if other is not node and not other.can_end_a_piece and _is_data(network, other.outputs):
            carried.append(other.operator)
    weights = _weights(network, layer)
    return FailingOperation(
        ", ".join([*carried, node.operator]),
        node.label,
        f"{network.layers.index(layer) + 1:,} of {len(network.layers):,}",
        _place(network, layer),
        [cutter.type_text(name) for name in network.needs[layer]],
        [f"{name} {network.types.get(value, '')}".strip() for name, value in weights.items()],
        [cutter.type_text(name) for name in node.outputs],
    )


def _is_data(network: Network, names: tuple[str, ...]) -> bool:
    return bool(network.sources_of(names)) and any(name in network.types for name in names)


def _weights(network: Network, layer: int) -> dict[str, str]:
    """Return the value that each weight is read as, by the weight's name."""
    weights = {}
    for node in _nodes_of(network, layer):
        for name in node.weights:
            weights[name] = name if name in network.types else node.outputs[0]
    return weights


def _nodes_of(network: Network, layer: int) -> list[Node]:
    """Return the layer's node, and those that go into a piece with it."""
    return [network.nodes[index] for index in network.parts(Cut((layer,), ())).nodes]


def _place(network: Network, layer: int) -> str:
    """The graphs that exporters write seldom have locations, but their weights have paths."""
    for other in [layer, *network.behind(network.needs[layer])]:
        paths = [name.split(".")[:-1] for name in _weights(network, other) if "." in name]
        shared = takewhile(lambda words: len(set(words)) == 1, zip(*paths, strict=False))
        if module := ".".join(words[0] for words in shared):
            return f"{'in' if other == layer else 'after'} {module}"
    return ""
