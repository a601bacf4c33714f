"""Ending a run on Ctrl-C or SIGTERM with no tool left running, here or in a worker."""

import signal
import threading
from contextlib import suppress
from types import FrameType

import psutil
import pytest


class Interrupts:
    def __init__(self, config: pytest.Config) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        # A job started in the background inherits an ignored SIGINT, so that is set as well.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            previous = signal.getsignal(number)
            if (number, previous) != (signal.SIGHUP, signal.SIG_IGN):  # Under nohup.
                signal.signal(number, self._interrupt)
                config.add_cleanup(lambda n=number, h=previous: _restore(n, h))  # type: ignore[misc]
        self._interrupted = False

    def _interrupt(self, number: int, _frame: FrameType | None) -> None:
        # Only once: a second signal would cut short killing tools and writing results.
        if self._interrupted:
            return
        self._interrupted = True
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                child.send_signal(signal.SIGINT)  # An xdist worker then ends its own tool.
        raise KeyboardInterrupt(signal.Signals(number).name)


def _restore(number: signal.Signals, handler: "signal._HANDLER") -> None:
    signal.signal(number, handler)
