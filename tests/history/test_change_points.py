import runpy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.random import default_rng

from mlassay.history.change_points import SHORTEST_SERIES, fit_exact, fit_series, open_regressions
from mlassay.metrics import Direction
from perf_samples import noisy
from support import CHECKOUT


def series(*stretches):
    """Each stretch is a level and its number of nights."""
    levels = np.concatenate([np.full(nights, level) for level, nights in stretches])
    return (levels * noisy(1, len(levels))).tolist()


def still_open(times):
    return [(shift.first, round(shift.change, 1)) for shift in open_regressions(fit_series(times))]


@pytest.mark.parametrize(
    ("stretches", "expected"),
    [
        pytest.param([(100, 60)], [], id="flat"),
        pytest.param([(100, 30), (110, 30)], [(30, 0.1)], id="step"),
        pytest.param([(100, 30), (90, 30)], [], id="improvement"),
        pytest.param([(100, 30), (300, 1), (100, 29)], [], id="spike"),
        pytest.param([(100, 58), (300, 2)], [], id="two slow nights"),
        pytest.param([(100, 57), (200, 3)], [(57, 1.0)], id="three slow nights"),
        pytest.param([(100, 20), (120, 20), (100, 20)], [], id="fixed"),
        pytest.param([(100, 20), (150, 20), (110, 20)], [(20, 0.1)], id="partly fixed"),
        pytest.param([(100, 20), (110, 20), (132, 20)], [(20, 0.1), (40, 0.2)], id="two steps"),
        pytest.param([(100, 20), (80, 20), (88, 20)], [(40, 0.1)], id="a gain partly lost"),
        pytest.param([(100, 20), (120, 9), (100, 20), (120, 9)], [(49, 0.2)], id="back again"),
        pytest.param([(100, 100), (102, 100)], [], id="sure but small"),
    ],
)
def test_what_is_open(stretches, expected):
    assert still_open(series(*stretches)) == expected


def test_a_drift_is_one_regression_with_its_start_and_its_whole_size():
    times = noisy(100, 90) * (1 + 0.005 * np.maximum(np.arange(90) - 49, 0))
    (drift,) = open_regressions(fit_series(times))
    assert drift.first == pytest.approx(50, abs=4)
    assert drift.last == pytest.approx(89, abs=4)
    assert drift.change == pytest.approx(0.2, abs=0.02)


def test_small_steps_add_up():
    (found,) = open_regressions(fit_series(series((100, 80), (102, 80), (104, 80), (106, 80))))
    assert found.change == pytest.approx(0.06, abs=0.015)


def test_a_short_slow_spell_is_found_in_a_long_series():
    fit = fit_series(series((100, 200), (106, 6), (100, 200)))
    assert [shift.first for shift in fit.shifts] == [200, 206]


def test_times_without_any_noise():
    assert still_open([5.0] * 20) == []
    assert still_open([5.0] * 20 + [6.0] * 5) == [(20, 0.2)]


@given(
    st.lists(st.floats(1e-3, 1e6), min_size=SHORTEST_SERIES, max_size=60)
    | st.lists(st.sampled_from([10, 10.1, 11, 20]), min_size=SHORTEST_SERIES, max_size=60)
)
def test_any_series_gets_shifts_in_order_and_a_level_for_each_night(times):
    fit = fit_series(times)
    assert len(fit.levels) == len(times)
    assert np.isfinite(fit.levels).all()
    for shift in [*fit.shifts, *filter(None, [fit.unconfirmed])]:
        assert 0 < shift.earliest <= shift.first <= shift.last <= shift.latest < len(times)


@pytest.mark.parametrize("old_level", [100, 1000])
def test_a_noisy_past_does_not_hide_a_later_step(old_level):
    for seed in range(10):
        recent = noisy(100, 15, seed=seed) + noisy(106, 8, seed=seed + 10)
        last = open_regressions(fit_series(noisy(old_level, 40, 0.12, seed + 20) + recent))[-1]
        assert last.earliest <= 55 <= last.latest


def two_modes(seed):
    return np.where(default_rng(seed).random(60) < 0.35, 70, 33) * noisy(1, 60, seed=seed)


def test_two_modes_are_no_regression_until_both_move_or_the_slow_one_stays():
    assert [seed for seed in range(40) if still_open(two_modes(seed))] == []
    assert still_open(two_modes(0) * np.repeat([1, 1.1], [45, 15]))[0][1] == 0.1
    assert still_open([*two_modes(0), *noisy(70, 15)])[0][1] == 1.1


