"""Finding the differences between two configs that make a case fail."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from mlassay.records import Failure, FailureKind, Stage
from mlassay.spec.config import Config
from mlassay.system.errors import BadFileError, NoDeviceError, UnfitError
from mlassay.triage.reduction import minimize
from mlassay.triage.settings import Key, Settings, settings_of, spell, with_settings
from mlassay.triage.trials import NothingFoundError, Trials, same_failure


@dataclass(frozen=True)
class DecidingFlags:
    passing: Config
    failure: Failure
    changes: list[str]
    """Made to the passing config, they are a minimal set that reproduces the failure."""
    differences: int


def bisect_flags(trials: Trials, configs: Sequence[Config]) -> DecidingFlags:
    passing, failing, failure = _tell_apart(trials, configs)
    good, bad = (settings_of(config, trials.case) for config in (passing, failing))
    differences = [key for key in bad | good if good.get(key) != bad.get(key)]
    if failure.stage in (Stage.QUANTIZE, Stage.COMPILE):
        trials.compile_only()

    def fails(keys: tuple[Key, ...]) -> bool:
        chosen = {key: (bad if key in keys else good).get(key) for key in bad | good}
        mixed = {key: value for key, value in chosen.items() if value is not None}
        found = _failure_with(trials, failing, mixed)
        trials.say(f"  with {len(keys)} of {len(differences)} differences: {_verdict(found)}")
        return same_failure(found, failure)

    # A failure that comes and goes, or one that these settings do not hold, must blame no flag.
    if not differences or fails(()):
        raise NothingFoundError("No flag decides it: it fails with the passing config's flags too.")
    deciding = minimize(differences, fails)
    if len(deciding) == len(differences) and not fails(deciding):
        raise NothingFoundError("No flag decides it: the failure did not come again.")
    changes = [_change(key, good, bad) for key in deciding]
    return DecidingFlags(passing, failure, changes, len(differences))


def _tell_apart(trials: Trials, configs: Sequence[Config]) -> tuple[Config, Config, Failure]:
    """Return the one that passes, the one that fails, and its failure."""
    if len(configs) != 2:
        raise UnfitError("give --config-files two configs: one that passes and one that fails")
    if len({config.settings.backend for config in configs}) > 1:
        raise UnfitError("these configs are for different stacks, so their flags cannot be mixed")
    for config in configs:
        with suppress(UnfitError):  # A refusal is a failure to explain, and is met again below.
            trials.first_target(config)
    failures = [_failure_with(trials, c, settings_of(c, trials.case)) for c in configs]
    for config, failure in zip(configs, failures, strict=True):
        trials.say(f"{config.name}: {_verdict(failure)}")
    if failures.count(None) != 1:
        raise NothingFoundError(f"Both configs {'fail' if all(failures) else 'pass'}.")
    passed = failures.index(None)
    return configs[passed], configs[1 - passed], next(filter(None, failures))


def _failure_with(trials: Trials, config: Config, settings: Settings) -> Failure | None:
    try:
        target = trials.target(with_settings(config, settings))
    except (UnfitError, BadFileError) as error:
        stage = Stage.RUN if isinstance(error, NoDeviceError) else Stage.PREPARE
        return Failure(stage=stage, kind=FailureKind.CASE, cause=error.gist(config.path))
    return trials.test(target).failure


def _verdict(failure: Failure | None) -> str:
    return f"{failure.stage} failed: {failure.cause}" if failure else "passes"


def _change(key: Key, good: Settings, bad: Settings) -> str:
    if bad.get(key) is None:
        return f"remove {spell(key, good[key])}"
    if good.get(key) is None:
        return f"add {spell(key, bad[key])}"
    return f"change {spell(key, good[key])} to {spell(key, bad[key])}"
