"""One case under one int8 config: its error on the real stack, its nodes, and a better config."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from mlassay.backends.faults import StageError
from mlassay.backends.job import Job
from mlassay.backends.quantization import QuantizingOptions, is_quantized
from mlassay.backends.workers.client import checked_inputs
from mlassay.cases.case import Case
from mlassay.config.configs import Config, config_model
from mlassay.errors import UnfitError
from mlassay.graphs.onnx_outline import read_outline
from mlassay.pipeline.target import Target
from mlassay.pipeline.workspace import Workspace
from mlassay.sensitivity.findings import (
    NodeHarm,
    OutputCost,
    Remedy,
    Sensitivity,
    cost_of,
    worst_error,
)
from mlassay.sensitivity.simulation import FloatModel, Simulation
from mlassay.storage.files import portable, write_atomically
from mlassay.storage.redaction import without_secrets

# The error differs a little between CPUs, and a config that only just meets its bound would flake.
_HEADROOM = 0.9
_TRIES_ON_THE_STACK = 4
_WORTH_CHANNEL_SCALES = 0.9
"""They must leave less than this share of the error, since not every kernel takes them."""


class Study:
    """Measures a case under an int8 config, in up to three steps.

    Making one calibrates, and builds a simulation in which each node can be float or int8.
    `sensitivity` then measures the outputs on the stack, and ranks the nodes in the simulation.
    `remedy` may follow, to write a config that meets a target. With `--skip-all-runs` everything is
    simulated, and no device is needed.
    """

    def __init__(self, case: Case, config: Config, workspace: Workspace) -> None:
        section = config.settings.section
        if not isinstance(section, QuantizingOptions) or section.precision != "int8":
            raise UnfitError(
                f"{config.name} does not quantize to int8. Give one that does with "
                "--config-files, such as onnxruntime_cpu_int8."
            )
        if case.onnx is None:
            raise UnfitError(f"{case.name} is not one ONNX model, so it cannot be quantized")
        if case.layer:
            raise UnfitError("a layer has no nodes to rank; to test it in int8, give it that dtype")
        self._case, self._config, self._section = case.onnx_form(), config, section
        self._workspace, self._on_stack = workspace, not workspace.options.skip_all_runs
        self._target = Target(config, workspace)
        self._label = f"{case.name} [{config.name}]"
        if self._on_stack:
            self._target.probe([self._case])
        with _failures_as_errors(self._label), self._target.job(self._case) as job:
            self._prepare(job)
        self._warnings = job.warnings

    def sensitivity(self) -> Sensitivity:
        outputs = self._costs(self._target, self._simulation, ())
        nodes = self._model.nodes
        harms = []
        with _failures_as_errors(self._label), self._target.job(self._case) as job:
            for number, (name, node) in enumerate(nodes.items(), 1):
                job.progress.update(f"simulating node {number} of {len(nodes)}")
                error = self._simulation.error([name])
                tensors = self._model.profiles(node, self._seen)
                harms.append(
                    NodeHarm(name=name, operator=node.op_type, error=error, tensors=tensors)
                )
        return Sensitivity(
            case=self._case.program_name,
            config=self._config.name,
            measured=self._on_stack,
            calibration_samples=len(self._model.plan.samples),
            outputs=outputs,
            simulated_error=self._simulation.error(nodes),
            per_channel_error=self._per_channel.error(nodes) if self._per_channel else None,
            nodes=sorted(harms, key=lambda harm: -harm.error),
            warnings=self._warnings,
        )

    def remedy(self, found: Sensitivity, target: float, file: Path) -> Remedy:
        """Try per-channel scales, then nodes in float. Write the config that meets the target."""
        remedy = Remedy(target=target, float_nodes=[], outputs=found.outputs)
        if all(output.relative_l2 is None for output in found.outputs):
            remedy.obstacle = "the outputs are all integers, which must match exactly"
        elif worst_error(found.outputs) > target:
            simulation, ranked = self._simulation, [node.name for node in found.nodes]
            finer = self._per_channel if self._section.with_channel_scales() else None
            if finer and finer.error(ranked) < _WORTH_CHANNEL_SCALES * found.simulated_error:
                remedy.per_channel, simulation = True, finer
                ranked.sort(key=lambda name: -simulation.error([name]))
            self._search(remedy, simulation, ranked)
        if remedy.obstacle is None:
            self._write(self._section_for(remedy), file)
            remedy.config_file = portable(file)
        return remedy

    def _search(self, remedy: Remedy, simulation: Simulation, ranked: list[str]) -> None:
        """The simulation proposes and the stack checks. After a miss, the next try aims lower."""
        aim = _HEADROOM * remedy.target
        for _ in range(_TRIES_ON_THE_STACK):
            kept = nodes_to_keep(ranked, simulation.error, aim)
            if len(kept) == len(ranked):
                remedy.obstacle = "the target is out of reach while any node is in int8"
                return
            remedy.float_nodes = kept
            if reason := self._section.why_no_float_nodes:
                remedy.obstacle = reason
                return
            target = Target(self._with(self._section_for(remedy)), self._workspace)
            remedy.outputs = self._costs(target, simulation, kept)
            error = worst_error(remedy.outputs)
            if error <= remedy.target:
                return
            aim = simulation.error(set(ranked) - set(kept)) * _HEADROOM * remedy.target / error
        remedy.obstacle = "the stack's error stays above the simulation's"

    def _prepare(self, job: Job) -> None:
        case, path = self._case, job.onnx_model().path
        outline = read_outline(path)
        if is_quantized(outline):
            raise UnfitError(f"{case.name} is quantized already. Give its float form instead.")
        self._invocation = case.load_invocation(job.files)
        outputs = [reference.name for reference in self._invocation.references if reference]
        if not outputs:
            raise UnfitError(f"{case.name} has no reference outputs to measure an error against")
        inputs = checked_inputs(job, self._invocation, outline)
        with self._target.devices.host(job):
            plan = self._target.backend.int8_plan(job)
        self._model = FloatModel(path, plan)
        if not self._model.nodes:
            raise UnfitError(f"{case.name} has no {' or '.join(plan.operators)} left to quantize")
        job.progress.update("measuring each tensor's range")
        self._seen = self._model.observe(plan.samples or [inputs])
        ranges = {name: (seen.low, seen.high) for name, seen in self._seen.items()}
        ranges |= plan.ranges or {}
        self._simulation = Simulation(self._model, ranges, inputs, outputs)
        self._per_channel = None
        if not plan.per_channel:
            finer = FloatModel(path, replace(plan, per_channel=True))
            self._per_channel = Simulation(finer, ranges, inputs, outputs)

    def _costs(
        self, target: Target, simulation: Simulation, kept: Sequence[str]
    ) -> list[OutputCost]:
        """Return the outputs' errors under a config that leaves these further nodes in float."""
        if not self._on_stack:
            return simulation.costs(self._model.nodes.keys() - set(kept))
        with _failures_as_errors(self._label), target.compiled(self._case) as attempt:
            results = attempt.run(self._invocation)
        return [
            cost_of(reference.name, result.ravel()[:: reference.sample_step], reference.values)
            for result, reference in zip(results, self._invocation.references, strict=True)
            if reference and result is not None
        ]

    def _section_for(self, remedy: Remedy) -> QuantizingOptions:
        nodes = [*self._model.plan.float_nodes, *remedy.float_nodes]
        finer = self._section.with_channel_scales() if remedy.per_channel else None
        return (finer or self._section).with_target(self._case, nodes, remedy.target)

    def _with(self, section: QuantizingOptions) -> Config:
        document = self._document(section, self._config.name)
        return replace(self._config, settings=config_model().model_validate(document))

    def _write(self, section: QuantizingOptions, file: Path) -> None:
        moved = section.moved(self._config.path.parent, file.parent)
        description = f"{self._config.name}, as mlassay sensitivity fitted it to {self._case.name}."
        document = self._document(moved, file.stem, description=description)
        if environment := self._config.settings.environment:
            document["environment"] = without_secrets(environment)
        write_atomically(file, json.dumps(document, indent=2) + "\n")

    def _document(self, section: QuantizingOptions, name: str, **more: str) -> dict[str, object]:
        """The lists are left behind: they are true of the old config alone."""
        settings = self._config.settings
        return {
            "file_format": "mlassay_config_v1",
            "config_name": name,
            **more,
            **settings.model_dump(include={"environment"}, exclude_unset=True),
            settings.backend: section.model_dump(mode="json", exclude_unset=True),
        }


@contextmanager
def _failures_as_errors(label: str) -> Iterator[None]:
    try:
        yield
    except StageError as error:
        failure = error.failure
        raise UnfitError(
            f"{label}: {failure.stage} failed: {failure.cause}\n{failure.details}".strip()
        ) from error


def nodes_to_keep(
    ranked: Sequence[str], error: Callable[[Collection[str]], float], bound: float
) -> list[str]:
    """Return nodes to leave in float, each of which is needed. `ranked` has the worst first.

    `error` takes the nodes that are in int8. Nodes are taken out, worst first, until the bound is
    met, and then each is put back if the bound holds with it. Nodes that share a tensor help only
    together, which is why the first pass does not ask each to help. A smaller set may exist.
    """
    kept: list[str] = []
    in_int8 = set(ranked)
    for name in ranked:
        if error(in_int8) <= bound:
            break
        kept.append(name)
        in_int8.remove(name)
    while spare := next((n for n in reversed(kept) if error(in_int8 | {n}) <= bound), None):
        kept.remove(spare)
        in_int8.add(spare)
    return kept
