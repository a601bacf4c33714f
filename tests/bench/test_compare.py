import pytest

from mlassay.bench.comparison import Change, Rules, Times, judge
from mlassay.records import Extent, Outcome, write_results, write_stored
from mlassay.text.markdown import within
from perf_samples import WRONG_OUTPUT, benchmark, noisy, run_of

OLD = benchmark(times=noisy(10, 12, seed=1))


def newer(level, name="unet", noise=0.01, **more):
    return benchmark(name, noisy(level, 12, noise, seed=2), **{"version": "2.0"} | more)


@pytest.fixture
def compare(command, tmp_path):
    def run(old, new, *options, incomplete=None):
        write_stored(tmp_path / "old.json", run_of(*old))
        write_stored(tmp_path / "new.json", run_of(*new, incomplete=incomplete))
        return command("compare", "old.json", "new.json", *options)

    return run


@pytest.mark.parametrize(
    ("new", "code", "verdict"),
    [
        (newer(10), 0, "✅ No regression: 1 no change"),
        (newer(10.15), 0, "✅ No regression: 1 no change"),
        (newer(10.5), 1, "❌ Regression: 1 slower"),
        (newer(9), 0, "✅ Improved: 1 faster"),
        (newer(11, noise=0.4), 0, "⚠️ Inconclusive: 1 too noisy to tell"),
        (benchmark(times=[20, 20], version="2"), 0, "⚠️ Inconclusive: 1 too noisy to tell"),
        (newer(12, version="1.0"), 0, "✅ Unchanged: 1 identical binary"),
        (newer(12, version="1.0", run_flags=["--other"]), 1, "❌ Regression: 1 slower"),
        (newer(20, cpu="Other CPU"), 4, "⚪ Nothing was compared: 1 other hardware"),
        (benchmark(**WRONG_OUTPUT), 1, "❌ Failure: 1 failed"),
        (newer(10, "vae"), 4, "⚪ Nothing was compared: 1 missing, 1 added"),
    ],
)
def test_verdicts(compare, new, code, verdict):
    done = compare([OLD], [new])
    assert (done.code, done.out.splitlines()[0]) == (code, f"## {verdict}")


def test_the_table_has_rates_commits_and_the_kernels_that_changed_most(compare, tmp_path):
    old = benchmark(times=[10] * 5, kernels={"steady": 6, "conv": 4})
    new = benchmark(times=[12.5] * 5, version="2.0", kernels={"steady": 6, "conv": 6.5})
    done = compare([old], [new], "--summary-file", "summary.md")
    assert "| Test | Batch | Rate new | Rate old | Diff | 95% interval | Compare |" in done.out
    assert "| unet | 1 | 80.00 | 100.0 | -20.0% | -20.0% to -20.0% | 🔴 slower |" in done.out
    assert "| new | iree 2.0 | commit2.0 |" in done.out
    assert "| old | iree 1.0 | commit1.0 |" in done.out
    assert done.out.index("| conv | 6.500 ms | 4.000 ms | +2.500 ms |") < done.out.index("| steady")
    assert (tmp_path / "summary.md").read_text() == done.out


@pytest.mark.parametrize("workflows_commit", [None, "c3" * 20])
def test_our_own_commit_is_not_shown_as_the_one_tested(compare, workflows_commit):
    run = newer(10)
    run.record.stack.compiler_commit = "a1" * 20
    run.record.runner.tested_commit, run.record.runner.harness_commit = workflows_commit, "c3" * 20
    out = compare([run], [run]).out
    assert "| new | iree 2.0 (a1a1a1a1a1) | cpu |" in out
    assert "c3c3" not in out


def test_a_larger_binary_that_is_measured_to_be_faster_is_a_trade(compare):
    done = compare([OLD], [newer(9, binary_bytes=1100)])
    assert (done.code, done.out.splitlines()[0]) == (0, "## ⚪ Mixed: 1 faster; 1 mixed")
    assert compare([OLD], [newer(10, binary_bytes=1100)]).code == 1


def test_the_rules_can_be_changed(compare):
    assert compare([OLD], [newer(12, version="1.0")], "--judge-identical").code == 1
    assert compare([OLD], [newer(10.5)], "--threshold", "10%").code == 0


