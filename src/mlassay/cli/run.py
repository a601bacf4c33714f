"""Run cases under configs. Any option of pytest may be given too.

A path is a case, a tree of them, or a bundled suite such as suites/sdxl. With no path, the bundled
suites run.
"""

import argparse
from collections.abc import Sequence

from mlassay.pipeline.options import add_run_options
from mlassay.plugin.launch import print_pytest_help, run_pytest
from mlassay.plugin.options import SESSION_OPTIONS


def run(arguments: Sequence[str]) -> int:
    if not {"-h", "--help"} & set(arguments):
        return run_pytest(arguments)
    parser = argparse.ArgumentParser(
        "mlassay run", "%(prog)s [PATH ...] [options]", __doc__, add_help=False
    )
    add_run_options(parser.add_argument)
    for option in SESSION_OPTIONS:
        option.add_to(parser.add_argument)
    print(parser.format_help(), "The options of pytest:\n", sep="\n", flush=True)
    return print_pytest_help()
