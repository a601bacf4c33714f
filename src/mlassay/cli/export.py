"""Remake the bundled cases, or pin real weights and their references to those of SDXL."""

import argparse
import shlex
import sys
from collections.abc import Collection
from importlib.metadata import requires
from importlib.util import find_spec
from pathlib import Path

from mlassay.cli.common import add_cache_dir
from mlassay.errors import UnfitError
from mlassay.storage.cache import Cache

_EXTRA_MODULES = ("torch", "diffusers", "transformers", "iree.turbine", "onnxscript")
_OTHER_SUITES = ("quantization", "models", "layers")
_SCOPES = ("text_encoder", "text_encoder_2", "unet", "vae")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "cases",
        nargs="*",
        metavar="CASE",
        help="an SDXL case such as tiny/unet_f16, or a group: tiny, blocks, full; or the suite "
        "quantization, models or sdxl/layers, or a part such as models/minilm "
        "(default: all; with --to, all of SDXL; with --checkpoint, full)",
    )
    parser.add_argument(
        "--to", type=Path, metavar="DIR", help="the suite to write (default: the bundled one)"
    )
    add_cache_dir(parser)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--drop-pins", action="store_true", help="remake the cases without their real weights"
    )
    mode.add_argument(
        "--checkpoint",
        action="append",
        metavar="[SCOPE=]SOURCE",
        help="pin the weights of a diffusers folder or hub repository (OWNER/NAME[@REVISION]) and "
        f"compute their references; a scope ({', '.join(_SCOPES)}) may have its own source",
    )
    mode.add_argument(
        "--archive",
        action="append",
        metavar="SCOPE=FILE",
        help="pin an .irpa file to one case; once for each scope, and with --expected",
    )
    for option, what in (
        ("--expected", "an output's reference, once for each output"),
        ("--input", "an input, once for each input (default: the case's own inputs)"),
    ):
        parser.add_argument(
            option,
            action="append",
            default=[],
            type=Path,
            metavar="FILE",
            help=f"with --archive: {what}; .npy or a raw buffer",
        )


def run(args: argparse.Namespace) -> int:
    from mlassay.recipes.selection import bundled_suite

    if (args.expected or args.input) and not args.archive:
        raise UnfitError("--expected and --input go with --archive")
    suite = (args.to or bundled_suite()).expanduser().absolute()
    cache = Cache(args.cache_dir)
    if args.archive:
        from mlassay.recipes.sdxl.pin_archive import pin_archives

        archives = _by_scope(args.archive, "--archive", _SCOPES)
        paths = {scope: Path(file).expanduser() for scope, file in archives.items()}
        pin_archives(suite, args.cases, paths, args.expected, args.input, cache, _report)
    elif args.checkpoint:
        checkpoints = _by_scope(args.checkpoint, "--checkpoint", (*_SCOPES, ""))
        _require_extra()
        from mlassay.recipes.sdxl.pin_checkpoint import pin_checkpoints

        pin_checkpoints(suite, args.cases or ["full"], checkpoints, cache, _report)
    else:
        default = ["sdxl"] if args.to else ["sdxl", *_OTHER_SUITES]
        asked = _by_suite(args.cases or default)
        if args.to and len(asked) > 1:
            raise UnfitError(f"--to names one suite, but the cases are of {' and '.join(asked)}")
        for name, cases in asked.items():
            bundled = suite / name if name == "layers" else suite.with_name(name)
            _remake(name, suite if args.to else bundled, cases, args, cache)
    return 0


def _by_suite(words: list[str]) -> dict[str, list[str]]:
    """Sort the cases by suite. No cases stand for the whole suite."""
    found: dict[str, list[str]] = {}
    for word in words:
        path = word.removeprefix("suites/").replace("sdxl/layers", "layers")
        suite, _, case = path.strip("/").partition("/")
        if suite not in ("sdxl", *_OTHER_SUITES):
            suite, case = "sdxl", word
        found.setdefault(suite, []).append(case)
    return {suite: cases if all(cases) else [] for suite, cases in found.items()}


def _remake(
    name: str, suite: Path, cases: list[str], args: argparse.Namespace, cache: Cache
) -> None:
    if name == "quantization":
        from mlassay.recipes import quantization

        quantization.remake_cases(suite, cases, _report)
        return
    if name == "layers":
        from mlassay.recipes.sdxl_layers import remake_lists

        remake_lists(suite, cases, cache, _report)
        return
    _require_extra()
    if name == "models":
        from mlassay.recipes import models

        models.remake_cases(suite, cases, cache, _report)
    else:
        from mlassay.recipes.sdxl.remake import remake_cases

        remake_cases(suite, cases, args.drop_pins, _report)


def _report(line: str) -> None:
    print(line, flush=True)


def _by_scope(values: list[str], option: str, scopes: Collection[str]) -> dict[str, str]:
    """Split each SCOPE=VALUE. A value without a scope is filed under the empty string."""
    found: dict[str, str] = {}
    for text in values:
        scope, equals, value = text.partition("=")
        if not (equals and scope.isidentifier()):
            scope, value = "", text
        if scope not in scopes or not value:
            raise UnfitError(
                f"{option} {text}: write SCOPE=VALUE, where SCOPE is one of {', '.join(_SCOPES)}"
            )
        if scope in found:
            raise UnfitError(f"{option} is given twice for {scope or 'the whole pipeline'}")
        found[scope] = value
    return found


def _require_extra() -> None:
    if missing := [name for name in _EXTRA_MODULES if find_spec(name) is None]:
        # By their own names, which works wherever mlassay itself was installed from.
        stated = (line.partition(";") for line in requires("mlassay") or ())
        packages = [package.strip() for package, _, marker in stated if "export" in marker]
        install = shlex.join([sys.executable, "-m", "pip", "install", *packages])
        raise UnfitError(f"exporting needs {', '.join(missing)} (the extra 'export'):\n  {install}")
