"""The outcome table: the one place where what happened meets what the lists expect.

what happened        listed for                      outcome
-------------------  ------------------------------  ------------------------------
not the stack's      anything                        error
  fault
over a golden value  anything                        failed
a stage failed       that, of the kind listed        expected failure
a stage failed       something else, or nothing      failed, or timeout for a hang
no failure           a stage that ran and succeeded  unexpected pass
no failure           a stage that did not run, an    passed, or flaky after a retry
                     intermittent failure, nothing
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from mlassay.config.lists import Listing, ListName, parts_of
from mlassay.records import Extent, Failure, FailureKind, Outcome, Stack, Stage

EXPECTATION_LISTS = (ListName.COMPILE_FAILURES, ListName.RUN_FAILURES, ListName.TIMEOUTS)
_NOT_THE_STACKS_FAULT = (FailureKind.MACHINE, FailureKind.CASE, FailureKind.HARNESS)
# A second try would hide these, and they are the failures that matter most.
_NEVER_RETRIED = (FailureKind.WRONG_OUTPUT, FailureKind.MEMORY_FAULT, FailureKind.CASE)


@dataclass(frozen=True)
class Observation:
    extent: Extent
    failure: Failure | None = None
    variant: str = ""
    retried: bool = False


@dataclass(frozen=True)
class Decision:
    outcome: Outcome
    reason: str = ""
    disproved: tuple[Listing, ...] = ()
    """The entries that this test shows to be wrong."""
    intermittent: bool = False


def list_for(failure: Failure) -> ListName | None:
    """Return the list that can excuse this failure."""
    if failure.kind in _NOT_THE_STACKS_FAULT or failure.stage is Stage.PREPARE:
        return None
    if failure.kind is FailureKind.GOLDEN:
        return None
    if failure.kind is FailureKind.TIMEOUT:
        return ListName.TIMEOUTS
    if failure.stage in (Stage.QUANTIZE, Stage.COMPILE):
        return ListName.COMPILE_FAILURES
    return ListName.RUN_FAILURES


def may_retry(failure: Failure) -> bool:
    """Tell whether the failure can be transient. A compiler's diagnostic or count cannot."""
    if failure.kind in (FailureKind.DIAGNOSTIC, FailureKind.GOLDEN):
        return failure.stage is Stage.RUN
    return failure.kind not in _NEVER_RETRIED


def in_force(listings: Iterable[Listing], stack: Stack | None) -> list[Listing]:
    """Keep the entries that are for this compiler's version, and for what its probe found."""
    version, details = (stack.compiler_version, stack.details) if stack else (None, {})
    return [
        listing
        for listing in listings
        if listing.entry.applies_to(version) and listing.entry.when.items() <= details.items()
    ]


def decide(seen: Observation, listings: Iterable[Listing]) -> Decision:
    expected = [listing for listing in listings if listing.list_name in EXPECTATION_LISTS]
    disproved = tuple(listing for listing in expected if _is_disproved(listing, seen))
    if seen.failure:
        return _decide_failure(seen.failure, expected, disproved)
    if disproved:
        edits = dict.fromkeys(f"remove {_place(listing)}" for listing in disproved)
        return Decision(Outcome.UNEXPECTED_PASS, f"it now passes: {'; '.join(edits)}", disproved)
    outcome = Outcome.FLAKY if seen.retried else Outcome.PASSED
    for listing in expected:
        if listing.entry.intermittent and _was_tried(listing, seen):
            reason = f"passed this time; {listed_reason(listing)}"
            return Decision(outcome, reason, intermittent=True)
    return Decision(outcome)


def listed_reason(listing: Listing) -> str:
    entry, text = listing.entry, str(listing.list_name)
    if entry.intermittent:
        text += " (intermittent)"
    if reason := f"{entry.reason} {entry.link}".strip():
        text += f": {reason}"
    return text


def _decide_failure(
    failure: Failure, expected: list[Listing], disproved: tuple[Listing, ...]
) -> Decision:
    needed = list_for(failure)
    if needed is None:
        return Decision(Outcome.FAILED if failure.kind is FailureKind.GOLDEN else Outcome.ERROR)
    if excuses := [listing for listing in expected if _excuses(listing, failure)]:
        # Other entries of the same list may be for other ways in which this test fails.
        disproved = tuple(listing for listing in disproved if listing.list_name is not needed)
        if not disproved:
            reason, intermittent = listed_reason(excuses[0]), excuses[0].entry.intermittent
            return Decision(Outcome.EXPECTED_FAILURE, reason, intermittent=intermittent)
    outcome = Outcome.TIMEOUT if failure.kind is FailureKind.TIMEOUT else Outcome.FAILED
    reason = "; ".join(_why_wrong(listing, failure) for listing in disproved)
    return Decision(outcome, reason, disproved)


def _excuses(listing: Listing, failure: Failure) -> bool:
    pattern = listing.entry.match
    as_listed = pattern is None or re.search(pattern, f"{failure.cause}\n{failure.details}")
    in_its_list = listing.list_name is list_for(failure)
    return in_its_list and listing.entry.covers(failure) and bool(as_listed)


def _is_disproved(listing: Listing, seen: Observation) -> bool:
    if seen.failure and listing.list_name is list_for(seen.failure):
        return not _excuses(listing, seen.failure)
    return _was_tried(listing, seen) and not listing.entry.intermittent


def _was_tried(listing: Listing, seen: Observation) -> bool:
    """Tell whether everything that the entry could be about ran to its end."""
    if listing.list_name is ListName.COMPILE_FAILURES:
        return seen.extent is not Extent.NOTHING
    if seen.failure:  # Only a hang that has turned into a run failure, or the reverse, is settled.
        return seen.extent is not Extent.NOTHING
    if seen.variant == "splats" and parts_of(listing.entry.case)[-1] != "splats":
        return False  # The entry may be about wrong numbers, and splats compare nothing.
    return seen.extent in (Extent.RAN_UNCHECKED, Extent.VERIFIED)


def _why_wrong(listing: Listing, failure: Failure) -> str:
    entry, place, needed = listing.entry, _place(listing), list_for(failure)
    if listing.list_name is not needed:
        return f"it fails at another point than listed: move {place} to {needed}"
    if entry.covers(failure):
        return f"it fails in another way than {place} expects ({entry.match})"
    if entry.kind:
        return f"its kind of failure is '{failure.kind}', but {place} is for '{entry.kind}'"
    return f"{place} has no kind, and only an entry of the kind '{failure.kind}' excuses this"


def _place(listing: Listing) -> str:
    if listing.place:
        return f"{listing.place} in {listing.file.name}"
    return f"'{listing.entry.case}' in {listing.list_name} of {listing.file.name}"
