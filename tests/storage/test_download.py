import hashlib
import random
import time
from functools import partial

import pytest

from mlassay.errors import BadFileError, OptionalFileError, UnfitError
from mlassay.storage import download as download_module
from mlassay.storage.cache import Cache
from mlassay.storage.download import download

BODY = random.Random(0).randbytes(1 << 20)
SHA256 = hashlib.sha256(BODY).hexdigest()


@pytest.fixture
def fetch(server, tmp_path, monkeypatch):
    monkeypatch.setattr(download_module, "STALL_SECONDS", 1.0)
    server.files["w.bin"] = BODY

    def fetch(name="w.bin", sha256=SHA256, report=lambda _: None):
        return download(server.url(name), sha256, Cache(tmp_path), report)

    return fetch


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["truncate", "stall"])
def test_a_broken_transfer_goes_on_where_it_stopped(fetch, server, fault):
    server.faults = [fault]
    progress = []
    assert fetch(report=progress.append).read_bytes() == BODY
    assert server.requests == [("w.bin", None), ("w.bin", f"bytes={len(BODY) // 2}-")]
    assert progress[-1] == "downloading w.bin: 1.0 of 1.0 MiB"


def test_a_server_that_cannot_resume_sends_it_all_again(fetch, server):
    server.faults = ["truncate", "ignore range"]
    assert fetch().read_bytes() == BODY


def test_a_transfer_that_never_ends_is_an_error_and_a_later_run_resumes_it(fetch, server):
    server.faults = ["truncate"] * 30
    with pytest.raises(BadFileError, match="stopped at byte"):
        fetch(sha256=None)
    server.faults = []
    assert fetch(sha256=None).read_bytes() == BODY
    assert server.requests[-1][1] is not None


def test_a_wrong_checksum_is_an_error_and_nothing_is_kept(fetch, server):
    server.files["w.bin"] = BODY[::-1]
    with pytest.raises(BadFileError, match="checksum"):
        fetch()
    server.files["w.bin"] = BODY
    assert fetch().read_bytes() == BODY


def test_a_file_is_fetched_once_unless_its_copy_is_damaged(fetch, server):
    assert fetch(sha256=None) == fetch(sha256=None)
    assert len(server.requests) == 1
    fetch(sha256=None).write_bytes(b"damaged")
    assert fetch(sha256=None).read_bytes() == BODY


def test_a_404_is_an_absent_file(fetch):
    with pytest.raises(OptionalFileError, match=r"gone\.bin answers 404"):
        fetch("gone.bin")


def test_a_server_that_is_down_is_no_absent_file(fetch, server):
    server.close()
    with pytest.raises(UnfitError, match="cannot reach"):
        fetch()


@pytest.mark.parametrize(
    ("status", "error"),
    [(401, OptionalFileError), (404, OptionalFileError), (429, UnfitError), (503, UnfitError)],
)
def test_only_an_absent_or_forbidden_hub_file_is_optional(
    server, tmp_path, monkeypatch, status, error
):
    import huggingface_hub

    server.status_of_absent = status
    ours = {"endpoint": server.url("")[:-1], "cache_dir": tmp_path, "token": False}
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", partial(huggingface_hub.hf_hub_download, **ours)
    )
    monkeypatch.setattr(time, "sleep", lambda _seconds: None)  # The client tries again and again.
    with pytest.raises(error, match=str(status)):
        download("hf://some/model/w.bin", None, Cache(tmp_path), print)


def test_only_web_and_hub_addresses_are_fetched(tmp_path):
    with pytest.raises(BadFileError, match="is not the http"):
        download(f"file://{tmp_path}/w.bin", None, Cache(tmp_path), print)
