"""What the comment and the issue share: a verdict as text that GitHub takes, and finding it."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from mlassay.report import markdown as md
from mlassay.report.ci.files import Verdict, load
from mlassay.report.ci.rows import RED
from mlassay.system.errors import BadFileError

BODY_LIMIT = 65_536
"""GitHub refuses a comment or an issue with more characters."""
VERDICT_LIMIT = 60_000
"""In bytes. It leaves room for what `body_of` adds."""

_FENCE = re.compile(r"`{3,}")
# GitHub finds these after it has removed backslashes, and MLIR is full of @names.
_MENTION = re.compile(r"@(?=\w)|#(?=\d)")


def red_verdict(line: str) -> Verdict:
    return Verdict(file_format="mlassay_ci_verdict_v1", red=True, markdown=f"## {RED} {line}")


def read_verdict(path: Path) -> Verdict:
    """A run without a verdict is red, and must say so in place of the last one's."""
    try:
        return load(path, Verdict)
    except BadFileError as error:
        verdict = red_verdict("The run left no summary")
        verdict.markdown += f"\n\n{md.text(str(error))}"
        return verdict


def body_of(marker: str, source: str, verdict: Verdict) -> str:
    """`source` is a line of Markdown on where the verdict comes from."""
    start = f"{marker}\n{source}\n\n"
    text = "\n".join(_without_mentions(verdict.markdown.split("\n")))
    if len((start + text).encode()) > BODY_LIMIT:
        heading = text.partition("\n")[0][:1000]
        text = f"{heading}\n\nThe rest is too long to show here: see the run's summary."
    return start + text


def find_own(posts: Iterable[dict[str, Any]], marker: str, author: str) -> dict[str, Any] | None:
    """Anyone can paste the marker, so the author must match too."""
    for post in posts:
        by_us = (post.get("user") or {}).get("login") == author
        if by_us and (post.get("body") or "").startswith(marker):
            return post
    return None


def _without_mentions(lines: Iterable[str]) -> Iterator[str]:
    """Keep tools' text from notifying people. Code blocks notify nobody, and stay pasteable."""
    fence = ""
    for line in lines:
        yield line if fence else _MENTION.sub("\\g<0>\N{ZERO WIDTH SPACE}", line)
        if fence:
            fence = "" if line.startswith(fence) else fence
        elif opening := _FENCE.match(line):
            fence = opening[0]
