"""GitHub's REST API, for the repository and with the token that the environment names."""

import os
from collections.abc import Iterator
from itertools import count
from typing import Any

import requests
from requests.adapters import HTTPAdapter, Retry

from mlassay.errors import UnfitError

_VARIABLES = ("GITHUB_API_URL", "GITHUB_REPOSITORY", "GITHUB_TOKEN")
_PAGE_SIZE = 100
_TIMEOUT_SECONDS = 60
# Never POST: one that failed may still have made its comment, and a second would double it.
_RETRY = Retry(
    total=3,
    backoff_factor=0.5,
    status_forcelist=(429, 500, 502, 503, 504),
    allowed_methods=("GET", "PATCH"),
    raise_on_status=False,
)


class Repository:
    def __init__(self) -> None:
        if absent := [name for name in _VARIABLES if not os.environ.get(name)]:
            raise UnfitError(f"set {', '.join(absent)} to reach GitHub")
        api, name, token = (os.environ[name] for name in _VARIABLES)
        self._url = f"{api.rstrip('/')}/repos/{name}"
        self._session = requests.Session()
        self._session.mount(self._url, HTTPAdapter(max_retries=_RETRY))
        self._session.headers["Accept"] = "application/vnd.github+json"
        self._authorization = f"Bearer {token.strip()}"

    def each(self, path: str) -> Iterator[dict[str, Any]]:
        """Yield a list's items, through all of its pages. Issues and pulls are the open ones."""
        for page in count(1):
            items = self._call("GET", path, params={"per_page": _PAGE_SIZE, "page": page})
            yield from items
            if len(items) < _PAGE_SIZE:
                return

    def create(self, path: str, **fields: str) -> Any:
        return self._call("POST", path, json=fields)

    def update(self, path: str, **fields: str) -> Any:
        return self._call("PATCH", path, json=fields)

    def _call(self, method: str, path: str, **content: Any) -> Any:
        url = f"{self._url}/{path}"
        try:
            reply = self._session.request(
                method, url, auth=self._sign, timeout=_TIMEOUT_SECONDS, **content
            )
            if reply.ok:
                return reply.json()
        except requests.RequestException as error:
            raise UnfitError(f"{method} {url} failed: {error}") from error
        hint = "; check the token's permissions" if reply.status_code in (401, 403, 404) else ""
        raise UnfitError(f"{method} {url} gave {reply.status_code}: {reply.text[:300]}{hint}")

    def _sign(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        """As a plain header, the token would lose to an entry in the runner's .netrc."""
        request.headers["Authorization"] = self._authorization
        return request
