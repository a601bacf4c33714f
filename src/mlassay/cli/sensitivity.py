"""Measure what quantizing to int8 costs a case, and find the nodes that cause the error.

It takes a float ONNX case, which needs no tolerance, and one config that quantizes to int8. The
outputs' errors are measured on that config's stack, and each node's error is simulated on the CPU.
With --skip-all-runs, everything is simulated and no device is needed.

With --target, it tries per-channel scales, then leaves enough nodes in float to reach that error.
It writes a config that fails the test above it. The exit code is 1 if none could be written.
"""

import argparse
import shlex
import sys
from pathlib import Path

from mlassay.cases.case import Case
from mlassay.cli import triage_common
from mlassay.cli.triage_common import NOTHING_FOUND, say
from mlassay.config.configs import Config
from mlassay.errors import UnfitError
from mlassay.options import count
from mlassay.pipeline.options import DIRECTORY_FLAGS, add_run_options, run_options
from mlassay.pipeline.workspace import Workspace
from mlassay.process.progress import Progress
from mlassay.report.sensitivity import describe_costs, describe_remedy
from mlassay.sensitivity.study import Study
from mlassay.storage.files import portable

_NO_EFFECT = (
    *("--ignore-xfails", "--skip-tests-missing-files", "--strict-checks"),
    *("--repeat", "--retries", "--write-bundle", "--bundle"),
)
_FOR_IREE_ONLY = (
    *("--iree-bin-dir", "--compile-flag", "--time-kernels", "--resident-runtime"),
    *("--benchmark-with-rocprofv3", "--ignore-goldens", *DIRECTORY_FLAGS),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    triage_common.add_case(parser)
    add("--target", type=relative_error, metavar="ERROR", help="the relative L2 error to reach")
    add(
        "--to",
        type=Path,
        metavar="FILE",
        help="where to write the config (default: CONFIG-CASE.json)",
    )
    add("--top", type=count, default=10, metavar="N", help="how many nodes to list (default: 10)")
    add("--json", action="store_true", help="print every node's figures as JSON")
    add_run_options(add, leave_out=_NO_EFFECT, hidden=_FOR_IREE_ONLY)


def relative_error(text: str) -> float:
    if not 0 < (error := float(text)) < 1:
        raise argparse.ArgumentTypeError("give a share above 0 and below 1, such as 0.2 for 20%")
    return error


def run(args: argparse.Namespace) -> int:
    if args.to and not args.target:
        raise UnfitError("--to has no effect without --target")
    case = triage_common.case_named(args.case, args)
    config = triage_common.one_config(args, case)
    file = _destination(args.to, config, case)
    workspace = Workspace(run_options(args), Progress(sys.stderr, whole_lines=True))
    workspace.check_writable()
    try:
        study = Study(case, config, workspace)
        found = study.sensitivity()
        if not args.json:
            say(*describe_costs(found, args.top), sep="\n")
        if args.target:
            found.remedy = study.remedy(found, args.target, file)
    finally:
        workspace.close(keep=False)
    remedy = found.remedy
    if args.json:
        say(found.model_dump_json(indent=1))
    elif remedy:
        say(*describe_remedy(remedy, found), sep="\n")
        if remedy.config_file:
            test = portable(case.place) + (f"::{case.variant}" if case.row else "")
            words = ["mlassay", "run", test, "--config-files", remedy.config_file]
            say(f"\nWrote {remedy.config_file}. To test it:\n  {shlex.join(words)}")
    return NOTHING_FOUND if remedy and remedy.obstacle else 0


def _destination(given: Path | None, config: Config, case: Case) -> Path:
    """Nothing is ever replaced: the default takes a number, and a file that exists is refused."""
    if given is None:
        given = triage_common.unused_path(f"{config.path.stem}-{case.folder.name}", ".json")
    file = given.expanduser().absolute()
    if file.exists():
        raise UnfitError(f"{given} exists; give another file with --to")
    return file
