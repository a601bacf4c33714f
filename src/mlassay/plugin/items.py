"""A test: one case under one config."""

from pathlib import Path
from typing import Any

import pytest

from mlassay.pipeline.target import Target
from mlassay.records import Outcome, Record
from mlassay.report.wording import failure_text
from mlassay.spec.case import Case


class RedTestError(Exception):
    """Carries a message that is complete without a traceback."""


class CaseItem(pytest.Item):
    def __init__(self, *, case: Case, target: Target, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.case, self.target = case, target
        self.record: Record | None = None
        for mark in case.marks:
            self.add_marker(mark)
        # The name that the old harness gave this test, for `-k` in existing scripts.
        self.extra_keyword_matches.add(f"{target.config.name}_{case.variant or 'test'}")

    def runtest(self) -> None:
        self.record = record = self.target.test(self.case)
        record.test_id = self.nodeid
        self.user_properties += [("outcome", record.outcome.value), ("extent", record.extent.value)]
        if record.outcome is Outcome.SKIPPED:
            raise pytest.skip.Exception(record.reason, _use_item_location=True)
        if record.outcome is Outcome.EXPECTED_FAILURE:
            pytest.xfail(record.reason)
        if not record.outcome.green:
            raise RedTestError(failure_text(record))

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, RedTestError | pytest.xfail.Exception):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        name = "/".join(filter(None, [self.case.name, self.case.variant]))
        return self.path, 0, f"{name} [{self.target.config.name}]"
