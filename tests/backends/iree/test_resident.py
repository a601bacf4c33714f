"""The resident runtime, on the CPU's local-sync device, where --resident-runtime=on asks for it."""

import os
import signal
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import numpy as np
import psutil
import pytest

from mlassay.backends.interface import Toolchains
from mlassay.backends.iree import resident
from mlassay.backends.iree.resident_messages import Buffer
from mlassay.backends.iree.tools import TIMER
from mlassay.cases.suite import SuiteFinder
from mlassay.cases.walk import cases_under
from mlassay.config.configs import load_config
from mlassay.errors import UnfitError
from mlassay.machine.leases import Leases
from mlassay.pipeline.options import RunOptions
from mlassay.pipeline.target import NOT_REPEATED, Target
from mlassay.pipeline.workspace import Workspace
from mlassay.records import FailureKind
from support import (
    ABS,
    RIGHT,
    WRONG,
    mlassay_command,
    processes_marked,
    write_case,
    write_config,
    write_faulty_tools,
)

pytestmark = pytest.mark.slow

UNWRITTEN = Path(__file__).with_name("unwritten.mlir").read_text()
TWOS = "--input=64xf32=2\n--expected_output=64xf32=2\n"
# It counts up in twos from its input to zero, so an odd number never ends.
LOOP = """\
func.func @main(%x: tensor<i32>) -> tensor<i32> {
  %zero = arith.constant 0 : i32
  %two = arith.constant 2 : i32
  %start = tensor.extract %x[] : tensor<i32>
  %end = scf.while (%i = %start) : (i32) -> i32 {
    %more = arith.cmpi ne, %i, %zero : i32
    scf.condition(%more) %i : i32
  } do {
  ^bb0(%i: i32):
    %next = arith.addi %i, %two : i32
    scf.yield %next : i32
  }
  %y = tensor.from_elements %end : tensor<i32>
  return %y : tensor<i32>
}
"""
TYPES = """\
func.func @main(%a: tensor<2xi8>, %b: tensor<2xbf16>, %c: tensor<2xi1>)
    -> (tensor<2xi8>, tensor<2xbf16>, tensor<2xi1>) {
  return %a, %b, %c : tensor<2xi8>, tensor<2xbf16>, tensor<2xi1>
}
"""


class Run:
    """One run's target, which is given its cases one by one."""

    def __init__(self, folder, mode="on", bin_dir=None, run_id=None, retries=0, **config):
        given = {"--resident-runtime": mode, "--iree-bin-dir": bin_dir}
        self.workspace = Workspace(
            RunOptions(toolchains=Toolchains(given), run_id=run_id or uuid4().hex, retries=retries)
        )
        self.folder = folder
        config_file = write_config(folder / "config.json", **config)
        self.target = Target(load_config(config_file), self.workspace)

    def test(self, name, flags=RIGHT, source=ABS):
        folder = write_case(self.folder / name, flags, source)
        (case,) = cases_under(folder, SuiteFinder([self.folder], self.folder), self.workspace.cache)
        return self.target.test(case)


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_MARK", str(tmp_path))
    runs = []

    def start_run(*arguments, **keys):
        runs.append(Run(tmp_path / f"run{len(runs)}", *arguments, **keys))
        return runs[-1]

    yield start_run
    for run in runs:
        run.workspace.close(keep=False)
    wait_until(lambda: not processes_marked(tmp_path))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def ran_in(record):
    """Leave out the timer, which makes a second call where there is time for one."""
    return {step.name for step in record.steps if step.stage == "run"} - {TIMER}


def device_processes(mark):
    """Each is the child of a supervisor, with the same command line."""
    found = []
    for process in processes_marked(mark):
        with suppress(psutil.Error):
            command = process.cmdline()
            if "resident_supervisor" in " ".join(command) and process.parent().cmdline() == command:
                found.append(process)
    return found


def busy_device_process(mark):
    wait_until(lambda: any(p.cpu_times().user > 0.2 for p in device_processes(mark)))
    return device_processes(mark)[0]


