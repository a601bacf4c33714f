import hashlib
import random
import time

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
    assert fetch() == fetch()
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


@pytest.mark.parametrize("gives_etags", [True, False])
def test_each_run_asks_once_whether_a_file_without_a_checksum_has_changed(
    fetch, server, tmp_path, gives_etags
):
    server.gives_etags = gives_etags
    old = fetch(sha256=None)
    assert fetch(sha256=None) == old
    server.files["w.bin"] = b"new"
    server.requests.clear()
    cache = Cache(tmp_path)
    for _ in range(3):
        assert download(server.url("w.bin"), None, cache, print).read_bytes() == b"new"
    assert (len(server.requests), old.read_bytes()) == (2, BODY)
    server.close()
    with pytest.raises(UnfitError, match="whether it has changed"):
        fetch(sha256=None)


def test_a_refused_signature_is_no_absent_file(fetch, server):
    server.status_of_absent = 403
    with pytest.raises(OptionalFileError):
        fetch("private.bin")
    with pytest.raises(UnfitError, match="credentials were refused"):
        fetch("private.bin?sig=expired")


@pytest.fixture
def from_hub(server, tmp_path, monkeypatch):
    """Download with the hub's own client, which is pointed at the loopback server."""
    import huggingface_hub
    from huggingface_hub import constants

    endpoint = server.url("")[:-1]
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no token"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setattr(time, "sleep", lambda _seconds: None)  # The client tries again and again.
    assert huggingface_hub.hf_hub_url("a/b", "c").startswith(endpoint)
    return lambda url, sha256=None: download(url, sha256, Cache(tmp_path), print)


@pytest.mark.parametrize(
    ("url", "path"),
    [
        ("hf://a/b/c/w.bin", "a/b/resolve/main/c/w.bin"),
        ("hf://datasets/a/b/w.bin", "datasets/a/b/resolve/main/w.bin"),
        ("hf://a/b@refs/pr/3/w.bin", "a/b/resolve/refs%2Fpr%2F3/w.bin"),
        ("hf://models/a/b@v%2F1/w.bin", "a/b/resolve/v%2F1/w.bin"),
        ("https://huggingface.co/a/b/blob/main/w.bin", "a/b/resolve/main/w.bin"),
        ("https://hf.co/spaces/a/b/resolve/v1/w.bin?download=true", "spaces/a/b/resolve/v1/w.bin"),
    ],
)
def test_a_hub_address_gets_the_file_that_it_names(from_hub, server, monkeypatch, url, path):
    monkeypatch.delattr(download_module, "_Transfer")  # Only the hub's client may be asked.
    server.files[path] = b"weights"
    assert from_hub(url).read_bytes() == b"weights"


@pytest.mark.parametrize("sha256", [None, SHA256])
@pytest.mark.parametrize(
    ("status", "error"),
    [(401, OptionalFileError), (404, OptionalFileError), (429, UnfitError), (503, UnfitError)],
)
def test_only_an_absent_or_forbidden_hub_file_is_optional(from_hub, server, status, error, sha256):
    server.status_of_absent = status
    with pytest.raises(error, match=str(status)):
        from_hub("hf://some/model/w.bin", sha256)


def test_a_revoked_token_is_an_error_even_with_an_old_copy(from_hub, server, monkeypatch):
    server.files["a/b/resolve/main/w.bin"] = b"weights"
    from_hub("hf://a/b/w.bin")
    server.files, server.status_of_absent = {}, 401
    monkeypatch.setenv("HF_TOKEN", "hf_revoked")
    with pytest.raises(UnfitError, match="refuses the token"):
        from_hub("hf://a/b/w.bin")


def test_only_web_and_hub_addresses_are_fetched(tmp_path):
    with pytest.raises(BadFileError, match="is not the http"):
        download(f"file://{tmp_path}/w.bin", None, Cache(tmp_path), print)
