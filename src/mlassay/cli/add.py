"""Make a model a case: ONNX, a PyTorch program or MLIR, with references and proven checks.

Example:
  mlassay add bert.onnx --to cases/bert --dim batch_size=1,8 --dim sequence_length=128,17
  mlassay run cases/bert
"""

import argparse
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from mlassay.cli.common import add_cache_dir
from mlassay.errors import UnfitError
from mlassay.options import full_path
from mlassay.storage.cache import Cache

Parsed = TypeVar("Parsed")

_FORMS = {
    "--dim": "NAME=SIZE[,SIZE...]",
    "--input": "[NAME=]FILE",
    "--expected": "[NAME=]FILE",
    "--parameters": "[SCOPE=]FILE",
    "--range": "NAME=LOW:HIGH",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a transformers model's hf://OWNER/REPOSITORY[@REVISION] address; "
        "an .onnx, .pt2, .mlir or .mlirbc file; a Model Zoo folder with test_data_set_N; "
        "a text file of MIOpenDriver commands; or "
        "an ONNX model's https:// or hf://OWNER/REPOSITORY[@REVISION]/PATH address",
    )
    parser.add_argument("--to", type=Path, required=True, metavar="DIR", help="the case's folder")
    for option, meaning in (
        ("--dim", "a dynamic dimension, by name or as INPUT:AXIS; each size is a test"),
        ("--input", "an input's values, as .npy, .npz, .pb or raw .bin (default: seeded)"),
        ("--expected", "an output's reference, in the same formats (default: computed)"),
        ("--range", "the least and the greatest value of a seeded input"),
        ("--parameters", "for MLIR, an archive of its weights, such as .irpa or .safetensors"),
    ):
        parser.add_argument(
            option, action="append", default=[], metavar=_FORMS[option], help=meaning
        )
    parser.add_argument(
        "--dynamic",
        action="store_true",
        help="compile an ONNX model once, with its dimensions dynamic (default: once for each "
        "size, unless --dim gives several different lists)",
    )
    parser.add_argument(
        "--layers",
        action="store_true",
        help="write a list of the distinct layers of an ONNX or MLIR model, or of a case's folder",
    )
    parser.add_argument("--seed", type=int, default=0, help="for the seeded inputs (default: 0)")
    parser.add_argument(
        "--trust",
        choices=("expected", "pytorch", "onnxruntime", "onnx"),
        help="take the references from this witness, unconfirmed (default: two must agree)",
    )
    parser.add_argument("--function", metavar="NAME", help="for MLIR, the entry point")
    parser.add_argument(
        "--reference-config",
        metavar="CONFIG",
        help="for MLIR, the config that records the references (default: iree_cpu_default)",
    )
    parser.add_argument("--force", action="store_true", help="replace the case that is in DIR")
    add_cache_dir(parser)


def run(args: argparse.Namespace) -> int:
    from mlassay.adding.add import add_model
    from mlassay.adding.request import AddRequest, UserData

    request = AddRequest(
        data=[UserData(_files("--input", args.input), _files("--expected", args.expected))],
        sizes=_by_name("--dim", args.dim, _sizes),
        ranges=_by_name("--range", args.range, _bounds),
        seed=args.seed,
        dynamic=args.dynamic,
        trusted=args.trust,
        function=args.function,
        reference_config=args.reference_config,
        layers=args.layers,
        parameters=_archives(args.parameters),
        force=args.force,
    )
    cache = Cache(args.cache_dir)
    for warning in add_model(args.model, full_path(args.to), request, cache, _report):
        _report(f"warning: {warning}")
    _report(f"To test it: mlassay run {shlex.quote(str(args.to))}")
    return 0


def _report(line: str) -> None:
    print(line, flush=True)


def _by_name(option: str, texts: list[str], parse: Callable[[str], Parsed]) -> dict[str, Parsed]:
    found: dict[str, Parsed] = {}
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


def _files(option: str, texts: list[str]) -> dict[str | int, Path]:
    """A file without a name goes by its position among those."""
    bare = [text for text in texts if "=" not in text or full_path(text).is_file()]
    named = _by_name(option, [text for text in texts if text not in bare], full_path)
    files: dict[str | int, Path] = dict(enumerate(map(full_path, bare)))
    files.update(named.items())
    return files


def _archives(texts: list[str]) -> dict[str, Path]:
    files = _files("--parameters", texts)
    if 1 in files:
        raise UnfitError("with several --parameters, write each as SCOPE=FILE")
    return {key if isinstance(key, str) else "": file for key, file in files.items()}


def _sizes(text: str) -> tuple[int, ...]:
    sizes = tuple(map(int, text.split(",")))
    if min(sizes) < 0:  # A size may be zero, as for the past of a decoder's first step.
        raise ValueError
    return sizes


def _bounds(text: str) -> tuple[float, float]:
    low, high = map(float, text.split(":"))
    if not -float("inf") < low <= high < float("inf"):
        raise ValueError
    return low, high
