"""A tool to run, and what came of running it."""

import os
import shlex
import signal
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from resource import struct_rusage
from typing import NamedTuple, Self


@dataclass(frozen=True)
class Command:
    argv: Sequence[str]
    cwd: Path | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    """Added to the harness's own."""
    preload: tuple[str, ...] = ()
    """For `python -m`: modules that are slow to import. See `system.preloaded`."""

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
        line = " ".join([*settings, shlex.join(self.argv)])
        return f"(cd {shlex.quote(str(self.cwd))} && {line})" if self.cwd else line


class Ending(NamedTuple):
    """What the kernel reports of a process that has ended."""

    exit_code: int
    max_rss: int
    cpu_seconds: float

    @classmethod
    def of(cls, status: int, usage: struct_rusage) -> Self:
        cpu_seconds = usage.ru_utime + usage.ru_stime
        return cls(os.waitstatus_to_exitcode(status), usage.ru_maxrss, cpu_seconds)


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
        number = -code if code < 0 else min(code - 128, 256 - code) if code < 255 else 0
        return signal.Signals(number).name if 0 < number < 32 else None
