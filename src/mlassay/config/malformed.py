"""What can still be learnt from a JSON5 file that does not parse, or does not fit its model."""

import re
from pathlib import Path

from mlassay.storage.files import read_bytes


def rough_text(path: Path) -> str:
    """Return the file's ASCII letters whatever its encoding, UTF-16 included."""
    return read_bytes(path).replace(b"\0", b"").decode("latin-1")


def words_under(path: Path, key_pattern: str) -> tuple[str, ...]:
    """Return each word in the strings and lists whose key matches the pattern, once."""
    member = rf"""\b(?:{key_pattern})["']?\s*:\s*(\[[^\]]*|["'][^"']*)"""
    values = " ".join(re.findall(member, rough_text(path), re.IGNORECASE))
    return tuple(dict.fromkeys(re.findall(r"[A-Za-z0-9][\w.+-]*", values, re.ASCII)))
