"""What the commands that look into one case, or into a run's failures, share."""

import argparse
import re
import sys
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

from mlassay.cases.case import Case
from mlassay.config.configs import Config, load_configs, own_config_of
from mlassay.config.row_settings import for_row
from mlassay.errors import UnfitError
from mlassay.pipeline.options import add_run_options, run_options
from mlassay.process.progress import Progress
from mlassay.storage.cache import Cache
from mlassay.triage.case_names import find_case
from mlassay.triage.trials import NothingFoundError, Trials

NOTHING_FOUND = 1
# A search ignores lists, needs every file, and must see each failure.
NO_EFFECT = ("--ignore-xfails", "--skip-tests-missing-files", "--retries", "--write-bundle")
say = partial(print, flush=True)


def add_arguments(parser: argparse.ArgumentParser, hidden: Collection[str] = ()) -> None:
    add_case(parser)
    add_run_options(parser.add_argument, leave_out=NO_EFFECT, hidden=hidden)


def add_case(parser: argparse.ArgumentParser) -> None:
    text = "a case's folder, FOLDER/VARIANT, or a bundled case's name"
    parser.add_argument("case", metavar="CASE", help=text)


def add_destination(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("--to", type=Path, metavar="DIR", help=f"a new folder (default: {default})")


def destination(args: argparse.Namespace, default: str) -> Path:
    """Nothing is ever replaced: the default takes a number, and a folder with files is refused."""
    if args.to is None:
        return unused_path(default)
    folder: Path = args.to.expanduser()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UnfitError(f"{folder} exists and is not an empty folder; give another with --to")
    return folder


def unused_path(name: str, suffix: str = "") -> Path:
    """Return the name as a safe file name, with a number after it if it is taken."""
    stem = re.sub(r"[^\w.-]+", "-", name)
    path, number = Path(f"{stem}{suffix}"), 1
    while path.exists():
        number += 1
        path = Path(f"{stem}-{number}{suffix}")
    return path


def case_named(text: str, args: argparse.Namespace) -> Case:
    options = run_options(args)
    return find_case(text, Cache(options.cache_dir), options.directories)


def one_config(args: argparse.Namespace, case: Case | None = None) -> Config:
    """A case that carries its own config gets that one, unless --config-files replaces it."""
    if case and not args.config_files and (own := own_config_of(case)):
        return own
    in_test_id = re.findall(r"::.*\[(.+)\]$", args.case)
    config, *others = load_configs(args.config_files or in_test_id)
    if others:
        raise UnfitError("this takes one config: give it with --config-files")
    return for_row(config, case) if case else config


def search(args: argparse.Namespace, case: Case, name: str, body: Callable[[Trials], int]) -> int:
    """Run a search. What it has learnt is kept until it ends with an answer."""
    trials = Trials(case, run_options(args), name, say, Progress(sys.stderr, whole_lines=True))
    try:
        code = body(trials)
    except NothingFoundError as nothing:
        say(nothing)
        code = NOTHING_FOUND
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from here.", file=sys.stderr)
        raise
    finally:
        trials.workspace.close(keep=False)
    trials.journal.discard()
    return code
