"""`mlassay run`: pytest with the plugin on, and the tree's own pytest set-up off."""

import os
from collections.abc import Sequence
from pathlib import Path

import pytest

from mlassay.plugin.autoload import PLUGIN

# Cases hold no assert statements, and have no use for the plugins that our libraries bring along.
_UNUSED_PLUGINS = ("anyio", "huggingface_hub", "hypothesispytest", "unraisableexception")
_QUICK_START = ["--assert=plain", *(f"-pno:{name}" for name in _UNUSED_PLUGINS)]


def run_pytest(arguments: Sequence[str]) -> int:
    ours = ["-p", PLUGIN, "--noconftest", "-c", os.devnull, "--rootdir", str(Path.cwd())]
    # A suite's folder may hold its old harness and other scripts, which are not ours to import.
    return int(pytest.main([*ours, "--cases-only", *_QUICK_START, *arguments]))


def print_pytest_help() -> int:
    return int(pytest.main(["--help", "--noconftest", "-c", os.devnull, "-pno:mlassay_checkout"]))
