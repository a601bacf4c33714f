"""Tables, and GitHub's Markdown, with users' and tools' text kept as text."""

import html
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from mlassay.storage.redaction import redact

SUMMARY_LIMIT = 1 << 20
"""GitHub drops a step's whole summary if it is larger."""
MOST_FOLDED = 1000
"""Rows of a folded table. A few such tables still fit in a summary."""
_MOST_FOLDED_BYTES = 200_000

# An underscore inside a word is never emphasis, and names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|^[#+=-]|:(?=\w+:)|@")


def text(raw: str) -> str:
    """Escape text for a paragraph, a list item or a table cell."""
    # Redacted first: escapes would keep a secret from being recognised.
    flat = html.escape(" ".join(redact(raw).split()), quote=False)
    return _MARKUP.sub(lambda mark: f"\\{mark[0]}", flat)


def code_block(raw: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", raw))])
    return f"{fence}{language}\n{raw.rstrip()}\n{fence}"


def folded(title: str, body: str) -> str:
    """The title is raw text; the body is Markdown."""
    summary = html.escape(" ".join(title.split()), quote=False)
    return f"<details><summary>{summary}</summary>\n\n{body}\n\n</details>"


def shortened(sections: Sequence[str], shown: int, things: str) -> list[str]:
    """Return up to `shown` sections as they are, and more than that folded into one."""
    if len(sections) <= shown:
        return list(sections)
    return [folded(f"{len(sections):,} {things}", within(sections, _MOST_FOLDED_BYTES).rstrip())]


class Markdown(str):
    """A table cell that is Markdown already, and so is not escaped."""


@dataclass(frozen=True)
class Table:
    """Cells of plain text. `markdown` escapes them, and `aligned` pads them for a terminal."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    right: Sequence[int] = ()
    """The indices of the columns that are aligned right."""

    def without_empty_columns(self) -> "Table":
        if not self.rows:
            return self
        kept = [c for c in range(len(self.header)) if any(row[c] for row in self.rows)]
        rows = [[row[column] for column in kept] for row in self.rows]
        right = [place for place, column in enumerate(kept) if column in self.right]
        return Table([self.header[column] for column in kept], rows, right)

    def markdown(self) -> str:
        rule = [Markdown("---")] * len(self.header)
        for column in self.right:
            rule[column] = Markdown("--:")
        rows = [self.header, rule, *self.rows]
        return "\n".join(f"| {' | '.join(map(_escape_cell, row))} |" for row in rows)

    def shortened(self, shown: int, things: str) -> list[str]:
        """Return Markdown sections: the first rows, and then the others folded."""
        if len(self.rows) <= shown + 1:
            return [self.markdown()]
        rest = self.rows[shown:]
        body = replace(self, rows=rest[:MOST_FOLDED]).markdown()
        if len(rest) > MOST_FOLDED:
            body += f"\n\n{len(rest) - MOST_FOLDED:,} more are only in the results file."
        if not shown:
            return [folded(f"{len(rest):,} {things}", body)]
        first = replace(self, rows=self.rows[:shown]).markdown()
        return [first, folded(f"{len(rest):,} more {things}", body)]

    def aligned(self, indent: str = "") -> str:
        rows = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = []
        for row in rows:
            cells = list(map(str.ljust, row, widths))
            for column in self.right:
                cells[column] = row[column].rjust(widths[column])
            lines.append(f"{indent}{'  '.join(cells)}".rstrip())
        return "\n".join(lines)


def within(sections: Iterable[str], limit: int = SUMMARY_LIMIT) -> str:
    """Join Markdown sections, leaving out any that would make GitHub drop the whole summary."""
    note = "Some sections are left out for lack of room. The results file has everything."
    kept, room, whole = [], limit - len(note) - 3, True
    for section in sections:
        if (size := len(section.encode()) + 2) <= room:
            kept.append(section)
            room -= size
        else:
            whole = False
    return "\n\n".join(kept if whole else [*kept, note]) + "\n"


def _escape_cell(cell: str) -> str:
    if isinstance(cell, Markdown):
        return cell
    if cell.startswith(("+", "-")):
        # A sign cannot start a list inside a table, and logs are easier to read with it bare.
        return text(cell).removeprefix("\\")
    return text(cell)
