"""Bounds that follow the errors of right runs, and the proof of what a check can see."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlassay.numerics.compare import Reference, accepts_zeros, compare
from mlassay.numerics.element_types import DTYPES
from mlassay.numerics.tolerance import Tolerance
from mlassay.references.proof import accepted_faults, blind_spots
from mlassay.references.tolerances import UnstableError, derive_check

F32 = np.dtype("f4")


def check_of(exact, runs, precision="f32"):
    return derive_check("y", F32, exact.astype(F32), runs, precision, "a test")


def passes(answer, check):
    return compare(answer.astype(F32), check).matches


@given(st.integers(0, 1000), st.sampled_from([(1, 40), (30, 12), (4, 5, 6)]), st.booleans())
def test_a_fresh_right_run_passes_whatever_the_scales_of_rows_and_channels(seed, shape, relu):
    random = np.random.default_rng(seed)
    scales = 10 ** (random.uniform(-3, 3, shape[-1]) + random.uniform(-1, 1, (*shape[:-1], 1)))
    values, floor = random.normal(size=shape), 0 if relu else -np.inf

    def run(noise=1e-2):
        return np.maximum(values + random.normal(0, noise, shape), floor) * scales

    assert passes(run(), check_of(run(0), [run() for _ in range(16)]))


def test_large_channels_do_not_hide_small_ones():
    random = np.random.default_rng(0)
    scales = np.array([640] * 4 + [0.1] * 6)
    exact = random.uniform(0.1, 1, (50, 10)) * scales
    check = check_of(
        exact, [exact + random.normal(0, 1e-3, exact.shape) * scales for _ in range(8)]
    )
    lost = exact * (np.arange(10) != 7)
    assert "as tightened for each element" in compare(lost.astype(F32), check).details
    assert not list(blind_spots(check))

    one_bound = replace(check, tightening=None)
    assert passes(lost, one_bound)
    assert list(blind_spots(one_bound)) == [
        "6 of 10 slices along axis 1 (4, 5, 6, 7, ...)",
        "the smallest 10% of the values (up to 0.03)",
    ]


def test_a_mask_may_saturate_in_a_narrow_type_but_other_values_may_not():
    exact = np.array([0.5, -0.25, np.finfo(F32).min])
    check = check_of(exact, [np.array([0.5, -0.2501, -65504])], "f16")
    assert [passes(np.array([0.5, -0.25, m]), check) for m in (-65504, -np.inf, -9)] == [1, 1, 0]
    assert not passes(np.array([0.5, 0.25, -65504]), check)
    with pytest.raises(UnstableError, match="beyond ±65504"):
        check_of(np.array([1e5, 1.0]), [np.array([65504, 1.0])], "f16")


@pytest.mark.parametrize("mask", [-np.inf, -1e9])
def test_a_mask_does_not_make_a_weak_check_look_strong(mask):
    check = Reference("y", (3,), F32, np.array([3, 5, mask], F32), Tolerance(atol=1000))
    assert accepts_zeros(check)
    assert accepted_faults(check, "f32") == ["all zeros", "a 5% scale"]


def test_only_an_integer_that_rounding_moved_may_move():
    exact = np.array([3, 7, 9], np.uint8)
    check = derive_check("y", exact.dtype, exact, [np.array([3, 8, 9], np.uint8)], "f32", "a test")
    answers = [[3, 6, 9], [3, 9, 9], [4, 7, 9]]
    assert [compare(np.array(a, np.uint8), check).matches for a in answers] == [True, False, False]
    assert check.unchecked == ["1 of 3 integers may be off by 1"]


def test_comparing_a_wrong_output_takes_a_fraction_of_its_size_and_finds_the_worst():
    expected = np.ones(1 << 22, F32)
    actual = expected * 2
    actual[-3] = 9
    tracemalloc.start()
    verdict = compare(actual, Reference("y", expected.shape, F32, expected, Tolerance()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < expected.nbytes / 2
    assert (verdict.share_off, verdict.relative_l2) == (1, pytest.approx(1, rel=1e-4))
    assert f"worst elements:\n  [{expected.size - 3}]: got 9" in verdict.details


@pytest.mark.parametrize("name", ["f32", "f16", "bf16"])
def test_proving_a_large_check_holds_one_wrong_answer_at_a_time(name):
    values = np.ones(1 << 22, DTYPES[name])
    values[0] = -np.inf
    check = Reference("y", values.shape, values.dtype, values, Tolerance(atol=0.1))
    tracemalloc.start()
    accepted = accepted_faults(check, name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert accepted == ["a 5% scale"]
    assert peak < 2.5 * 4 * values.size  # One copy in f32, and a few masks.
