from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlassay.config.lists import ListEntry, Listing
from mlassay.pipeline.outcomes import (
    EXPECTATION_LISTS,
    Observation,
    decide,
    in_force,
    list_for,
    may_retry,
)
from mlassay.records import Extent, Failure, FailureKind, Outcome, Stack, Stage

COMPILE, RUN, HANG = EXPECTATION_LISTS


def failed(stage, kind):
    extent = Extent.COMPILED if stage in (Stage.RUN, Stage.COMPARE) else Extent.NOTHING
    return Observation(extent, Failure(stage=stage, kind=kind, cause="bad op"))


def listed(name, case="case", **entry):
    return Listing(ListEntry(case=case, **entry), name, 0, Path("c.json"))


SEEN = {
    "verified": Observation(Extent.VERIFIED),
    "compiled only": Observation(Extent.COMPILED),
    "diagnostic": failed(Stage.COMPILE, FailureKind.DIAGNOSTIC),
    "compile hang": failed(Stage.COMPILE, FailureKind.TIMEOUT),
    "run crash": failed(Stage.RUN, FailureKind.CRASH),
    "run hang": failed(Stage.RUN, FailureKind.TIMEOUT),
    "wrong numbers": failed(Stage.COMPARE, FailureKind.WRONG_OUTPUT),
    "full disk": failed(Stage.COMPILE, FailureKind.MACHINE),
    "bad input": failed(Stage.RUN, FailureKind.CASE),
}
P, X, U = Outcome.PASSED, Outcome.EXPECTED_FAILURE, Outcome.UNEXPECTED_PASS
F, T, E = Outcome.FAILED, Outcome.TIMEOUT, Outcome.ERROR


@pytest.mark.parametrize(
    ("seen", "outcomes"),
    [
        # Listed for: nothing, compile, run, timeouts.
        ("verified", (P, U, U, U)),
        ("compiled only", (P, U, P, P)),
        ("diagnostic", (F, X, F, F)),
        ("compile hang", (T, T, T, X)),
        ("run crash", (F, F, X, F)),
        ("run hang", (T, T, T, X)),
        ("wrong numbers", (F, F, X, F)),
        ("full disk", (E, E, E, E)),
        ("bad input", (E, E, E, E)),
    ],
)
def test_the_table(seen, outcomes):
    lists = [[], *([listed(name)] for name in EXPECTATION_LISTS)]
    assert tuple(decide(SEEN[seen], listings).outcome for listings in lists) == outcomes


def test_a_failure_must_match_its_entrys_pattern():
    assert decide(SEEN["diagnostic"], [listed(COMPILE, match="bad o.")]).outcome is X
    verdict = decide(SEEN["diagnostic"], [listed(COMPILE, match="sparse MFMA")])
    assert verdict.outcome is F
    assert "another way" in verdict.reason


@pytest.mark.parametrize(
    ("kind", "excused"),
    [
        (None, ["diagnostic", "crash", "wrong output"]),
        ("wrong output", ["wrong output"]),
        ("GPU memory fault", ["GPU memory fault"]),
    ],
)
def test_an_entry_excuses_its_own_kind_of_failure(kind, excused):
    verdicts = {k: decide(failed(Stage.RUN, k), [listed(RUN, kind=kind)]) for k in FailureKind}
    assert [k for k, verdict in verdicts.items() if verdict.outcome.green] == excused


def test_an_intermittent_failure_is_green_and_shown_either_way():
    entry = [listed(RUN, intermittent=True, reason="a race")]
    verdicts = [decide(SEEN[seen], entry) for seen in ("verified", "run crash")]
    assert [verdict.outcome for verdict in verdicts] == [P, X]
    assert all("(intermittent): a race" in verdict.reason for verdict in verdicts)
    assert all(verdict.intermittent for verdict in verdicts)


def test_splats_say_nothing_of_an_entry_that_may_be_about_numbers():
    splats = Observation(Extent.RAN_UNCHECKED, variant="splats")
    assert decide(splats, [listed(RUN)]).outcome is P
    assert decide(splats, [listed(RUN, "case/splats")]).outcome is U


def test_only_passing_faults_are_retried():
    retried = {name for name, seen in SEEN.items() if seen.failure and may_retry(seen.failure)}
    assert retried == {"compile hang", "run crash", "run hang", "full disk"}
    assert not may_retry(failed(Stage.RUN, FailureKind.MEMORY_FAULT).failure)


observations = st.one_of(
    st.builds(failed, st.sampled_from(Stage), st.sampled_from(FailureKind)),
    st.builds(Observation, st.sampled_from(list(Extent)[1:]), retried=st.booleans()),
)
listings = st.lists(
    st.builds(
        listed,
        st.sampled_from(EXPECTATION_LISTS),
        match=st.sampled_from([None, "bad", "other"]),
        kind=st.sampled_from([None, "crash", "wrong output"]),
        intermittent=st.booleans(),
    ),
    max_size=4,
)


@given(observations, listings)
def test_a_failure_is_green_only_through_an_entry_for_it(seen, entries):
    verdict = decide(seen, entries)
    if seen.failure is None:
        assert verdict.outcome in (Outcome.FLAKY if seen.retried else P, U)
    elif verdict.outcome.green:
        assert verdict.outcome is X
        assert any(
            x.list_name is list_for(seen.failure) and x.entry.match != "other" for x in entries
        )


@given(observations, listings)
def test_following_the_advice_gives_green_unless_no_list_can_excuse_it(seen, entries):
    verdict = decide(seen, entries)
    mended = [entry for entry in entries if entry not in verdict.disproved]
    if seen.failure and list_for(seen.failure):
        mended.append(listed(list_for(seen.failure), kind=seen.failure.kind.value))
    over_golden = seen.failure is not None and seen.failure.kind is FailureKind.GOLDEN
    assert decide(seen, mended).outcome.green == (verdict.outcome is not E and not over_golden)
    assert decide(seen, entries[::-1]).outcome is verdict.outcome


@pytest.mark.parametrize(
    ("details", "count"), [({"k": "yes", "j": "x"}, 1), ({"k": "no"}, 0), ({}, 0)]
)
def test_an_entry_may_apply_only_to_what_the_probe_found(details, count):
    listing = Listing(
        ListEntry(case="a", when={"k": "yes"}), EXPECTATION_LISTS[0], 0, Path("c.json")
    )
    assert len(set(in_force([listing], Stack(backend="any", details=details)))) == count
