"""Reading a JSON5 file into its model, with errors that name the line, the key and the fix.

No parser reports where a value lies, so `scan` finds that in a text that has already parsed. It
gives errors their line, and lets a list be edited with its comments and layout kept.
"""

import difflib
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import pyjson5
from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from mlassay.errors import BadFileError
from mlassay.storage.files import MIB, TEXT_LIMIT, read_text

ModelT = TypeVar("ModelT", bound=BaseModel)

_PROBLEMS_SHOWN = 10
_TOKEN = re.compile(
    r"""(?P<comment>//[^\r\n]*|/\*.*?\*/)
      | "(?:[^"\\]|\\.)*" | '(?:[^'\\]|\\.)*'
      | [{}\[\],:]
      | [^\s\ufeff{}\[\],:/"']+""",
    re.DOTALL | re.VERBOSE,
)


class Document(BaseModel):
    """A part of a file that people write. An unknown key is refused: it is usually a typo."""

    # Deferred, since a run uses few of these and building each one delays every start.
    # For the same reason it is `checks.json_schema` that reads the keys' docstrings, not pydantic.
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


def read_document(path: Path, model: type[ModelT]) -> ModelT:
    text = read_text(path)
    data = parse_json5(text, path)
    root = scan(text)
    _refuse_repeated_keys(root, text, path)
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problems = [_explain(item, root, text, model) for item in error.errors()[:_PROBLEMS_SHOWN]]
        raise BadFileError("\n".join(f"{path}:{problem}" for problem in problems)) from error


def parse_json5(text: str, path: Path) -> Any:
    try:
        return pyjson5.decode(text)
    except pyjson5.Json5Exception as error:
        message, line = str(error.message), 1
        if near := re.search(r" (?:starting )?near (\d+)", message):
            line = line_of(text, max(int(near[1]) - 1, 0))
            message = message.replace(near[0], "")
        message = re.sub(r"b'(?:JSON5)?(\w+)'", lambda m: f"a {m[1].lower()}", message)
        message = re.sub(r"U\+([0-9a-fA-F]{4,6})", lambda m: repr(chr(int(m[1], 16))), message)
        raise BadFileError(f"{path}:{line}: not valid JSON5: {message}") from error


def did_you_mean(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """Return a suggestion to append to a message, or nothing when no choice is close."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=cutoff)
    return f"; did you mean '{by_lower_case[nearest[0]]}'?" if nearest else ""


def rough_text(path: Path) -> str:
    """Return the file's ASCII letters whatever its encoding, UTF-16 included.

    Of a file too large to be read, return both ends, which can still show what it is meant to be.
    """
    try:
        with path.open("rb") as file:
            data = file.read(MIB)
            if path.stat().st_size > TEXT_LIMIT:
                file.seek(-MIB, os.SEEK_END)
            data += file.read()
    except OSError as error:
        raise BadFileError(f"{path}: {error.strerror}") from error
    return data.replace(b"\0", b"").decode("latin-1")


def words_under(path: Path, key_pattern: str) -> tuple[str, ...]:
    """Return each word in the strings and lists whose key matches the pattern, once.

    It is for a file that does not parse, or does not fit its model.
    """
    member = rf"""\b(?:{key_pattern})["']?\s*:\s*(\[[^\]]*|["'][^"']*)"""
    values = " ".join(re.findall(member, rough_text(path), re.IGNORECASE))
    return tuple(dict.fromkeys(re.findall(r"[A-Za-z0-9][\w.+-]*", values, re.ASCII)))


@dataclass
class Span:
    """One value. An object's or an array's members are its children."""

    start: int
    end: int
    key: str | None = None
    key_start: int | None = None
    comma: int | None = None
    """Where the comma after this member is, if it has one."""
    children: list["Span"] = field(default_factory=list)

    @property
    def first(self) -> int:
        """Where the member begins, its key included."""
        return self.start if self.key_start is None else self.key_start

    def child(self, step: str | int) -> "Span | None":
        if isinstance(step, int):
            return self.children[step] if step < len(self.children) else None
        return next((child for child in self.children if child.key == step), None)

    def walk(self) -> Iterator["Span"]:
        yield self
        for child in self.children:
            yield from child.walk()


def scan(text: str) -> Span:
    tokens = (token for token in _TOKEN.finditer(text) if not token["comment"])
    return _value(next(tokens), tokens)


def line_of(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1


def _value(opening: re.Match[str], tokens: Iterator[re.Match[str]]) -> Span:
    span = Span(opening.start(), opening.end())
    if opening[0] not in ("{", "["):
        return span
    while (token := next(tokens))[0] not in ("}", "]"):
        if token[0] == ",":
            span.children[-1].comma = token.start()
        elif opening[0] == "[":
            span.children.append(_value(token, tokens))
        else:
            next(tokens)  # The colon.
            member = _value(next(tokens), tokens)
            member.key = pyjson5.decode(token[0]) if token[0][0] in "\"'" else token[0]
            member.key_start = token.start()
            span.children.append(member)
    span.end = token.end()
    return span


def _refuse_repeated_keys(root: Span, text: str, path: Path) -> None:
    """A parser keeps the last of two equal keys, which would drop a whole list unseen."""
    for span in root.walk():
        seen = set()
        for child in span.children:
            if child.key is not None and child.key in seen:
                line = line_of(text, child.first)
                raise BadFileError(f"{path}:{line}: the key '{child.key}' appears twice")
            seen.add(child.key)


def _explain(problem: ErrorDetails, root: Span, text: str, model: type[BaseModel]) -> str:
    span, key, location = root, "", problem["loc"]
    for step in location:
        span = span.child(step) or span
        key += f"[{step}]" if isinstance(step, int) else f".{step}"
    key = key.removeprefix(".")
    if problem["type"] == "extra_forbidden":
        known = _keys_at(model.model_json_schema(), location[:-1])
        message = f"unknown key '{key}'{did_you_mean(str(location[-1]), known)}"
    elif problem["type"] == "missing":
        message = f"the key '{key}' is missing"
    elif location == ("file_format",):
        message = f"file_format is {problem['input']!r}; this release reads "
        message += str(problem.get("ctx", {}).get("expected"))
    else:
        reason = problem["msg"].removeprefix("Value error, ").replace("valid tuple", "list")
        message = f"{key}: {reason}" if key else reason
    return f"{line_of(text, span.first)}: {message}"


def _keys_at(schema: dict[str, Any], location: tuple[str | int, ...]) -> list[str]:
    """Return the keys that the schema allows in the object at `location`."""

    def alternatives(node: Any) -> Iterator[dict[str, Any]]:
        if not isinstance(node, dict):
            return
        if "$ref" in node:
            yield from alternatives(schema["$defs"][node["$ref"].rpartition("/")[2]])
        elif "anyOf" in node:
            for option in node["anyOf"]:
                yield from alternatives(option)
        else:
            yield node

    def keys(parent: Any, steps: tuple[str | int, ...]) -> Iterator[str]:
        for node in alternatives(parent):
            properties = node.get("properties", {})
            if not steps:
                yield from properties
                continue
            child = properties.get(steps[0]) or node.get("items")
            yield from keys(child or node.get("additionalProperties"), steps[1:])

    return list(keys(schema, location))
