import gc
import os
import sys
from functools import partial

import pytest
from hypothesis import settings

from file_server import FileServer
from support import run_mlassay

# Container images often turn bytecode off. Every worker and child would then compile the sources
# anew, and pytest would rewrite the asserts of every test and plugin anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers fill the cores, so the spare threads of numpy and torch would only spin.
    os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would walk through all of torch.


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
def server():
    server = FileServer()
    yield server
    server.close()
