"""Times of wrong or unchecked output are shown, and never mixed with verified ones."""

import pytest

from mlassay.bench.baselines import Baselines, check_all
from mlassay.bench.comparison import Rules, compare_runs
from mlassay.history.dashboard.grouping import suite_means
from mlassay.history.series import load_history
from mlassay.history.store import add_entry, entries_of
from mlassay.records import Extent, Outcome
from mlassay.report.benchmarks import render_benchmarks
from mlassay.report.comparison import render_comparison
from perf_samples import WRONG_OUTPUT, benchmark, noisy, run_of


def timed(status, ms=10, name="unet", version="2.0", **record):
    record |= {
        "verified": {},
        "unchecked": {"extent": Extent.RAN_UNCHECKED},
        "wrong": WRONG_OUTPUT | {"outcome": Outcome.EXPECTED_FAILURE},
    }[status]
    made = benchmark(name, [ms] * 5, version=version, **record)
    made.wrong = status == "wrong"
    return made


def compared(old, new):
    return "\n".join(render_comparison(compare_runs(run_of(*old), run_of(*new), Rules())))


@pytest.mark.parametrize("status", ["wrong", "unchecked"])
def test_a_rate_is_not_held_against_a_verified_one(status, tmp_path):
    old, new = timed("verified", version="1.0"), timed(status, 5)
    text = compared([old], [new])
    assert f"| 200.0 | 100.0 |  |  | ⚠️ not comparable (output {status}, was verified) |" in text
    assert "1 not comparable" in text.splitlines()[0]
    Baselines(tmp_path).update([old])
    checks = check_all([new], Baselines(tmp_path), Rules())
    assert checks[0].time is None
    assert "not compared: " in "\n".join(render_benchmarks(run_of(new), checks))


def test_a_wrong_time_never_becomes_a_baseline(tmp_path):
    assert not Baselines(tmp_path).update([timed("wrong")])


def test_the_mean_of_verified_rows_leaves_out_the_others():
    times = {"verified": 10, "unchecked": 5, "wrong": 1}
    rows = [(status, f"{status}{n}") for status in times for n in (1, 2)]
    old = [timed(status, 10, name, "1.0") for status, name in rows]
    text = compared(old, [timed(status, times[status], name) for status, name in rows])
    verified, unchecked = (line for line in text.splitlines() if "geometric mean" in line)
    assert "takes 1.000 times" in verified
    assert "takes 0.5000 times" in unchecked
    assert "faster (output wrong)" in text


def test_diff_is_what_the_two_printed_rates_give():
    old = benchmark(times=noisy(10, 7, 0.3, seed=1))
    new = benchmark(times=noisy(11, 7, 0.3, seed=2), version="2.0")
    row = next(line for line in compared([old], [new]).splitlines() if line.startswith("| unet"))
    rate_new, rate_old, diff = row.split(" | ")[2:5]
    assert diff == f"{float(rate_new) / float(rate_old) - 1:+.1%}"


def test_history_keeps_unverified_times_apart_and_follows_accuracy(tmp_path):
    nights = [("verified", 10, 99), ("wrong", 1, 5), ("unchecked", 2, 98), ("verified", 11, 97)]
    for night, (status, ms, top_1) in enumerate(nights):
        run = run_of(timed(status, ms, metrics={"top_1": top_1}), night=night)
        for entry in entries_of(run):
            add_entry(tmp_path, entry)
    (figures,) = load_history(tmp_path).figures.values()
    assert figures["ms"].values.tolist() == [10, 11]
    assert figures["unverified_ms"].values.tolist() == [1, 2]
    assert figures["top_1"].values.tolist() == [99, 5, 98, 97]


def test_a_suites_mean_of_verified_times_leaves_out_the_unchecked(tmp_path):
    rows = [timed("verified", 10, f"suite/right{n}") for n in range(8)]
    rows += [timed("unchecked", 1, f"suite/splats{n}") for n in range(9)]
    for entry in entries_of(run_of(*rows)):
        add_entry(tmp_path, entry)
    means = list(suite_means(load_history(tmp_path)))
    assert [mean.series.values[0] for mean in means] == pytest.approx([10, 1])
    assert [(mean.benchmarks, mean.unchecked) for mean in means] == [(8, False), (9, True)]


def test_a_fall_in_agreement_is_an_open_regression(command, tmp_path):
    for night in range(20):
        one = timed("verified", version=f"1.{night}", metrics={"top_1": 99 if night < 15 else 90})
        for entry in entries_of(run_of(one, night=night)):
            add_entry(tmp_path / "h", entry)
    done = command("history", "check", "--history", "h")
    assert done.code == 1
    assert all(text in done.out for text in ("top-1", "99%", "90%", "1.14 → 1.15"))