def test_verdicts_are_those_of_the_tool(start):
    values = ["2xi8=1 200", "2xbf16=1.5 -2", "2xi1=1 0"]
    cases = {
        "right": (RIGHT, ABS),
        "wrong": (WRONG, ABS),
        "unchecked": ("--input=4xf32=1\n", ABS),
        "other_shape": ("--input=5xf32=1\n", ABS),
        "other_type": ("--input=4xi32=1\n", ABS),
        "no_input": ("--expected_output=4xf32=1\n", ABS),
        "two_results": (f"{RIGHT}--expected_output=4xf32=1\n", ABS),
        "no_function": (f"{RIGHT}--function=absent\n", ABS),
        "scalar": ("--input=1\n", ABS),
        "types": ("".join(f"--input={v}\n--expected_output={v}\n" for v in values), TYPES),
    }
    seen = {}
    for mode in ("on", "off"):
        run = start(mode, expected_run_failures=["wrong", "other_*", "no_*", "two_*", "scalar"])
        records = [run.test(name, *case) for name, case in cases.items()]
        seen[mode] = [
            (r.outcome, r.extent, r.outputs, r.failure and r.failure.cause) for r in records
        ]
        in_resident = {record.case for record in records if ran_in(record) == {resident.NAME}}
        expected = {"right", "wrong", "unchecked", "other_type", "types"}
        assert in_resident == (expected if mode == "on" else set())
    assert seen["on"] == seen["off"]


def test_a_tensor_of_several_pieces_goes_there_and_back_whole(start, tmp_path):
    values = np.arange(count := 5_000_001, dtype=np.float32)  # A piece has 16 MiB.
    np.save(tmp_path / "x.npy", -values)
    np.save(tmp_path / "y.npy", values)
    flags = f"--input=@{tmp_path}/x.npy\n--expected_output=@{tmp_path}/y.npy\n"
    record = start().test("large", flags, ABS.replace("4x", f"{count}x"))
    assert (record.extent, ran_in(record)) == ("verified", {resident.NAME})
    assert (record.second_call_checked, record.outputs[0].largest_error) == (True, 0)


def test_a_kernel_that_leaves_its_output_unwritten_sees_nothing_of_an_earlier_test(start, tmp_path):
    run = start(expected_run_failures=["listed"])
    assert run.test("writes", TWOS, ABS.replace("4x", "64x")).outcome == "passed"
    process = device_processes(tmp_path)
    listed = run.test("listed", TWOS, UNWRITTEN)
    assert (listed.outcome, ran_in(listed)) == ("expected failure", {resident.NAME})
    assert listed.outputs[0].largest_error == pytest.approx(4.316e8, rel=1e-3)  # 0xCDCDCDCD
    assert device_processes(tmp_path) == process

    # A new process has zeros there, unless its command poisons them too.
    zeros = run.test("zeros", f"--input=64xf32=2\n--expected_output=64xf32=2{' 0' * 63}", UNWRITTEN)
    assert (zeros.outcome, ran_in(zeros)) == ("failed", {"iree-run-module"})
    assert "--device_allocator=debug" in zeros.failure.command
    assert NOT_REPEATED not in zeros.failure.cause


def test_the_second_call_meets_the_usual_allocator_in_a_resident_and_in_the_tool(start, tmp_path):
    poison = " -431602080" * 63  # Right only where new buffers are filled with 0xCD.
    flags = f"--input=64xf32=2\n--expected_output=64xf32=2{poison}"
    in_resident = start(expected_run_failures=["listed"]).test("listed", flags, UNWRITTEN)
    assert (in_resident.failure.second_call, ran_in(in_resident)) == (True, {resident.NAME})
    in_tool = start().test("unlisted", flags, UNWRITTEN)
    assert in_tool.failure.second_call
    assert TIMER in in_tool.failure.command
    assert "--device_allocator" not in in_tool.failure.command


def test_a_second_call_that_the_resident_cannot_make_goes_to_the_timer(start, monkeypatch):
    real_ask = resident._ask

    def ask_without_the_input(job, call, *rest):
        if call.twice:
            Path(call.inputs[0].file).unlink()
        return real_ask(job, call, *rest)

    monkeypatch.setattr(resident, "_ask", ask_without_the_input)
    record = start().test("case")
    assert (record.extent, record.second_call_checked) == ("verified", True)
    assert TIMER in [step.name for step in record.steps]


def test_a_device_that_refuses_the_debug_allocator_is_not_blamed(start, tmp_path):
    build = write_faulty_tools(tmp_path / "build")
    tool = build / "iree-run-module"
    refuse = 'case "$*" in *allocator=debug*) exit 1;; esac\nexec '
    tool.write_text(tool.read_text().replace("exec ", refuse))
    with pytest.raises(UnfitError, match=r"the device works.*--resident-runtime on"):
        start(bin_dir=build).target.probe()


