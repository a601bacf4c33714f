"""Adding and removing list entries in a JSON5 text, leaving every other character as it is."""

import json
import re
from bisect import bisect_right
from typing import Any

import pyjson5

from mlassay.config.reading import Span, scan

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
    text = _cut_all(text, cuts)
    if not kept:
        array = scan(text).child(list_name)
        assert array is not None
        if text[array.start + 1 : array.end - 1].isspace():
            text = f"{text[: array.start]}[]{text[array.end :]}"
    return text


def add_entries(text: str, list_name: str, entries: list[Any]) -> str:
    """Add entries: in their place if the list is sorted, otherwise at its end."""
    if (root := scan(text)).child(list_name) is None:
        text = _insert(text, root, {len(root.children): [f'"{list_name}": []']})
    array = scan(text).child(list_name)
    assert array is not None
    names = [_name(pyjson5.decode(text[child.start : child.end])) for child in array.children]
    is_sorted = names == sorted(names)
    by_position: dict[int, list[str]] = {}
    for entry in sorted(entries, key=_name):
        position = bisect_right(names, _name(entry)) if is_sorted else len(names)
        by_position.setdefault(position, []).append(json.dumps(entry, ensure_ascii=False))
    return _insert(text, array, by_position)


def _name(entry: Any) -> str:
    return str(entry["case"] if isinstance(entry, dict) else entry)


def _cut_all(text: str, cuts: list[tuple[int, int]]) -> str:
    """Work from the end, and copy only the text around each cut, so that the time is linear."""
    settled: list[str] = []
    untouched, ahead = len(text), ""
    for start, end in sorted(cuts, reverse=True):
        first = _start_of_blanks(text, start) - 1
        after = _cut(text[first:untouched] + ahead, start - first, end - first)[1:]
        # The next cut sees no further than some blanks and a line's end.
        reach = len(after) - len(after.lstrip(_BLANK)) + len("\r\n")
        settled.append(after[reach:])
        untouched, ahead = first + 1, after[:reach]
    return "".join([text[:untouched], ahead, *reversed(settled)])


def _cut(text: str, start: int, end: int) -> str:
    before, after = text[:start], text[end:]
    if before.rstrip(_BLANK).endswith("\n") and (rest := re.match(r"[ \t]*\r?\n", after)):
        return before.rstrip(_BLANK) + after[rest.end() :]
    if text[start:end] == "," and not before.endswith(("\n", *_BLANK)) and after[:1] in "/ ":
        return before + after if after.lstrip(_BLANK)[:1] == "/" else before + after.lstrip(_BLANK)
    return before + after.lstrip(_BLANK)


def _insert(text: str, parent: Span, by_position: dict[int, list[str]]) -> str:
    newline = "\r\n" if "\r\n" in text else "\n"
    if by_position and not parent.children:
        outer, inside = _indent_at(text, parent.start), text[parent.start + 1 : parent.end - 1]
        gap = f"{newline}{outer}{_indent_step(text)}"
        lines = ",".join(f"{gap}{member}" for member in by_position[0])
        body = f"{inside.rstrip()}{lines}{newline}{outer}"
        return f"{text[: parent.start + 1]}{body}{text[parent.end - 1 :]}"
    pieces, copied = [], 0
    for position, members in sorted(by_position.items()):
        for offset, added in _insertions(text, parent, position, members, newline):
            pieces += [text[copied:offset], added]
            copied = offset
    return "".join([*pieces, text[copied:]])


def _insertions(
    text: str, parent: Span, position: int, members: list[str], newline: str
) -> list[tuple[int, str]]:
    """Return what to insert at which offsets, to put the members before the child at `position`."""
    siblings = parent.children
    model = siblings[min(position, len(siblings) - 1)]
    own_line = text[_start_of_blanks(text, model.first) - 1] == "\n"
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
        return [(at, ","), (end, added)]
    if previous is None and not own_line and text[at] not in _BLANK:
        return [(end, f"{added.lstrip()}, ")]
    return [(end, f"{added},")]


def _start_of_blanks(text: str, offset: int) -> int:
    while text[offset - 1] in _BLANK:
        offset -= 1
    return offset


def _indent_at(text: str, offset: int) -> str:
    line = text[text.rfind("\n", 0, offset) + 1 : offset]
    return line[: len(line) - len(line.lstrip(_BLANK))]


def _indent_step(text: str) -> str:
    members = scan(text).children
    return (_indent_at(text, members[0].first) if members else "") or "  "
