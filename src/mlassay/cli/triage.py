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
from mlassay.report.triage import render
from mlassay.storage.files import write_atomically
from mlassay.triage.causes import group_by_cause
from mlassay.triage.explaining import Context, Explanation, explain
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
    records = [record for results in runs.values() for record in results.records]
    for path, results in runs.items():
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
    context = Context(options, records, releases, say, Progress(sys.stderr, whole_lines=True))
    explanations: list[Explanation] = []
    for index, cause in enumerate(causes):
        write_atomically(folder / REPORT_FILE, render(explanations, causes[index:]))
        say(f"\n== {index + 1} of {len(causes)}: {cause.title}")
        # What a cause leaves of its share goes to the later ones.
        searched = max(sum(later.is_the_stacks for later in causes[index:]), 1)
        share = (deadline - time.monotonic()) / searched
        explanations.append(
            explain(cause, folder.absolute() / f"cause-{index + 1}", share, context)
        )
    write_atomically(folder / REPORT_FILE, render(explanations))
    say(f"\nThe report is {folder / REPORT_FILE}.")
