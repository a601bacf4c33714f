"""A test: one case under one config."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytest

from mlassay.cases.case import Case
from mlassay.pipeline.target import Target
from mlassay.plugin import patches
from mlassay.records import Outcome, Record
from mlassay.text.wording import failure_text


class RedTestError(Exception):
    """Carries a message that is complete without a traceback."""


# pytest and its plugins would skip, excuse or repeat a test with one of these, whatever its record.
_MARKS_THAT_ACT = frozenset(
    {"skip", "skipif", "xfail", "flaky", "timeout", "filterwarnings", "parametrize", "usefixtures"}
)

RECORDS = pytest.StashKey[list[Record]]()
"""What an item has tested: a case's item has one record, and a user of `assay` any number."""


def makes_records(item: pytest.Item) -> bool:
    return isinstance(item, CaseItem) or "assay" in getattr(item, "fixturenames", ())


def conclude(item: pytest.Item, records: Sequence[Record]) -> None:
    """Keep the records for the summary, and end the item as the worst of them ended."""
    item.stash.setdefault(RECORDS, []).extend(records)
    for record in records:
        record.test_id = item.nodeid
        item.user_properties += [("outcome", record.outcome.value), ("extent", record.extent.value)]
    if red := [record for record in records if not record.outcome.green]:
        raise RedTestError("\n\n".join(map(failure_text, red)))
    for record in records:
        if record.outcome is Outcome.EXPECTED_FAILURE:
            pytest.xfail(record.reason)
    if all(record.outcome is Outcome.SKIPPED for record in records):
        raise patches.skip_at_item(records[0].reason)


class CaseItem(pytest.Item):
    def __init__(self, *, case: Case, target: Target, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.case, self.target = case, target
        for mark in case.marks:
            if mark not in _MARKS_THAT_ACT:
                self.add_marker(mark)
        # The name that the old harness gave this test, for `-k` in existing scripts.
        self.extra_keyword_matches.add(f"{target.config.name}_{case.variant or 'test'}")

    def runtest(self) -> None:
        record = self.target.test(self.case)
        record.warnings += [
            f"the mark '{mark}' has no effect: only a config's lists skip or excuse a test"
            for mark in self.case.marks
            if mark in _MARKS_THAT_ACT
        ]
        conclude(self, [record])

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, RedTestError | pytest.xfail.Exception):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        name = "/".join(filter(None, [self.case.name, self.case.variant]))
        return self.path, 0, f"{name} [{self.target.config.name}]"
