"""Compare two runs of `mlassay bench`, and print the table for a pull request as Markdown.

The exit code is 1 if a row is slower, has a code regression or has failed. It is 4 if no row could
be compared.
"""

import argparse

from mlassay.bench.comparison import compare_runs
from mlassay.bench.results import read_run
from mlassay.cli import timing_common
from mlassay.options import full_path
from mlassay.report.comparison import render_comparison, verdict_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", type=full_path, metavar="OLD", help="the old run's --results-file")
    parser.add_argument("new", type=full_path, metavar="NEW", help="the new run's --results-file")
    timing_common.add_rules(parser)
    timing_common.add_report_files(parser)


def run(args: argparse.Namespace) -> int:
    comparison = compare_runs(read_run(args.old), read_run(args.new), timing_common.rules(args))
    sections = list(render_comparison(comparison))
    print("\n\n".join(sections))
    timing_common.publish(args, verdict_of(comparison), sections)
    return timing_common.exit_code(comparison)
