"""A resident's two processes. Usage: python -m THIS MODULE [ARGUMENT...], a socket as stdin.

- The supervisor owns the socket. It starts the other process when a request comes, holds it to the
  request's deadline, and reports how it ended. It exits when its last client has gone.
- The device process calls `MODULE.open_device(*ARGUMENTS)`, which returns the function that answers
  requests. It is ended after any failure, when the client that it works for goes away, when a
  benchmark takes the host, and after a minute without work.
"""

import importlib
import multiprocessing
import os
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from mlassay.machine.leases import Leases
from mlassay.machine.residents import Answer, Refusal, Request, is_same_user
from mlassay.process.running import OUTPUT_LIMIT, Completed
from mlassay.process.signals import die_with_parent

_OPENING_SECONDS = 120.0
_IDLE_SECONDS = 60.0
_POLL_SECONDS = 0.1


class DeviceProcess:
    """The supervisor's handle on the process that has the device open, if there is one."""

    def __init__(self, module: str, arguments: Sequence[str]) -> None:
        self._module, self._arguments = module, arguments
        self._process: BaseProcess | None = None
        self._held = ExitStack()
        self._leases = Leases()
        self._last_used = 0.0

    def answer(self, request: Request, client: Connection) -> Answer | Refusal:
        if self._process is None or not self._process.is_alive():
            self._start()
            opening = self._await_reply(client, _OPENING_SECONDS).done
            if opening.exit_code:
                last_line = opening.stderr.strip().rpartition("\n")[2]
                return Refusal(last_line or "it did not open the device")
        with suppress(ConnectionError):  # Waiting for the reply then finds out how it ended.
            self._pipe.send(request.content)
        answer = self._await_reply(client, request.timeout)
        self._last_used = time.monotonic()
        return answer

    def end_unless_wanted(self) -> None:
        is_idle = time.monotonic() - self._last_used > _IDLE_SECONDS
        if self._process and (is_idle or self._leases.is_taken_for_benchmark()):
            self.end()

    def end(self) -> None:
        with self._held:
            self._kill()

    def _kill(self) -> int:
        """Wait until the process has let go of the device, and return its exit code."""
        process, self._process = self._process, None
        if process is None:
            return 0
        process.kill()
        process.join()
        return process.exitcode or 1

    def _start(self) -> None:
        self.end()
        self._held.enter_context(self._leases.keeping_device_open())
        self._pipe, their_pipe = multiprocessing.Pipe()
        self._output, their_output = os.pipe()
        os.set_blocking(self._output, False)
        self._held.enter_context(self._pipe)
        self._held.callback(os.close, self._output)
        # Forked, so that a replacement need not import the module again.
        self._process = multiprocessing.get_context("fork").Process(
            target=self._work, args=[their_pipe, their_output]
        )
        self._process.start()
        their_pipe.close()
        os.close(their_output)

    def _work(self, supervisor: Connection, output: int) -> None:
        die_with_parent(os.getppid())
        self._pipe.close()
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output, stream.fileno())
        try:
            respond = importlib.import_module(self._module).open_device(*self._arguments)
            supervisor.send(None)
            while True:
                supervisor.send(respond(supervisor.recv()))
        except Exception as error:
            print(str(error) or type(error).__name__, file=sys.stderr, flush=True)
            os._exit(1)  # Closing a device that has failed can hang.

    def _await_reply(self, client: Connection, timeout: float | None) -> Answer:
        started, output = time.monotonic(), b""
        while True:
            left = None if timeout is None else max(started + timeout - time.monotonic(), 0)
            # A client says nothing while it waits, so it is ready only once it has hung up.
            ready = wait([self._pipe, self._output, client], left)
            output = (output + self._read_output())[-OUTPUT_LIMIT:]
            if ready != [self._output] or left == 0:
                break
        seconds = time.monotonic() - started
        if self._pipe in ready:
            with suppress(EOFError, OSError):
                return Answer(self._pipe.recv(), Completed(0, "", "", seconds, None, False))
        with self._held:
            exit_code = self._kill()
            printed = (output + self._read_output()).decode(errors="replace")
        timed_out = self._pipe not in ready
        return Answer(None, Completed(exit_code, "", printed, seconds, None, timed_out))

    def _read_output(self) -> bytes:
        with suppress(BlockingIOError):
            return os.read(self._output, OUTPUT_LIMIT)
        return b""


def supervise(listener: socket.socket, device: DeviceProcess) -> None:
    clients: list[Connection] = []
    while (ready := wait([listener, *clients], _POLL_SECONDS if clients else 0)) or clients:
        if listener in ready:
            with listener.accept()[0] as peer:
                if is_same_user(peer):
                    clients.append(Connection(peer.detach()))
        for client in [client for client in clients if client in ready]:
            try:
                if request := client.recv():
                    client.send(device.answer(request, client))
                else:
                    device.end()
            except (EOFError, OSError):
                clients.remove(client)
                client.close()
        if not ready:
            device.end_unless_wanted()


def main() -> None:
    module, *arguments = sys.argv[1:]
    with suppress(Exception):  # The device process meets the same error, and reports it.
        importlib.import_module(module)
    device = DeviceProcess(module, arguments)
    try:
        supervise(socket.socket(fileno=sys.stdin.fileno()), device)
    finally:
        device.end()


if __name__ == "__main__":
    main()
