"""GitHub's Markdown, with users' and tools' text kept as text."""

import html
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

SUMMARY_LIMIT = 1 << 20
"""GitHub drops a step's whole summary if it is larger."""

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


@dataclass(frozen=True)
class Table:
    """Plain text, which is escaped or aligned only when it is shown."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    right: Sequence[int] = ()
    """The columns of numbers."""

    def markdown(self) -> str:
        return table(self.header, (list(map(_cell, row)) for row in self.rows), self.right)

    def aligned(self) -> str:
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join(
            "  ".join(
                cell.rjust(width) if column in self.right else cell.ljust(width)
                for column, (cell, width) in enumerate(zip(line, widths, strict=True))
            ).rstrip()
            for line in lines
        )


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


def _cell(raw: str) -> str:
    """A sign cannot start a list inside a table, and logs are easier to read with it bare."""
    escaped = text(raw)
    return escaped[1:] if raw[:1] in ("+", "-") else escaped