def test_a_larger_batch_is_judged_by_its_rate(compare):
    done = compare([OLD], [newer(20).model_copy(update={"batch_size": 2})])
    assert done.code == 0
    assert "| 2, was 1 |" in done.out


def test_a_row_that_lost_its_time_keeps_the_verdict_from_being_green(compare):
    excused = benchmark("vae", **WRONG_OUTPUT | {"outcome": Outcome.EXPECTED_FAILURE})
    done = compare([OLD, benchmark("vae", [1, 1, 1])], [newer(10), excused])
    assert "Inconclusive: 1 missing, 1 no change" in done.out
    assert "missing (expected failure at compare)" in done.out


@pytest.mark.parametrize(
    ("old", "verdict"),
    [
        (run_of(OLD), "✅ No regression"),
        (run_of(OLD, benchmark("vae", **WRONG_OUTPUT)), "⚠️ Inconclusive"),
        (run_of(OLD, incomplete="Interrupted"), "⚠️ Inconclusive"),
    ],
)
def test_a_row_that_the_old_run_failed_to_time_is_not_merely_new(command, tmp_path, old, verdict):
    write_stored(tmp_path / "old.json", old)
    write_stored(tmp_path / "new.json", run_of(newer(10), newer(99, "vae")))
    done = command("compare", "old.json", "new.json")
    assert done.code == 0
    assert done.out.startswith(f"## {verdict}: 1 added, 1 no change")


def test_unchecked_outputs_and_unfinished_runs_are_said_to_be(compare):
    unchecked = newer(10, extent=Extent.RAN_UNCHECKED)
    assert "(output unchecked)" in compare([unchecked], [unchecked]).out
    assert "wrong or unchecked" in compare([OLD], [unchecked]).err
    assert compare([OLD], [newer(10)], incomplete="Interrupted").code == 1


def test_rows_join_by_config_only_where_a_run_has_several(compare):
    assert "1 slower" in compare([OLD], [newer(12, config="o3")]).out
    assert "1 added, 1 no change" in compare([OLD], [newer(12, config="o3"), newer(10)]).out


def test_a_change_that_is_significant_alone_is_not_among_many_rows():
    def pair(old, new):
        return Times(old, "cpu", None), Times(new, "cpu", None)

    borderline = pair([10, 10.2, 9.8, 10.1], [10.4, 10.7, 10.3, 10.6])
    steady = pair(noisy(10, 9), noisy(10, 9))
    assert judge([borderline], Rules())[0].change is Change.SLOWER
    assert judge([borderline, *[steady] * 30], Rules())[0].change is Change.NOISY


def test_names_stay_text(compare):
    out = compare([OLD], [newer(10), newer(10, "a|b <i>*c*")]).out
    assert r"| a\|b &lt;i&gt;\*c\* |" in out


def test_other_files_are_refused_by_name(command, tmp_path):
    write_results(tmp_path / "tests.json", run_of(OLD).as_test_results())
    (tmp_path / "cut.json").write_text(run_of(OLD).model_dump_json()[:200])
    (tmp_path / "later.json").write_text(run_of(OLD).model_dump_json().replace("ks_v1", "ks_v9"))
    causes = {
        "tests": "holds tests",
        "cut": "Invalid JSON",
        "later": "file_format",
        "no": "No such",
    }
    for name, cause in causes.items():
        done = command("compare", f"{name}.json", f"{name}.json")
        assert done.code == 4
        assert f"{name}.json" in done.err
        assert cause in done.err


def test_a_summary_keeps_its_verdict_when_room_is_short():
    summary = within(["## verdict", "x" * 500, "last"], limit=200)
    assert summary.startswith("## verdict\n\nlast\n\nSome sections are left out")
    assert len(summary.encode()) <= 200


def test_an_interval_without_a_useful_end_says_so(compare):
    old = benchmark(times=[0.1, 10, 1000])
    done = compare([old], [benchmark(times=[0.1, 11, 1000], version="2.0")])
    assert "| -100.0% to over 1,000 times | ❔ too noisy to tell |" in done.out
