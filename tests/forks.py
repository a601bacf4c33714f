"""Starting `mlassay` or pytest as a fork of a server that has done the slow imports.

A fork is a process of its own, with the folder and environment that it is given. It shares no state
with the tests, so it sees nothing that they monkeypatch but the environment.
"""

import atexit
import gc
import multiprocessing
import os
import runpy
import sys
import tempfile
from functools import cache
from importlib.metadata import entry_points
from multiprocessing import forkserver
from pathlib import Path
from unittest.mock import patch

from _pytest.config import default_plugins

from mlassay.cli.main import COMMANDS

_CONTEXT = multiprocessing.get_context("forkserver")
_ENVIRONMENT_BEFORE_TESTS = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}


def fork_module(argv, cwd, environment, log, prepare=None):
    """Start `python -m *argv` as a `multiprocessing.Process` that writes both streams to `log`.

    The fork first calls `prepare`, which must be picklable.
    """
    _start_server()
    argv = [str(argument) for argument in argv]
    process = _CONTEXT.Process(target=_run_module, args=(argv, cwd, environment, log, prepare))
    process.start()
    return process


@cache
def _start_server():
    modules = ["unittest.mock", "pdb", "mlassay.cli.main", "mlassay.plugin.hooks", "mlassay.api"]
    modules += [f"_pytest.{name}" for name in default_plugins]
    modules += [f"mlassay.cli.{name.replace('-', '_')}" for name in COMMANDS]
    for group in ("mlassay.backends", "mlassay.case_formats", "pytest11"):
        modules += [entry.module for entry in entry_points(group=group)]
    _CONTEXT.set_forkserver_preload(modules)
    # Libraries read the environment as they load, and the first test to ask may have changed it.
    with patch.dict(os.environ, _ENVIRONMENT_BEFORE_TESTS, clear=True):
        forkserver.ensure_running()


def _run_module(argv, cwd, environment, log, prepare):
    gc.freeze()  # A collection would touch, and so copy, every page of the server.
    if prepare:
        prepare()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None  # It remembers the server's TMPDIR.
    sys.path.remove(str(Path(__file__).parent))
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    sys.argv = argv
    with Path(log).open("w") as stream:
        os.dup2(stream.fileno(), 1)
        os.dup2(stream.fileno(), 2)
    try:
        runpy.run_module(argv[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()  # multiprocessing ends a fork without them.
