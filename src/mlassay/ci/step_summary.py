"""Writing a summary: to the file that the user names, or else to that of the GitHub step."""

import os
from pathlib import Path

from mlassay.errors import MlassayError
from mlassay.records import Outcome, Results
from mlassay.report.summary import render_summary
from mlassay.storage.files import write_atomically
from mlassay.storage.redaction import redact
from mlassay.text import markdown as md

_SUMMARY_VARIABLE = "GITHUB_STEP_SUMMARY"


def summary_room(summary_file: Path | None) -> int | None:
    """Return the bytes that a summary may take, or None if there is nowhere to write one."""
    if summary_file is not None:
        return md.SUMMARY_LIMIT
    if not (name := os.environ.get(_SUMMARY_VARIABLE)):
        return None
    used = Path(name).stat().st_size if Path(name).exists() else 0
    return md.SUMMARY_LIMIT - used - 1


def write_summary(summary_file: Path | None, markdown: str) -> None:
    """Replace the given file, or else add to the step's summary, which other commands share."""
    markdown = redact(markdown)
    if summary_file is not None:
        write_atomically(summary_file, markdown)
    elif name := os.environ.get(_SUMMARY_VARIABLE):
        with Path(name).open("a", encoding="utf-8") as file:
            file.write(f"\n{markdown}")


def publish_summary(results: Results, summary_file: Path | None) -> None:
    """Write the summary to the file, or else to the GitHub step's, if there is one."""
    if (room := summary_room(summary_file)) is not None:
        write_summary(summary_file, render_summary(results, _xfail_diff(results), room))


def _xfail_diff(results: Results) -> str:
    if all(record.outcome.green or record.outcome is Outcome.ERROR for record in results.records):
        return ""
    from mlassay.xfails.updates import plan_update  # Slow to import, and only this needs it.

    try:
        return "".join(edit.diff() for edit in plan_update(results.records).edits)
    except MlassayError:
        # A config has changed or is not here. The verdicts stand without the diff.
        return ""
