"""Track benchmark and test runs over time, and find regressions in them."""

import argparse
import json
from datetime import date
from typing import Any

from mlassay.cli import common, perf_common
from mlassay.perf.history.accepting import acceptance_entries, restart_of, select_series
from mlassay.perf.history.csv_import import entry_of_new, read_sheet
from mlassay.perf.history.entries import entries_of
from mlassay.perf.history.findings import Status, analyse, findings_of
from mlassay.perf.history.series import load_history
from mlassay.perf.history.store import add_entry
from mlassay.perf.results import read_any_results
from mlassay.report import regressions
from mlassay.report.wording import counted
from mlassay.system.errors import UnfitError
from mlassay.system.files import write_atomically
from mlassay.system.options import full_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    add = _action(actions, "add", _add)
    add.add_argument("files", nargs="+", type=full_path, metavar="RESULTS.json")
    add.add_argument("--machine", metavar="NAME", help="default: the name of its hardware")

    sheets = _action(actions, "import", _import)
    sheets.add_argument("files", nargs="+", type=full_path, metavar="TIMES.csv")
    sheets.add_argument("--config", default="", metavar="NAME", help="what the times belong to")
    sheets.add_argument("--machine", default="", metavar="NAME", help="where they were taken")
    sheets.add_argument("--date-order", choices=("dmy", "mdy"), help="for dates like 01/02/2026")
    sheets.add_argument("--decimal-mark", choices=(".", ","), metavar="MARK", help="'.' or ','")

    check = _action(actions, "check", _check)
    check.add_argument("--json", action="store_true", help="print the open regressions as JSON")
    perf_common.add_report_files(check)

    accept = _action(actions, "accept", _accept)
    accept.add_argument("benchmarks", nargs="+", metavar="BENCHMARK", help="a name or a glob")
    accept.add_argument("--reason", required=True, help="why the shift is there to stay")
    accept.add_argument(
        "--date", type=date.fromisoformat, help="its night (default: of the latest regression)"
    )
    accept.add_argument("--config", metavar="NAME", help="only under this config")
    accept.add_argument("--machine", metavar="NAME", help="only on this machine")

    report = _action(actions, "report", _report)
    report.add_argument(
        "-o", "--output", type=full_path, metavar="FILE", help="default: DIR/index.html"
    )
    for judging in (check, accept, report):
        perf_common.add_threshold(judging)


def run(args: argparse.Namespace) -> int:
    return int(args.action(args))


def _action(actions: Any, name: str, function: Any) -> argparse.ArgumentParser:
    parser = common.add_action(actions, name, function)
    parser.add_argument("--history", type=full_path, required=True, metavar="DIR", help="the store")
    return parser


def _add(args: argparse.Namespace) -> int:
    """Add the results files of benchmark runs or test runs."""
    runs = {path: entries_of(read_any_results(path), args.machine) for path in args.files}
    for path, entries in runs.items():
        added = [entry for entry in entries if add_entry(args.history, entry)]
        rows = counted(sum(len(entry.rows) for entry in added), "result")
        nothing = "already in the history" if entries else "holds no results"
        print(f"{path.name}: {f'added {rows}' if added else nothing}")
    return 0


def _import(args: argparse.Namespace) -> int:
    """Add times from CSV files with the columns date, benchmark and ms."""
    sheets = {path: read_sheet(path, args.date_order, args.decimal_mark) for path in args.files}
    history = load_history(args.history, missing_ok=True)
    for path, sheet in sheets.items():
        if entry := entry_of_new(sheet, history, args.config, args.machine):
            add_entry(args.history, entry)
        added, times = len(entry.rows) if entry else 0, [found.time for found in sheet.measurements]
        notes = [f"added {counted(added, 'time')}"]
        if known := len(times) - added:
            notes.append(f"{known:,} already there")
        if lines := sheet.lines_without_time:
            notes.append(f"left out {counted(len(lines), 'row')} without one, from line {lines[0]}")
        print(f"{path.name} ({min(times):%Y-%m-%d} to {max(times):%Y-%m-%d}): {', '.join(notes)}")
    return 0


def _check(args: argparse.Namespace) -> int:
    """Find steps and drift. The exit code is 1 while a regression is open."""
    history = load_history(args.history)
    analyses = analyse(history, args.threshold)
    found = findings_of(analyses, Status.OPEN)
    if args.json:
        print(json.dumps(list(map(regressions.finding_object, found)), indent=1))
    else:
        table = [regressions.findings_table(found).aligned()] if found else []
        remarks = regressions.remarks(history, analyses)
        print("\n\n".join([*table, *remarks, regressions.verdict_line(analyses)]))
    sections = list(regressions.render_regressions(history, analyses))
    perf_common.publish(args, regressions.verdict_of(history, analyses), sections)
    return int(bool(found))


def _accept(args: argparse.Namespace) -> int:
    """Record a shift with its reason, and restart the baseline there."""
    if not args.reason.strip():
        raise UnfitError("--reason is empty: say why the shift is there to stay")
    analyses = analyse(load_history(args.history), args.threshold)
    chosen = select_series(analyses, args.benchmarks, args.config, args.machine)
    restarts = {a.key: time for a in chosen if (time := restart_of(a, args.date))}
    if not restarts:
        raise UnfitError("there is no open regression to accept; give the night with --date")
    for entry in acceptance_entries(restarts, args.reason):
        add_entry(args.history, entry)
    for key, time in restarts.items():
        print(f"{key}: the baseline restarts on {time:%Y-%m-%d}")
    return 0


def _report(args: argparse.Namespace) -> int:
    """Write the dashboard, as one HTML file."""
    from mlassay.report.dashboard import render_dashboard

    history = load_history(args.history)
    path = args.output or args.history
    path = path / "index.html" if path.is_dir() or not path.suffix else path
    write_atomically(path, render_dashboard(history, analyse(history, args.threshold)))
    print(path)
    return 0
