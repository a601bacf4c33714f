"""Choosing cases by the names that a user types."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from mlassay.config.reading import did_you_mean
from mlassay.errors import UnfitError
from mlassay.machine.facts import bundle_root


def bundled_suite() -> Path:
    return bundle_root() / "suites" / "sdxl"


def select(asked: Sequence[str], known: Iterable[str]) -> list[str]:
    """The known cases that were asked for by name or by group; all of them if none was."""
    names = list(known)
    groups = list(dict.fromkeys(name.partition("/")[0] for name in names))
    # A path from the checkout, or a name from a test's id, means the same case.
    wanted = [word.removeprefix("suites/").removeprefix("sdxl/").rstrip("/") for word in asked]
    for word in wanted:
        if word not in (*names, *groups):
            hint = did_you_mean(word, [*names, *groups]) or f"; the cases are {', '.join(names)}"
            raise UnfitError(f"there is no case '{word}'{hint}")
    return [name for name in names if not wanted or {name, name.partition("/")[0]} & set(wanted)]
