"""Edit configs' lists, in place, so that they are true of a run.

Only cases that ran are touched. Comments, order and formatting are kept, and an error is never
listed. After exit code 0 the same run is green. The exit code is 1 if no edit can make it so.
"""

import argparse
import sys
from pathlib import Path

from mlassay.cli import common
from mlassay.config.configs import Config, load_configs
from mlassay.records import read_results
from mlassay.storage.files import check_writable, write_atomically
from mlassay.xfails.updates import editing_alone, plan_update


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "results", nargs="+", type=Path, metavar="RESULTS", help="files from --results-file"
    )
    parser.add_argument("--dry-run", action="store_true", help="print the diff and change nothing")
    common.add_config_files(parser, default="those that the results name")


def run(args: argparse.Namespace) -> int:
    runs = {path: read_results(path) for path in args.results}
    records = [record for results in runs.values() for record in results.records]

    def given() -> list[Config]:
        return load_configs(args.config_files) if args.config_files else []

    with editing_alone(records, given()):
        update = plan_update(records, given())
        if not args.dry_run:
            for edit in update.edits:
                check_writable(edit.path)  # Before any is changed.
            for edit in update.edits:
                write_atomically(edit.path, edit.after)
    for edit in update.edits:
        print(edit.diff(), end="")
    for path, results in runs.items():
        if results.incomplete:
            update.left_alone.append(f"{path} is of an unfinished run: {results.incomplete}")
        elif results.tested_nothing:
            update.left_alone.append(f"{path} is of a run that tested nothing")
    for note in update.left_alone:
        print(f"left alone: {note}", file=sys.stderr)
    changed = ", ".join(edit.path.name for edit in update.edits)
    verb = "would change" if args.dry_run else "changed"
    if changed or update.left_alone:
        print(f"{verb} {changed or 'no list'}", file=sys.stderr)
    else:
        print("no list needs a change", file=sys.stderr)
    return 1 if update.left_alone else 0
