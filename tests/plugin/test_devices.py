"""Sharing GPUs. CI has none, so a wrapper runs on the CPU and logs the device it was given."""

import os
from collections import defaultdict

import pytest

from forks import fork_module
from mlassay.backends.iree.tools import find_tool
from mlassay.records import read_results
from support import write_case, write_config

WRAPPER = """#!/bin/sh
for a; do shift; [ "$a" = --device=cuda ] && a=--device=local-sync; set -- "$@" "$a"; done
[ -e "$0.dead.$CUDA_VISIBLE_DEVICES" ] && echo "UNAVAILABLE; no device" >&2 && exit 1
case "$*" in *"=4xf32=-1"*)
{on_case}
esac
exec "{real}" "$@"
"""
LOG_USE = 'echo "$CUDA_VISIBLE_DEVICES in" >> "$0.log"; sleep 0.3; '
LOG_USE += 'echo "$CUDA_VISIBLE_DEVICES out" >> "$0.log"'
DIE = 'touch "$0.dead.$CUDA_VISIBLE_DEVICES"; echo CUDA_ERROR_ILLEGAL_ADDRESS >&2; exit 1'
RUN = ("run", "suite", "--config-files", "c.json", "--iree-bin-dir=bin")


@pytest.fixture
def gpu_suite(tmp_path, monkeypatch):
    def make(cases, on_case, **lists):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-a,MIG-b")
        for number in range(cases):
            write_case(tmp_path / f"suite/case{number}")
        write_config(tmp_path / "c.json", iree_run_module_flags=["--device=cuda"], **lists)
        (tmp_path / "bin").mkdir()
        (tmp_path / "bin/iree-compile").symlink_to(find_tool("iree-compile", None))
        wrapper = tmp_path / "bin/iree-run-module"
        wrapper.write_text(WRAPPER.format(on_case=on_case, real=find_tool(wrapper.name, None)))
        wrapper.chmod(0o755)

    return make


@pytest.mark.slow
def test_four_workers_of_two_jobs_never_overlap_on_one_of_two_devices(gpu_suite, tmp_path):
    gpu_suite(12, LOG_USE)
    jobs = []
    for name in "ab":
        argv = ["mlassay", *RUN, "-n2", f"--results-file={name}.json"]
        jobs.append(fork_module(argv, tmp_path, dict(os.environ), tmp_path / f"{name}.log"))
    for job in jobs:
        job.join()
    assert [job.exitcode for job in jobs] == [0, 0]
    events, busy, most_busy = defaultdict(list), 0, 0
    for line in (tmp_path / "bin/iree-run-module.log").read_text().splitlines():
        device, event = line.split()
        events[device].append(event)
        most_busy = max(most_busy, busy := busy + (1 if event == "in" else -1))
    assert sorted(events) == ["MIG-a", "MIG-b"]
    assert all(log == ["in", "out"] * (len(log) // 2) for log in events.values())
    assert (sum(map(len, events.values())), most_busy) == (48, 2)
    leased = {record.leased_device for record in read_results(tmp_path / "a.json").records}
    assert leased <= {"cuda-MIG-a", "cuda-MIG-b"}


def test_tests_move_off_a_dead_device_and_are_errors_when_none_is_left(gpu_suite, mlassay):
    gpu_suite(4, DIE, expected_run_failures=["case2", "case3"])
    records = mlassay(*RUN).results.records
    assert [(r.outcome, r.leased_device) for r in records] == [
        ("failed", "cuda-MIG-a"),
        ("failed", "cuda-MIG-b"),
        ("error", None),
        ("error", None),
    ]
    assert "is gone" in records[-1].failure.cause
