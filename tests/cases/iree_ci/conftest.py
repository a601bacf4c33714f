import pytest

from iree_ci_suites import Suites


@pytest.fixture
def suites(tmp_path, server, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("BACKEND", "ROCM_CHIP", "SKU", "JOB_SUMMARY_PATH"):
        monkeypatch.delenv(name, raising=False)
    return Suites(tmp_path, server)
