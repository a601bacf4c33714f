"""Say which configs can compile and run on this machine, and what the others lack.

It compiles and runs a trivial model under each config. With --config-files, the exit code is 4
unless all of those configs can run.
"""

import argparse
import sys
from pathlib import Path

from mlassay.cli import common
from mlassay.config.configs import bundled_configs, find_config, load_config
from mlassay.errors import MlassayError, NoDeviceError
from mlassay.pipeline.options import DIRECTORY_FLAGS, add_run_options, run_options
from mlassay.pipeline.target import Target
from mlassay.pipeline.workspace import Workspace
from mlassay.process.progress import Progress
from mlassay.text.markdown import Table

_FOR_TESTS_ONLY = (
    *("--config-files", "--skip-all-runs", "--ignore-xfails", "--skip-tests-missing-files"),
    *("--strict-checks", "--repeat", "--timeout", "--retries", "--write-bundle"),
)
_HIDDEN = ("--ignore-goldens", "--time-kernels", *DIRECTORY_FLAGS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_config_files(parser, default="all bundled configs")
    add_run_options(parser.add_argument, leave_out=_FOR_TESTS_ONLY, hidden=_HIDDEN)


def run(args: argparse.Namespace) -> int:
    paths = list(map(find_config, args.config_files)) if args.config_files else bundled_configs()
    workspace = Workspace(run_options(args), Progress(sys.stderr, whole_lines=True))
    workspace.check_writable()
    rows, all_run = [], True
    for path in paths:
        compiles, runs, note = _probe(path, workspace)
        all_run &= runs
        rows.append([path.stem, "yes" if compiles else "no", "yes" if runs else "no", note])
    workspace.close(keep=False)
    print(Table(["config", "compile", "run", ""], rows).aligned())
    return 0 if all_run or not args.config_files else 4


def _probe(path: Path, workspace: Workspace) -> tuple[bool, bool, str]:
    try:
        stack = Target(load_config(path), workspace).probe(run=True)
    except MlassayError as error:
        return isinstance(error, NoDeviceError), False, error.gist(path)
    compiler = f"{stack.backend} {stack.compiler_version or '(local build)'}"
    return True, True, f"{compiler} on {stack.device} ({stack.driver})"
