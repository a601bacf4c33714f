"""Keeping credentials out of all that mlassay prints, stores or posts.

`redact` is the one filter. The log streams, summaries, posts and reproducers pass their text
through it, and a stored model declares each field that can quote a user or a tool as `Redacted`.
A variable's value becomes `${NAME}`, so that a command still works where the variable is set.
"""

import re
import shlex
from collections.abc import Mapping
from urllib.parse import unquote

_MASK = "***"
_SECRET_NAME = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|APIKEY|CONNECTION_STRING)(_|$)"
    r"|(^|_)(KEY|PAT|AUTH|AUTHORIZATION|SAS|COOKIE)$",
    re.IGNORECASE,
)
_SWITCHES = ("", "0", "1", "true", "false")
_SHORTEST_SOUGHT = 8
"""A shorter value would be found in innocent text, so it is hidden only after its name."""

_USER = re.compile(r"(?<=://)[^\s/\"]+(?=@)")
# Only of web addresses: a device's URI has a query too. urllib3's errors leave out the host.
_QUERY = re.compile(r"((?:https?://|url: /)[^\s?\"']*\?)(?!download=true\b(?!&))[^\s\"'<>)]+")
_ASSIGNMENT = re.compile(r"""\b([A-Z][A-Z0-9_]+)(=|"\s*:\s*")('[^'\n]*'|[^\s"'\\]+)""")
_ISSUED_TOKEN = re.compile(r"\b(?:(?:hf|gh[pousr])_[A-Za-z0-9]{30,}|github_pat_\w{30,})")

_placeholders: dict[str, str] = {}
"""By each secret that this process has met."""


def redact(text: str) -> str:
    # The longest first, since one secret may hold another.
    for secret in sorted(_placeholders, key=len, reverse=True):
        text = text.replace(secret, _placeholders[secret])
    text = _USER.sub(_MASK, text)
    text = _QUERY.sub(rf"\1{_MASK}", text)
    text = _ASSIGNMENT.sub(_redact_assignment, text)
    return _ISSUED_TOKEN.sub(_MASK, text)


def has_credentials(text: str) -> bool:
    return redact(text) != text


def redact_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """Replace each value that is a secret, or holds one, by its placeholder."""
    return {
        name: placeholder(name) if _is_secret(name, value) or has_credentials(value) else value
        for name, value in environment.items()
    }


def without_secrets(environment: Mapping[str, str]) -> dict[str, str]:
    """Leave out the secrets and their placeholders, which a tool then inherits if they are set."""
    shown = redact_environment(environment)
    return {name: value for name, value in shown.items() if value != placeholder(name)}


def placeholder(name: str) -> str:
    return f"${{{name}}}"


def hide_variables(environment: Mapping[str, str]) -> None:
    """Have `redact` find these variables' secrets also on their own, as a tool may print them."""
    for name, value in environment.items():
        if _is_secret(name, value) and len(value.strip()) >= _SHORTEST_SOUGHT:
            for spelling in (value.strip(), shlex.quote(value)):
                _placeholders[spelling] = placeholder(name)


def hide_address(url: str) -> None:
    """Have `redact` find an address's password and query also on their own."""
    found = re.findall(r"://[^/:]*:(.+)@", url) + re.findall(r"\?(.+)", url)
    for secret in found:
        if len(secret) >= _SHORTEST_SOUGHT:
            _placeholders[secret] = _placeholders[unquote(secret)] = _MASK


def _is_secret(name: str, value: str) -> bool:
    names_a_place = name.endswith(("_PATH", "_FILE", "_DIR"))
    return bool(_SECRET_NAME.search(name)) and not names_a_place and value.lower() not in _SWITCHES


def _redact_assignment(found: re.Match[str]) -> str:
    name, sign, value = found.groups()
    is_hidden = value.startswith(placeholder(name))
    if is_hidden or not _is_secret(name, value):
        return found[0]
    return f"{name}{sign}{placeholder(name)}"
