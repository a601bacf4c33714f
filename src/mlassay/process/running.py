"""Running a tool with a deadline, bounded output and no survivors."""

import os
import re
import resource
import selectors
import shlex
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, Self

import psutil

from mlassay.errors import UnfitError
from mlassay.process.preloaded import ExitStatus, fork_preloaded
from mlassay.process.signals import guarded
from mlassay.storage.redaction import redact

OUTPUT_LIMIT = 256 * 1024
"""Bytes kept from each end of each stream."""

_TREE_MARK = "MLASSAY_TOOL_ID"
_POLL_SECONDS = 0.1
_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024


@dataclass(frozen=True)
class Command:
    argv: Sequence[str]
    cwd: Path | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    """Added to the harness's own."""
    preload: tuple[str, ...] = ()
    """For `python -m`: modules that are slow to import. See `process.preloaded`."""

    @classmethod
    def python_module(
        cls,
        module: str,
        arguments: Sequence[str],
        preload: tuple[str, ...],
        environment: Mapping[str, str] | None = None,
    ) -> Self:
        return cls([sys.executable, "-m", module, *arguments], None, environment or {}, preload)

    def __str__(self) -> str:
        """Spell the command for pasting into a POSIX shell."""
        settings = [f"{name}={shlex.quote(value)}" for name, value in self.environment.items()]
        line = redact(" ".join([*settings, shlex.join(self.argv)]))
        return f"(cd {shlex.quote(str(self.cwd))} && {line})" if self.cwd else line


@dataclass(frozen=True)
class Completed:
    exit_code: int
    """Negative for a signal."""
    stdout: str
    stderr: str
    seconds: float
    peak_memory_bytes: int | None
    timed_out: bool
    cpu_seconds: float = 0.0
    """Of all its threads, and of the children that it waited for."""

    @property
    def signal_name(self) -> str | None:
        """Name the fatal signal, also if a shell (128 + n) or a wrapper (256 - n) relayed it."""
        code = self.exit_code
        if code == 255:  # Many tools' plain failure, though it could be a relayed SIGHUP.
            return None
        number = -code if code < 0 else min(code - 128, 256 - code)
        return signal.Signals(number).name if 0 < number < 32 else None


class Child(Protocol):
    """A process that leads its own session."""

    pid: int

    def poll(self) -> ExitStatus | None:
        """Return None while it runs."""


def run_tool(command: Command, timeout: float | None = None) -> Completed:
    """Run the command to its end. Nothing that it started outlives this call, however it ends."""
    mark = uuid.uuid4().hex
    environment = guarded({**os.environ, **command.environment, _TREE_MARK: mark})
    with ExitStack() as cleanup:
        streams = _Stream(cleanup), _Stream(cleanup)
        child = _start(command, environment, streams[0].write_end, streams[1].write_end)
        started, watch = time.monotonic(), _Watch(child, streams)
        try:
            watch.until(None if timeout is None else started + timeout)
            seconds, timed_out = time.monotonic() - started, watch.status is None
        finally:
            status = watch.end_tree(mark)
    stdout, stderr = (stream.text() for stream in streams)
    memory = watch.peak_memory()
    return Completed(
        status.exit_code, stdout, stderr, seconds, memory, timed_out, status.cpu_seconds
    )


def _start(command: Command, environment: dict[str, str], stdout: int, stderr: int) -> Child:
    try:
        if command.preload:
            return fork_preloaded(command, environment, stdout, stderr)
        return _Spawned(command, environment, stdout, stderr)
    except OSError as error:
        raise UnfitError(f"cannot start {command.argv[0]}: {error}") from error
    finally:
        os.close(stdout)
        os.close(stderr)


class _Spawned:
    def __init__(
        self, command: Command, environment: dict[str, str], stdout: int, stderr: int
    ) -> None:
        self._process = subprocess.Popen(
            command.argv,
            cwd=command.cwd,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
        self.pid = self._process.pid

    def poll(self) -> ExitStatus | None:
        pid, raw_status, usage = os.wait4(self.pid, os.WNOHANG)
        if not pid:
            return None
        status = ExitStatus.of(raw_status, usage)
        self._process.returncode = status.exit_code
        return status


class _Stream:
    """A pipe, of which the start and the end are kept: the cause is in one or the other."""

    def __init__(self, cleanup: ExitStack) -> None:
        self.read_end, self.write_end = os.pipe()
        cleanup.callback(os.close, self.read_end)
        self._head, self._tail, self._total = bytearray(), bytearray(), 0

    def read(self) -> bool:
        data = os.read(self.read_end, OUTPUT_LIMIT)
        room = OUTPUT_LIMIT - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[:-OUTPUT_LIMIT]
        self._total += len(data)
        return bool(data)

    def text(self) -> str:
        dropped = self._total - len(self._head) - len(self._tail)
        gap = f"\n[{dropped:,} bytes of output left out]\n" if dropped else ""
        return (self._head + gap.encode() + self._tail).decode(errors="replace")


class _Watch:
    """Reads a running tool's streams `until` it ends or is late; `end_tree` must follow."""

    def __init__(self, child: Child, streams: tuple[_Stream, ...]) -> None:
        self.status: ExitStatus | None = None
        self._child = child
        self._sampled_peak: int | None = None
        self._selector = selectors.PollSelector()
        for stream in streams:
            self._selector.register(stream.read_end, selectors.EVENT_READ, stream)

    def until(self, deadline: float | None) -> None:
        pause = 0.0001
        while self.status is None and (deadline is None or time.monotonic() < deadline):
            if not self._selector.get_map():  # Its streams closed, so it is usually about to end.
                time.sleep(pause)
                pause = min(2 * pause, _POLL_SECONDS)
            elif not self._read(_POLL_SECONDS):
                self._sample_memory()
            self.status = self._child.poll()

    def end_tree(self, mark: str) -> ExitStatus:
        """Kill what is left of the tool, read what it still wrote, and return how it ended."""
        suspect = self.status is None or self.status.exit_code < 0
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, signal.SIGKILL)
        drained_by = time.monotonic() + _POLL_SECONDS
        while self._selector.get_map() and time.monotonic() < drained_by:
            self._read(0.01)
        if suspect or self._selector.get_map():
            _kill_marked(mark)
        while self.status is None:
            time.sleep(0.001)
            self.status = self._child.poll()
        return self.status

    def peak_memory(self) -> int | None:
        # A child's ru_maxrss starts at its parent's, so it tells nothing of a smaller child.
        own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        if self.status is not None and self.status.max_rss > own:
            return self.status.max_rss * _MAXRSS_UNIT
        return self._sampled_peak

    def _read(self, timeout: float) -> bool:
        ready = self._selector.select(timeout)
        for key, _ in ready:
            if not key.data.read():
                self._selector.unregister(key.fd)
        return bool(ready)

    def _sample_memory(self) -> None:
        with suppress(OSError):
            status = Path(f"/proc/{self._child.pid}/status").read_bytes()
            if peak := re.search(rb"VmHWM:\s*(\d+) kB", status):
                self._sampled_peak = int(peak[1]) * 1024


def _kill_marked(mark: str) -> None:
    """Kill descendants that left the tool's process group, found by the mark they inherited."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(_TREE_MARK) == mark:
                process.kill()