def test_a_finer_tool_is_no_regression_but_hides_none():
    assert still_open([10] * 40 + noisy(10.4, 20)) == []
    assert still_open([10] * 40 + noisy(12, 20)) == [(40, 0.2)]


@pytest.mark.parametrize(
    "nights", [[30, 32, 34], [30, 31, 33], [53, 56, 59], [10, 12, 14, 40, 42, 44]]
)
def test_close_spikes_make_no_shift(nights):
    times = np.array(noisy(100, 60))
    times[nights] *= 1.3
    assert fit_series(times).shifts == []


def test_the_range_of_a_shift_holds_its_night_and_is_as_wide_as_the_doubt():
    def shift_of(factor, seed):
        times = np.repeat([1, factor], 30) * noisy(100, 60, 0.02, seed)
        return fit_series(times).shifts[0]

    faint = [shift_of(1.045, seed) for seed in range(40)]
    assert sum(shift.earliest <= 30 <= shift.latest for shift in faint) >= 37
    assert any(shift.first != 30 for shift in faint)
    assert shift_of(1.5, 0).onset == (30, 30)


@pytest.mark.parametrize(
    ("last_nights", "first"), [([200], 30), ([200, 200], 30), ([200, 100], None), ([103], None)]
)
def test_a_night_far_beyond_the_noise_is_unconfirmed(last_nights, first):
    fit = fit_series(noisy(100, 30) + last_nights)
    assert fit.shifts == []
    assert (fit.unconfirmed and fit.unconfirmed.first) == first


def test_a_night_in_the_usual_slow_mode_is_not_even_unconfirmed():
    assert fit_series([*two_modes(0), 33, 70]).unconfirmed is None
    assert fit_series([*two_modes(0), 33, 70, 200]).unconfirmed.first == 62


def test_an_exact_metric_needs_one_night():
    def changes(values, slack=0.0, worse=Direction.HIGHER):
        shifts = open_regressions(fit_exact(values, slack), slack, worse)
        return [(shift.first, shift.before, shift.after) for shift in shifts]

    assert changes([1000, 1001]) == [(1, 1000, 1001)]
    assert changes([0, 0, 7, 7, 3]) == [(2, 0, 3)]
    assert changes([5, 6, 5]) == changes([5, 4]) == []
    assert changes([5, 4], worse=Direction.LOWER) == [(1, 5, 4)]
    assert changes([100, 101, 102, 103], slack=0.02) == [(3, 100, 103)]


@pytest.mark.slow
def test_the_detector_is_near_its_targets_on_a_sample():
    """The benchmark holds the targets themselves, with enough series to measure 1%."""
    power, random = runpy.run_path(str(CHECKOUT / "benchmarks/detector_power.py")), default_rng(0)
    for name, noise in {"plain": power["plain"], **power["ODD_NOISES"]}.items():
        flat = power["Scenario"](name, power["FLAT"], noise).series(150, random)
        assert power["flagged_share"](flat) <= 0.03, name
    for scenario in power["PLAIN"][1:]:
        assert power["flagged_share"](scenario.series(100, random), scenario.checks) >= 0.9


@pytest.mark.slow
def test_a_check_on_every_night_seldom_flags_a_flat_series():
    power = runpy.run_path(str(CHECKOUT / "benchmarks/detector_power.py"))
    flat = power["PLAIN_FLAT"]
    assert power["flagged_share"](flat.series(60, default_rng(0)), flat.checks) <= 0.02


def test_a_large_step_in_a_young_series_is_unconfirmed_until_it_is_open():
    times = [100, 101, 99, 101, 99, 107, 108, 106, 107, 108, 106, 107, 108, 106]
    fits = [fit_series(times[:nights]) for nights in range(SHORTEST_SERIES, len(times) + 1)]
    assert not fits[0].shifts
    assert [(fit.unconfirmed or fit.shifts[0]).first for fit in fits] == [5] * len(fits)
    assert fits[-1].shifts


@pytest.mark.parametrize("at_the_start", [False, True])
def test_a_few_noisy_nights_are_no_level_but_as_many_steady_ones_are(at_the_start):
    def regressions(offsets):
        quiet = default_rng(0).normal(100, 1, 54)
        if at_the_start:
            return still_open([*(100 - np.array(offsets)), *quiet])
        return still_open([*quiet, *(100 + np.array(offsets))])

    assert not regressions([-6, 3, 5, 3, 4, -7])
    assert regressions([4, 3, 5, 3, 4, 5])
