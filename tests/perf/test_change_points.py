import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlassay.perf.change_points import SHORTEST_SERIES, fit_series, open_regressions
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


@given(st.lists(st.floats(1e-3, 1e6), min_size=SHORTEST_SERIES, max_size=60))
def test_any_series_gets_shifts_in_order_and_a_level_for_each_night(times):
    fit = fit_series(times)
    assert len(fit.levels) == len(times)
    assert np.isfinite(fit.levels).all()
    assert all(0 < shift.first <= shift.last < len(times) for shift in fit.shifts)


def test_the_detector_meets_its_targets():
    script = CHECKOUT / "benchmarks/detector_power.py"
    done = subprocess.run([sys.executable, script, "--series=300"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(": met") == 3
