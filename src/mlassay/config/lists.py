"""A config's skip and expected-failure lists, and which cases their entries name."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal

from packaging.specifiers import SpecifierSet
from pydantic import AfterValidator, BeforeValidator, Field

from mlassay.config.reading import Document
from mlassay.records import Failure, FailureKind

PathParts = tuple[str, ...]

# A local build that reports no version is taken to be newer than any release.
_UNKNOWN_VERSION = "9999"


class ListName(StrEnum):
    SKIP_COMPILE = "skip_compile_tests"
    SKIP_RUN = "skip_run_tests"
    COMPILE_FAILURES = "expected_compile_failures"
    RUN_FAILURES = "expected_run_failures"
    TIMEOUTS = "expected_timeouts"


def parts_of(pattern: str) -> PathParts:
    return tuple(part for part in re.split(r"[/\\]", pattern.strip()) if part not in ("", "."))


def is_glob(pattern: str) -> bool:
    return any(character in pattern for character in "*?[")


def tails_of(path: PathParts) -> list[PathParts]:
    """Return every name that the path has in a list, from the shortest."""
    return [path[-length:] for length in range(1, len(path) + 1)]


def names_path(pattern: str, path: PathParts) -> bool:
    """Tell whether the pattern matches the trailing whole parts of the path."""
    wanted = parts_of(pattern)
    tail = path[-len(wanted) :]
    return len(tail) == len(wanted) and all(
        part == glob or fnmatchcase(part, glob) for part, glob in zip(tail, wanted, strict=True)
    )


def _names_something(pattern: str) -> str:
    if not parts_of(pattern):
        raise ValueError("an entry must name a case")
    return pattern


def _regular_expression(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from error
    return pattern


def _version_range(text: str) -> str:
    try:
        SpecifierSet(text)
    except ValueError as error:
        raise ValueError("not a range of versions such as '>=3.13,<3.15'") from error
    return text


CasePattern = Annotated[str, AfterValidator(_names_something)]
ListedKind = Literal["diagnostic", "crash", "wrong output", "GPU memory fault", "timeout"]
"""The values of `FailureKind` that a compiler or a runtime can cause."""


class ListEntry(Document):
    case: CasePattern
    """The trailing parts of a case's path, or a glob. A last part may name a kind of weights."""
    kind: ListedKind | None = None
    """The one kind of failure that it excuses. An entry without one excuses any but a GPU memory
    fault, and wrong output in `torch_ops`. For a case that fails in two ways, write two entries."""
    reason: str = ""
    """Shown with the outcome. Bundled entries must have one."""
    link: str = ""
    """An address, such as that of a bug report, to show with the outcome."""
    match: Annotated[str, AfterValidator(_regular_expression)] | None = None
    """A regular expression that the failure's text must hold. Any other failure is red."""
    versions: Annotated[str, AfterValidator(_version_range)] | None = None
    """The compiler versions to which the entry applies, as in '>=3.13,<3.15'."""
    when: dict[str, str] = {}
    """It applies only if the record's `stack.details` hold these values, as in `{"uint8_by_int8":
    "saturating"}`."""
    intermittent: bool = False
    """The failure comes and goes, so a pass is not unexpected. The test still runs, and is shown
    either way."""

    def __hash__(self) -> int:
        return hash(self.case)  # The default would fail on `when`.

    def covers(self, failure: Failure) -> bool:
        if self.kind is None:
            return failure.kind is not FailureKind.MEMORY_FAULT and not failure.needs_kind
        return failure.kind == self.kind

    def applies_to(self, compiler_version: str | None) -> bool:
        if self.versions is None:
            return True
        # The wheels of a release report its last candidate, as in 3.14.0rc20261115.
        release = re.match(r"\d+(\.\d+)*", compiler_version or "")
        return SpecifierSet(self.versions).contains(release[0] if release else _UNKNOWN_VERSION)


def _from_name(entry: Any) -> Any:
    return {"case": entry} if isinstance(entry, str) else entry


ListEntries = tuple[
    Annotated[ListEntry, BeforeValidator(_from_name, json_schema_input_type=str | ListEntry)], ...
]


class Lists(Document):
    skip_compile_tests: ListEntries = ()
    """Tests that are skipped."""
    skip_run_tests: ListEntries = ()
    """Tests that are only compiled, as all are with `--skip-all-runs`."""
    expected_compile_failures: ListEntries = ()
    """Tests that must fail to import, quantize or compile."""
    expected_run_failures: ListEntries = ()
    """Tests that must compile, and then fail to run or give wrong output."""
    expected_timeouts: ListEntries = ()
    """Tests that must hang."""


class ListsFile(Lists):
    """One suite's lists, kept apart from the config that they belong to."""

    file_format: Literal["mlassay_lists_v1"]
    json_schema: str | None = Field(None, alias="$schema")


@dataclass(frozen=True)
class Listing:
    """An entry and its place."""

    entry: ListEntry
    list_name: ListName
    index: int
    file: Path
    suite: str | None = None
    """The only suite to which it applies, if it comes from a suite's own lists."""
    place: str = ""
    """Where in the file it comes from, if that is not the list itself."""


def listings_of(lists: Lists, file: Path, suite: str | None = None) -> list[Listing]:
    listings = []
    for name in ListName:
        for index, entry in enumerate(getattr(lists, name)):
            listings.append(Listing(entry, name, index, file, suite))
    return listings


class ListIndex:
    """Finds a case's entries without a pass over every list."""

    def __init__(self, listings: Iterable[Listing]) -> None:
        self.listings: list[Listing] = []
        self._by_name: dict[PathParts, list[Listing]] = defaultdict(list)
        self._globs_by_last_part: dict[str | None, list[Listing]] = defaultdict(list)
        for listing in listings:
            self.add(listing)

    def add(self, listing: Listing) -> None:
        self.listings.append(listing)
        parts = parts_of(listing.entry.case)
        if is_glob(parts[-1]):
            self._globs_by_last_part[None].append(listing)
        elif is_glob(listing.entry.case):
            self._globs_by_last_part[parts[-1]].append(listing)
        else:
            self._by_name[parts].append(listing)

    def naming(self, folder: PathParts, variant: str, suite: str | None) -> list[Listing]:
        """Return the entries that name this case, as a whole or with these weights."""
        paths = [folder, (*folder, variant)] if variant else [folder]
        found: list[Listing] = []
        for tail in dict.fromkeys(chain.from_iterable(map(tails_of, paths))):
            found += self._by_name.get(tail, ())
        for last in dict.fromkeys([*(path[-1] for path in paths), None]):
            for listing in self._globs_by_last_part.get(last, ()):
                if any(names_path(listing.entry.case, path) for path in paths):
                    found.append(listing)
        return [listing for listing in found if listing.suite in (None, suite)]
