"""Write a folder that reproduces a case's failure with the vendor's tools alone.

It holds the sources, inputs and references, repro.sh, and report.md, which is ready to file. The
script is run once. The exit code is 1 if the case passes, or the script does not fail as it does.
"""

import argparse

from mlassay.cli import triage_common
from mlassay.cli.triage_common import NOTHING_FOUND, say
from mlassay.report.triage import bug_report, script_verdict
from mlassay.triage.repro import REPORT_FILE, write_reproducer
from mlassay.triage.trials import Trials


def add_arguments(parser: argparse.ArgumentParser) -> None:
    triage_common.add_arguments(parser)
    triage_common.add_destination(parser, "repro-CASE")
    parser.add_argument("--dump-ir", action="store_true", help="add the IR after each phase")


def run(args: argparse.Namespace) -> int:
    case = triage_common.case_named(args.case, args)
    config = triage_common.one_config(args, case)
    folder = triage_common.destination(args, f"repro-{case.folder.name}")

    def body(trials: Trials) -> int:
        tried = write_reproducer(
            trials, config, folder.absolute(), bug_report, dump_ir=args.dump_ir
        )
        say(script_verdict(tried, str(folder)))
        say(f"The report is {folder / REPORT_FILE}.")
        return 0 if tried.confirmed else NOTHING_FOUND

    return triage_common.search(args, case, "repro", body)
