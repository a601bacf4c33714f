import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from mlassay.numerics.compare import Reference, accepts_zeros, compare
from mlassay.numerics.element_types import DTYPES, bit_width, byte_count, from_bytes, to_bytes
from mlassay.numerics.tolerance import Tolerance

NAN, INF = float("nan"), float("inf")


def reference(values, dtype="f4", **tolerance):
    values = np.array(values, dtype)
    return Reference("y", values.shape, values.dtype, values, Tolerance(**tolerance))


@pytest.mark.parametrize(
    ("actual", "expected", "problem"),
    [
        ([1, NAN, INF], [1, NAN, INF], ""),
        ([1, NAN], [1, 2], "NaN or infinity"),
        ([1, 2], [1, NAN], "NaN or infinity"),
        ([INF], [-INF], "NaN or infinity"),
        ([INF], [1], "NaN or infinity"),
        ([1, 2], [[1, 2]], "wrong shape"),
        ([1e31], [1], "wrong numbers"),
        ([], [], ""),
    ],
)
def test_a_huge_tolerance_excuses_only_finite_numbers(actual, expected, problem):
    assert compare(np.array(actual, "f4"), reference(expected, atol=1e30)).problem == problem


def test_the_element_type_must_match():
    assert compare(np.ones(2, "f2"), reference([1, 1])).problem == "wrong element type"
    assert compare(np.ones(2, "u1"), reference([1, 1], "i1")).problem == "wrong element type"


def test_integers_are_exact_beyond_the_precision_of_a_float():
    verdict = compare(np.array([2**62 + 1]), reference([2**62], "i8", atol=100))
    assert verdict.problem == "wrong integers"
    assert str(2**62 + 1) in verdict.details


def test_a_signless_reference_compares_bits():
    signless = replace(reference([-1], "i1"), signless=True)
    assert compare(np.array([255], "u1"), signless).matches
    assert not compare(np.array([254], "u1"), signless).matches


def test_relative_l2_catches_what_every_element_is_allowed():
    expected = reference(np.ones(100), atol=0.1, relative_l2=0.01)
    verdict = compare(np.full(100, 1.05, "f4"), expected)
    assert (verdict.problem, verdict.share_off) == ("wrong numbers", 0)
    assert verdict.relative_l2 == pytest.approx(0.05, rel=1e-4)


def test_a_mismatch_shows_the_worst_element_first_and_the_share_that_is_off():
    details = compare(np.array([[0, 1.5], [9, 3]], "f4"), reference([[0, 1], [2, 3]])).details
    assert "2 of 4 elements (50%)" in details
    assert details.index("[1, 0]: got 9, expected 2") < details.index("[0, 1]: got 1.5")


def test_a_sampled_reference_still_sees_every_nan():
    full = np.arange(10, dtype="f4")
    sampled = Reference("y", (10,), full.dtype, full[::3], Tolerance(), sample_step=3)
    assert compare(full, sampled).matches
    assert compare(np.where(full == 4, np.float32(NAN), full), sampled).problem == "NaN or infinity"
    assert "[6]: got 0" in compare(np.where(full == 6, np.float32(0), full), sampled).details


@pytest.mark.parametrize(
    ("values", "atol", "weak"),
    [([0.4, -0.3], 0.8, True), ([0.4, -0.9], 0.8, False), ([0, 1e-6], 0.8, False)],
)
def test_a_check_is_weak_when_zeros_meet_a_reference_that_is_not_zero(values, atol, weak):
    assert accepts_zeros(reference(values, atol=atol)) is weak


floats = arrays("f4", 6, elements=st.floats(-1e6, 1e6, width=32).filter(lambda x: abs(x) > 1e-9))


@given(floats, floats)
def test_the_suggested_tolerance_passes_and_is_nearly_the_smallest(actual, expected):
    verdict = compare(actual, reference(expected, relative_l2=0.0))
    assert verdict.matches == np.array_equal(actual, expected)
    if not verdict.matches:
        found = re.search(r"pass: atol (\S+) .* relative L2 (\S+)", verdict.details)
        atol, l2 = map(float, found.groups())
        assert compare(actual, reference(expected, atol=atol, relative_l2=l2)).matches
        assert not compare(actual, reference(expected, atol=atol * 0.98, relative_l2=l2)).matches
        assert not compare(actual, reference(expected, atol=atol, relative_l2=l2 * 0.98)).matches


@given(st.sampled_from(sorted(set(DTYPES) - {"i1"})), st.integers(0, 4), st.data())
def test_raw_buffers_round_trip_for_every_type(name, quads, data):
    shape, dtype = (quads, 4), DTYPES[name]
    raw = data.draw(st.binary(min_size=(size := byte_count(shape, dtype)), max_size=size))
    assert size * 8 == quads * 4 * bit_width(dtype)
    assert to_bytes(from_bytes(raw, shape, dtype)) == raw


def test_narrow_types_are_packed_lowest_bits_first():
    assert from_bytes(b"\xf1\x02", (3,), DTYPES["i4"]).astype(int).tolist() == [1, -1, 2]
