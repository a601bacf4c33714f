"""Downloading a file once for all workers, resumably, and checking its checksum.

Files from the Hugging Face hub go through its client, which locks, resumes and has its own cache.

A file without a checksum is checked for changes in each run: by its ETag or Last-Modified, or else
by reading it again.
"""

import hashlib
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from mlassay.errors import BadFileError, OptionalFileError, UnfitError
from mlassay.storage.cache import Cache
from mlassay.storage.files import MIB
from mlassay.storage.redaction import has_credentials

if TYPE_CHECKING:
    import requests

STALL_SECONDS = 30.0
FRUITLESS_TRIES = 3
_CHUNK_BYTES = 64 * 1024
_KIND = r"(?:(?P<kind>model|dataset|space|kernel)s/)?(?P<repository>[^/]+/[^/@]+)"
_REVISION = r"(?P<revision>refs/pr/\d+|refs/convert/[\w.-]+|[^/]+)"  # Other slashes are %2F.
_HUB_URLS = (
    rf"hf://(?!buckets/){_KIND}(@{_REVISION})?/(?P<name>.+)",
    rf"https://(?:huggingface|hf)\.co/{_KIND}/(?:resolve|blob|raw)/{_REVISION}/(?P<name>[^?#]+).*",
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_WHOLE_BYTES = {"Accept-Encoding": "identity"}

Report = Callable[[str], None]
"""Shows one line of progress to the user."""
_ABSENT = (401, 403, 404, 410)
"""The HTTP statuses of a file that is absent or forbidden. Any other is a fault of the server."""


def file_name_of(url: str) -> str:
    address = re.split(r"[?#]", url)[0].partition("://")[2]
    _host, _, path = address.partition("/")
    return unquote(path).split("/")[-1]


def download(url: str, sha256: str | None, cache: Cache, report: Report) -> Path:
    """Return the local copy. With no checksum, each run asks the server whether it has changed."""
    for pattern in _HUB_URLS:
        if hub := re.fullmatch(pattern, url):
            report(f"downloading {file_name_of(url)}")
            path = _from_hub(hub, cache, is_pinned=sha256 is not None)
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

    entry = cache.entry("downloads", [url, sha256], build, resume=True)
    if sha256 is None:
        validator = _validator_file(entry.folder / name)
        have = validator.read_text() if validator.exists() else ""
        have = have or entry.digests[name]
        if url not in cache.revalidated:
            cache.revalidated[url] = _version_on_server(url) if entry.reused else have
        if (version := cache.revalidated[url]) != have:
            # An entry of its own, since another job may be reading the old one.
            entry = cache.entry("downloads", [url, None, version], build, resume=True)
    return entry.folder / name


def _version_on_server(url: str) -> str:
    """Return the file's validator, or its checksum if the server gives none."""
    import requests
    from requests.adapters import HTTPAdapter, Retry

    retry = Retry(FRUITLESS_TRIES - 1, backoff_factor=0.2, status_forcelist=(500, 502, 503, 504))
    try:
        with requests.Session() as session:
            session.mount(url.partition("//")[0], HTTPAdapter(max_retries=retry))
            # Not HEAD, for which a signed address is not valid. The body is left unread.
            reply = session.get(url, headers=_WHOLE_BYTES, stream=True, timeout=STALL_SECONDS)
            with reply:
                _raise_if_absent(url, reply)
                reply.raise_for_status()
                if validator := _validator_of(reply):
                    return validator
                digest = hashlib.sha256()
                for chunk in reply.iter_content(_CHUNK_BYTES):
                    digest.update(chunk)
                return digest.hexdigest()
    except requests.RequestException as error:
        raise UnfitError(
            f"cannot reach {url} to see whether it has changed ({type(error).__name__}); "
            "to work offline, pin its sha256 or put the file in the case's folder"
        ) from error


def _validator_of(reply: "requests.Response") -> str:
    return reply.headers.get("ETag", reply.headers.get("Last-Modified", ""))


def _validator_file(target: Path) -> Path:
    return target.with_name(f".{target.name}.validator")


def _raise_if_absent(url: str, reply: "requests.Response") -> None:
    """Credentials that have expired must not turn tests into skips."""
    if reply.status_code not in _ABSENT:
        return
    message = f"{url} answers {reply.status_code} {reply.reason}"
    sent_credentials = has_credentials(url) or "Authorization" in reply.request.headers
    if sent_credentials and reply.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        raise UnfitError(f"{message}: its credentials were refused")
    raise OptionalFileError(message)


def _check(url: str, actual: str, expected: str | None) -> None:
    if expected is not None and actual != expected:
        raise BadFileError(f"{url} has the checksum {actual}, but the case pins {expected}")


class _Transfer:
    """One HTTP download. Each try continues from the bytes that the target file already has."""

    def __init__(self, url: str, target: Path, report: Report) -> None:
        self._url, self._target, self._report = url, target, report
        # Lets the server refuse to continue a file that has changed since the last try.
        self._validator = _validator_file(target)
        self._answered = False

    def complete(self) -> None:
        """Keep trying while each try gets further than any before."""
        import requests

        fruitless, furthest = 0, self._size()
        while True:
            try:
                self._try()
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

        headers = dict(_WHOLE_BYTES)
        if have := self._size():
            headers["Range"] = f"bytes={have}-"
            if self._validator.exists() and (validator := self._validator.read_text()):
                headers["If-Range"] = validator
        with requests.get(self._url, headers=headers, stream=True, timeout=STALL_SECONDS) as reply:
            self._answered = True
            _raise_if_absent(self._url, reply)
            if reply.status_code == requests.codes.range_not_satisfiable:
                self._target.unlink(missing_ok=True)
            reply.raise_for_status()
            self._save(reply, have if reply.status_code == requests.codes.partial_content else 0)

    def _save(self, reply: "requests.Response", done: int) -> None:
        self._validator.write_text(_validator_of(reply))
        length = reply.headers.get("Content-Length", "")
        total = f" of {(done + int(length)) / MIB:,.1f}" if length.isdigit() else ""
        with self._target.open("ab" if done else "wb") as file:
            for chunk in reply.iter_content(_CHUNK_BYTES):
                done += file.write(chunk)
                self._report(f"downloading {self._target.name}: {done / MIB:,.1f}{total} MiB")


def _from_hub(address: re.Match[str], cache: Cache, *, is_pinned: bool) -> Path:
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

    url, repository, kind = address[0], address["repository"], address["kind"]
    name, revision = unquote(address["name"]), unquote(address["revision"] or "main")
    cannot_change = is_pinned or _COMMIT.fullmatch(revision)
    if not (cannot_change or constants.HF_HUB_OFFLINE or url in cache.revalidated):
        # Left to itself, the client takes its old copy whenever the hub fails or refuses.
        with _hub_errors(f"{name} from {repository}"):
            place = hf_hub_url(repository, name, repo_type=kind, revision=revision)
            cache.revalidated[url] = get_hf_file_metadata(place, timeout=STALL_SECONDS).etag or ""
    return hub_download(repository, name, revision, kind)


def hub_download(repository: str, name: str, revision: str | None, kind: str | None = None) -> Path:
    from huggingface_hub import hf_hub_download

    with _hub_errors(f"{name} from {repository}"):
        return Path(hf_hub_download(repository, name, repo_type=kind, revision=revision))


def hub_listing(repository: str, revision: str | None) -> tuple[list[str], str]:
    """Return the repository's file names and the commit that they belong to."""
    from huggingface_hub import model_info

    with _hub_errors(repository):
        info = model_info(repository, revision=revision)
    return [file.rfilename for file in info.siblings or []], str(info.sha)


@contextmanager
def _hub_errors(what: str) -> Iterator[None]:
    """Only a file that is absent or forbidden is optional: an outage must not become a skip."""
    from huggingface_hub import constants, get_token

    try:
        yield
    except Exception as error:  # The client's releases differ in their HTTP library.
        # With no local copy either, the client raises that, and the server's answer is the cause.
        cause = error.__cause__ or error
        statuses = [_http_status(error), _http_status(cause)]
        reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
        message = f"cannot get {what} on the Hugging Face hub: {reason}"
        # Without a token, 401 is the answer for a gated or missing file. With a good one it is not.
        sends_token = get_token() and not constants.HF_HUB_DISABLE_IMPLICIT_TOKEN
        if HTTPStatus.UNAUTHORIZED in statuses and sends_token:
            raise UnfitError(f"{message}; the hub refuses the token: renew HF_TOKEN") from error
        if constants.HF_HUB_OFFLINE or any(status in _ABSENT for status in statuses):
            raise OptionalFileError(message) from error
        if HTTPStatus.TOO_MANY_REQUESTS in statuses:
            message += "; a token in HF_TOKEN raises the rate limit"
        raise UnfitError(message) from error


def _http_status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
