"""Holding a test's dispatches, size and time against its golden values."""

from mlassay.backends.job import Job
from mlassay.cases.case import Case
from mlassay.cases.goldens import Golden
from mlassay.config.configs import Config
from mlassay.config.lists import names_path
from mlassay.errors import UnfitError
from mlassay.metrics import TIME, Figures, Unit
from mlassay.records import (
    Failure,
    FailureKind,
    GoldenCheck,
    Stage,
)


def judge_goldens(
    job: Job, config: Config, figures: Figures
) -> tuple[list[GoldenCheck], Failure | None]:
    """Return every check, and one failure for all that are over their limits.

    Golden times are checked only if the test was timed.
    """
    case, was_timed = job.case, TIME.name in figures
    goldens = [golden for golden in _goldens_of(case, config) if was_timed or golden.metric != TIME]
    checks = {golden: _check(golden, figures) for golden in goldens}
    over = {golden: check for golden, check in checks.items() if not check.passes}
    failure = None
    if over:
        failure = _over_the_limit(over, job)
    elif was_timed and not goldens and case.timing and case.timing.needs_golden:
        failure = _no_golden_time(case, config, figures[TIME.name])
    return list(checks.values()), failure


def _goldens_of(case: Case, config: Config) -> list[Golden]:
    settings, origin = config.settings, f"golden_times_ms in {config.path.name}"
    goldens = list(case.goldens)
    for name, ms in settings.golden_times_ms.items():
        if case.timing and any(names_path(name, path) for path in case.paths):
            goldens.append(Golden(TIME, ms, origin, settings.tolerance_factor))
    return goldens


def _over_the_limit(over: dict[Golden, GoldenCheck], job: Job) -> Failure:
    only_time = all(golden.metric == TIME for golden in over)
    labels = " and ".join(golden.metric.label for golden in over)
    values = "value" if len(over) == 1 else "values"
    return Failure(
        stage=Stage.RUN if only_time else Stage.COMPILE,
        kind=FailureKind.GOLDEN,
        cause=f"over the golden {values} for {labels}",
        details="\n".join(_explain(golden, check) for golden, check in over.items()),
        command=job.last_command if only_time else "",
    )


def _no_golden_time(case: Case, config: Config, ms: float) -> Failure:
    entry = f'"{"/".join(case.folder.parts[-2:])}": {ms:.3g}'
    return Failure(
        stage=Stage.COMPARE,
        kind=FailureKind.GOLDEN,
        cause="it has no golden time",
        details=f"Add {entry} to golden_times_ms in {config.path}, or give --ignore-goldens.",
    )


def _check(golden: Golden, figures: Figures) -> GoldenCheck:
    name = golden.metric.name
    if name not in figures:
        raise UnfitError(f"the stack gave no figure to hold against {golden.origin}")
    limit = golden.value * golden.factor
    return GoldenCheck(metric=name, value=figures[name], golden=golden.value, limit=limit)


def _explain(golden: Golden, check: GoldenCheck) -> str:
    unit = golden.metric.label if golden.metric.unit is Unit.COUNT else golden.metric.unit
    style = ",.6g" if golden.metric == TIME else ",.0f"
    factor = f"{check.golden:{style}} x {golden.factor:g}, " if golden.factor != 1 else ""
    limit = f"{check.limit:{style}} ({factor}{golden.origin})"
    return f"{check.value:{style}} {unit}; the limit is {limit}"
