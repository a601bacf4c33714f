"""The options by which IREE's workflows name their tests and summaries, in terms of our own."""

import os
from pathlib import Path

import pytest

from mlassay.options import Option, full_path

OPTIONS = (
    Option(
        "--test-file-directory",
        type=full_path,
        metavar="DIR",
        help="run the tests here; a PATH outside it is taken for the old harness, and ignored",
    ),
    Option(
        "--job-summary-path",
        type=full_path,
        metavar="DIR",
        help="write the summary and the results here, as job_summary.md and job_summary.json",
    ),
    Option("--cache-modules", action="store_true", help="has no effect: modules are always cached"),
)


def apply(config: pytest.Config) -> None:
    given = config.option
    summaries: Path | None = given.job_summary_path
    if tests := given.test_file_directory:
        inside = [path for path in config.args if full_path(path).is_relative_to(tests)]
        config.args[:] = inside or [str(tests)]
        if not summaries and (variable := os.environ.get("JOB_SUMMARY_PATH")):
            summaries = full_path(variable)
    if summaries:
        given.summary_file = given.summary_file or summaries / "job_summary.md"
        given.results_file = given.results_file or summaries / "job_summary.json"
