import json
import shutil
import subprocess
import sys

import pytest

from mlassay.history.series import Key, load_history
from mlassay.history.store import stored_files
from mlassay.records import Outcome, OutputError, write_results, write_stored
from perf_samples import WRONG_OUTPUT, benchmark, noisy, run_of, stepped
from support import mlassay_command

UNET = Key("unet", "cpu", "Test CPU, 4 cores")


@pytest.fixture
def history(command):
    return lambda action, *arguments: command("history", action, "--history", "h", *arguments)


def open_ones(history):
    return json.loads(history("check", "--json").out)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_step_is_named_with_its_night_and_compilers_until_it_is_accepted(history, add_nights):
    add_nights({"unet": stepped(), "vae": noisy(50, 40)})
    done, (found,) = history("check"), open_ones(history)
    assert done.code == history("check", "--json").code == 1
    assert all(text in done.out for text in ("unet", "2026-03-31", "1.29 → 1.30", "step"))
    assert (found["benchmark"], found["date"]) == ("unet", "2026-03-31")
    assert found["change"] == pytest.approx(0.1, abs=0.01)
    assert not found["likely_machine"]

    assert "restarts on 2026-03-31" in history("accept", "unet", "--reason", "more exact").out
    assert (history("check").code, open_ones(history)) == (0, [])
    add_nights({"unet": noisy(132, 4)}, first=40)
    (again,) = open_ones(history)
    assert (again["date"], round(again["change"], 1)) == ("2026-04-10", 0.2)


@pytest.mark.parametrize("by_date", [False, True])
def test_an_accepted_drift_stays_closed(history, add_nights, by_date):
    drift = [time * (1 + 0.006 * max(n - 25, 0)) for n, time in enumerate(noisy(100, 60))]
    add_nights({"unet": drift})
    assert [found["kind"] for found in open_ones(history)] == ["drift"]
    night = ["--date", open_ones(history)[0]["date"]] * by_date
    history("accept", "u*", "--reason", "known", *night)
    assert open_ones(history) == []


def test_a_shift_can_be_accepted_before_it_is_found(history, add_nights):
    add_nights({"unet": stepped()[:31]})
    assert "no open regression" in history("accept", "unet", "--reason", "planned").err
    assert history("accept", "unet", "--reason", "planned", "--date", "2026-03-31").code == 0
    add_nights({"unet": stepped()[31:]}, first=31)
    assert open_ones(history) == []


@pytest.mark.parametrize("night", ["2026-04-10", "2026-04-12"], ids=["its night", "planned"])
def test_accepting_one_night_leaves_an_earlier_regression_open_until_it_is_won_back(
    history, add_nights, night
):
    accept = ("accept", "unet", "--reason", "planned", "--date", night)
    add_nights({"unet": stepped(at=20, factor=1.3)})
    if night == "2026-04-12":
        history(*accept)
        add_nights({"unet": noisy(130, 2)}, 40)
    assert [found["date"] for found in open_ones(history)] == ["2026-03-21"]
    start = 42 if night == "2026-04-12" else 40
    add_nights({"unet": noisy(195, 10)}, start)
    assert history(*accept).code == 0
    assert [found["date"] for found in open_ones(history)] == ["2026-03-21"]
    add_nights({"unet": noisy(150, 10)}, start + 10)
    assert open_ones(history) == []


def test_accepting_without_a_night_takes_the_present_level(history, add_nights):
    add_nights({"unet": stepped(at=20) + noisy(150, 10)})
    assert len(open_ones(history)) == 2
    history("accept", "unet", "--reason", "both known")
    assert open_ones(history) == []


def test_accept_refuses_a_misspelt_name_and_an_empty_reason(history, add_nights):
    add_nights({"unet": stepped()})
    assert "did you mean 'unet'?" in history("accept", "unit", "--reason", "x").err
    assert history("accept", "unet", "--reason", " ").code == 4
    assert len(open_ones(history)) == 1


def test_a_shift_in_all_of_one_machines_series_is_put_down_to_the_machine(history, add_nights):
    add_nights({name: stepped(seed=seed) for seed, name in enumerate("abcd")}, version="1.0")
    add_nights({"a": stepped(), **{name: noisy(9, 40) for name in "bcd"}}, cpu="Other CPU")
    blamed = [(found["machine"][:4], found["likely_machine"]) for found in open_ones(history)]
    assert sorted(blamed) == [("Othe", False), *[("Test", True)] * 4]
    assert "likely the machine" in history("check").out


def test_a_move_to_other_hardware_starts_a_new_series(history, add_nights):
    add_nights({"unet": noisy(100, 20)})
    add_nights({"unet": noisy(200, 5)}, first=20, cpu="Other CPU")
    done = history("check")
    assert done.code == 0
    assert "Not judged, with fewer than 8 nights of baseline (1): unet [cpu, Other CPU" in done.out


def test_weak_evidence_among_many_series_is_only_suspected(history, add_nights):
    weak = [100 + 2 * (-1) ** night + 4.6 * (night >= 36) for night in range(40)]
    add_nights({"weak": weak})
    assert history("check").code == 1
    add_nights({f"flat{seed}": noisy(9, 10, 0.001, seed) for seed in range(150)})
    done = history("check")
    assert done.code == 0
    assert "Suspected, but could be chance among so many series (1): weak" in done.out


