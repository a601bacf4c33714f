"""Run cases under configs. Any option of pytest may be given too.

A path is a case, an ONNX file, a tree of them, a model list, or a bundled suite such as
suites/sdxl. With no path, the bundled suites run.
"""

import argparse
import gc
from collections.abc import Sequence


def run(arguments: Sequence[str]) -> int:
    if {"-h", "--help"} & set(arguments):
        return _print_help()
    gc.disable()  # Saves a tenth of the start. The plugin resumes it once the tests are collected.
    try:
        from mlassay.plugin.hooks import run_pytest

        return run_pytest(arguments)
    finally:
        gc.enable()


def own_options() -> argparse.ArgumentParser:
    """Return the options that mlassay adds to pytest's, as a parser that only describes them."""
    from mlassay.pipeline.options import add_run_options
    from mlassay.plugin.options import SESSION_OPTIONS

    parser = argparse.ArgumentParser(
        "mlassay run", "%(prog)s [PATH ...] [options]", __doc__, add_help=False
    )
    add_run_options(parser.add_argument)
    for option in SESSION_OPTIONS:
        option.add_to(parser.add_argument)
    return parser


def _print_help() -> int:
    from mlassay.plugin.hooks import print_pytest_help

    print(own_options().format_help(), "The options of pytest:\n", sep="\n", flush=True)
    return print_pytest_help()
