"""The phrases that the reports on benchmarks share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from mlassay.perf.statistics import Effect
from mlassay.records import Record
from mlassay.report import markdown as md


@dataclass(frozen=True)
class Table:
    """Plain text, which is escaped or aligned only when it is shown."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    right: Sequence[int] = ()
    """The columns of numbers."""

    def markdown(self) -> str:
        return md.table(self.header, (list(map(_cell, row)) for row in self.rows), self.right)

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


def number_text(value: float) -> str:
    """Four significant digits, without an exponent."""
    if value >= 999.95:
        return f"{value:,.0f}"
    exponent = int(f"{value:.3e}".partition("e")[2])
    return f"{value:.{3 - exponent}f}"


def ms_text(ms: float) -> str:
    return f"{number_text(ms)} ms"


def percent_text(change: float) -> str:
    return f"{change:+z,.1%}"


def effect_text(effect: Effect) -> str:
    return (
        f"{percent_text(effect.change)} ({percent_text(effect.low)} to {percent_text(effect.high)})"
    )


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'' if count == 1 else 's'}"


def build_text(version: str | None, commit: str | None) -> str:
    return f"{version or 'local build'}{f' ({commit[:10]})' if commit else ''}"


def compiler_text(record: Record) -> str:
    if not (stack := record.stack):
        return "unknown"
    return f"{stack.backend} {build_text(stack.compiler_version, stack.compiler_commit)}"


def within(sections: Iterable[str], limit: int = md.SUMMARY_LIMIT) -> str:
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
    escaped = md.text(raw)
    return escaped[1:] if raw[:1] in ("+", "-") else escaped
