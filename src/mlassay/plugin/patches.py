"""Every use of the internals of pytest and its plugins, each behind a check of their version."""

import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from typing import Any

import pytest
from packaging.specifiers import SpecifierSet

from mlassay.ci.log_stream import as_log
from mlassay.errors import UnfitError

KNOWN_VERSIONS = {"pytest": ">=9.0,<10", "pytest-retry": ">=1.7,<2", "pytest-xdist": ">=3.6,<4"}


def _may_patch(package: str, owner: object, name: str, purpose: str) -> bool:
    """Tell whether the installed release has the internal name. Warn of one that is not known."""
    installed, present = version(package), hasattr(owner, name)
    if not present or not SpecifierSet(KNOWN_VERSIONS[package]).contains(installed, True):
        message = (
            f"mlassay knows {package}{KNOWN_VERSIONS[package]}; "
            f"with {installed}, {purpose} may not work"
        )
        warnings.warn(pytest.PytestWarning(message), stacklevel=2)
    return present


def set_cache_folder(config: pytest.Config, folder: Path) -> None:
    """No public call sets an ini value."""
    if _may_patch("pytest", config, "_inicache", "keeping .pytest_cache out of suites"):
        config._inicache["cache_dir"] = str(folder)


def keyword_filter(text: str) -> Callable[[Sequence[str]], bool]:
    """Return a test of a test's names by a `-k` expression. No public call parses one."""
    marks = import_module("_pytest.mark")
    _may_patch("pytest", marks, "KeywordMatcher", "-k outside pytest")
    try:
        expression = marks.Expression.compile(text)
    except SyntaxError as error:
        raise UnfitError(f"-k {text}: at column {error.offset}: {error.msg}") from error
    return lambda names: bool(expression.evaluate(marks.KeywordMatcher(set(names))))


def make_terminal_a_log(config: pytest.Config) -> None:
    """No hook sees all that pytest prints, which quotes users' names, reasons and sources."""
    if config.pluginmanager.has_plugin("terminalreporter"):
        writer = config.get_terminal_writer()
        if _may_patch("pytest", writer, "_file", "escaping workflow commands"):
            writer._file = as_log(writer._file)


def allow_brackets_in_paths(config: pytest.Config) -> None:
    """pytest takes a `[` for the start of a test's parameters, even in a path that exists."""
    if not any("[" in argument.partition("::")[0] for argument in config.args):
        return
    session = import_module(pytest.Session.__module__)
    name = "resolve_collection_argument"
    if not _may_patch("pytest", session, name, "a path with brackets"):
        return
    resolve = getattr(session, name)

    def from_the_path(start: Path, argument: str, *more: Any, **options: Any) -> Any:
        path, separator, test = argument.partition("::")
        if (start / path).exists():
            start, argument = start / path, f".{separator}{test}"
        return resolve(start, argument, *more, **options)

    setattr(session, name, from_the_path)
    config.add_cleanup(lambda: setattr(session, name, resolve))


def skip_at_item(reason: str) -> BaseException:
    """Return a skip that pytest reports at the case's file, and not at a line of ours."""
    skip = pytest.skip.Exception(reason)
    if hasattr(skip, "_use_item_location"):  # Only a location depends on it, so no warning.
        skip._use_item_location = True
    return skip


def keep_retry_plugin_offline(config: pytest.Config) -> None:
    """pytest-retry's workers connect to localhost, on a port that only -n sets: --tx would crash.

    The pipeline does the retries and records them, so that connection carries nothing.
    """
    from pytest_retry import retry_plugin, server

    config.workerinput.setdefault("server_port", 0)  # type: ignore[attr-defined]
    if _may_patch("pytest-retry", retry_plugin, "ClientReporter", "--tx"):
        setattr(retry_plugin, "ClientReporter", lambda _port: server.OfflineReporter())  # noqa: B010


def send_full_paths(config: pytest.Config) -> None:
    """Remote workers find the suites at the paths they have here. xdist would insist on rsync."""
    from xdist import workermanage

    def in_full(argument: str) -> str:
        option, equals, value = "", "", argument
        if argument.startswith("--"):
            option, equals, value = argument.rpartition("=")
        exists = value and os.path.exists(value.partition("::")[0])  # noqa: PTH110
        return f"{option}{equals}{Path.cwd() / value}" if exists else argument

    def rewrite(_roots: object, arguments: list[str]) -> list[str]:
        rewritten: list[str] = []
        if config.args_source is not pytest.Config.ArgsSource.ARGS:  # No path was given.
            rewritten += map(in_full, config.args)
        for before, text in pairwise(["", *arguments]):
            rewritten.append(text if before in ("-k", "-m") else in_full(text))
        return rewritten

    if _may_patch("pytest-xdist", workermanage, "make_reltoroot", "--tx"):
        workermanage.make_reltoroot = rewrite


def ignore_lost_connection(node: Any) -> None:
    """xdist may send tests to a worker before it hears of its loss, and would end the run."""
    if _may_patch("pytest-xdist", node, "sendcommand", "going on without a lost worker"):
        node.sendcommand = _unless_disconnected(node.sendcommand)


def _unless_disconnected(send: Callable[..., None]) -> Callable[..., None]:
    def try_to_send(name: str, **arguments: object) -> None:
        with suppress(OSError):
            send(name, **arguments)

    return try_to_send


def go_on_without_lost_workers(config: pytest.Config) -> None:
    """xdist replaces a lost worker by another on its machine, and crashes if that is down."""
    from execnet import HostNotFound

    session: Any = config.pluginmanager.get_plugin("dsession")
    if not session or not _may_patch("pytest-xdist", session, "_clone_node", "losing a worker"):
        return
    replace_worker = session._clone_node

    def replace_if_possible(lost: Any) -> None:
        try:
            replace_worker(lost)
        except (HostNotFound, OSError, EOFError) as error:
            session.report_line(f"it cannot be replaced: {error!r}")
            scheduler = session.sched
            if all(node is lost or node.shutting_down for node in session._active_nodes):
                session.triggershutdown()
            elif not scheduler.collection_is_completed:  # It would wait for this one for ever.
                getattr(scheduler, "node2collection", {}).pop(lost, None)
                scheduler.numnodes -= 1
                if scheduler.collection_is_completed:
                    scheduler.schedule()

    session._clone_node = replace_if_possible
