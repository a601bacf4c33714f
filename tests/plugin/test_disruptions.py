"""A small run that is killed, starved or left without disk at seeded points.

Each time its results must be right or say that they are not, no process may be left, and the next
run must be right. MLASSAY_DISRUPTIONS sets the number of points; 60 make the whole test.
"""

import ctypes
import os
import random
import re
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

from forks import fork_module
from mlassay.records import Outcome, read_results
from mlassay.storage.cache import Cache, default_cache_root
from mlassay.text import wording
from support import (
    ABS,
    UNCOMPILABLE,
    WRONG,
    processes_marked,
    write_case,
    write_config,
)

pytestmark = pytest.mark.slow

POINTS = int(os.environ.get("MLASSAY_DISRUPTIONS", 3))
RIGHT_OUTCOMES = {"known": "expected failure", "right": "passed", "wrong": "failed"}
MIB = 1 << 20


def enter_namespaces(pid):
    for kind in ("user", "mnt"):
        assert ctypes.CDLL(None).setns(os.open(f"/proc/{pid}/ns/{kind}", 0), 0) == 0


class SmallRun:
    """Its sources differ for each seed, so that it has something to compile and to cache."""

    def __init__(self, folder, seed):
        self.folder, self.random = folder, random.Random(seed)
        write_case(folder / "suite/known", "", f"{UNCOMPILABLE}// {folder}")
        write_case(folder / "suite/right", source=f"{ABS}// {folder}")
        write_case(folder / "suite/wrong", WRONG, f"{ABS}// {folder}")
        write_config(folder / "c.json", expected_compile_failures=["known"])
        self.results_file = folder / "r.json"
        self.environment = os.environ | {"TEST_MARK": str(folder)}
        self.prepare = None

    def start(self, *more):
        arguments = ["run", "suite", "--config-files=c.json", "--results-file=r.json", *more]
        argv, log = ["mlassay", *arguments], self.folder / "log"
        self._harness = fork_module(argv, self.folder, self.environment, log, self.prepare)
        return psutil.Process(self._harness.pid)

    def wait(self):
        self._harness.join()
        return self._harness.exitcode

    def wait_for_tool(self):
        """Return the n-th compiler, linker or runtime that the run is seen to start, if any."""
        seen, wanted = set(), self.random.randint(2, 5)
        while self._harness.is_alive():
            for pid in descendants(self._harness.pid):
                with suppress(psutil.Error):
                    if pid not in seen and (tool := psutil.Process(pid)).name().startswith("iree-"):
                        seen.add(pid)
                        if len(seen) == wanted:
                            return tool
            time.sleep(0.02)
        return None

    def check_disrupted(self, *, may_break_pytest=False):
        exit_code, log = self.wait(), (self.folder / "log").read_text()
        assert exit_code != 0
        assert may_break_pytest or not re.search("Traceback|INTERNALERROR", log), log
        deadline = time.monotonic() + 20
        while (left := processes_marked(self.folder)) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert left == []
        if exit_code == 4 and not self.results_file.exists():
            return  # With no room to say that it is unfinished, it removes the earlier file.
        results = read_results(self.results_file)
        outcomes = {record.case: record.outcome for record in results.records}
        print(f"exit code {exit_code}, {wording.verdict_line(results)}")
        assert results.incomplete or outcomes.keys() == RIGHT_OUTCOMES.keys()
        for case, outcome in outcomes.items():
            assert outcome in (RIGHT_OUTCOMES[case], Outcome.ERROR), log

    def check_next_run(self, *more):
        self.start(*more)
        assert self.wait() == 1
        results = read_results(self.results_file)
        outcomes = {record.case: record.outcome for record in results.records}
        assert (outcomes, results.incomplete) == (RIGHT_OUTCOMES, None)


def descendants(pid):
    """psutil would read every process of the machine, at each look."""
    with suppress(OSError):
        for child in map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()):
            yield child
            yield from descendants(child)


def kill(run):
    victim = run.random.choice(["harness", "harness", "tool", "tool", "controller", "worker"])
    number = run.random.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])
    harness = run.start("-n1" if victim in ("controller", "worker") else "-n0")
    if tool := run.wait_for_tool():
        time.sleep(run.random.uniform(0, 0.1))
        chosen = tool if victim == "tool" else harness
        with suppress(psutil.Error):
            if victim == "worker":
                chosen = next((p for p in tool.parents() if p.ppid() == harness.pid), harness)
            if victim != "tool":
                tool.suspend()  # Or it would end of itself, and prove nothing.
        with suppress(psutil.Error):
            chosen.send_signal(number)
            print(f"{number.name} to the {victim}")
    run.check_disrupted()
    run.check_next_run()


def starve(run):
    """Take memory, open files or room in a file from a tool, and from those that follow it."""
    resource, least, most = run.random.choice(
        [
            (psutil.RLIMIT_AS, 100 * MIB, 700 * MIB),
            (psutil.RLIMIT_NOFILE, 4, 24),
            (psutil.RLIMIT_FSIZE, 0, 12_000),
        ]
    )
    limit = run.random.randint(least, most)
    harness = run.start()
    if tool := run.wait_for_tool():
        for process in (harness, tool):
            with suppress(psutil.Error):
                process.rlimit(resource, (limit, limit))
    run.check_disrupted(may_break_pytest=True)  # It cannot import a module without a descriptor.
    run.check_next_run()


def fill_disk(run):
    """The cache, the temporary folder and the results lie on a tmpfs that only this run sees."""
    (disk := run.folder / "disk").mkdir()
    script = 'mount -t tmpfs -o size=20m none "$0" && echo mounted && read line'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "-rm", "sh", "-c", script, disk], **pipes) as holder:
        if not holder.stdout.readline():
            pytest.skip("this machine allows no private tmpfs: 'unshare -rm' fails")
        from_outside = Path(f"/proc/{holder.pid}/root{disk}")
        # The compiler need not be hashed again for each point.
        (digests := Cache(default_cache_root()).root / "digests").mkdir(parents=True, exist_ok=True)
        Cache(from_outside).root.mkdir()
        (Cache(from_outside).root / "digests").symlink_to(digests)
        run.environment |= {"TMPDIR": str(disk), "MLASSAY_CACHE": str(disk)}
        run.prepare = partial(enter_namespaces, holder.pid)
        run.results_file = from_outside / "r.json"
        run.results_file.write_text("Of an earlier run.")
        left = run.random.randrange(0, 96, 4) * 1024
        at_once = run.random.random() < 0.25

        def fill():
            with suppress(OSError):  # The run may be writing too.
                room = shutil.disk_usage(from_outside).free
                (from_outside / "filling").write_bytes(bytes(room - left))

        if at_once:
            fill()
        run.start("--results-file=disk/r.json")
        if not at_once and run.wait_for_tool():
            fill()
        run.check_disrupted()
        (from_outside / "filling").unlink(missing_ok=True)
        run.check_next_run("--results-file=disk/r.json")


DISRUPTIONS = [kill, starve, fill_disk, kill]


@pytest.mark.parametrize(
    ("seed", "disrupt"), [(seed, DISRUPTIONS[seed % len(DISRUPTIONS)]) for seed in range(POINTS)]
)
def test_a_disrupted_run_leaves_the_truth(tmp_path, seed, disrupt):
    run = SmallRun(tmp_path, seed)
    try:
        disrupt(run)
    finally:
        for process in processes_marked(tmp_path):
            process.kill()
