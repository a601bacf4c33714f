"""Options and reporting that the commands which deal in times share."""

import argparse
from collections.abc import Callable

from mlassay.bench.comparison import DEFAULT_THRESHOLD, Gap, Rules, RunComparison
from mlassay.ci.step_summary import summary_room, write_summary
from mlassay.errors import UnfitError
from mlassay.options import full_path, seconds
from mlassay.records import write_stored
from mlassay.report.verdicts import ReportFile, Verdict
from mlassay.text.markdown import within

FOR_GOLDEN_TIMES = ("--ignore-goldens", "--benchmark-with-rocprofv3")
"""A benchmark has baselines in place of golden values, so these do not affect it."""


def exit_code(comparison: RunComparison) -> int:
    if not comparison.red and not comparison.compared:
        if any(row.verdict is Gap.UNLIKE for row in comparison.rows):
            raise UnfitError("a wrong or unchecked time is not compared with a verified one")
        raise UnfitError("no benchmark has a time in both runs, from the same hardware")
    return int(comparison.red)


def add_rules(parser: argparse.ArgumentParser) -> None:
    add_threshold(parser)
    parser.add_argument(
        "--judge-identical",
        action="store_true",
        help="compare times even if the binary and the runtime are the same on both sides",
    )


def rules(args: argparse.Namespace) -> Rules:
    return Rules(args.threshold, excuse_identical=not args.judge_identical)


def add_threshold(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threshold",
        type=percentage,
        default=DEFAULT_THRESHOLD,
        metavar="PERCENT",
        help=f"the smallest change in time that counts (default: {100 * DEFAULT_THRESHOLD:g})",
    )


def percentage(text: str) -> float:
    if not 0 < (percent := float(text.removesuffix("%"))) < float("inf"):
        raise ValueError(text)
    return percent / 100


def add_budget(add: Callable[..., object], what: str) -> None:
    from mlassay.bench.sampling import SamplingBudget  # It brings the whole pipeline with it.

    default = SamplingBudget.budget_seconds
    text = f"{what} (default: {default:g})"
    add("--budget", type=seconds, default=default, metavar="SECONDS", help=text)


def add_summary_file(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--summary-file",
        type=full_path,
        metavar="FILE",
        help="write a Markdown summary (default: add to $GITHUB_STEP_SUMMARY)",
    )


def add_report_files(parser: argparse.ArgumentParser) -> None:
    add_summary_file(parser)
    text = "write the verdict and the summary's sections as JSON"
    parser.add_argument("--report-file", type=full_path, metavar="FILE", help=text)


def publish(args: argparse.Namespace, verdict: Verdict, sections: list[str]) -> None:
    if args.report_file:
        write_stored(args.report_file, ReportFile(verdict=verdict, sections=sections))
    if (room := summary_room(args.summary_file)) is not None:
        write_summary(args.summary_file, within(sections, room))
