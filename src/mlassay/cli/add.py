"""Make an ONNX model a case, with references from ONNX Runtime on the CPU.

Example:
  mlassay add bert.onnx --to cases/bert --dim batch_size=1,8 --dim sequence_length=128
  mlassay run cases/bert
"""

import argparse
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from mlassay.cli.common import add_cache_dir
from mlassay.system.cache import Cache
from mlassay.system.errors import UnfitError
from mlassay.system.options import full_path

Value = TypeVar("Value")

_FORMS = {"--dim": "NAME=SIZE[,SIZE...]", "--input": "NAME=FILE", "--range": "NAME=LOW:HIGH"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="an .onnx file, which is copied with its external data; or an https:// or "
        "hf://OWNER/REPOSITORY[@REVISION]/PATH address, which is pinned by its checksum",
    )
    parser.add_argument("--to", type=Path, required=True, metavar="DIR", help="the case's folder")
    for option, meaning in (
        ("--dim", "a dynamic dimension, by name or as INPUT:AXIS; several sizes are batch sizes"),
        ("--input", "an input's values, as .npy (default: seeded)"),
        ("--range", "the least and the greatest value of a seeded input"),
    ):
        parser.add_argument(
            option, action="append", default=[], metavar=_FORMS[option], help=meaning
        )
    parser.add_argument("--seed", type=int, default=0, help="for the seeded inputs (default: 0)")
    parser.add_argument("--force", action="store_true", help="replace the case that is in DIR")
    add_cache_dir(parser)


def run(args: argparse.Namespace) -> int:
    from mlassay.export.onnx.own_inputs import InputChoices
    from mlassay.export.onnx.own_model import add_model

    choices = InputChoices(
        sizes=_by_name("--dim", args.dim, _sizes),
        files=_by_name("--input", args.input, full_path),
        ranges=_by_name("--range", args.range, _bounds),
        seed=args.seed,
    )
    folder = full_path(args.to)
    add_model(args.model, folder, choices, Cache(args.cache_dir), _report, replace=args.force)
    _report(f"To test it: mlassay run {shlex.quote(str(args.to))}")
    return 0


def _report(line: str) -> None:
    print(line, flush=True)


def _by_name(option: str, texts: list[str], parse: Callable[[str], Value]) -> dict[str, Value]:
    found: dict[str, Value] = {}
    for text in texts:
        name, _, value = text.partition("=")
        if name in found:
            raise UnfitError(f"{option} is given twice for '{name}'")
        try:
            if not (name and value):
                raise ValueError
            found[name] = parse(value)
        except ValueError:
            raise UnfitError(f"{option} {text}: write {_FORMS[option]}") from None
    return found


def _sizes(text: str) -> tuple[int, ...]:
    sizes = tuple(dict.fromkeys(map(int, text.split(","))))
    # One size may be zero, as for the past of a decoder's first step.
    if min(sizes) < (len(sizes) > 1):
        raise ValueError
    return sizes


def _bounds(text: str) -> tuple[float, float]:
    low, high = map(float, text.split(":"))
    if not -float("inf") < low <= high < float("inf"):
        raise ValueError
    return low, high
