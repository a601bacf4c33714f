"""The plugin's hooks, in the order in which pytest calls them.

PYTEST_DONT_REWRITE: it has no assertions, and may be imported before pytest asks for it.
"""

import gc
import os
import traceback
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from mlassay.cases.case import Case
from mlassay.ci.earlier_outputs import set_aside_earlier_outputs
from mlassay.ci.log_stream import without_commands
from mlassay.ci.runner import identify_job
from mlassay.config.lists import ListName
from mlassay.errors import MlassayError
from mlassay.pipeline.outcomes import list_for
from mlassay.pipeline.target import Target
from mlassay.plugin import fixture, onnx_models, patches
from mlassay.plugin.collection import CaseItem, Collection, subject_of, tests_by_id
from mlassay.plugin.distribution import Distribution, LostWorkers
from mlassay.plugin.options import add_options, set_defaults
from mlassay.plugin.reporting import RECORD_ATTRIBUTE, Reporting, refuse
from mlassay.plugin.run_state import STATE, RunState
from mlassay.plugin.verdicts import RECORDS, reconcile
from mlassay.process.signals import signals_as_interrupts
from mlassay.records import Outcome, Record
from mlassay.storage.files import printable

_STARTED = pytest.StashKey[bool]()
_REPORTING = pytest.StashKey[Reporting]()
_OUTCOME_ATTRIBUTE = "mlassay_outcome"
# Category, letter and word, for the outcomes that pytest has no name for.
_STATUS = {
    Outcome.ERROR: ("error", "E", "ERROR"),
    Outcome.TIMEOUT: ("failed", "T", "TIMEOUT"),
    Outcome.UNEXPECTED_PASS: ("failed", "X", "UNEXPECTED PASS"),
    Outcome.FLAKY: ("passed", "R", "FLAKY"),
}
_TOOL_OF_LIST: dict[ListName | None, str] = {
    ListName.COMPILE_FAILURES: "iree-compile",
    ListName.RUN_FAILURES: "iree-run-module",
}
# Cases have no use for the plugins that our libraries bring along.
_UNUSED_PLUGINS = ("anyio", "huggingface_hub", "hypothesispytest", "unraisableexception")


def run_pytest(arguments: Sequence[str]) -> int:
    """`mlassay run`: pytest with this plugin on, and the folder's own pytest set-up off."""
    ours = ["-p", __name__, "--noconftest", "-c", os.devnull, "--rootdir", str(Path.cwd())]
    # A suite's folder may hold its old harness and other scripts, which are not ours to import.
    ours += ["--cases-only", "--assert=plain", *(f"-pno:{name}" for name in _UNUSED_PLUGINS)]
    return int(pytest.main([*ours, *arguments]))


def print_pytest_help() -> int:
    bare = ["--noconftest", "-c", os.devnull, "--assert=plain", "-pno:mlassay_checkout"]
    return int(pytest.main(["--help", *bare]))


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    add_options(parser)
    # A clean-up is all that still runs once pytest has refused the command line.
    config = pluginmanager.get_plugin("pytestconfig")
    assert isinstance(config, pytest.Config)
    config.add_cleanup(lambda: _after_bad_command_line(config))


def _after_bad_command_line(config: pytest.Config) -> None:
    if _STARTED not in config.stash:
        set_aside_earlier_outputs(["run", *config.invocation_params.args])


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, Any, Any]:
    """Set the defaults that must be in place before any other plugin reads them."""
    set_defaults(config)
    return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    config.stash[_STARTED] = True
    identify_job()
    config.addinivalue_line("markers", "full: full-size models, left out unless -m names them")
    try:
        config.stash[STATE] = state = RunState(config)
        distribution = Distribution(config)
    except MlassayError as error:
        raise refuse(config, error) from error
    patches.allow_brackets_in_paths(config)
    config.pluginmanager.register(Collection(state))
    config.pluginmanager.register(distribution)
    config.pluginmanager.register(fixture)
    config.pluginmanager.register(onnx_models)
    signals = ExitStack()
    config.add_cleanup(signals.close)
    signals.enter_context(signals_as_interrupts())
    if not hasattr(config, "workerinput"):
        config.stash[_REPORTING] = Reporting(config, state, distribution)
        config.pluginmanager.register(config.stash[_REPORTING])
        if getattr(config.option, "tx", None):
            config.pluginmanager.register(LostWorkers(config))


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    """Runs before xdist starts its workers, so that an unfit run gives one message."""
    config = session.config
    state, reporting = config.stash[STATE], config.stash.get(_REPORTING, None)
    if reporting is None:  # An xdist worker.
        state.check_own_machine()
        return
    patches.make_terminal_a_log(config)
    try:
        reporting.begin()
        state.check_fitness()
    except (MlassayError, OSError) as error:
        state.workspace.close(keep=True)
        raise refuse(config, error) from error
    except Exception as error:
        why = f"mlassay or a plug-in failed before the tests: {error!r}\n{traceback.format_exc()}"
        raise refuse(config, MlassayError(why)) from error
    except KeyboardInterrupt:
        reporting.finish("The run was interrupted.")
        raise


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    node.config.stash[STATE].hand_to_worker(node.workerinput)


