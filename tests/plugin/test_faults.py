"""Hangs, crashes, signals and machines that give out."""

import os
import signal
import subprocess
import time
from contextlib import suppress

import psutil
import pytest

from harness import run_cases
from mlassay.backends.faults import common_fault
from mlassay.process.running import Command, run_tool
from mlassay.records import read_results
from support import (
    ABS,
    HANG,
    WRONG,
    mlassay_command,
    processes_marked,
    write_case,
    write_config,
    write_faulty_tools,
)

RUN = ("run", "suite", "--config-files", "c.json")
LISTED_EVERYWHERE = {
    "expected_compile_failures": [{"case": "case", "intermittent": True}],
    "expected_run_failures": [{"case": "case", "intermittent": True}],
}


@pytest.fixture
def run_faulty(mlassay, tmp_path):
    def run(*arguments, config=None, flags=None, **faults):
        write_case(tmp_path / "suite/case", *([flags] if flags else []))
        write_config(tmp_path / "c.json", **config or {})
        tools = write_faulty_tools(tmp_path / "bin", **faults)
        return mlassay(*RUN, "--iree-bin-dir", tools, *arguments)

    return run


def calls(tmp_path, tool):
    return len((tmp_path / f"bin/{tool}.count").read_text().splitlines())


@pytest.mark.slow
def test_a_crash_is_told_from_a_diagnostic_and_is_not_cached(run_faulty, mlassay, tmp_path):
    done = run_faulty(compiler='[ $calls = 1 ] && echo "a.mlir:1:1: error: x" >&2 && kill -SEGV $$')
    assert (done.record.outcome, done.record.failure.kind) == ("failed", "crash")
    assert "iree-compile crashed (SIGSEGV)" in done.output
    assert mlassay(*RUN, "--iree-bin-dir", tmp_path / "bin").record.outcome == "passed"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "says"),
    [
        ({"compiler": "kill -KILL $$"}, "lack of memory"),
        ({"compiler": 'exec "$real" "$@" -o /dev/full'}, "No space left on device"),
        ({"runtime": "echo 'hipErrorNoDevice' >&2; exit 1"}, "hipErrorNoDevice"),
    ],
    ids=["killed", "full disk", "device gone"],
)
def test_no_list_excuses_the_machine(run_faulty, fault, says):
    done = run_faulty(config=LISTED_EVERYWHERE, **fault)
    assert (done.code, done.record.outcome) == (1, "error")
    assert says in done.record.failure.cause


@pytest.mark.slow
def test_a_failure_without_a_temporary_folder_is_an_error_and_is_not_cached(tmp_path, monkeypatch):
    case = write_case(tmp_path / "case", source=f"{ABS}// {tmp_path}")
    config = write_config(tmp_path / "c.json", **LISTED_EVERYWHERE)
    run_cases(write_case(tmp_path / "warms_the_probe"), config)
    with monkeypatch.context() as patch:
        patch.setenv("TMPDIR", str(tmp_path / "gone"))
        (record,) = run_cases(case, config)
    assert (record.outcome, "gone" in record.failure.cause) == ("error", True)
    assert run_cases(case, config)[0].outcome == "passed"


@pytest.mark.slow
def test_a_crash_is_an_error_if_a_trivial_model_now_fails_too(run_faulty):
    # It leaves a compiler that crashes on anything.
    breaks = '''printf '#!/bin/sh\\nkill -SEGV $$' >"$0.new"; chmod +x "$0.new"; mv "$0.new" "$0"'''
    record = run_faulty(config=LISTED_EVERYWHERE, compiler=f"{breaks}; kill -SEGV $$").record
    assert (record.outcome, "no longer fit" in record.failure.cause) == ("error", True)


@pytest.mark.parametrize(
    ("stderr", "kind"),
    [
        ("MIGraphX Error: hip.cpp:76: allocate: Failed: out of memory", "machine fault"),
        ("no ROCm-capable device is detected", "machine fault"),
        ("RESOURCE_EXHAUSTED; libc allocator failed the request", "machine fault"),
        ("Killed\nLinking failed; escaped command line returned exit code 35072", "machine fault"),
        ("an illegal memory access was encountered", "GPU memory fault"),
    ],
)
def test_the_runtimes_own_words_for_a_fault_are_known(stderr, kind):
    done = run_tool(Command(["sh", "-c", 'echo "$0" >&2; exit 1', stderr]))
    assert common_fault("tool", done)[0] == kind


