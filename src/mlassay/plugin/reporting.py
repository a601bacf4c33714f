"""Gathering records, from this process or from workers, and writing what is made of them."""

import time
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

import pytest

from mlassay.cases.case import Case
from mlassay.ci.log_stream import without_commands
from mlassay.ci.step_summary import publish_summary
from mlassay.errors import UnfitError
from mlassay.metrics import DISPATCHES, SIZE
from mlassay.pipeline.target import Target
from mlassay.plugin.collection import tests_by_id
from mlassay.plugin.distribution import Distribution
from mlassay.plugin.fixture import case_and_config
from mlassay.plugin.options import is_guest
from mlassay.plugin.run_state import RunState
from mlassay.records import (
    Failure,
    FailureKind,
    Outcome,
    Record,
    Results,
    Stage,
    begin_results,
    write_results,
)
from mlassay.report.accuracy import accuracy_table
from mlassay.report.summary import render_summary
from mlassay.storage.files import GrowingFile, check_writable, printable, replace_or_remove
from mlassay.text import wording
from mlassay.text.markdown import Table

RECORD_ATTRIBUTE = "mlassay_record"
"""Of a test's report: its records as JSON. Only the last report of one of our tests has any."""
_LINES_SHOWN = 60
_ENDINGS = {
    pytest.ExitCode.INTERRUPTED: "The run was interrupted.",
    pytest.ExitCode.INTERNAL_ERROR: "pytest ended with an internal error.",
    pytest.ExitCode.USAGE_ERROR: "pytest refused the command line.",
    pytest.ExitCode.NO_TESTS_COLLECTED: "No test was selected.",
}


def refuse(config: pytest.Config, error: Exception) -> pytest.UsageError:
    """Return the error that stops a run before its tests, and make its files say why."""
    why = printable(error)
    if not (config.option.collectonly or hasattr(config, "workerinput")):
        results = Results.unfinished(why)
        with suppress(OSError):  # The reason for refusing may be that nothing can be written.
            _write(results, config)
    return pytest.UsageError(without_commands(why))


def _write(results: Results, config: pytest.Config) -> None:
    if path := config.option.results_file:
        write_results(path, results)
    publish_summary(results, config.option.summary_file)


