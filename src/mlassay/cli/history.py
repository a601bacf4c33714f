"""Track benchmark and test runs over time, and find regressions in them."""

import argparse
import json
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

from mlassay.bench.results import read_any_results
from mlassay.cli import common, timing_common
from mlassay.errors import UnfitError
from mlassay.history import accepting
from mlassay.history.findings import FindingStatus, analyse, findings_of
from mlassay.history.importing import Imported, entry_of_new, read_csv, read_google_benchmark
from mlassay.history.review import Review
from mlassay.history.series import ERROR, gc_paused, load_history, tracked_metrics
from mlassay.history.spellings import MS_PER_UNIT
from mlassay.history.store import add_entry, entries_of
from mlassay.metrics import TIME, Metric
from mlassay.options import full_path
from mlassay.records import Results
from mlassay.report import regressions
from mlassay.storage.files import write_atomically
from mlassay.text.wording import counted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    add = _action(actions, "add", _add)
    add.add_argument(
        "files", nargs="+", type=full_path, metavar="RESULTS.json", help="from --results-file"
    )
    text = "the machine's name in the history (default: the name of its hardware)"
    add.add_argument("--machine", metavar="NAME", help=text)

    sheets = _action(actions, "import", _import)
    sheets.add_argument(
        "files", nargs="+", type=full_path, metavar="FILE", help="CSV, or Google Benchmark's JSON"
    )
    sheets.add_argument("--config", default="", metavar="NAME", help="the config that was timed")
    sheets.add_argument("--machine", default="", metavar="NAME", help="the machine that ran it")
    sheets.add_argument(
        "--date-order", choices=("dmy", "mdy", "ymd"), help="how to read a date like 01/02/26"
    )
    sheets.add_argument("--decimal-mark", choices=(".", ","), metavar="MARK", help="'.' or ','")
    sheets.add_argument("--unit", choices=MS_PER_UNIT, help="the unit, if the CSV names none")
    sheets.add_argument(
        "--benchmark", metavar="NAME", help="store each file's one benchmark under this name"
    )

    check = _action(actions, "check", _check)
    check.add_argument("--json", action="store_true", help="print the open regressions as JSON")
    check.add_argument(
        "--all", action="store_true", help="list every shift, not only open regressions"
    )
    timing_common.add_report_files(check)

    accept = _action(actions, "accept", _accept)
    _add_selection(accept, "why the regression is acceptable")
    text = "accept only the shift of this night, as in 2026-03-25 (default: all open ones)"
    accept.add_argument("--date", type=date.fromisoformat, help=text)
    labels = [metric.label for metric in tracked_metrics()]
    for narrowed in (check, accept):
        narrowed.add_argument("--metric", choices=labels, help="only this metric (default: all)")

    _add_selection(_action(actions, "retire", _retire), "why it no longer reports")

    report = _action(actions, "report", _report)
    text = "where to write it (default: index.html in the history's folder)"
    report.add_argument("-o", "--output", type=full_path, metavar="FILE", help=text)
    for judging in (check, accept, report):
        timing_common.add_threshold(judging)


def run(args: argparse.Namespace) -> int:
    return int(args.action(args))


def _action(actions: Any, name: str, function: Any) -> argparse.ArgumentParser:
    parser = common.add_action(actions, name, function)
    parser.add_argument(
        "--history", type=full_path, required=True, metavar="DIR", help="the history's folder"
    )
    return parser


def _add_selection(parser: argparse.ArgumentParser, reason: str) -> None:
    parser.add_argument("benchmarks", nargs="+", metavar="BENCHMARK", help="a name or a glob")
    parser.add_argument("--reason", required=True, help=reason)
    parser.add_argument("--config", metavar="NAME", help="only under this config")
    parser.add_argument("--machine", metavar="NAME", help="only on this machine")


def _chosen_metric(args: argparse.Namespace) -> Metric | None:
    return next((metric for metric in tracked_metrics() if metric.label == args.metric), None)


def _add(args: argparse.Namespace) -> int:
    """Add the results files of benchmark runs or test runs."""
    runs = {path: read_any_results(path) for path in args.files}
    for path, results in runs.items():
        entries = entries_of(results, args.machine)
        records = results.records if isinstance(results, Results) else []
        if reused := sum(record.reused_from is not None for record in records):
            print(f"{path.name}: left out {counted(reused, 'reused result')}")
        added = [entry for entry in entries if add_entry(args.history, entry)]
        rows = counted(sum(len(entry.rows) for entry in added), "result")
        if not entries:
            print(f"{path.name}: holds no {'other ' if reused else ''}results")
        elif not added:
            print(f"{path.name}: already in the history")
        elif added[0].header.incomplete:
            print(f"{path.name}: added {rows}, marked as an unfinished run")
        else:
            print(f"{path.name}: added {rows}")
    return 0


