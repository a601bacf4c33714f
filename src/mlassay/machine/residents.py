"""Residents: processes that keep a device open, and answer one request after another.

Opening a GPU takes hundreds of times as long as a small test does, so all of a run's workers on a
host share one resident for each device. Whoever needs it first starts it. This is the workers' end;
`resident_supervisor` is the other.

They meet at a socket with an abstract address, which vanishes with its owner. Such a socket has no
file permissions, so each end checks that the other belongs to the same user.
"""

import hashlib
import os
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from mlassay.errors import UnfitError
from mlassay.process.running import Completed

_SUPERVISOR = "mlassay.machine.resident_supervisor"
_CREDENTIALS = struct.Struct("iII")  # Process, user and group.
_TRIES = 3


@dataclass(frozen=True)
class Request:
    content: Any
    timeout: float | None


@dataclass(frozen=True)
class Answer:
    reply: Any
    done: Completed
    """As for a tool. With an exit code other than 0 there is no reply."""


@dataclass(frozen=True)
class Refusal:
    """The device could not be opened."""

    reason: str


class Resident:
    """One process's connection to a resident.

    The first `ask` connects, and starts the resident if nobody has. If the device cannot be
    opened, every later `ask` fails the same way. The resident ends after the last `hang_up`.
    """

    def __init__(self, address: str, argv: Sequence[str], environment: Mapping[str, str]) -> None:
        self._address, self._argv, self._environment = address, argv, environment
        self._connection: Connection | None = None
        self._refusal: Refusal | None = None

    def ask(self, content: Any, timeout: float | None) -> Answer:
        """The caller must hold the device's lease. Raises UnfitError if no resident can start."""
        answer = self._refusal or self._exchange(Request(content, timeout))
        if isinstance(answer, Refusal):
            self._refusal = answer
            raise UnfitError(answer.reason)
        return answer

    def replace(self) -> None:
        """Have the next request meet a new process."""
        if self._connection:
            with suppress(ConnectionError):
                self._connection.send(None)

    def hang_up(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _exchange(self, request: Request) -> Answer | Refusal:
        # A supervisor may be just leaving, after its last client. The next try starts another.
        for _ in range(_TRIES):
            try:
                self._connection = self._connection or self._connect()
                self._connection.send(request)
                answer: Answer | Refusal = self._connection.recv()
                return answer
            except (EOFError, ConnectionError):
                self.hang_up()
            except BaseException:
                self.hang_up()  # This makes the supervisor end the work.
                raise
        return Refusal("its supervisor does not answer")

    def _connect(self) -> Connection:
        with socket.socket(socket.AF_UNIX) as client:
            if client.connect_ex(self._address):
                with socket.socket(socket.AF_UNIX) as listener:
                    listener.bind(self._address)
                    listener.listen()
                    client.connect(self._address)  # First, since a supervisor with no client exits.
                    self._start_supervisor(listener)
            if not is_same_user(client):
                raise UnfitError("another user's process has its address")
            return Connection(client.detach())

    def _start_supervisor(self, listener: socket.socket) -> None:
        # Not under this worker's guardian: it must serve the others after this one has finished.
        supervisor = subprocess.Popen(
            [sys.executable, "-P", "-m", _SUPERVISOR, *self._argv],
            env={**os.environ, **self._environment},
            stdin=listener.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        threading.Thread(target=supervisor.wait, daemon=True).start()


class Residents:
    """One process's connections to the residents of its run."""

    def __init__(self, run_id: str) -> None:
        self._run_id = run_id
        self._by_address: dict[str, Resident] = {}

    def of(self, device: str, argv: Sequence[str], environment: Mapping[str, str]) -> Resident:
        """`argv` is a module with the function `open_device`, and that function's arguments."""
        identity = repr((self._run_id, device, argv, environment)).encode()
        address = f"\0mlassay-{hashlib.sha256(identity).hexdigest()}"
        return self._by_address.setdefault(address, Resident(address, argv, environment))

    def close(self) -> None:
        for resident in self._by_address.values():
            resident.hang_up()


def is_same_user(peer: socket.socket) -> bool:
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())
