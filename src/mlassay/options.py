"""A command-line option, declared once for every parser that offers it, and common value types."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

_MOST_SECONDS = 1e7  # Far larger ones overflow the timeouts of system calls.


class Option:
    """Takes the arguments of argparse's `add_argument`, which are also those of pytest's."""

    def __init__(self, flag: str, **settings: Any) -> None:
        self.flag, self._settings = flag, settings
        self.name: str = settings.get("dest") or flag.removeprefix("--").replace("-", "_")

    def add_to(self, add_argument: Callable[..., object], *, hidden: bool = False) -> None:
        settings = self._settings | {"help": argparse.SUPPRESS} if hidden else self._settings
        add_argument(self.flag, **settings)

    def value_in(self, parsed: argparse.Namespace) -> Any:
        """Return None if the option was not given and has no default, or was not offered."""
        return getattr(parsed, self.name, None)


def is_given(value: object) -> bool:
    """Tell whether an option has a value, even 0, or is a switch that is on."""
    return value is not None and value is not False


def full_path(text: str) -> Path:
    return Path(text).expanduser().absolute()


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number of 1 or more")
    return int(text)


def seconds(text: str) -> float:
    if not 0 < (value := float(text)) <= _MOST_SECONDS:
        raise ValueError(text)
    return value


CACHE_DIR = Option(
    "--cache-dir",
    type=full_path,
    metavar="DIR",
    help="the cache's folder (default: $MLASSAY_CACHE, or ~/.cache/mlassay)",
)
