import gc
import os
import shutil
import sys
from functools import partial

import pytest
from hypothesis import settings

from file_server import FileServer
from mlassay.cli.main import main
from support import Printed, run_mlassay

# Container images often turn bytecode off. Every worker and child would then compile the sources
# anew, and pytest would rewrite the asserts of every test and plugin anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers fill the cores, so the spare threads of numpy and torch would only spin.
    os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


NO_BROWSER = "Chromium is not installed"


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would walk through all that was imported.


def _import_large(*names):
    gc.disable()  # These imports make millions of objects, and no garbage.
    try:
        modules = [pytest.importorskip(name, reason="needs the export extra") for name in names]
    finally:
        gc.freeze()
        gc.enable()
    return modules[0]


@pytest.fixture(scope="session")
def torch():
    """No test file imports torch at its top, where every worker and every run would pay for it."""
    return _import_large("torch", "mlassay.adding.torch_reading")


@pytest.fixture(scope="session")
def transformers(torch):
    return _import_large("transformers", "transformers.modeling_utils")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter):
    yield  # To come after the list of skips, just above the closing line.
    skipped = terminalreporter.stats.get("skipped", [])
    count = sum(NO_BROWSER in report.longreprtext for report in skipped)
    if count:
        terminalreporter.write_line(
            f"{NO_BROWSER}, so browser tests were skipped ({count}). "
            "To install it: sudo apt-get install chromium",
            yellow=True,
        )


@pytest.fixture(scope="session")
def chromium():
    """Return the browser's path, or skip the test."""
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path and os.environ.get("MLASSAY_REQUIRE_BROWSER") == "1":
        pytest.fail(f"MLASSAY_REQUIRE_BROWSER is set, but {NO_BROWSER}")
    if not path:
        pytest.skip(NO_BROWSER)
    return path


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """One cache for all tests and workers, so that each module is compiled once."""
    base = tmp_path_factory.getbasetemp()
    cache = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLASSAY_CACHE", str(cache))
        # A lease folder for each worker, or one test's benchmark would hold up the other's tests.
        patch.setenv("MLASSAY_LEASE_DIR", str(base / "leases"))
        patch.delenv("MLASSAY_REMOTE_CACHE", raising=False)
        # Our own pytest children are not xdist workers, and must not write the job's summary.
        for name in list(os.environ):
            if name.startswith(("PYTEST_XDIST", "IREE_TEST_", "GITHUB_")):
                patch.delenv(name)
        yield cache


@pytest.fixture
def mlassay(tmp_path):
    """Run the `mlassay` command in the test's folder."""
    return partial(run_mlassay, tmp_path)


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    """Run `mlassay` in this process, in the test's folder. It cannot do `mlassay run`.

    Unlike a fork, it sees what the test patches, and reuses torch and the back ends' servers.
    """
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capfd.readouterr()
        try:
            code = main(list(map(str, arguments)))
        except SystemExit as stop:
            code = stop.code
        return Printed(code, *capfd.readouterr())

    return run


@pytest.fixture
def server():
    server = FileServer()
    yield server
    server.close()