def pytest_report_header(config: pytest.Config) -> list[str]:
    lines = []
    for target in config.stash[STATE].targets:
        if stack := target.stack:
            compiler = f"{stack.backend} {stack.compiler_version or '(local build)'}"
            device = stack.device or "compile only"
            lines.append(f"config: {target.config.name}, {compiler}, {device}")
    return lines


@pytest.hookimpl(wrapper=True)
def pytest_collection(session: pytest.Session) -> Generator[None, Any, Any]:
    """All that is made up to here lasts for the run, so looking for garbage only costs time."""
    resume = gc.isenabled() or session.config.option.cases_only  # `mlassay run` paused it earlier.
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        if resume:
            gc.enable()


def pytest_collection_finish(session: pytest.Session) -> None:
    items = (item for item in session.items if isinstance(item, CaseItem))
    _check_selected(session.config, [(item.case, item.target) for item in items])


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_node_collection_finished(node: Any, ids: Sequence[str]) -> None:
    tests = tests_by_id(node.config.stash[STATE], node.config)
    _check_selected(node.config, [tests[test_id] for test_id in ids if test_id in tests])


def _check_selected(config: pytest.Config, tests: list[tuple[Case, Target]]) -> None:
    state = config.stash[STATE]
    try:
        state.check_selected(tests)
    except (MlassayError, OSError) as error:
        state.refusal = printable(error)
        raise pytest.UsageError(without_commands(state.refusal)) from error


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_timeout_set_timer(item: pytest.Item) -> bool | None:
    """The pipeline keeps the deadline: it can kill a tool's whole tree, and name the stage."""
    return True if isinstance(item, CaseItem) else None


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Wraps the other plugins' hooks, so that it sees what they made of marks and retries."""
    report = yield
    records: list[Record] = []
    if subject := subject_of(item):
        case, target = subject
        error = call.excinfo.value if call.excinfo else None
        records = reconcile(item, report, error, lambda: target.blank_record(case))
    # Plain attributes of a report travel from an xdist worker to its controller.
    setattr(report, RECORD_ATTRIBUTE, [record.model_dump_json() for record in records])
    if call.when == "call" and isinstance(item, CaseItem):
        for record in item.stash[RECORDS]:
            if report.failed != record.outcome.green:
                setattr(report, _OUTCOME_ATTRIBUTE, record.outcome.value)
            if item.config.getoption("report_log", None):
                _name_the_failed_tool(report, record)
    return report


def _name_the_failed_tool(report: pytest.TestReport, record: Record) -> None:
    """IREE's update_config_xfails.py rebuilds both lists from these phrases in a --report-log."""
    if record.failure and record.stack and record.stack.backend == "iree":
        tool = _TOOL_OF_LIST.get(list_for(record.failure))
        if tool and not record.failure.needs_kind:
            report.longrepr = f"{report.longreprtext}\n\nError invoking {tool}"


@pytest.hookimpl(tryfirst=True)
def pytest_report_teststatus(report: pytest.TestReport) -> tuple[str, str, str] | None:
    outcome = getattr(report, _OUTCOME_ATTRIBUTE, None)
    return _STATUS.get(Outcome(outcome)) if outcome else None
