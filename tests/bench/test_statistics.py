import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from mlassay.bench.statistics import (
    false_discovery_cutoff,
    geometric_mean_effect,
    holm,
    median_interval,
    paired_effect,
    unpaired_effect,
)
from perf_samples import noisy

TIMES = st.lists(st.floats(1e-4, 1e6), min_size=3, max_size=30)


@pytest.mark.parametrize("count", [3, 5, 6, 20])
def test_the_interval_holds_the_true_median_95_times_in_100(count):
    intervals = [median_interval(noisy(10, count, 0.2, seed)) for seed in range(600)]
    assert np.mean([low <= 10 <= high for low, high in intervals]) > 0.93


@pytest.mark.parametrize(
    ("counts", "shared_noise"),
    [([3] * 8, 0), ([3] * 8, 0.1), ([10] * 4, 0.1), ([3, 7, 20], 0)],
)
def test_the_geometric_means_interval_holds_the_truth_95_times_in_100(counts, shared_noise):
    """`shared_noise` hits all benchmarks of a round alike, as one process's luck does."""
    rng = np.random.default_rng(0)
    ratios = np.geomspace(0.5, 80, len(counts))
    held = []
    for _ in range(300):
        luck = rng.normal(0, shared_noise, (2, max(counts)))
        pairs = []
        for count, ratio in zip(counts, ratios, strict=True):
            old, new = np.exp(luck[:, :count] + rng.normal(0, 0.05, (2, count)))
            pairs.append((old, ratio * new))
        effect = geometric_mean_effect(pairs)
        held.append(effect.low <= stats.gmean(ratios) - 1 <= effect.high)
    assert 0.92 < np.mean(held) < 0.985


def test_two_times_give_no_interval():
    assert median_interval([1, 2]) is None


def test_the_unpaired_test_agrees_with_scipy():
    old, new = noisy(10, 12, 0.05, seed=1), noisy(10.4, 17, 0.02, seed=2)
    theirs = stats.ttest_ind(np.log(new), np.log(old), equal_var=False, trim=0.2)
    assert unpaired_effect(old, new).p_value == pytest.approx(theirs.pvalue)


@pytest.mark.parametrize("effect", [paired_effect, unpaired_effect])
def test_equal_programs_differ_by_luck_about_5_times_in_100(effect):
    trials = [effect(noisy(10, 10, seed=s), noisy(10, 10, seed=-s + 9999)) for s in range(600)]
    assert 0.025 < np.mean([trial.p_value <= 0.05 for trial in trials]) < 0.08


def test_pairing_cancels_a_drifting_machine():
    drift = np.linspace(1, 2, 20)
    old, new = drift * noisy(10, 20, seed=1), drift * noisy(10.5, 20, seed=2)
    assert paired_effect(old, new).p_value < 1e-4 < 0.05 < unpaired_effect(old, new).p_value


def test_a_disturbed_process_does_not_hide_a_change():
    old, new = noisy(10, 10, seed=1), noisy(11, 10, seed=2)
    old[3] *= 5
    assert paired_effect(old, new).low > 0.07


@given(TIMES, TIMES)
def test_swapping_the_sides_inverts_the_effect(old, new):
    forth, back = unpaired_effect(old, new), unpaired_effect(new, old)
    assert forth.low <= forth.change <= forth.high
    assert (1 + forth.change) * (1 + back.change) == pytest.approx(1, rel=1e-4)
    assert forth.p_value == pytest.approx(back.p_value)


def test_holm_steps_down_and_stops_at_the_first_miss():
    assert holm([0.04, 0.01, 0.03, 0.005]) == [False, True, False, True]
    assert holm([]) == []


@given(st.lists(st.floats(1e-9, 1), min_size=1, max_size=20))
def test_the_false_discovery_cutoff_agrees_with_scipy(p_values):
    cutoff = false_discovery_cutoff(p_values, len(p_values), 0.0987)
    theirs = stats.false_discovery_control(p_values) <= 0.0987
    assert [p <= cutoff for p in p_values] == theirs.tolist()
