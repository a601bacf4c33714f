"""Telling the user what a long test is doing."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

INTERVAL_SECONDS = 15.0


class Progress:
    """Prints the current activity and how long it has taken, once it has taken long."""

    def __init__(
        self,
        stream: TextIO | None = None,
        interval: float = INTERVAL_SECONDS,
        *,
        whole_lines: bool = False,
    ) -> None:
        """By default it breaks into a line that is being written, as pytest's dots are."""
        self._stream, self._interval = stream, interval
        self._pattern = "{}\n" if whole_lines else "\n{} "
        self._activity = ""
        self._ended = threading.Event()

    def begin(self, subject: str, activity: str) -> None:
        self.end()
        self._activity, self._ended = activity, threading.Event()
        if self._stream is not None:
            arguments = (subject, self._ended)
            threading.Thread(target=self._print_until, args=arguments, daemon=True).start()

    def update(self, activity: str) -> None:
        self._activity = activity

    def end(self) -> None:
        self._ended.set()

    @contextmanager
    def doing(self, subject: str, activity: str) -> Iterator[None]:
        self.begin(subject, activity)
        try:
            yield
        finally:
            self.end()

    def _print_until(self, subject: str, ended: threading.Event) -> None:
        since, elapsed = time.monotonic(), 0.0
        # Lines thin out as time goes on, so that a 40-minute compile prints about 30.
        while not ended.wait(max(self._interval, elapsed / 6)):
            elapsed = time.monotonic() - since
            line = f"{subject}: {self._activity}, {elapsed:.0f} s so far"
            print(self._pattern.format(line), end="", file=self._stream, flush=True)
