"""The search algorithms, on made-up answers."""

import math

from hypothesis import given
from hypothesis import strategies as st

from mlassay.triage.reduction import minimize
from mlassay.triage.releases import find_boundary


@given(st.integers(1, 200), st.data())
def test_exactly_the_items_that_fail_together_are_kept(count, data):
    culprits = data.draw(st.sets(st.integers(0, count - 1), min_size=1, max_size=4))
    asked = []
    kept = minimize(range(count), lambda items: asked.append(items) or culprits <= set(items))
    assert kept == tuple(sorted(culprits))
    assert len(asked) == len(set(asked))
    assert len(culprits) > 1 or len(asked) <= 2 * math.ceil(math.log2(count))


@given(st.lists(st.sets(st.integers(0, 9), min_size=1), min_size=1, max_size=3))
def test_of_several_causes_a_whole_one_is_kept(causes):
    def fails(items):
        return any(cause <= set(items) for cause in causes)

    kept = minimize(range(10), fails)
    assert fails(kept)
    assert not any(fails(set(kept) - {item}) for item in kept)


@given(st.integers(2, 60), st.data())
def test_the_boundary_is_found_and_no_skipped_release_is_blamed(count, data):
    change = data.draw(st.integers(1, count))
    skipped = data.draw(st.sets(st.integers(1, count - 1)))
    asked = []

    def differs(index):
        asked.append(index)
        return None if index in skipped else index >= change

    usable = set(range(count)) - skipped
    assert find_boundary(0, count, differs) == (
        max(index for index in usable if index < change),
        min((index for index in usable if index >= change), default=None),
    )
    assert len(set(asked) - skipped) <= 1 + math.ceil(math.log2(count))
