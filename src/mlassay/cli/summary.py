"""Merge results, such as those of a matrix of shards, into one verdict and one summary.

It checks that each test appears once, that no shard is missing, and that a config's results come
from one compiler and one run. The exit code is 1 unless the whole is complete and green.
"""

import argparse
from pathlib import Path

from mlassay.ci.step_summary import publish_summary
from mlassay.options import full_path
from mlassay.records import read_results, write_results
from mlassay.report.merging import merge_results
from mlassay.text import wording


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "results", nargs="+", type=Path, metavar="RESULTS", help="files from --results-file"
    )
    parser.add_argument(
        "--results-file", type=full_path, metavar="FILE", help="write the merged records"
    )
    parser.add_argument(
        "--summary-file",
        type=full_path,
        metavar="FILE",
        help="default: add it to $GITHUB_STEP_SUMMARY",
    )


def run(args: argparse.Namespace) -> int:
    merged = merge_results({str(path): read_results(path) for path in args.results})
    if args.results_file:
        write_results(args.results_file, merged)
    publish_summary(merged, args.summary_file)
    for line, group in wording.by_cause(merged.records):
        print(f"{len(group):5,}  {line}")
    for warning in merged.warnings:
        print(f"warning: {warning}")
    print(*filter(None, [merged.incomplete, wording.verdict_line(merged)]), sep="\n")
    return 0 if merged.green else 1
