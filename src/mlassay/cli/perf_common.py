"""What `bench`, `compare` and `history` share."""

import argparse
from collections.abc import Callable

from mlassay.cli import common
from mlassay.perf.changes import DEFAULT_THRESHOLD, Rules
from mlassay.perf.comparison import Comparison
from mlassay.perf.sampling import Effort
from mlassay.report import markdown as md
from mlassay.report.perf_wording import within
from mlassay.system.errors import UnfitError


def exit_code(comparison: Comparison) -> int:
    if not comparison.red and not comparison.compared:
        raise UnfitError("no benchmark has a time in both runs, from the same hardware")
    return int(comparison.red)


def add_rules(parser: argparse.ArgumentParser) -> None:
    add_threshold(parser)
    parser.add_argument(
        "--judge-identical",
        action="store_true",
        help="judge times also where the binary and the runtime are the same on both sides",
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
    default = Effort.budget_seconds
    text = f"{what} (default: {default:g})"
    add("--budget", type=seconds, default=default, metavar="SECONDS", help=text)


def seconds(text: str) -> float:
    if not 0 < (value := float(text)) < float("inf"):
        raise ValueError(text)
    return value


def add_summary_file(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--summary-file",
        type=common.full_path,
        metavar="FILE",
        help="write a Markdown summary (default: add to $GITHUB_STEP_SUMMARY)",
    )


def write_sections(args: argparse.Namespace, sections: list[str]) -> None:
    if (room := md.summary_room(args.summary_file)) is not None:
        md.write_summary(args.summary_file, within(sections, room))
