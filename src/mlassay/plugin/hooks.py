"""The plugin's entry: options, and the objects that hold a run's state."""

import gc
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from mlassay.cases.case import Case
from mlassay.cases.walk import locate
from mlassay.ci.log_stream import without_commands
from mlassay.ci.runner import identify_job
from mlassay.errors import MlassayError
from mlassay.history.garbage import gc_paused
from mlassay.machine.facts import bundle_root
from mlassay.pipeline.target import Target
from mlassay.plugin import fixture, iree_workflows, patches
from mlassay.plugin.collection import Collection, tests_by_id
from mlassay.plugin.distribution import Distribution
from mlassay.plugin.items import RECORDS, CaseItem, makes_records
from mlassay.plugin.options import add_options, run_options
from mlassay.plugin.reporting import RECORD_ATTRIBUTE, Reporting, is_guest, refuse
from mlassay.plugin.run_state import STATE, RunState
from mlassay.process.signals import signals_as_interrupts
from mlassay.records import Outcome
from mlassay.storage.cache import digest_of
from mlassay.storage.files import printable

_REPORTING = pytest.StashKey[Reporting]()
_OUTCOME_ATTRIBUTE = "mlassay_outcome"
# Category, letter and word, for the outcomes that pytest has no name for.
_STATUS = {
    Outcome.ERROR: ("error", "E", "ERROR"),
    Outcome.TIMEOUT: ("failed", "T", "TIMEOUT"),
    Outcome.UNEXPECTED_PASS: ("failed", "X", "UNEXPECTED PASS"),
    Outcome.FLAKY: ("passed", "R", "FLAKY"),
}


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, Any, Any]:
    """Set the defaults that must be in place before any other plugin reads them."""
    if not (config.option.help or config.option.version or is_guest(config)):
        _default_to_bundled_suites(config)
        iree_workflows.apply(config)
        _keep_pytests_cache_out_of_suites(config)
    return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    identify_job()
    config.addinivalue_line("markers", "full: full-size models, left out unless -m names them")
    try:
        config.stash[STATE] = state = RunState(config)
        distribution = Distribution(config)
    except MlassayError as error:
        raise refuse(config, error) from error
    config.pluginmanager.register(Collection(state))
    config.pluginmanager.register(distribution)
    config.pluginmanager.register(fixture)
    signals = ExitStack()
    config.add_cleanup(signals.close)
    signals.enter_context(signals_as_interrupts())
    if not hasattr(config, "workerinput"):
        config.stash[_REPORTING] = Reporting(config, state, distribution)
        config.pluginmanager.register(config.stash[_REPORTING])


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    """Runs before xdist starts its workers, so that an unfit run gives one message."""
    if reporting := session.config.stash.get(_REPORTING, None):
        patches.make_terminal_a_log(session.config)
        try:
            reporting.begin()
            session.config.stash[STATE].check_fitness()
        except (MlassayError, OSError) as error:
            session.config.stash[STATE].workspace.close(keep=True)
            raise refuse(session.config, error) from error
        except KeyboardInterrupt:
            reporting.finish("The run was interrupted.")
            raise
    else:
        session.config.stash[STATE].check_own_machine()


@pytest.hookimpl(wrapper=True)
def pytest_collection() -> Generator[None, Any, Any]:
    """All that is made here lasts for the run, so looking for garbage in it only costs time."""
    with gc_paused():
        collected = yield
        gc.freeze()
    return collected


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


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    node.config.stash[STATE].hand_to_worker(node.workerinput)


def pytest_report_header(config: pytest.Config) -> list[str]:
    return [
        f"config: {target.config.name}, {stack.backend} {stack.compiler_version or '(local build)'}"
        f", {stack.device or 'compile only'}"
        for target in config.stash[STATE].targets
        if (stack := target.stack)
    ]


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_timeout_set_timer(item: pytest.Item) -> bool | None:
    """The pipeline keeps the deadline: it can kill a tool's whole tree, and name the stage."""
    return True if isinstance(item, CaseItem) else None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if call.when == "call" and (records := item.stash.get(RECORDS, None)):
        # Plain attributes of a report travel from an xdist worker to its controller.
        setattr(report, RECORD_ATTRIBUTE, [record.model_dump_json() for record in records])
        del item.stash[RECORDS]  # A second try starts afresh.
        if isinstance(item, CaseItem):
            setattr(report, _OUTCOME_ATTRIBUTE, records[0].outcome.value)
    elif not makes_records(item):
        setattr(report, RECORD_ATTRIBUTE, [])
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_report_teststatus(report: pytest.TestReport) -> tuple[str, str, str] | None:
    outcome = getattr(report, _OUTCOME_ATTRIBUTE, None)
    return _STATUS.get(Outcome(outcome)) if outcome else None


def _default_to_bundled_suites(config: pytest.Config) -> None:
    """Outside the checkout, no path means the bundled suites, and `suites/sdxl` one of them."""
    if config.args_source is pytest.Config.ArgsSource.INVOCATION_DIR:
        cwd = config.invocation_params.dir
        if config.option.cases_only or not cwd.is_relative_to(bundle_root() / "suites"):
            config.args[:] = [str(bundle_root() / "suites")]
    for index, argument in enumerate(config.args):
        path, colons, test = argument.partition("::")
        if not Path(path).exists() and locate(path).exists():
            config.args[index] = f"{locate(path)}{colons}{test}"


def _keep_pytests_cache_out_of_suites(config: pytest.Config) -> None:
    """pytest keeps what --lf needs in its root folder, which may be a user's suite."""
    if not config.pluginmanager.has_plugin("cacheprovider") or config.rootpath == bundle_root():
        return
    if config.getini("cache_dir") == ".pytest_cache":
        folder = run_options(config).cache_dir / "pytest" / digest_of(str(config.rootpath))[:16]
        patches.set_cache_folder(config, folder)
