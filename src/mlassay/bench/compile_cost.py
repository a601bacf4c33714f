"""Confirming a compile cost, by compiling again."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace

from mlassay.backends.interface import TIME_KERNELS
from mlassay.cases.case import Case
from mlassay.metrics import COMPILE_TIME, program_metrics
from mlassay.pipeline.target import Target
from mlassay.pipeline.workspace import Workspace
from mlassay.records import Record, Stage

_MOST_RECOMPILES = 2


def confirm_compile_cost(
    case: Case, compiled: Sequence[tuple[Target, Record]], in_doubt: Callable[[], bool]
) -> None:
    """While the records' cost is in doubt, compile again, and give each its lowest cost so far.

    A busy host only ever adds to a compile's cost, so the lowest is the nearest to the truth.
    """
    for _ in range(_MOST_RECOMPILES):
        if not in_doubt():
            return
        for target, record in compiled:
            _keep_lowest(record, _compile_again(target, case))


def _compile_again(target: Target, case: Case) -> Record:
    options = target.workspace.options
    afresh = replace(
        options,
        compile_cache=False,
        skip_all_runs=True,
        toolchains=replace(options.toolchains, write_bundle=None).with_value(TIME_KERNELS, False),
        run_id=uuid.uuid4().hex[:12],
    )
    workspace = Workspace(afresh, target.workspace.progress)
    try:
        return Target(target.config, workspace, target.stack).test(case)
    finally:
        workspace.close(keep=False)


def _keep_lowest(record: Record, again: Record) -> None:
    for metric in (metric for metric in program_metrics() if metric.compile_cost):
        first, second = record.figures.get(metric.name), again.figures.get(metric.name)
        if first is None or second is None or second >= first:
            continue
        record.set_figures({metric.name: second})
        if metric is COMPILE_TIME:  # The times by pass must be those of the same compile.
            others = [step for step in record.steps if step.stage is not Stage.COMPILE]
            steps = [*others, *(step for step in again.steps if step.stage is Stage.COMPILE)]
            record.steps = sorted(steps, key=lambda step: list(Stage).index(step.stage))