def test_a_crash_that_does_not_repeat_stays_red_and_the_next_test_gets_a_new_process(
    start, tmp_path
):
    run = start()
    crash = threading.Thread(
        target=lambda: busy_device_process(tmp_path).send_signal(signal.SIGSEGV)
    )
    crash.start()
    # Only the resident gets the odd number, which keeps it busy until it is made to crash.
    np.array(1, np.int32).tofile(odd := tmp_path / "odd.bin")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resident, "_input_buffers", lambda *_: [Buffer("i32", (), str(odd))])
        record = run.test("crashes", "--input=i32=0\n", LOOP)
    crash.join()
    assert (record.outcome, record.failure.kind) == ("failed", "crash")
    assert NOT_REPEATED in record.failure.cause
    assert "did not repeat" in record.failure.details
    assert subprocess.run(record.failure.command, shell=True).returncode == 0
    after = run.test("after")
    assert (after.outcome, ran_in(after)) == ("passed", {resident.NAME})


def test_wrong_numbers_in_the_fresh_process_are_not_retried_away(start, monkeypatch):
    run = start(retries=1)
    kinds = [FailureKind.WRONG_OUTPUT, FailureKind.DIAGNOSTIC]
    real_calls = run.target.backend.calls

    def fail_twice(job, *rest):
        results = next(real_calls(job, *rest))
        if kinds:
            raise job.fail(kinds.pop(), "planted")
        yield results

    monkeypatch.setattr(run.target.backend, "calls", fail_twice)
    record = run.test("case")
    assert (record.outcome, record.retried_failures) == ("failed", [])


def test_a_hang_and_an_error_each_end_the_process(start, tmp_path):
    run = start(expected_timeouts=["hangs"], expected_run_failures=["refused"])
    run.test("compiles", "--input=i32=0\n", LOOP)
    assert run.test("before").outcome == "passed"
    assert device_processes(tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RunOptions, "seconds_allowed", lambda *_, **__: 0.3)
        hang = run.test("hangs", "--input=i32=1\n", LOOP)
    assert (hang.outcome, hang.failure.kind) == ("expected failure", "timeout")
    assert not device_processes(tmp_path)
    refused = run.test("refused", "--input=4xi32=1\n")
    assert (refused.outcome, ran_in(refused)) == ("expected failure", {resident.NAME})
    assert not device_processes(tmp_path)
    assert run.test("after").outcome == "passed"


def test_workers_share_one_resident_for_a_device_and_a_benchmark_finds_it_closed(start, tmp_path):
    first, second = workers = start(run_id=(run_id := uuid4().hex)), start(run_id=run_id)
    for worker in workers:
        worker.target.backend.gpu = "leased"
        worker.test("before")
    (process,) = device_processes(tmp_path)
    first.workspace.residents.close()  # The one that started it has finished.
    assert ran_in(second.test("later")) == {resident.NAME}
    assert device_processes(tmp_path) == [process]

    with Leases().host(alone=True):
        assert not device_processes(tmp_path)
    assert ran_in(second.test("after")) == {resident.NAME}


def test_what_a_resident_cannot_take_gets_a_process_of_its_own(start, tmp_path, monkeypatch):
    def tool_only(record):
        return (record.outcome, ran_in(record)) == ("passed", {"iree-run-module"})

    assert tool_only(start("auto").test("on_a_cpu"))
    assert tool_only(start(bin_dir=write_faulty_tools(tmp_path / "build")).test("no_bindings"))
    flags = ["--device=local-sync", "--device_allocator=caching"]
    assert tool_only(start(iree_run_module_flags=flags).test("tools_flag"))
    assert tool_only(start().test("cases_flag", f"{RIGHT}--module_mode=mmap\n"))
    pooled = start(iree_run_module_flags=["--device=local-task"]).test("pooled")
    assert tool_only(pooled)
    assert "not poisoned" in pooled.warnings[0]
    monkeypatch.setattr(resident, "SIZE_LIMIT", 100)
    assert tool_only(start().test("large"))


def test_a_killed_run_leaves_no_resident_even_if_that_hangs(tmp_path):
    write_case(tmp_path / "hangs", "--input=i32=1\n", LOOP)
    write_config(tmp_path / "c.json")
    command = mlassay_command("run", "hangs", "--config-files=c.json", "--resident-runtime=on")
    run = subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"TEST_MARK": str(tmp_path)})
    busy_device_process(tmp_path)
    run.kill()
    run.wait()
    wait_until(lambda: not processes_marked(tmp_path))
