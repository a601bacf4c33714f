"""GitHub's Markdown, with users' and tools' text kept as text."""

import html
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from mlassay.system.files import write_atomically

SUMMARY_LIMIT = 1 << 20
"""GitHub drops a step's whole summary if it is larger."""

_SUMMARY_VARIABLE = "GITHUB_STEP_SUMMARY"
# An underscore inside a word is never emphasis, and names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|^[#+=-]|:(?=\w+:)|@")


def text(raw: str) -> str:
    """Escape text for a paragraph, a list item or a table cell."""
    flat = html.escape(" ".join(raw.split()), quote=False)
    return _MARKUP.sub(lambda mark: f"\\{mark[0]}", flat)


def code_block(raw: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", raw))])
    return f"{fence}{language}\n{raw.rstrip()}\n{fence}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]], right: Sequence[int] = ()) -> str:
    """Cells must be escaped already. `right` holds the columns of numbers."""
    rule = ["--:" if column in right else "---" for column in range(len(header))]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, rule, *rows])


def folded(title: str, body: str) -> str:
    """The title is raw text; the body is Markdown."""
    summary = html.escape(" ".join(title.split()), quote=False)
    return f"<details><summary>{summary}</summary>\n\n{body}\n\n</details>"


def summary_room(summary_file: Path | None) -> int | None:
    """Return the bytes that a summary may take, or None if there is nowhere to write one."""
    if summary_file is not None:
        return SUMMARY_LIMIT
    if not (name := os.environ.get(_SUMMARY_VARIABLE)):
        return None
    return SUMMARY_LIMIT - (Path(name).stat().st_size if Path(name).exists() else 0) - 1


def write_summary(summary_file: Path | None, markdown: str) -> None:
    """Replace the given file, or else add to the step's summary, which other commands share."""
    if summary_file is not None:
        write_atomically(summary_file, markdown)
    elif name := os.environ.get(_SUMMARY_VARIABLE):
        with Path(name).open("a", encoding="utf-8") as file:
            file.write(f"\n{markdown}")
