"""Forking `python -m MODULE` from a server that has already done the slow imports.

Importing a compiler's Python package takes longer than most operator cases. Each fork is still a
process of its own, so a crash or a hang costs one test.
"""

import atexit
import importlib
import json
import os
import runpy
import select
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from resource import struct_rusage
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from mlassay.process.signals import guarded

if TYPE_CHECKING:
    from mlassay.process.running import Command


class ExitStatus(NamedTuple):
    """What the kernel reports of a process that has ended."""

    exit_code: int
    max_rss: int
    cpu_seconds: float

    @classmethod
    def of(cls, status: int, usage: struct_rusage) -> Self:
        cpu_seconds = usage.ru_utime + usage.ru_stime
        return cls(os.waitstatus_to_exitcode(status), usage.ru_maxrss, cpu_seconds)


_NUMBERS = struct.Struct("qqd")
"""An `ExitStatus`, or else one number and two zeros."""
_LOST = ExitStatus(-signal.SIGKILL, 0, 0)


class _Server:
    """Runs one fork at a time, and ends when the harness closes the socket or dies."""

    def __init__(
        self, python: Sequence[str], preload: tuple[str, ...], environment: Mapping[str, str]
    ) -> None:
        self.socket, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [*python, "-P", "-m", __name__, *preload],
                env=guarded({**os.environ, **environment}),
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        atexit.register(self.close)

    def receive(self) -> tuple[int, int, float] | None:
        data = self.socket.recv(_NUMBERS.size, socket.MSG_WAITALL)
        return _NUMBERS.unpack(data) if data else None

    def close(self) -> None:
        self.socket.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout=2)


class Forked:
    def __init__(self, server: _Server, pid: int) -> None:
        self._server, self.pid = server, pid

    def poll(self) -> ExitStatus | None:
        if not select.select([self._server.socket], [], [], 0)[0]:
            return None
        return ExitStatus(*(self._server.receive() or _LOST))


_servers: dict[tuple[Any, ...], _Server] = {}


def fork_preloaded(
    command: "Command", environment: dict[str, str], stdout: int, stderr: int
) -> Forked:
    split = command.argv.index("-m")
    python, module_argv = command.argv[:split], command.argv[split + 1 :]
    # Libraries read the environment as they load, so a config's settings need their own server.
    key = (*python, command.preload, *command.environment.items())
    if key not in _servers or _servers[key].process.poll() is not None:
        _servers[key] = _Server(python, command.preload, command.environment)
    server = _servers[key]
    request = json.dumps([module_argv, str(Path.cwd() / (command.cwd or "")), environment]).encode()
    socket.send_fds(server.socket, [_NUMBERS.pack(len(request), 0, 0)], [stdout, stderr])
    server.socket.sendall(request)
    if (reply := server.receive()) is None:
        raise OSError(f"importing {', '.join(command.preload)} ended the process")
    return Forked(server, reply[0])


def _serve(preload: list[str]) -> None:
    for name in preload:
        with suppress(Exception):  # The fork meets the same error, and has somewhere to print it.
            importlib.import_module(name)
    connection = socket.socket(fileno=os.dup(0))
    while True:
        header, streams, _, _ = socket.recv_fds(connection, _NUMBERS.size, 2)
        if not header:
            os._exit(0)
        request = connection.recv(_NUMBERS.unpack(header)[0], socket.MSG_WAITALL)
        if not (pid := os.fork()):
            os.setsid()
            # Sent from here, so that the harness never signals a group that does not exist yet.
            connection.sendall(_NUMBERS.pack(os.getpid(), 0, 0))
            connection.close()
            _become_tool(*json.loads(request), streams=streams)
        for stream in streams:
            os.close(stream)
        _, status, usage = os.wait4(pid, 0)
        connection.sendall(_NUMBERS.pack(*ExitStatus.of(status, usage)))


def _become_tool(
    argv: list[str], cwd: str, environment: dict[str, str], *, streams: list[int]
) -> None:
    exit_code = 1
    try:
        for target, source in enumerate([os.open(os.devnull, os.O_RDONLY), *streams]):
            os.dup2(source, target)
            os.close(source)
        os.chdir(cwd)
        os.environ.update(environment)
        sys.argv = argv
        runpy.run_module(argv[0], run_name="__main__", alter_sys=True)
        exit_code = 0
    except SystemExit as stop:
        if isinstance(stop.code, str):
            print(stop.code, file=sys.stderr)
        else:
            exit_code = int(stop.code or 0)
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(exit_code)  # Tearing the interpreter down would take as long as the work.


if __name__ == "__main__":
    _serve(sys.argv[1:])
