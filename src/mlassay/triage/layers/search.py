"""From a failing case to a small one that fails in the same way."""

import shutil
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from mlassay.cases.case import Case
from mlassay.config.configs import Config
from mlassay.errors import UnfitError
from mlassay.graphs.network import Cut, Layers
from mlassay.pipeline.next_step import form_compiled
from mlassay.pipeline.target import Target
from mlassay.records import Failure, FailureKind, OutputError, Record, Stage
from mlassay.text.wording import counted
from mlassay.triage.layers.answer import Operation, answer_lines, kernels_of, operations_of
from mlassay.triage.layers.cutter import CannotCutError, Cutter
from mlassay.triage.layers.reference import Referee, ReferenceChoice, piece_target
from mlassay.triage.layers.wrong_numbers import WrongNumberSearch, size_of
from mlassay.triage.reduction import minimize
from mlassay.triage.settings import settings_of
from mlassay.triage.trials import NothingFoundError, Trials, describe, same_failure, stacks_failure

MOST_TRIALS = 150


@dataclass(frozen=True)
class Finding:
    piece: Case
    record: Record
    """Of the piece."""
    config: Config
    """Under which the piece fails."""
    operations: list[Operation]
    kernels: list[str]
    notes: list[str]
    compiles: int
    """The different programs that the search needed: the whole model's and the reference's too."""

    def lines(self) -> list[str]:
        return [*answer_lines(self.operations), *(f"kernel {name}" for name in self.kernels)]


def bisect_layers(trials: Trials, config: Config, choice: ReferenceChoice, folder: Path) -> Finding:
    """Search the form that the config compiles, and write the piece to `folder`."""
    whole = trials.test(trials.first_target(config))
    failure = stacks_failure(whole)
    if failure.kind is FailureKind.GOLDEN:
        raise NothingFoundError(f"No operation of {whole.name} fails: {failure.cause}.")
    trials.say(f"The whole model: {describe(whole)}")
    if failure.stage in (Stage.QUANTIZE, Stage.COMPILE):
        trials.compile_only()
    target = piece_target(trials, config)
    search = _Search(trials, target, Referee(trials, target, choice), whole)
    if settings_of(target.config, trials.case) != settings_of(config, trials.case):
        search.notes.append("The config's calibration files and tables do not apply to pieces.")
    if all(output.matches for output in whole.outputs):
        cut = search.reduce(failure)
    else:
        cut = search.find_wrong()
    piece, record = search.write(cut, folder, f"Cut out of {whole.name}, under {config.name}.")
    if config.own or settings_of(config, piece) != settings_of(target.config, piece):
        config = replace(target.config, path=folder / "config.json", own=None)
        config.path.write_text(config.settings.model_dump_json(exclude_unset=True, indent=2))
    operations = operations_of(search.cutter, cut)
    if any("@" in operation.operator for operation in operations):
        search.notes.append("It calls another module. To look inside, search that module's case.")
    kernels = kernels_of(record, whole)
    return Finding(piece, record, config, operations, kernels, search.notes, search.compiles)


def _cutter(trials: Trials, target: Target, referee: Referee) -> Cutter:
    """Each form's module takes a while to import."""
    if form_compiled(trials.case, target.backend) == "MLIR":
        from mlassay.triage.layers.mlir_pieces import MlirCutter

        return MlirCutter(trials, target, referee)
    from mlassay.triage.layers.onnx_pieces import OnnxCutter

    if not trials.case.input_specs:
        raise UnfitError(f"{trials.case.name} does not declare its inputs, so it cannot be cut")
    return OnnxCutter(trials, target, referee)


class _Search:
    def __init__(self, trials: Trials, target: Target, referee: Referee, whole: Record) -> None:
        self._trials, self._target, self._referee, self._whole = trials, target, referee, whole
        self.cutter = _cutter(trials, target, referee)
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
        return len(programs | self._referee.programs)

    def reduce(self, failure: Failure) -> Cut:
        """Shrink the first window that fails alike, or the whole if the fault spans several."""
        if failure.kind is FailureKind.WRONG_OUTPUT:  # Its results vary from run to run.
            self.cutter.expect_wrong([output.matches for output in self._whole.outputs])
        network = self.cutter.network

        def fails(layers: Layers) -> bool:
            record = self._test(network.cut(layers))
            return record is not None and same_failure(record.failure, failure)

        windows = list(network.windows())
        failing = next(filter(fails, windows), network.layers) if windows[1:] else network.layers
        return network.cut(minimize(failing, fails))

    def find_wrong(self) -> Cut:
        outputs = self._whole.outputs
        self.cutter.expect_wrong([output.matches for output in outputs])
        final_error = max(size_of(output) for output in outputs if not output.matches)
        search = WrongNumberSearch(self.cutter.network, self._measure, final_error)
        if not (cut := search.smallest_wrong_piece()):
            raise NothingFoundError(self._referee.why_nothing_differs())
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