def _import(args: argparse.Namespace) -> int:
    """Add times from CSV files, or from Google Benchmark's files named *.json."""
    files = {path: _read_import(path, args) for path in args.files}
    history = load_history(args.history, missing_ok=True)
    for path, imported in files.items():
        entry = entry_of_new(imported, history, args.config, args.machine)
        added = len(entry.rows) if entry and add_entry(args.history, entry) else 0
        times = [measurement.time for measurement in imported.measurements]
        notes = [f"added {counted(added, 'time')}"]
        if known := len(times) - added:
            notes.append(f"{known:,} already there")
        if rows := imported.without_time:
            notes.append(f"left out {counted(len(rows), 'row')} without one, from {rows[0]}")
        print(f"{path.name} ({min(times):%Y-%m-%d} to {max(times):%Y-%m-%d}): {', '.join(notes)}")
    return 0


def _read_import(path: Path, args: argparse.Namespace) -> Imported:
    if path.suffix.lower() == ".json":
        imported = read_google_benchmark(path, args.date_order)
    else:
        imported = read_csv(path, args.date_order, args.decimal_mark, args.unit)
    if not args.benchmark:
        return imported
    if len(names := {measurement.benchmark for measurement in imported.measurements}) > 1:
        raise UnfitError(f"{path} holds {len(names):,} benchmarks, and --benchmark renames one")
    renamed = [one._replace(benchmark=args.benchmark) for one in imported.measurements]
    return replace(imported, measurements=renamed)


@gc_paused()
def _check(args: argparse.Namespace) -> int:
    """Find regressions, sudden or gradual. The exit code is 1 while a regression is open."""
    history = load_history(args.history)
    metric = _chosen_metric(args)
    analyses = analyse(history, args.threshold, metric)
    review = Review(history, analyses)
    statuses = [FindingStatus.GROWN if metric is ERROR else FindingStatus.OPEN]
    if args.all:
        statuses = list(FindingStatus)
    listed = findings_of(analyses, *statuses)
    if args.json:
        print(json.dumps(list(map(regressions.finding_object, listed)), indent=1))
    else:
        print(review.text(listed))
    timing_common.publish(
        args, regressions.verdict_of(review), list(regressions.render_review(review))
    )
    return int(bool(review.open))


def _accept(args: argparse.Namespace) -> int:
    """Accept regressions: record the reason, and judge later nights by the new level."""
    history, metric = load_history(args.history), _chosen_metric(args)
    keys = accepting.select_keys(history.keys, args.benchmarks, args.config, args.machine)
    restarts = []
    for analysis in analyse(history, args.threshold, metric):
        restart = accepting.restart_of(analysis, args.date, metric or TIME)
        if restart and analysis.key in keys:
            restarts.append(restart)
    if not restarts:
        raise UnfitError("there is no open regression to accept; give the night with --date")
    _store_restarts(args, restarts)
    for key, time, restarted, _ in restarts:
        assert restarted
        print(f"{key}: {restarted.label}: the baseline restarts on {time:%Y-%m-%d}")
    return 0


def _retire(args: argparse.Namespace) -> int:
    """Record that tests or benchmarks which have stopped reporting are not coming back."""
    history = load_history(args.history)
    keys = accepting.select_keys(history.keys, args.benchmarks, args.config, args.machine)
    if not (restarts := accepting.retirements(history, keys)):
        raise UnfitError("there is nothing to retire: each of those still reports, or is retired")
    _store_restarts(args, restarts)
    for key, time, *_ in restarts:
        print(f"{key}: retired after {time:%Y-%m-%d}")
    return 0


def _store_restarts(args: argparse.Namespace, restarts: list[accepting.Restart]) -> None:
    if not args.reason.strip():
        raise UnfitError("--reason is empty: say why, for whoever reads the history later")
    for entry in accepting.acceptance_entries(restarts, args.reason):
        add_entry(args.history, entry)


def _report(args: argparse.Namespace) -> int:
    """Write the dashboard, as one HTML file."""
    from mlassay.history.dashboard.page import render_dashboard

    history = load_history(args.history)
    path = args.output or args.history
    path = path / "index.html" if path.is_dir() or not path.suffix else path
    write_atomically(path, render_dashboard(history, analyse(history, args.threshold)))
    print(path)
    return 0
