"""Corrected configs, as copies: a workflow proposes them, and a person commits them."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from mlassay.ci.files import PROPOSALS_FOLDER
from mlassay.ci.judging import CheckResult
from mlassay.errors import MlassayError
from mlassay.storage.files import write_atomically
from mlassay.text import markdown as md
from mlassay.xfails.updates import plan_update

_DIFF_LINES = 100
_LINE_LENGTH = 200


def propose_lists(results: Sequence[CheckResult]) -> list[str]:
    """Write the configs that would be true of these tests, and return Markdown on them."""
    shutil.rmtree(PROPOSALS_FOLDER, ignore_errors=True)
    # All checks together, as several may need an edit to the same file.
    records = [record for result in results if result.tests for record in result.tests.records]
    if all(record.outcome.green for record in records):
        return []
    try:
        edits = [
            edit for edit in plan_update(records).edits if edit.path.is_relative_to(Path.cwd())
        ]
    except MlassayError as error:
        return [md.text(f"No lists can be proposed: {error}"[:1000])]
    if not edits:
        return []
    for edit in edits:
        write_atomically(PROPOSALS_FOLDER / edit.path.relative_to(Path.cwd()), edit.after)
    lines = [line[:_LINE_LENGTH] for edit in edits for line in edit.diff().splitlines()]
    more = [f"and {len(lines) - _DIFF_LINES:,} more lines"] if len(lines) > _DIFF_LINES else []
    diff = md.code_block("\n".join([*lines[:_DIFF_LINES], *more]), "diff")
    return [
        "The artifact `proposed-lists` holds configs that are true of this run. Unpack it over "
        "the checkout, unless a failure is a regression.",
        md.folded("The proposed change", diff),
    ]
