"""Run cases under configs. Takes pytest's arguments."""

from collections.abc import Sequence

from mlassay.plugin.launch import run_pytest


def run(arguments: Sequence[str]) -> int:
    return run_pytest(arguments)
