"""Options that several commands share."""

import argparse
from typing import Any

from mlassay.options import CACHE_DIR
from mlassay.storage.cache import default_cache_root


def add_action(actions: Any, name: str, function: Any) -> argparse.ArgumentParser:
    """Add a subcommand that the function's docstring describes, as `args.action`."""
    summary = function.__doc__
    parser: argparse.ArgumentParser = actions.add_parser(name, help=summary, description=summary)
    parser.set_defaults(action=function)
    return parser


def add_config_files(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--config-files",
        nargs="+",
        action="extend",
        metavar="CONFIG",
        help=f"config files, or names of bundled configs (default: {default})",
    )


def add_cache_dir(parser: argparse.ArgumentParser) -> None:
    CACHE_DIR.add_to(parser.add_argument)
    parser.set_defaults(cache_dir=default_cache_root())
