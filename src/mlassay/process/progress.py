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
        self._subject = self._activity = ""
        self._since = self._due = 0.0
        if stream is not None:
            threading.Thread(target=self._print_when_due, daemon=True).start()

    def begin(self, subject: str, activity: str) -> None:
        self._since = time.monotonic()
        self._due = self._since + self._interval
        self._subject, self._activity = subject, activity

    def update(self, activity: str) -> None:
        self._activity = activity

    def end(self) -> None:
        self._subject = ""

    @contextmanager
    def doing(self, subject: str, activity: str) -> Iterator[None]:
        self.begin(subject, activity)
        try:
            yield
        finally:
            self.end()

    def _print_when_due(self) -> None:
        while True:
            time.sleep(self._interval / 15)
            if self._subject and (now := time.monotonic()) >= self._due:
                elapsed = now - self._since
                # Lines thin out as time goes on, so that a 40-minute compile prints about 30.
                self._due = now + max(self._interval, elapsed / 6)
                line = f"{self._subject}: {self._activity}, {elapsed:.0f} s so far"
                print(self._pattern.format(line), end="", file=self._stream, flush=True)