def test_outcomes_and_errors_are_kept_and_a_lost_time_is_pointed_out(history, add_nights, tmp_path):
    add_nights({"unet": noisy(100, 10)})
    write_stored(tmp_path / "bench.json", run_of(benchmark(**WRONG_OUTPUT), night=10))
    tested = benchmark("op", outputs=[OutputError(name="y", matches=True, relative_l2=2e-6)])
    write_results(tmp_path / "tests.json", run_of(tested, night=10).as_test_results())
    assert history("add", "bench.json", "tests.json").code == 0
    loaded = load_history(tmp_path / "h")
    ending = loaded.timelines[UNET].spans[-1].ending
    assert (ending.outcome, ending.cause) == (Outcome.FAILED, "compare: values are off")
    assert list(loaded.figures[UNET._replace(benchmark="op")]["error"].values) == [2e-6]
    assert "No longer timed (1): unet" in history("check").out


def test_adding_a_run_twice_or_with_a_bad_file_changes_nothing(history, tmp_path):
    for night in (0, 1):
        write_stored(tmp_path / f"{night}.json", run_of(benchmark(times=[1, 2, 3]), night=night))
    history("add", "0.json")
    before = contents(tmp_path / "h")
    assert "already in the history" in history("add", "0.json").out
    assert history("add", "1.json", "absent.json").code == 4
    assert contents(tmp_path / "h") == before


@pytest.mark.slow
def test_concurrent_writers_lose_nothing(tmp_path):
    for night in range(20):
        write_stored(tmp_path / f"{night}.json", run_of(benchmark(times=[1]), night=night))
    shares = [[f"{night}.json" for night in range(start, start + 14)] for start in (0, 3, 6)]
    writers = [
        subprocess.Popen(mlassay_command("history", "add", "--history", "h", *share), cwd=tmp_path)
        for share in shares
    ]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert len(load_history(tmp_path / "h").series[UNET]) == len(contents(tmp_path / "h")) == 20


@pytest.mark.slow
def test_a_kill_in_mid_write_leaves_a_readable_history(history, add_nights, tmp_path):
    add_nights({"unet": noisy(100, 10)})
    write_stored(tmp_path / "run.json", run_of(benchmark(times=[100]), night=10))
    dying = (
        "import os, pathlib; from mlassay.cli.main import main\n"
        "write = pathlib.Path.write_bytes\n"
        "pathlib.Path.write_bytes = lambda p, b: (write(p, b[:50]), os.kill(os.getpid(), 9))\n"
        "main(['history', 'add', '--history', 'h', 'run.json'])"
    )
    assert subprocess.run([sys.executable, "-c", dying], cwd=tmp_path).returncode == -9
    assert len(load_history(tmp_path / "h").series[UNET]) == 10
    assert "added 1 result" in history("add", "run.json").out


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_two_branches_merge_in_git(add_nights, tmp_path):
    def git(*arguments):
        identity = ["-c", "user.name=t", "-c", "user.email=t@example.org"]
        subprocess.run(["git", *identity, *arguments], cwd=tmp_path, check=True)

    def commit_nights(first, count):
        add_nights({"unet": [100] * count}, first)
        git("add", "h")
        git("commit", "-qm", "nights")

    git("init", "-qb", "one")
    commit_nights(0, 1)
    git("branch", "two")
    commit_nights(1, 2)
    git("checkout", "-q", "two")
    commit_nights(2, 2)
    git("merge", "-q", "--no-edit", "one")
    assert len(load_history(tmp_path / "h").series[UNET]) == 4


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text.splitlines()[0], "has 0 of its 1 rows"),
        (lambda text: text[:-9], ":2: not a history's row (Invalid JSON"),
        (
            lambda text: text.replace("history_v1", "history_v9"),
            ":1: not a history's header (file_format",
        ),
    ],
)
def test_a_damaged_file_is_named(history, add_nights, tmp_path, damage, cause):
    add_nights({"unet": [1]})
    (path,) = stored_files(tmp_path / "h")
    path.write_text(damage(path.read_text()))
    done = history("check")
    assert done.code == 4
    assert path.name in done.err
    assert cause in done.err


def test_a_row_is_written_as_earlier_releases_wrote_it(add_nights, tmp_path):
    """Or a run that is added again after an upgrade would get a second file."""
    add_nights({"unet": [2]}, metrics={"spilled_registers": 0, "compile_cpu_seconds": 1.0})
    (path,) = stored_files(tmp_path / "h")
    assert path.read_text().splitlines()[1] == (
        '{"name":"unet","ms":2.0,"outcome":"passed","extent":"verified","dispatch_count":10,'
        '"binary_bytes":1000,"metrics":{"spilled_registers":0,"compile_cpu_seconds":1.0}}'
    )


def test_an_absent_history_is_not_a_clean_one(history):
    done = history("check")
    assert done.code == 4
    assert "holds no history" in done.err
