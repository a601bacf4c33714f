"""What `history check` says beyond open regressions in time: other metrics, and what is missing."""

import json
import shlex

import pytest

from mlassay.history.findings import FindingStatus, analyse, findings_of
from mlassay.history.review import accept_command
from mlassay.history.series import load_history
from mlassay.history.store import RunSource, add_entry, entries_of
from mlassay.kernels import Kernel
from mlassay.records import OutputError, Shard
from mlassay.report.merging import merge_results
from perf_samples import WRONG_OUTPUT, benchmark, noisy, run_of, stepped


@pytest.fixture
def check(command, tmp_path):
    """Run `history check`, and give its result the verdict's status and the summary too."""

    def run(*flags):
        done = command("history", "check", "--history", "h", "--report-file", "r.json", *flags)
        report = json.loads((tmp_path / "r.json").read_text())
        done.status, done.summary = report["verdict"]["status"], "\n".join(report["sections"])
        return done

    return run


@pytest.fixture
def add(tmp_path):
    def add_run(run):
        for entry in entries_of(run):
            add_entry(tmp_path / "h", entry)

    return add_run


def results(*names, night, incomplete=None, shard=None, **record):
    run = run_of(*(benchmark(name, **record) for name in names), night=night, incomplete=incomplete)
    return run.as_test_results().model_copy(update={"shard": shard})


def test_a_first_slow_night_is_unconfirmed_and_changes_neither_exit_code_nor_list(
    check, add_nights
):
    add_nights({"unet": noisy(100, 20)})
    assert check().status == "green"
    for night in (20, 21):
        add_nights({"unet": [200]}, night)
        done = check()
        assert (done.code, done.status, check("--json").out) == (0, "doubtful", "[]\n")
        assert all(
            "1 unconfirmed" in text and "2026-03-21" in text for text in (done.out, done.summary)
        )
    assert [one["status"] for one in json.loads(check("--json", "--all").out)] == ["unconfirmed"]
    add_nights({"unet": [200]}, 22)
    assert (check().code, "unconfirmed" in check().out) == (1, False)


def test_a_rise_in_an_exact_metric_is_open_at_once_and_accepted_by_itself(
    check, command, add_nights, tmp_path
):
    times = stepped()
    add_nights({"it's mine": times[:39]})
    add_nights({"it's mine": times[39:]}, 39, dispatch_count=11)
    slower, more = json.loads(check("--json").out)
    assert (more["metric"], more["before"], more["after"]) == ("dispatches", 10, 11)
    assert (slower["commit_before"], slower["commit_after"]) == ("commit1.29", "commit1.30")

    finding = findings_of(analyse(load_history(tmp_path / "h"), 0.03), FindingStatus.OPEN)[1]
    assert command(*shlex.split(accept_command(finding).replace("DIR", "h"))[1:]).code == 0
    assert json.loads(check("--json").out) == [slower]


def test_a_larger_binary_is_told_once(check, add_nights):
    for night, size in enumerate([1000, 1010, 1500]):
        add_nights(
            {"unet": [1]}, night, binary_bytes=size, metrics={"bytes_with_weights": size + 9}
        )
    assert [(one["metric"], one["after"]) for one in json.loads(check("--json").out)] == [
        ("size", 1500)
    ]


def test_compile_time_is_judged_on_each_host_and_above_its_floor(check, add):
    def compiled(night, cpu, seconds):
        quick = benchmark("quick", cpu=cpu, metrics={"compile_cpu_seconds": seconds / 100})
        run = run_of(
            benchmark(cpu=cpu, metrics={"compile_cpu_seconds": seconds}), quick, night=night
        )
        for one in run.benchmarks:
            one.record.stack.device = None
        add(run)

    for night, seconds in enumerate(noisy(10, 24, 0.03)):
        compiled(night, *(("Fast", seconds) if night < 12 else ("Slow", 2 * seconds)))
    assert check().code == 0
    for night in range(24, 28):
        compiled(night, "Slow", 32)
    (found,) = json.loads(check("--json").out)
    assert (found["benchmark"], found["metric"]) == ("unet", "compile-time")
    assert found["machine"] == "Slow, 4 cores"


def test_a_runs_peak_memory_is_followed(check, add):
    for night, mib in enumerate([*noisy(400, 20), *noisy(600, 4)]):
        timed = benchmark(times=noisy(10, 3, seed=night))
        timed.peak_memory_bytes = round(mib) << 20
        add(run_of(timed, night=night))
    (found,) = json.loads(check("--json").out)
    assert (found["metric"], round(found["after"] / found["before"], 1)) == ("run-memory", 1.5)


def test_an_error_has_grown_once_it_has_doubled_and_matters(check, add):
    for night, errors in enumerate([(1e-5, 1e-5, 1e-8), (1.5e-5, 3e-5, 9e-7)]):
        for name, error in zip(["a little", "tripled", "tiny"], errors, strict=True):
            add(
                results(
                    name,
                    night=night,
                    outputs=[OutputError(name="y", matches=True, relative_l2=error)],
                )
            )
    done = check("--json", "--all")
    assert done.code == 0
    assert [(one["benchmark"], one["status"]) for one in json.loads(done.out)] == [
        ("tripled", "grown")
    ]
    errors = check("--metric", "error")
    assert (errors.code, errors.status) == (0, "inconclusive")
    assert "tripled" in errors.out
    assert "No open regression in 3 series" in errors.out