class Reporting:
    """Exists only in the process that started the run.

    `begin` marks the run's files as unfinished. Each test's report then brings its records, which
    are added to the results file at once, so that a kill loses none. `finish` writes the complete
    results and the summary, and closes the workspace.
    """

    def __init__(self, config: pytest.Config, state: RunState, distribution: Distribution) -> None:
        self._config, self._state, self._distribution = config, state, distribution
        self._started, self._clock = datetime.now(UTC), time.monotonic()
        self._by_test: dict[str, list[Record]] = {}
        self._results: Results | None = None
        self._journal: GrowingFile | None = None

    def begin(self) -> None:
        """Make the run's files say that it is unfinished, in case it gets no chance to later."""
        results_file, summary_file = self._config.option.results_file, self._summary_file
        for path in filter(None, [results_file, summary_file]):
            check_writable(path)
        if self._config.option.collectonly:
            return
        if results_file:
            self._journal = begin_results(results_file)
        if summary_file and summary_file.is_file():
            replace_or_remove(summary_file, render_summary(Results.unfinished()))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        texts = getattr(report, RECORD_ATTRIBUTE, None)
        if report.failed and texts is None:  # A worker died, or the test failed outside mlassay.
            texts = [self._record_of_lost_test(report).model_dump_json()]
        if texts:
            self._by_test[report.nodeid] = [Record.model_validate_json(text) for text in texts]
            if self._journal:
                for text in texts:
                    self._journal.add(text)
        elif report.when == "teardown" and (texts == [] or is_guest(self._config)):
            self._by_test.setdefault(report.nodeid, [])  # One of the project's other tests.

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if self._config.option.collectonly:
            return
        files_asked_for = self._config.option.results_file or self._summary_file
        if is_guest(self._config) and not (self._records or files_asked_for):
            return
        shard = self._distribution.shard
        if shard and shard.tests_in_all and exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = exitstatus = pytest.ExitCode.OK  # The other shards have them all.
        try:
            self.finish(self._state.refusal or self._why_incomplete(session, exitstatus))
        except UnfitError as error:
            self._state.warnings.append(str(error))
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
        if self._results and self._results.tested_nothing:
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def finish(self, incomplete: str | None) -> None:
        self._results = results = Results(
            file_format="mlassay_results_v1",
            started=self._started,
            seconds=time.monotonic() - self._clock,
            incomplete=incomplete,
            shard=self._distribution.shard,
            records=self._records,
        )
        results.warnings = self._state.warnings
        self._state.workspace.close(keep=not all(r.outcome.green for r in results.records))
        try:
            _write(results, self._config)
        except OSError as error:
            raise UnfitError(f"cannot write the results: {error}") from error

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if not (results := self._results) or not results.records:
            return
        write = terminalreporter.write_line
        terminalreporter.section("mlassay")
        if self._config.option.skip_all_runs or self._config.option.verbose > 0:
            for line in _capped(_size_table(results.records)):
                write(line)
        if accuracy := accuracy_table([(record, None) for record in results.records]):
            for line in _capped(accuracy.aligned().splitlines()):
                write(line)
        for line in _capped(wording.notices(results)):
            write(f"warning: {line}", yellow=True)
        for line in _capped(wording.unchecked_reasons(results.records)):
            write(f"ran unchecked: {line}", yellow=True)
        for line in _capped(wording.reuse_origins(results.records)):
            write(line)
        for line in _capped(wording.skip_reasons(results.records)):
            write(f"skipped: {line}")
        if any(record.reason for record in results.records if not record.outcome.green):
            path = self._config.option.results_file
            how = f"mlassay update-xfails {path}" if path else "--results-file, then update-xfails"
            write(f"To bring the lists up to date: {how}")
        write(wording.verdict_line(results), green=results.green, red=not results.green)

    def _why_incomplete(self, session: pytest.Session, exitstatus: int) -> str | None:
        if exitstatus > pytest.ExitCode.NO_TESTS_COLLECTED:  # A code given to `pytest.exit`.
            ending: str | None = "It was ended."
        else:
            ending = _ENDINGS.get(pytest.ExitCode(exitstatus))
        finished, collected = len(self._by_test), session.testscollected
        if 0 < finished < collected:
            return f"{ending or 'The run stopped early.'} {finished} of {collected} tests finished."
        if exitstatus and all(record.outcome.green for record in self._records):
            return ending or "pytest failed outside the tests."
        return ending

    def _record_of_lost_test(self, report: pytest.TestReport) -> Record:
        if report.nodeid in self._tests:
            case, target = self._tests[report.nodeid]
            record = target.blank_record(case)
        else:  # A Python test.
            file, _, test = report.nodeid.partition("::")
            configs = [target.config.name for target in self._state.targets]
            name, config = case_and_config(Path(file), test, configs)
            record = Record(
                case=name, config=config, started=datetime.now(UTC), outcome=Outcome.ERROR
            )
        record.test_id, record.outcome = report.nodeid, Outcome.ERROR
        record.failure = Failure(
            stage=Stage.PREPARE,
            kind=FailureKind.HARNESS,
            cause="the test ended without a result",
            details=printable(report.longreprtext),
        )
        return record

    @cached_property
    def _tests(self) -> dict[str, tuple[Case, Target]]:
        return tests_by_id(self._state, self._config)

    @property
    def _records(self) -> list[Record]:
        return [record for records in self._by_test.values() for record in records]

    @property
    def _summary_file(self) -> Path | None:
        path: Path | None = self._config.option.summary_file
        return path


def _size_table(records: list[Record]) -> list[str]:
    compiled = {(r.program_name, r.config): r for r in records if r.binary_bytes is not None}
    rows = []
    for (case, config), record in sorted(compiled.items()):
        dispatches = wording.figure_text(DISPATCHES, record.dispatch_count)
        size = wording.figure_text(SIZE, record.binary_bytes)
        rows.append([dispatches, size, f"{case} [{config}]"])
    table = Table(["dispatches", "size", ""], rows, right=[0, 1])
    return table.aligned().splitlines() if rows else []


def _capped(lines: list[str]) -> list[str]:
    more = len(lines) - _LINES_SHOWN
    return lines if more <= 0 else [*lines[:_LINES_SHOWN], f"and {more:,} more"]
