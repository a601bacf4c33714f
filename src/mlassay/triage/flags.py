"""Finding the differences between two configs that make a case fail, or a metric worse."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from mlassay.bench.programs import ProgramComparison
from mlassay.config.configs import Config
from mlassay.errors import BadFileError, NoDeviceError, UnfitError
from mlassay.records import Failure, FailureKind, Stage
from mlassay.triage.measures import InconclusiveError, Measure, Trial
from mlassay.triage.reduction import minimize
from mlassay.triage.settings import (
    FlatSettings,
    SettingKey,
    differing_keys,
    settings_of,
    spell,
    with_settings,
)
from mlassay.triage.trials import NothingFoundError, Symptom, Trials, symptom_of


@dataclass(frozen=True)
class DecidingFlags:
    passing: Config
    failure: Failure
    changes: list[str]
    """Made to the passing config, they are a minimal set that reproduces the failure."""
    differences: int


@dataclass(frozen=True)
class WorseningFlags:
    better: Config
    changes: list[str]
    """Made to the better config, they are a minimal set that makes the metric worse."""
    differences: int
    regressions: ProgramComparison
    """The kernels or passes that those changes alone make worse."""


def bisect_flags(trials: Trials, configs: Sequence[Config]) -> DecidingFlags:
    passing, failing, symptom = _passing_and_failing(trials, configs)
    failure = symptom.failure
    good, bad = (settings_of(config, trials.case) for config in (passing, failing))
    differences = differing_keys(bad, good)
    if failure.stage in (Stage.QUANTIZE, Stage.COMPILE):
        trials.compile_only()

    def fails(keys: tuple[SettingKey, ...]) -> bool:
        found = _symptom_with(trials, failing, _mixed(good, bad, keys))
        verdict, is_same = _verdict(found), symptom.is_like(found)
        if found and found.error and not is_same:
            verdict += f", but with an error of {found.error:.2g}"
        trials.say(f"  with {len(keys)} of {len(differences)} differences: {verdict}")
        return is_same

    # A failure that comes and goes, or one that these settings do not hold, must blame no flag.
    if not differences or fails(()):
        raise NothingFoundError("No flag decides it: it fails with the passing config's flags too.")
    deciding = minimize(differences, fails)
    if len(deciding) == len(differences) and not fails(deciding):
        raise NothingFoundError("No flag decides it: the failure did not come again.")
    changes = [_change(key, good, bad) for key in deciding]
    return DecidingFlags(passing, failure, changes, len(differences))


def bisect_flags_by(trials: Trials, configs: Sequence[Config], measure: Measure) -> WorseningFlags:
    """A mix of the two that does not compile, or cannot be judged, counts as no worse."""
    (better, best), (worse, worst) = _rank(trials, configs, measure)
    good, bad = (settings_of(config, trials.case) for config in (better, worse))
    differences = differing_keys(bad, good)
    tested = {tuple(differences): worst}

    def worsens(keys: tuple[SettingKey, ...]) -> bool:
        start = f"  with {len(keys)} of {len(differences)} differences"
        try:
            target = trials.target(with_settings(worse, _mixed(good, bad, keys)))
            tested[keys] = measure.take(trials, target)
            difference = measure.compare(trials, best, tested[keys])
        except (UnfitError, BadFileError, InconclusiveError) as why:
            trials.say(f"{start}: skipped: {str(why).splitlines()[0]}")
            return False
        trials.say(f"{start}: {difference.text}")
        return difference.worse

    if not differences:
        raise NothingFoundError("No flag decides it: the two configs have the same settings.")
    deciding = minimize(differences, worsens)
    changes = [_change(key, good, bad) for key in deciding]
    regressions = measure.regressions(best.record, tested[deciding].record)
    return WorseningFlags(better, changes, len(differences), regressions)


def _rank(
    trials: Trials, configs: Sequence[Config], measure: Measure
) -> list[tuple[Config, Trial]]:
    """Return the better config and then the worse, each with its trial."""
    _check_pair(configs)
    try:
        one, other = (measure.take(trials, trials.first_target(config)) for config in configs)
        difference = measure.compare(trials, one, other)
    except InconclusiveError as why:
        raise UnfitError(f"the two configs cannot be compared: {why}") from why
    trials.say(f"{configs[0].name}: {measure.text(one.record)}")
    trials.say(f"{configs[1].name}: {difference.text}")
    if not difference.differs:
        raise NothingFoundError("The two configs do not differ.")
    ranked = [(configs[0], one), (configs[1], other)]
    return ranked if difference.worse else ranked[::-1]


def _mixed(good: FlatSettings, bad: FlatSettings, keys: tuple[SettingKey, ...]) -> FlatSettings:
    """Return the good settings, with the bad ones for these keys."""
    mixed = {}
    for key in bad | good:
        source = bad if key in keys else good
        if source.get(key) is not None:
            mixed[key] = source[key]
    return mixed


def _check_pair(configs: Sequence[Config]) -> None:
    if len(configs) != 2:
        raise UnfitError("give --config-files two configs: a good one and a bad one")
    if len({config.settings.backend for config in configs}) > 1:
        raise UnfitError("these configs are for different stacks, so their flags cannot be mixed")


def _passing_and_failing(
    trials: Trials, configs: Sequence[Config]
) -> tuple[Config, Config, Symptom]:
    """Return the one that passes, the one that fails, and how it does."""
    _check_pair(configs)
    for config in configs:
        with suppress(UnfitError):  # A refusal is a failure to explain, and is met again below.
            trials.first_target(config)
    symptoms = [_symptom_with(trials, c, settings_of(c, trials.case)) for c in configs]
    for config, symptom in zip(configs, symptoms, strict=True):
        trials.say(f"{config.name}: {_verdict(symptom)}")
    if symptoms.count(None) != 1:
        raise NothingFoundError(f"Both configs {'fail' if all(symptoms) else 'pass'}.")
    passed = symptoms.index(None)
    return configs[passed], configs[1 - passed], next(filter(None, symptoms))


def _symptom_with(trials: Trials, config: Config, settings: FlatSettings) -> Symptom | None:
    try:
        target = trials.target(with_settings(config, settings))
    except (UnfitError, BadFileError) as error:
        stage = Stage.RUN if isinstance(error, NoDeviceError) else Stage.PREPARE
        return Symptom(Failure(stage=stage, kind=FailureKind.CASE, cause=error.gist(config.path)))
    return symptom_of(trials.test(target))


def _verdict(symptom: Symptom | None) -> str:
    return f"{symptom.failure.stage} failed: {symptom.failure.cause}" if symptom else "passes"


def _change(key: SettingKey, good: FlatSettings, bad: FlatSettings) -> str:
    if bad.get(key) is None:
        return f"remove {spell(key, good[key])}"
    if good.get(key) is None:
        return f"add {spell(key, bad[key])}"
    return f"change {spell(key, good[key])} to {spell(key, bad[key])}"
