"""Validate configs and cases without compiling anything: names, schemas and lists.

With no arguments it checks the bundled configs against the bundled suites. The exit code is 1 if
there is a problem. It downloads nothing.
"""

import argparse
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mlassay.cases.case import Case
from mlassay.cases.walk import cases_at, find_cases, locate
from mlassay.cli import common
from mlassay.config.checks import check_config, write_schemas
from mlassay.config.configs import bundled_configs, find_config, load_config
from mlassay.errors import BadFileError
from mlassay.machine.facts import bundle_root
from mlassay.pipeline.options import DIRECTORY_OPTIONS, RunOptions, directories_in
from mlassay.pipeline.preflight import probe_all, targets_for
from mlassay.pipeline.target import Target
from mlassay.pipeline.workspace import Workspace
from mlassay.storage.cache import Cache
from mlassay.text.wording import counted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="*", type=locate, metavar="PATH", help="suites, or config files"
    )
    common.add_config_files(parser, default="all bundled configs")
    common.add_cache_dir(parser)
    for option in DIRECTORY_OPTIONS.values():
        option.add_to(parser.add_argument)
    parser.add_argument(
        "--probe",
        action="store_true",
        help="also compile a trivial module under each config, those that tests carry included",
    )
    parser.add_argument(
        "--write-schemas", type=Path, metavar="DIR", help="write JSON Schemas for editors, and stop"
    )


def run(args: argparse.Namespace) -> int:
    if args.write_schemas:
        print(*write_schemas(args.write_schemas), sep="\n")
        return 0
    if absent := [path for path in args.paths if not path.exists()]:
        raise BadFileError(f"{absent[0]}: no such file or folder")
    suites = [path for path in args.paths if _holds_cases(path)]
    named = [path for path in args.paths if path not in suites]
    named += map(find_config, args.config_files or ())
    configs = named if named or suites else bundled_configs()
    roots = suites or [bundle_root() / "suites"]
    cases = find_cases(
        roots, Cache(args.cache_dir), unrequested=True, directories=directories_in(args)
    )
    problems = []
    for case in cases:
        if case.problem:  # A plug-in's may not say where it is.
            is_placed = str(case.file.parent) in case.problem
            problems.append(case.problem if is_placed else f"{case.file}: {case.problem}")
    if not cases:
        problems.append(f"{', '.join(map(str, roots))}: no cases found")
    for path in configs:
        problems += check_config(path, cases, suites_given=bool(suites))
    if args.probe:
        problems += _refusals(configs, cases, args.cache_dir)
    for problem in problems:
        print(problem)
    checked = f"{counted(len(configs), 'config')} and {counted(len(cases), 'case')}"
    print(f"{checked} checked: {counted(len(problems), 'problem')}")
    return 1 if problems else 0


def _holds_cases(path: Path) -> bool:
    return path.is_dir() or any(case.file == path for case in cases_at(path.parent))


def _refusals(paths: Sequence[Path], cases: Sequence[Case], cache_dir: Path) -> list[str]:
    """Also try the tests that the environment leaves out, and need no device."""
    workspace = Workspace(RunOptions(cache_dir=cache_dir, skip_all_runs=True))
    cases = [replace(case, skip=None) for case in cases]
    targets = targets_for([], cases, workspace)
    for path in paths:
        with suppress(BadFileError):  # It has been reported.
            targets.append(Target(load_config(path), workspace))
    try:
        probe_all(targets, cases)
    finally:
        workspace.close(keep=False)
    return list(dict.fromkeys(target.unfit for target in targets if target.unfit))
