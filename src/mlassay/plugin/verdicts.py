"""Keeping pytest's verdict on a test and its records the same, whichever of them learns first.

`conclude` ends the test as its records ended. pytest can still have its own say: a mark, a skip, or
a failure in set-up, after the call or in teardown. So `reconcile` sees every report, and the
records are final only with the last.
"""

from collections.abc import Callable, Sequence

import pytest

from mlassay.errors import MlassayError
from mlassay.pipeline.outcomes import list_for
from mlassay.plugin import patches
from mlassay.records import Failure, FailureKind, Outcome, Record, Stage
from mlassay.storage.files import printable
from mlassay.text.wording import failure_text

RECORDS = pytest.StashKey[list[Record]]()
"""What an item has tested: a case's item has one record, and a user of `assay` any number."""
_ENDING = pytest.StashKey[tuple[pytest.TestReport, str]]()
"""The item's worst report so far, and one line on its cause."""
_PHASES = {"setup": "its set-up", "teardown": "its teardown"}


class RedTestError(Exception):
    """Carries a message that is complete without a traceback."""


def conclude(item: pytest.Item, records: Sequence[Record]) -> None:
    """Keep the records for the summary, and end the item as the worst of them ended."""
    item.stash.setdefault(RECORDS, []).extend(records)
    for record in records:
        item.user_properties += [("outcome", record.outcome.value), ("extent", record.extent.value)]
    if red := _red(records):
        raise RedTestError(_text_of(red))
    for record in records:
        if record.outcome is Outcome.EXPECTED_FAILURE:
            pytest.xfail(record.reason)
    if all(record.outcome is Outcome.SKIPPED for record in records):
        raise patches.skip_at_item(records[0].reason)


def reconcile(
    item: pytest.Item,
    report: pytest.TestReport,
    error: BaseException | None,
    blank_record: Callable[[], Record],
) -> list[Record]:
    """Correct the report or the records. Return the records once they are final."""
    records = item.stash.setdefault(RECORDS, [])
    if hasattr(report, "wasxfail") and report.skipped:
        _apply_xfail_mark(report, records, error)
    if report.when == "call" and not report.failed and (red := _red(records)):
        _fail(report, _text_of(red))  # The test caught the exception, or a mark hid it.
    worst = item.stash.get(_ENDING, None)
    if not report.passed and not (worst and worst[0].failed):
        item.stash[_ENDING] = worst = report, _cause(report, error)
    if report.when != "teardown":
        return []

    del item.stash[RECORDS]  # A second try starts afresh.
    if worst:
        del item.stash[_ENDING]
        _record_ending(records, *worst, blank_record)
    elif not records:
        records.append(blank_record())
        records[0].reason = "the test did not call assay"
    for record in records:
        record.test_id = item.nodeid
    return records


def _apply_xfail_mark(
    report: pytest.TestReport, records: list[Record], error: BaseException | None
) -> None:
    """The mark excuses what a plain name in a list would, and so never an error."""
    if isinstance(error, MlassayError):
        _fail(report, str(error))
        return
    for record in _red(records):
        failure = record.failure
        if failure and list_for(failure) and failure.kind is not FailureKind.MEMORY_FAULT:
            record.outcome, record.reason = Outcome.EXPECTED_FAILURE, _xfail_reason(report)
            record.marked_xfail, record.triage_command = True, ""


def _record_ending(
    records: list[Record], report: pytest.TestReport, cause: str, blank_record: Callable[[], Record]
) -> None:
    """If no record tells of how pytest ended the test, its last one takes that ending."""
    outcome = Outcome.SKIPPED
    if report.failed:
        outcome = Outcome.ERROR
    elif hasattr(report, "wasxfail"):
        outcome = Outcome.EXPECTED_FAILURE
    if _red(records) or any(record.outcome is outcome for record in records):
        return
    stage = Stage.COMPARE if records else Stage.PREPARE
    if not records:
        records.append(blank_record())
    record = records[-1]
    record.outcome, record.reason, record.skip_kind = outcome, "", None
    if outcome is Outcome.SKIPPED:
        record.reason = cause
        return
    record.failure = Failure(
        stage=stage,
        kind=FailureKind.CASE,
        cause=f"the test failed in {_PHASES.get(report.when, 'Python')}: {cause}",
        details=printable(report.longreprtext),
    )
    if outcome is Outcome.EXPECTED_FAILURE:
        record.reason, record.marked_xfail = _xfail_reason(report), True


def _cause(report: pytest.TestReport, error: BaseException | None) -> str:
    if error is None:  # As for a strict xfail mark on a test that passes.
        text = report.longreprtext
    elif isinstance(error, MlassayError | pytest.skip.Exception):
        text = str(error) or "no reason is given"
    else:
        text = f"{type(error).__name__}: {error}"
    return printable(text.partition("\n")[0])


def _xfail_reason(report: pytest.TestReport) -> str:
    return printable(f"marked xfail: {report.wasxfail}".removesuffix(": "))


def _fail(report: pytest.TestReport, text: str) -> None:
    report.outcome, report.longrepr = "failed", text
    vars(report).pop("wasxfail", None)


def _red(records: Sequence[Record]) -> list[Record]:
    return [record for record in records if not record.outcome.green]


def _text_of(red: Sequence[Record]) -> str:
    return "\n\n".join(map(failure_text, red))