@pytest.mark.parametrize(
    ("timed", "told"), [(True, "(50.00 ms → 70.00 ms, Spills 0 → 9)"), (False, "(Spills 0 → 9)")]
)
def test_a_slower_model_names_its_kernel_though_the_numbers_shift(
    check, add, tmp_path, timed, told
):
    for night in range(14):
        slow = night >= 10
        kernels = [
            Kernel(name=f"dispatch_{1 + slow}_conv", operation="conv", vector_spills=0),
            Kernel(name=f"dispatch_{2 + slow}_matmul", operation="matmul", vector_spills=9 * slow),
        ]
        times = {kernels[0].name: 50, kernels[1].name: 50 + 20 * slow}
        one = benchmark(times=[sum(times.values())], kernels=times if timed else {})
        one.record.kernels = kernels
        add(run_of(one, night=night))
    assert f"for its time: dispatch_3_matmul {told}\n" in check().out
    assert len(list((tmp_path / "h/kernels").iterdir())) == 2


def test_a_benchmark_that_stops_reporting_is_named_until_it_is_retired(check, command, add_nights):
    add_nights({"unet": noisy(100, 10), "vae": noisy(50, 10)})
    retire = ("history", "retire", "--history", "h", "vae", "--reason", "removed")
    assert "nothing to retire" in command(*retire).err
    add_nights({"unet": [100]}, 10)
    done = check()
    assert (done.code, done.status) == (0, "doubtful")
    assert "No longer timed (1): vae [cpu, Test CPU, 4 cores] after 2026-03-10" in done.out
    assert command(*retire).code == 0
    assert check().status == "green"


def test_a_silent_config_is_one_line_but_a_weekly_one_is_not_missed_in_between(check, add_nights):
    add_nights({"unet": noisy(100, 20)})
    add_nights({"unet": noisy(9, 10), "vae": noisy(9, 10)}, config="gpu")
    for night in (0, 7, 14):
        add_nights({"unet": [1]}, night, config="weekly")
    out = check().out
    assert "no longer timed or tested (1): gpu, Test CPU, 4 cores after 2026-03-10" in out
    assert "No longer" not in out


def test_a_test_that_was_deleted_while_red_is_no_longer_red(check, add):
    add(results("kept", night=0))
    add(results("deleted", night=0, **WRONG_OUTPUT))
    assert "1 red test" in check().out
    add(results("kept", night=1))
    assert "red test" not in check().out
    assert "No longer tested (1): deleted" in check().out


def test_an_interrupted_run_is_unfinished_also_for_the_configs_it_never_reached(check, add):
    for config in ("cpu", "gpu"):
        add(results("a", "b", night=0, config=config))
    add(results("a", night=1, incomplete="interrupted"))
    add(run_of(benchmark("timed", [1], config="gpu"), night=1))
    out = check().out
    assert "Unfinished (2): cpu, Test CPU, 4 cores on 2026-03-02: interrupted; gpu" in out
    assert "No longer" not in out
    for config in ("cpu", "gpu"):
        add(results("a", "b", night=1.1, config=config))
    assert "Unfinished" not in check().out


def test_shards_are_one_run_and_a_lost_one_is_noticed(check, add, tmp_path):
    def add_shard(index):
        shard = Shard(index=index, count=2, tests_in_all=2, plan="p")
        add(results(f"test{index}", night=index / 100, shard=shard))

    add_shard(1)
    assert "shard 2/2 is missing" in check().out
    add_shard(2)
    (night,) = load_history(tmp_path / "h").nights[RunSource("cpu", "Test CPU, 4 cores")]
    assert (night.runs, night.unfinished) == (1, [])


def test_a_retired_benchmark_that_returns_is_held_against_its_old_level(check, command, add_nights):
    add_nights({"unet": stepped(at=10, nights=20), "vae": noisy(50, 20)})
    add_nights({"vae": noisy(50, 2)}, 20)
    command("history", "retire", "--history", "h", "unet", "--reason", "does not compile")
    assert check().status == "green"
    add_nights({"unet": noisy(220, 3), "vae": noisy(50, 3)}, 22)
    found = json.loads(check("--json").out)
    assert [one["date"] for one in found] == ["2026-03-23", "2026-03-11"]


@pytest.mark.parametrize("start", [0, 0.91], ids=["in one date", "across midnight"])
def test_shards_and_their_merged_file_are_one_run(add, tmp_path, start):
    shards = {}
    for index in (1, 2):
        shard = Shard(index=index, count=2, tests_in_all=2, plan="p")
        night = start + (index - 1) / 100
        shards[str(index)] = results(f"test{index}", night=night, shard=shard, metrics={"ms": 7.25})
    for run in (*shards.values(), merge_results(shards)):
        add(run)
    history = load_history(tmp_path / "h")
    assert [len(series) for series in history.series.values()] == [1, 1]
    assert {night.runs for nights in history.nights.values() for night in nights} == {1}


def test_a_run_dated_far_ahead_is_named_and_makes_nothing_overdue(check, add_nights):
    add_nights({"unet": noisy(100, 10), "vae": noisy(50, 10)})
    add_nights({"unet": [100]}, 100 * 365)
    done = check()
    assert done.status == "doubtful"
    assert "dated far in the future (1): 2126-02-05 in 2126-02/" in done.out
    assert "No longer" not in done.out
    assert "The latest night is 2026-03-10" in done.out
