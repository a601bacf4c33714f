"""Standard output and error as a log: safe for users' text, and for a reader that goes away.

Under GitHub Actions, text that the runner would obey is printed with a backslash inside its marker.
If the pipe is closed, a command says so once and finishes without printing.
"""

import os
import re
import sys
from collections.abc import Callable
from typing import Any, TextIO, cast

from mlassay.storage.redaction import redact

# GitHub's runner obeys a line that starts with `::`, and the older `##[` anywhere in a line.
_WORKFLOW_COMMAND = re.compile(r"((?:^|(?<=[\r\n]))[^\S\r\n]*:)(?=:)|(##)(?=\[)")


def without_commands(text: str) -> str:
    """Redact the text. Under GitHub Actions, break what the runner would take for a command."""
    text = redact(text)
    if os.environ.get("GITHUB_ACTIONS") != "true":
        return text
    return _WORKFLOW_COMMAND.sub(lambda found: f"{found[0]}\\", text)


def as_log(stream: TextIO) -> TextIO:
    return stream if isinstance(stream, _LogStream) else cast(TextIO, _LogStream(stream))


class _LogStream:
    """When its pipe is closed, the command goes on, so that its files and exit code stay true."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._warned = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._try(lambda: self._stream.write(without_commands(text)))
        return len(text)

    def flush(self) -> None:
        self._try(self._stream.flush)

    def _try(self, action: Callable[[], object]) -> None:
        try:
            action()
        except BrokenPipeError:
            with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._stream.fileno())
            if not self._warned:
                self._warned = True
                print("mlassay: the output's pipe was closed; the rest is dropped", file=sys.stderr)
