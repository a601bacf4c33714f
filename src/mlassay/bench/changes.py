"""Judging changes in time. Comparisons and baselines share these rules."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from mlassay.bench.statistics import FEWEST_PROCESSES, Effect, holm, paired_effect, unpaired_effect
from mlassay.metrics import TIME
from mlassay.records import Record
from mlassay.storage.cache import digest_of

DEFAULT_THRESHOLD = TIME.slack
_FALSE_VERDICTS = 0.01
"""Of whole tables. At the usual 5%, one pull request in forty would be red on noise."""


class Change(StrEnum):
    SLOWER = "slower"
    NOISY = "too noisy to tell"
    FASTER = "faster"
    SAME = "no change"
    IDENTICAL = "identical binary"
    OTHER_HARDWARE = "other hardware"


@dataclass(frozen=True)
class Times:
    """One side of a comparison."""

    per_process_ms: Sequence[float]
    hardware: str | None
    fingerprint: str | None
    pairing: str | None = None
    undisturbed_ms: Sequence[float] = ()
    """Each process's lowest decile. Neighbours only ever add time, so it varies far less."""


@dataclass(frozen=True)
class Judgement:
    change: Change
    effect: Effect | None = None


@dataclass(frozen=True)
class Rules:
    threshold: float = DEFAULT_THRESHOLD
    excuse_identical: bool = True


def fingerprint_of(record: Record) -> str | None:
    """Identify a binary with all that runs it, or return None if either is unknown."""
    stack = record.stack
    if not (record.binary_sha256 and stack and "runtime_sha256" in stack.details):
        return None
    runtime = [stack.details["runtime_sha256"], stack.driver]
    # A stack without run flags has one set of options, such as threads, for both stages.
    flags = record.run_flags or record.compile_flags
    return digest_of([record.binary_sha256, runtime, flags, record.environment])


def judge(pairs: Sequence[tuple[Times, Times]], rules: Rules) -> list[Judgement]:
    """Judge each old and new together with the others: more rows give luck more chances."""
    effects = [_effect(old, new) for old, new in pairs]
    excused = [_excuse(old, new, rules) for old, new in pairs]
    tested = {i: effect for i, effect in enumerate(effects) if effect and not excused[i]}
    p_values = [effect.p_value for effect in tested.values()]
    significant = dict(zip(tested, holm(p_values, _FALSE_VERDICTS), strict=True))
    return [
        Judgement(excuse or _change(effect, significant.get(i, False), rules.threshold), effect)
        for i, (effect, excuse) in enumerate(zip(effects, excused, strict=True))
    ]


def _effect(old: Times, new: Times) -> Effect | None:
    counts = len(old.per_process_ms), len(new.per_process_ms)
    if old.hardware != new.hardware or min(counts) < FEWEST_PROCESSES:
        return None
    paired = old.pairing is not None and old.pairing == new.pairing and counts[0] == counts[1]
    if paired and old.undisturbed_ms and new.undisturbed_ms:
        return paired_effect(old.undisturbed_ms, new.undisturbed_ms)
    return (paired_effect if paired else unpaired_effect)(old.per_process_ms, new.per_process_ms)


def _excuse(old: Times, new: Times, rules: Rules) -> Change | None:
    if old.hardware != new.hardware:
        return Change.OTHER_HARDWARE
    identical = old.fingerprint is not None and old.fingerprint == new.fingerprint
    return Change.IDENTICAL if identical and rules.excuse_identical else None


def _change(effect: Effect | None, significant: bool, threshold: float) -> Change:
    if effect is None:
        return Change.NOISY
    if significant and abs(effect.change) >= threshold:
        return Change.SLOWER if effect.change > 0 else Change.FASTER
    ruled_out = -threshold < effect.low and effect.high < threshold
    return Change.SAME if significant or ruled_out else Change.NOISY
