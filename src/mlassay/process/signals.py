"""Ending cleanly: no child outlives this process, whichever signal ends it.

SIGTERM and SIGHUP are treated as Ctrl-C, so that the results so far are written.

For `kill -9`, children inherit a mark in their environment, and so do theirs. The guardian is a
shell that waits for the end of a pipe from this process, which the kernel closes however the
process ends. It then kills everything that carries the mark, so it misses a tool that clears its
environment or runs in a container of its own. The kernel's parent-death signal would reach neither
a tool's own children nor a wrapper's.
"""

import atexit
import ctypes
import os
import signal
import subprocess
import threading
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from types import FrameType

import psutil

_OWNER_MARK = "MLASSAY_OWNER_ID"
_PR_SET_PDEATHSIG = 1
# It looks again, as a tool may fork while dying, but not for ever, as a hung driver never dies.
_SCRIPT = """
trap '' INT TERM HUP
read -r line
for round in 1 2 3 4 5 6 7 8 9 10; do
    pids=$(grep -lsxzF "$1" /proc/[0-9]*/environ | cut -d/ -f3)
    [ -z "$pids" ] && break
    kill -KILL $pids
    sleep 0.05
done
"""


def guarded(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the environment for a child that must die with this process, as must its own."""
    return {**environment, _OWNER_MARK: _start_guardian(os.getpid())}


def die_with_parent(parent: int) -> None:
    """For a process that a library started, such as an xdist worker, and so has no mark."""
    if os.getppid() == parent:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


@cache
def _start_guardian(owner: int) -> str:
    mark = f"{owner}-{uuid.uuid4().hex}"
    guardian = subprocess.Popen(
        ["/bin/sh", "-c", _SCRIPT, "mlassay-guardian", f"{_OWNER_MARK}={mark}"],
        # Without our marks, so that it survives the guardian of a process that started this one.
        env={"PATH": os.environ.get("PATH", "") + os.pathsep + os.defpath},
        cwd="/",
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    atexit.register(_dismiss, guardian)
    return mark


def _dismiss(guardian: subprocess.Popen[bytes]) -> None:
    # A line, and not only the pipe's end: a fork of this process may still hold the pipe open.
    guardian.communicate(b"\n")


@contextmanager
def signals_as_interrupts() -> Iterator[None]:
    """Raise `KeyboardInterrupt` at the first signal, and pass it on to the children."""
    interrupted = False

    def interrupt(number: int, _frame: FrameType | None) -> None:
        nonlocal interrupted
        # Only once: a second signal would cut short killing tools and writing results.
        if not interrupted:
            interrupted = True
            _interrupt_children()
            raise KeyboardInterrupt(signal.Signals(number).name)

    # A job started in the background inherits an ignored SIGINT, so that is set as well.
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # It is ignored under nohup.
        numbers.append(signal.SIGHUP)
    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                restore.callback(signal.signal, number, signal.signal(number, interrupt))
        yield


def _interrupt_children() -> None:
    """An xdist worker, or a check of `mlassay github run`, then ends its own tools."""
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            child.send_signal(signal.SIGINT)
