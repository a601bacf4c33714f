import subprocess
import sys
import time
import tracemalloc
from contextlib import suppress

import psutil
import pytest

from mlassay.errors import UnfitError
from mlassay.process.running import OUTPUT_LIMIT, Command, run_tool


def shell(script):
    return Command(["sh", "-c", script])


def assert_ended(pids, seconds=1):
    deadline = time.monotonic() + seconds
    for pid in map(int, pids.split()):
        with suppress(psutil.NoSuchProcess):
            while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline
                time.sleep(0.01)


@pytest.mark.slow
def test_a_deadline_kills_children_that_left_the_group():
    done = run_tool(shell("sleep 99 & echo $!; setsid sleep 99 & echo $!; wait"), timeout=1)
    assert done.timed_out
    assert len(done.stdout.split()) == 2
    assert_ended(done.stdout)


def test_a_tool_that_succeeds_leaves_nothing_behind():
    done = run_tool(shell("sleep 99 & echo $!; setsid sleep 99 & echo $!"), timeout=60)
    assert (done.exit_code, done.timed_out) == (0, False)
    assert_ended(done.stdout)


def test_kill_9_of_the_harness_ends_the_tools_whole_tree(tmp_path):
    tool = f"setsid sleep 99 & echo $! $$ > {tmp_path}/pids; kill -KILL $PPID; wait"
    imports = "from mlassay.process.running import Command, run_tool"
    subprocess.run([sys.executable, "-c", f"{imports}; run_tool(Command(['sh', '-c', {tool!r}]))"])
    assert_ended((tmp_path / "pids").read_text(), seconds=20)


def test_a_tool_that_closes_its_streams_still_meets_the_deadline():
    assert run_tool(shell("exec >&- 2>&-; sleep 99"), timeout=0.3).timed_out


def test_a_flood_of_output_costs_no_memory_and_keeps_both_ends():
    tracemalloc.start()
    done = run_tool(shell("echo first; head -c 500000000 /dev/zero; echo last"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 * OUTPUT_LIMIT
    assert done.stdout.startswith("first")
    assert done.stdout.endswith("last\n")
    assert "bytes of output left out" in done.stdout


@pytest.mark.parametrize(
    ("script", "name"),
    [
        ("kill -SEGV $$", "SIGSEGV"),
        ("exit 245", "SIGSEGV"),
        ("exit 134", "SIGABRT"),
        ("exit 74", None),
    ],
)
def test_signals_are_named_also_through_wrappers(script, name):
    assert run_tool(shell(script)).signal_name == name


def test_peak_memory_is_the_tools_own():
    small = run_tool(Command(["sleep", "0.3"])).peak_memory_bytes
    grow = "import time; x = b'x' * (100 << 20); time.sleep(0.4)"
    large = run_tool(Command([sys.executable, "-c", grow])).peak_memory_bytes
    assert (small or 0) < 20 << 20 < 100 << 20 < large < 150 << 20


def test_a_missing_tool_is_the_machines_fault():
    with pytest.raises(UnfitError, match="cannot start /no/such/tool"):
        run_tool(Command(["/no/such/tool"]))


def test_a_printed_command_pastes_into_a_shell(tmp_path):
    (folder := tmp_path / "a b'c").mkdir()
    command = Command(["sh", "-c", 'echo "$V" "$1"; pwd', "-", "f(x) $y"], folder, {"V": "1 ;2"})
    assert run_tool(shell(str(command))).stdout == f"1 ;2 f(x) $y\n{folder}\n"


def test_a_preloaded_server_outlives_its_forks_failures():
    def fork(statement, timeout=None):
        return run_tool(
            Command.python_module("timeit", ["-n1", "-r1", statement], ("json",)), timeout
        )

    assert fork("import os; os.abort()").signal_name == "SIGABRT"
    assert fork("while True: pass", timeout=0.3).timed_out
    assert "ZeroDivisionError" in fork("1 / 0").stderr
    done = fork("import sys; print('json' in sys.modules)")
    assert (done.exit_code, done.stdout.split()[0]) == (0, "True")
