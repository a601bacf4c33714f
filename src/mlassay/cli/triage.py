"""Explain a run's red tests, in one Markdown report with a reproducer for each cause.

For the smallest test of each cause, it looks for the failing operations, for the flags that set it
apart from a config that passed in the same run, and for the release. Run it where the tests ran.
The exit code is 0 once the report is written, and 1 if no test is red.
"""

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from mlassay.cli import triage_common
from mlassay.cli.triage_common import NO_EFFECT, NOTHING_FOUND, say
from mlassay.options import seconds
from mlassay.pipeline.options import RunOptions, add_run_options, run_options
from mlassay.process.progress import Progress
from mlassay.records import Record, read_results
from mlassay.report.triage import SECTIONS_FILE, TriageReport, bug_report, triage_report
from mlassay.storage.files import write_atomically
from mlassay.triage.explaining import ExplainedCause, TriageRun, explain, group_by_cause
from mlassay.triage.repro import REPORT_FILE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("results", nargs="+", type=Path, metavar="RESULTS", help="files from --results-file")
    triage_common.add_destination(parser, "triage")
    add_limits(parser)
    add_run_options(add, leave_out=(*NO_EFFECT, "--config-files", "--bundle"))


def add_limits(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--budget",
        type=seconds,
        default=1800,
        metavar="SECONDS",
        help="for all searches together (default: %(default)s)",
    )
    add(
        "--releases",
        type=number,
        default=2,
        metavar="N",
        help="try this many earlier releases, which pip downloads (default: %(default)s)",
    )


def number(text: str) -> int:
    if (value := int(text)) < 0:
        raise ValueError(text)
    return value


def run(args: argparse.Namespace) -> int:
    runs = {path: read_results(path) for path in args.results}
    records: list[Record] = []
    for path, results in runs.items():
        records += results.records
        if results.incomplete:
            say(f"warning: {path} is of an unfinished run: {results.incomplete}")
    if all(record.outcome.green for record in records):
        say("No test is red.")
        return NOTHING_FOUND
    folder = triage_common.destination(args, "triage")
    triage(records, folder, args.budget, args.releases, run_options(args))
    return 0


def triage(
    records: Sequence[Record], folder: Path, budget: float, releases: int, options: RunOptions
) -> None:
    """The report is written anew after each cause, so that an interrupt leaves what is known."""
    deadline, causes = time.monotonic() + budget, group_by_cause(records)
    progress = Progress(sys.stderr, whole_lines=True)
    context = TriageRun(options, records, releases, say, progress, bug_report)
    explanations: list[ExplainedCause] = []
    for index, cause in enumerate(causes):
        _write(triage_report(explanations, causes[index:]), folder)
        say(f"\n== {index + 1} of {len(causes)}: {cause.title}")
        # What a cause leaves of its share goes to the later ones.
        searched = max(sum(later.is_compiler_failure for later in causes[index:]), 1)
        share = (deadline - time.monotonic()) / searched
        explanations.append(
            explain(cause, folder.absolute() / f"cause-{index + 1}", share, context)
        )
    _write(triage_report(explanations), folder)
    say(f"\nThe report is {folder / REPORT_FILE}.")


def _write(report: TriageReport, folder: Path) -> None:
    write_atomically(folder / REPORT_FILE, report.markdown())
    write_atomically(folder / SECTIONS_FILE, report.model_dump_json(indent=1))
