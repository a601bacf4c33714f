"""Adding and removing list entries in a JSON5 text, leaving every other character as it is."""

import json
import re
from typing import Any

import pyjson5

from mlassay.documents.spans import Span, scan

_BLANK = " \t"


def remove_entries(text: str, list_name: str, indices: set[int]) -> str:
    """Remove entries by position. A comment stays, even one on the entry's line."""
    array = scan(text).child(list_name)
    assert array is not None
    kept = [entry for index, entry in enumerate(array.children) if index not in indices]
    cuts = []
    for index in indices:
        entry = array.children[index]
        cuts.append((entry.start, entry.end))
        if entry.comma is not None:
            cuts.append((entry.comma, entry.comma + 1))
    if kept and array.children[-1].comma is None and (comma := kept[-1].comma) is not None:
        cuts.append((comma, comma + 1))  # Plain JSON allows none after the last entry.
    for start, end in sorted(cuts, reverse=True):
        text = _cut(text, start, end)
    if not kept:
        array = scan(text).child(list_name)
        assert array is not None
        if text[array.start + 1 : array.end - 1].isspace():
            text = f"{text[: array.start]}[]{text[array.end :]}"
    return text


def add_entries(text: str, list_name: str, entries: list[Any]) -> str:
    """Add entries: in their place if the list is sorted, otherwise at its end."""
    if (root := scan(text)).child(list_name) is None:
        text = _insert(text, root, len(root.children), [f'"{list_name}": []'], _indent_step(text))
    array = scan(text).child(list_name)
    assert array is not None
    names = [_name(pyjson5.decode(text[child.start : child.end])) for child in array.children]
    is_sorted = names == sorted(names)
    by_position: dict[int, list[str]] = {}
    for entry in sorted(entries, key=_name):
        position = sum(name <= _name(entry) for name in names) if is_sorted else len(names)
        by_position.setdefault(position, []).append(json.dumps(entry, ensure_ascii=False))
    step = _indent_step(text)
    for position in sorted(by_position, reverse=True):  # From the end, so that spans stay true.
        text = _insert(text, array, position, by_position[position], step)
    return text


def _name(entry: Any) -> str:
    return str(entry["case"] if isinstance(entry, dict) else entry)


def _cut(text: str, start: int, end: int) -> str:
    before, after = text[:start], text[end:]
    if before.rstrip(_BLANK).endswith("\n") and (rest := re.match(r"[ \t]*\r?\n", after)):
        return before.rstrip(_BLANK) + after[rest.end() :]
    if text[start:end] == "," and not before.endswith(("\n", *_BLANK)) and after[:1] in "/ ":
        return before + after if after.lstrip(_BLANK)[:1] == "/" else before + after.lstrip(_BLANK)
    return before + after.lstrip(_BLANK)


def _insert(text: str, parent: Span, position: int, members: list[str], step: str) -> str:
    newline = "\r\n" if "\r\n" in text else "\n"
    siblings = parent.children
    if not siblings:
        outer, inside = _indent_at(text, parent.start), text[parent.start + 1 : parent.end - 1]
        lines = ",".join(f"{newline}{outer}{step}{member}" for member in members)
        body = f"{inside.rstrip()}{lines}{newline}{outer}"
        return f"{text[: parent.start + 1]}{body}{text[parent.end - 1 :]}"

    model = siblings[min(position, len(siblings) - 1)]
    own_line = text[: model.first].rstrip(_BLANK).endswith("\n")
    gap = f"{newline}{_indent_at(text, model.first)}" if own_line else " "
    previous = siblings[position - 1] if position else None
    at = parent.start + 1 if previous is None else previous.end
    if previous is not None and previous.comma is not None:
        at = previous.comma + 1
    # A comment at the end of the previous line stays there; one above the next entry stays too.
    trailing = re.compile(r"[ \t]*(//[^\r\n]*|/\*.*?\*/)?[ \t]*(?=\r?\n)").match(text, at)
    end = trailing.end() if trailing and own_line else at
    added = ",".join(f"{gap}{member}" for member in members)
    if previous is not None and previous.comma is None:
        return f"{text[:at]},{text[at:end]}{added}{text[end:]}"
    if previous is None and not own_line and text[at] not in _BLANK:
        return f"{text[:end]}{added.lstrip()}, {text[end:]}"
    return f"{text[:end]}{added},{text[end:]}"


def _indent_at(text: str, offset: int) -> str:
    line = text[text.rfind("\n", 0, offset) + 1 : offset]
    return line[: len(line) - len(line.lstrip(_BLANK))]


def _indent_step(text: str) -> str:
    members = scan(text).children
    return (_indent_at(text, members[0].first) if members else "") or "  "