def test_a_runtime_that_succeeds_without_results_is_red(run_faulty):
    assert run_faulty(runtime="exit 0").record.outcome == "failed"


@pytest.mark.slow
def test_a_pass_on_retry_is_shown_as_flaky_also_under_xdist(run_faulty):
    busy = "[ $calls = 1 ] && echo 'Device or resource busy' >&2 && exit 1"
    done = run_faulty("--retries=2", "-n1", runtime=busy)
    assert (done.code, done.record.outcome) == (0, "flaky")
    assert "passed on a retry after run: iree-run-module: Device or resource busy" in done.output


@pytest.mark.parametrize(
    "fault",
    [{"flags": WRONG}, {"runtime": "echo 'Memory access fault by GPU node-2' >&2; kill -ABRT $$"}],
    ids=["wrong numbers", "memory fault"],
)
def test_what_a_retry_would_hide_is_never_retried(run_faulty, tmp_path, fault):
    assert run_faulty("--retries=3", **fault).record.outcome == "failed"
    assert calls(tmp_path, "iree-run-module") == 1


def test_a_later_passing_fault_does_not_hide_wrong_numbers(run_faulty):
    busy = "[ $calls = 2 ] && echo 'Device or resource busy' >&2 && exit 1"
    record = run_faulty("--repeat=2", "--retries=1", flags=WRONG, runtime=busy).record
    assert (record.failure.cause, record.retried_failures) == ("wrong numbers", [])


def test_repeat_exposes_results_that_vary(run_faulty):
    # Each run is within 1e-4 of the reference, but they are further than that from each other.
    drift = """
        [ $calls = 1 ] && x=0.99992 || x=1.00008
        for a; do
            shift; case $a in --input=*) a="--input=4xf32=$x 2 3 4";; esac; set -- "$@" "$a"
        done
    """
    failure = run_faulty("--repeat=3", runtime=drift).record.failure
    assert failure.cause == "results vary from run to run"
    assert "run 2 against run 1" in failure.details


@pytest.mark.slow
def test_each_retry_of_a_hang_gets_its_own_deadline_under_xdist(mlassay, tmp_path):
    write_case(tmp_path / "suite/case", "--input=1", HANG)
    write_config(tmp_path / "c.json")
    assert mlassay(*RUN, "--skip-all-runs").code == 0
    done = mlassay(*RUN, "--timeout=1", "--retries=1", "-n1", env={"TEST_MARK": str(tmp_path)})
    record = done.record
    assert (record.outcome, record.failure.stage, len(record.retried_failures)) == (
        "timeout",
        "run",
        1,
    )
    assert record.steps[-1].seconds >= 1
    assert processes_marked(tmp_path) == []


@pytest.mark.slow
def test_a_compile_hang_names_its_stage(run_faulty):
    record = run_faulty("--timeout=1", compiler="sleep 99").record
    assert (record.outcome, record.failure.stage) == ("timeout", "compile")


@pytest.mark.slow
@pytest.mark.parametrize(("number", "workers"), [(signal.SIGINT, 0), (signal.SIGTERM, 1)])
def test_a_signal_leaves_no_child_and_the_results_so_far(tmp_path, number, workers):
    write_case(tmp_path / "suite/a", source=f"{ABS}// {'Workers take the longest first.' * 99}")
    write_case(tmp_path / "suite/b", "--input=1", HANG)
    write_config(tmp_path / "c.json")
    command = mlassay_command(*RUN, f"-n{workers}", "--results-file=r.json", "--summary-file=s.md")
    environment = os.environ | {"TEST_MARK": str(tmp_path)}
    with subprocess.Popen(command, cwd=tmp_path, env=environment) as harness:
        while not any(is_hanging(process) for process in processes_marked(tmp_path)):
            assert harness.poll() is None
            time.sleep(0.1)
        time.sleep(0.5)
        harness.send_signal(number)
    assert harness.returncode == 2
    assert processes_marked(tmp_path) == []
    results = read_results(tmp_path / "r.json")
    assert [(record.case, record.outcome) for record in results.records] == [("a", "passed")]
    assert (tmp_path / "s.md").read_text().startswith("## ❌ Unfinished run")


def is_hanging(process):
    with suppress(psutil.Error):
        return "--input=1" in process.cmdline()


@pytest.mark.slow
def test_a_dead_worker_is_an_error_in_the_results(run_faulty):
    done = run_faulty("-n1", runtime="kill -KILL $PPID; exit 0")
    assert (done.code, done.record.outcome, done.record.case) == (1, "error", "case")
