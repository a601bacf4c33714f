"""Options that several commands share."""

import argparse
from pathlib import Path
from typing import Any

from mlassay.backends.protocol import Toolchains
from mlassay.pipeline.options import RunOptions
from mlassay.system.cache import default_cache_root


def full_path(text: str) -> Path:
    return Path(text).expanduser().absolute()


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
    parser.add_argument(
        "--cache-dir",
        type=full_path,
        default=default_cache_root(),
        metavar="DIR",
        help="default: $MLASSAY_CACHE, or ~/.cache/mlassay",
    )


def add_toolchains(parser: argparse.ArgumentParser) -> None:
    add_cache_dir(parser)
    parser.add_argument("--iree-bin-dir", type=full_path, metavar="DIR", help="a local IREE build")
    parser.add_argument("--migraphx-root", type=full_path, metavar="DIR", help="a MIGraphX install")
    parser.add_argument("--bundle", type=full_path, metavar="DIR", help="from run --write-bundle")


def run_options(args: argparse.Namespace) -> RunOptions:
    """Return the options that `add_toolchains` parsed."""
    toolchains = Toolchains(args.iree_bin_dir, args.migraphx_root, args.bundle)
    return RunOptions(cache_dir=args.cache_dir, toolchains=toolchains)
