"""Shards, remote workers, and compiling on one machine to run on another."""

import json
import os
import re
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from mlassay.backends.iree.tools import find_tool
from mlassay.records import read_results
from support import ABS, UNCOMPILABLE, write_case, write_config, write_faulty_tools

pytestmark = pytest.mark.slow

RUN = ("run", "suite", "--config-files", "c.json")


def test_shards_merge_into_one_verdict_that_names_what_is_missing(mlassay, tmp_path):
    for name in "abcde":
        write_case(tmp_path / "suite" / name)
    write_config(tmp_path / "c.json")
    for shard, workers in ((1, 0), (2, 1)):
        done = mlassay(*RUN, f"--shard={shard}/2", f"-n{workers}")
        assert 0 < len(done.records) < 5
        done.results_file.rename(tmp_path / f"{shard}.json")
    whole = mlassay("summary", "1.json", "2.json", "--results-file=all.json", "--summary-file=s.md")
    assert whole.code == 0
    assert (tmp_path / "s.md").read_text().startswith("## ✅ 5 passed (5 verified)")
    partial = mlassay("summary", "1.json", "1.json", "./all.json")
    assert partial.code == 1
    assert "Shard 2/2 of the run in 1.json is missing" in partial.output
    assert "appear more than once" in partial.output
    empty = mlassay(*RUN, "--shard=9/9", "--durations-file=all.json")
    assert (empty.code, empty.results.records) == (0, [])


def test_a_remote_worker_probes_its_own_machine_and_retries(mlassay, tmp_path):
    write_case(tmp_path / "suite/case")
    write_config(tmp_path / "c.json")
    write_faulty_tools(tmp_path / "bin", runtime="[ $calls = 1 ] && exit 1")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    serve = [sys.executable, "-u", "-m", "execnet.script.socketserver", address]
    with subprocess.Popen(serve, cwd=tmp_path, stdout=subprocess.PIPE) as server:
        try:
            server.stdout.readline()
            worker = f"socket={address}//chdir={tmp_path}/elsewhere"
            done = mlassay(*RUN, "--iree-bin-dir=bin", "--retries=1", "-d", f"--tx={worker}")
        finally:
            server.kill()
    assert done.record.outcome == "flaky", done.output
    assert done.record.stack.driver == "local-sync"


@pytest.fixture
def gpu_host(mlassay, tmp_path):
    """Write a bundle, and return the arguments of a host with an empty cache and no compiler."""
    write_case(tmp_path / "suite/good")
    write_case(tmp_path / "suite/known", "", UNCOMPILABLE)
    write_config(tmp_path / "c.json", expected_compile_failures=["known"])
    assert mlassay(*RUN, "--skip-all-runs", "--write-bundle=bundle").code == 0
    (tmp_path / "bin").mkdir()
    runtime = find_tool("iree-run-module", None)
    for file in (runtime, runtime.with_name("version.py")):
        (tmp_path / "bin" / file.name).symlink_to(file)
    return *RUN, "--bundle=bundle", "--iree-bin-dir=bin", "--cache-dir=other"


def test_a_bundle_runs_without_a_compiler_and_only_for_its_own_sources(mlassay, gpu_host, tmp_path):
    write_case(tmp_path / "suite/changed", source=f"{ABS}// changed")
    done = mlassay(*gpu_host)
    assert done.outcomes == {"good": "passed", "known": "expected failure", "changed": "error"}
    assert "lacks this program" in done.records["changed"].failure.cause
    good = done.records["good"]
    assert (good.extent, good.dispatch_count) == ("verified", 1)
    assert good.stack.compiler_version == good.stack.runtime_version


def test_a_bundle_from_another_release_or_a_damaged_one_is_refused(mlassay, gpu_host, tmp_path):
    index = tmp_path / "bundle/bundle.json"
    original = index.read_text()
    index.write_text(json.dumps(json.loads(original) | {"compiler_version": "3.1.0"}))
    done = mlassay(*gpu_host)
    assert done.code == 4
    assert re.search(r"compiled by IREE 3\.1\.0, but the runtime here is 3", done.output)
    index.write_text(original)
    for module in (tmp_path / "bundle").glob("*.vmfb"):
        module.write_bytes(module.read_bytes()[:-1])
    assert "missing or damaged" in read_results(mlassay(*gpu_host).results_file).incomplete


@pytest.mark.parametrize(("workers", "passed"), [(2, 5), (1, 0)])
def test_a_lost_remote_worker_leaves_no_test_without_a_record(mlassay, tmp_path, workers, passed):
    for name in "abcdef":
        write_case(tmp_path / "suite" / name)
    write_config(tmp_path / "c.json")
    # The first run kills the worker that started it. Each worker is one of the servers below.
    once = f'mkdir "{tmp_path}/once" 2>/dev/null && kill -9 $(cat "$PID_FILE")'
    write_faulty_tools(tmp_path / "bin", runtime=once)
    options = []
    with ExitStack() as servers:
        for number in range(workers):
            with socket.create_server(("127.0.0.1", 0)) as free:
                address = f"127.0.0.1:{free.getsockname()[1]}"
            serve = [sys.executable, "-u", "-m", "execnet.script.socketserver", address]
            pid_file = tmp_path / f"{number}.pid"
            env = os.environ | {"PID_FILE": str(pid_file)}
            server = servers.enter_context(subprocess.Popen(serve, stdout=subprocess.PIPE, env=env))
            servers.callback(server.kill)
            pid_file.write_text(str(server.pid))
            server.stdout.readline()
            options.append(f"--tx=socket={address}//chdir={tmp_path}")
        done = mlassay(*RUN, "--iree-bin-dir=bin", "-d", *options)
    assert (done.code, done.results.incomplete) == (1, None), done.output
    assert sorted(done.outcomes.values()) == ["error"] * (6 - passed) + ["passed"] * passed


@pytest.mark.parametrize("restarts", [0, 1])
def test_a_worker_that_is_lost_while_it_collects_leaves_no_test_out(mlassay, tmp_path, restarts):
    for name in "ab":
        write_case(tmp_path / "suite" / name)
    write_config(tmp_path / "c.json")
    (tmp_path / "dying.py").write_text(
        "import os\n"
        "def pytest_collection_modifyitems():\n"
        "    if os.environ['PYTEST_XDIST_WORKER'] == 'gw0':\n"
        "        os._exit(1)\n"
    )
    options = ["-p", "dying", "-n1", f"--max-worker-restart={restarts}"]
    done = mlassay(*RUN, *options, env={"PYTHONPATH": str(tmp_path)})
    if restarts:
        assert (done.code, done.outcomes) == (0, {"a": "passed", "b": "passed"}), done.output
    else:
        assert done.code == 1, done.output
        assert "worker" in done.results.incomplete
