"""From a failing ONNX case to a small one that fails in the same way."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from mlassay.export.onnx.evaluator import EvaluationError
from mlassay.numerics.compare import compare
from mlassay.numerics.element_types import describe as type_text
from mlassay.pipeline.target import Target
from mlassay.records import Failure, OutputError, Record, Stage
from mlassay.spec.cases import Case, FileFinder
from mlassay.spec.config import Config
from mlassay.system.errors import UnfitError
from mlassay.tensors.values import load_input
from mlassay.triage.layers.network import Cut, Network
from mlassay.triage.layers.pieces import Cutter
from mlassay.triage.layers.wrong_numbers import WrongNumberSearch
from mlassay.triage.reduction import minimize
from mlassay.triage.settings import settings_of, with_settings
from mlassay.triage.trials import NothingFoundError, Trials, describe, same_failure, stacks_failure

MOST_COMPILES = 150
_LAYERS_SHOWN = 20


@dataclass(frozen=True)
class Finding:
    record: Record
    """Of the piece."""
    config: Config
    """Under which the piece fails."""
    layers: list[str]
    notes: list[str]


def onnx_form(case: Case) -> Case:
    if case.onnx is None or not case.input_specs:
        raise UnfitError(
            f"{case.name} is not in ONNX form. For a UNet, run the cases in suites/sdxl/blocks."
        )
    return case.onnx_form()


def bisect_layers(trials: Trials, config: Config, reference: Case | None, folder: Path) -> Finding:
    """Write the piece to `folder`. `reference` has the same graph, with the right weights."""
    whole = trials.test(trials.first_target(config))
    failure = stacks_failure(whole)
    trials.say(f"The whole model: {describe(whole)}")
    if failure.stage in (Stage.QUANTIZE, Stage.COMPILE):
        trials.compile_only()
    # A piece has another name and other inputs than those that the config may refer to.
    settings = settings_of(config, trials.case)
    general = settings_of(config, trials.case, for_piece=True)
    search = _Search(trials, trials.target(with_settings(config, general)), reference)
    if general != settings:
        search.notes.append("The config's calibration files and tables do not apply to pieces.")
    if all(output.matches for output in whole.outputs):
        cut = search.reduce(failure)
    else:
        cut = search.find_wrong([output.matches for output in whole.outputs])
    record = search.test(cut)
    if record is None or not same_failure(record.failure, failure):
        raise NothingFoundError("No piece of the model fails as the whole does.")
    piece = search.cutter.write(cut, folder, f"Cut out of {whole.name}, under {config.name}.")
    if settings_of(config, piece) != general:
        config = replace(with_settings(config, general), path=folder / "config.json")
        config.path.write_text(config.settings.model_dump_json(exclude_unset=True, indent=2))
    return Finding(record, config, list(search.describe_layers(cut)), search.notes)


class _Search:
    def __init__(self, trials: Trials, target: Target, reference: Case | None) -> None:
        self._trials, self._target = trials, target
        self._files = files = FileFinder(trials.case, trials.workspace.cache)
        model = files.case.onnx_model(files)
        true_model = reference.onnx_model(replace(files, case=reference)) if reference else model
        self._truth_digest = true_model.digest
        self._network = Network(model.path)
        truth = Network(true_model.path) if reference else self._network
        if not truth.has_nodes_of(self._network):
            raise UnfitError("--reference must be the same graph: only its weights may differ")
        inputs = trials.case.input_specs
        self.cutter = Cutter(
            self._network,
            truth,
            {spec.name: load_input(spec, files) for spec in inputs},
            trials.case.precision,
            target.backend.precision,
            {spec.name: spec for spec in inputs if spec.file is None},
        )
        self.notes: list[str] = []
        self._tested: dict[Cut, Record | None] = {}

    def reduce(self, failure: Failure) -> Cut:
        def cut_of(layers: tuple[int, ...]) -> Cut:
            return Cut(layers, self._network.used_outputs(layers, only_outside=True))

        def fails(layers: tuple[int, ...]) -> bool:
            record = self.test(cut_of(layers))
            return record is not None and same_failure(record.failure, failure)

        self.cutter.true_values(self._network.outputs)  # Stops here if there can be no inputs.
        return cut_of(minimize(sorted(self._network.behind(self._network.outputs)), fails))

    def find_wrong(self, matched: list[bool]) -> Cut:
        wrong = self._wrong_outputs(matched)
        search = WrongNumberSearch(self._network, self._measure)
        if not (cut := next(filter(None, map(search.smallest_wrong_piece, wrong)), None)):
            raise NothingFoundError("No piece of the model is wrong as the whole is.")
        if len(cut.layers) > 1 and search.hidden:
            self.notes.append(
                "Exposing the values between these nodes hides the fault, "
                "so it is likely in their fusion."
            )
        elif len(cut.layers) > 1:
            self.notes.append("The last node is within its limit alone, but not after the others.")
        return cut

    def test(self, cut: Cut) -> Record | None:
        """Return None for a piece that cannot be made, and for all once the search is too long."""
        if cut not in self._tested and self._trials.count < MOST_COMPILES:
            self._tested[cut] = self._test_anew(cut)
            if self._trials.count == MOST_COMPILES:
                self.notes.append(f"Stopped at {MOST_COMPILES} compiles; a smaller piece may fail.")
        return self._tested.get(cut)

    def describe_layers(self, cut: Cut) -> Iterator[str]:
        network, shown = self._network, cut.layers[-_LAYERS_SHOWN:]
        if len(shown) < len(cut.layers):
            yield f"{len(cut.layers) - len(shown):,} nodes, and then:"
        for index in shown:
            node, parts = network.nodes[index], network.parts(Cut((index,), ()))
            given = self.cutter.true_values(parts.inputs).values()
            weights = [network.constants[name] for name in parts.constants]
            operands = [type_text(value.shape, value.dtype) for value in given]
            operands += [f"{w.name} {list(w.dims)}" for w in weights if w.dims]
            place = f"{network.layers.index(index) + 1} of {len(network.layers)}"
            yield f"{node.op_type} '{node.name or node.output[0]}' ({place}): {', '.join(operands)}"

    def _test_anew(self, cut: Cut) -> Record | None:
        trials = self._trials
        folder = trials.workspace.folder / f"piece_{len(self._tested)}"
        step = [self._truth_digest, cut.layers, cut.outputs]
        try:
            record = trials.test(self._target, step, lambda: self.cutter.write(cut, folder))
        except EvaluationError as error:
            trials.say(f"  {_size(cut)}: cannot be cut out: {error}")
            return None
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        wrong = sum(not output.matches for output in record.outputs)
        exposed = f" in {wrong} of {len(record.outputs)} values" if wrong else ""
        trials.say(f"  {_size(cut)}: {describe(record)}{exposed}")
        return record

    def _measure(self, cut: Cut) -> list[OutputError]:
        record = self.test(cut)
        return record.outputs if record else []

    def _wrong_outputs(self, matched: list[bool]) -> list[str]:
        """Layers are held against ONNX Runtime's, which is sound only if it gets the end right."""
        stated = self._trials.case.load_invocation(
            self._files, (), self.cutter.lowered_to
        ).references
        outputs = self._network.outputs
        references = {
            reference.name if reference.name in outputs else by_place: reference
            for by_place, reference, right in zip(outputs, stated, matched, strict=False)
            if reference and not right
        }
        for name, value in self.cutter.true_values(list(references)).items():
            if not (verdict := compare(value, references[name])).matches:
                raise UnfitError(
                    f"plain ONNX Runtime also gets '{name}' wrong ({verdict.problem}), so the "
                    "weights are not those that the references were made from. To find the one "
                    "that differs, give the original case as --reference."
                )
        self.cutter.final_checks = references
        return [name for name in references if self._network.behind([name])]


def _size(cut: Cut) -> str:
    return "1 node" if len(cut.layers) == 1 else f"{len(cut.layers):,} nodes"
