"""Ending on SIGTERM or SIGHUP as on Ctrl-C: with the results so far, and no tool left running."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType

import psutil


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
