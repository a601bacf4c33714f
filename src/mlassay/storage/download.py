"""Fetching a URL into the cache: once across workers, resumably, and checked."""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from mlassay.errors import BadFileError, OptionalFileError, UnfitError
from mlassay.storage.cache import Cache
from mlassay.storage.files import MIB
from mlassay.storage.hub import ABSENT, hub_download

if TYPE_CHECKING:
    import requests

STALL_SECONDS = 30.0
FRUITLESS_TRIES = 3
_CHUNK_BYTES = 64 * 1024
_HUB_URLS = (
    r"hf://(?P<repository>[^/]+/[^/@]+)(@(?P<revision>[^/]+))?/(?P<name>.+)",
    r"https://huggingface\.co/(?P<repository>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<name>[^?]+).*",
)

Report = Callable[[str], None]


def file_name_of(url: str) -> str:
    return unquote(re.split(r"[?#]", url)[0].partition("://")[2].partition("/")[2]).split("/")[-1]


def download(url: str, sha256: str | None, cache: Cache, report: Report) -> Path:
    """Return the local copy. With no checksum given, the first download's is kept and checked."""
    for pattern in _HUB_URLS:
        if hub := re.fullmatch(pattern, url):
            report(f"downloading {file_name_of(url)}")
            path = hub_download(hub["repository"], unquote(hub["name"]), hub["revision"])
            _check(url, cache.file_digest(path), sha256)
            return path
    name = file_name_of(url)
    if not re.match(r"https?://([\w.:@%-]+|\[[\da-f:]+\](:\d+)?)/", url) or name in ("", ".", ".."):
        raise BadFileError(f"{url} is not the http://, https:// or hf:// address of a file")

    def build(folder: Path) -> None:
        _Transfer(url, folder / name, report).complete()
        try:
            _check(url, cache.file_digest(folder / name), sha256)
        except BadFileError:
            (folder / name).unlink()
            raise

    return cache.entry("downloads", [url, sha256], build, resume=True).folder / name


def _check(url: str, actual: str, expected: str | None) -> None:
    if expected is not None and actual != expected:
        raise BadFileError(f"{url} has the checksum {actual}, but the case pins {expected}")


class _Transfer:
    def __init__(self, url: str, target: Path, report: Report) -> None:
        self._url, self._target, self._report = url, target, report
        # Lets the server refuse to continue a file that has changed since the last try.
        self._validator = target.with_name(f".{target.name}.validator")
        self._answered = False

    def complete(self) -> None:
        """Keep trying while each try gets further than any before."""
        import requests

        fruitless, furthest = 0, self._size()
        while True:
            try:
                self._try()
                self._validator.unlink(missing_ok=True)
                return
            except requests.RequestException as error:
                fruitless = 0 if self._size() > furthest else fruitless + 1
                furthest = max(furthest, self._size())
                if fruitless == FRUITLESS_TRIES:
                    raise self._give_up(error) from error
                time.sleep(0.2 * fruitless)

    def _give_up(self, error: "requests.RequestException") -> Exception:
        import requests

        if self._answered or isinstance(error, requests.ReadTimeout):
            return BadFileError(f"downloading {self._url} stopped at byte {self._size()}: {error}")
        return UnfitError(f"cannot reach {self._url} ({type(error).__name__})")

    def _size(self) -> int:
        return self._target.stat().st_size if self._target.exists() else 0

    def _try(self) -> None:
        import requests

        headers = {"Accept-Encoding": "identity"}
        if have := self._size():
            headers["Range"] = f"bytes={have}-"
            if self._validator.exists() and (validator := self._validator.read_text()):
                headers["If-Range"] = validator
        with requests.get(self._url, headers=headers, stream=True, timeout=STALL_SECONDS) as reply:
            self._answered = True
            if reply.status_code in ABSENT:
                raise OptionalFileError(f"{self._url} answers {reply.status_code} {reply.reason}")
            if reply.status_code == requests.codes.range_not_satisfiable:
                self._target.unlink(missing_ok=True)
            reply.raise_for_status()
            self._save(reply, have if reply.status_code == requests.codes.partial_content else 0)

    def _save(self, reply: "requests.Response", done: int) -> None:
        self._validator.write_text(
            reply.headers.get("ETag", reply.headers.get("Last-Modified", ""))
        )
        length = reply.headers.get("Content-Length", "")
        total = f" of {(done + int(length)) / MIB:,.1f}" if length.isdigit() else ""
        with self._target.open("ab" if done else "wb") as file:
            for chunk in reply.iter_content(_CHUNK_BYTES):
                done += file.write(chunk)
                self._report(f"downloading {self._target.name}: {done / MIB:,.1f}{total} MiB")
