"""Adding and removing list entries in a JSON5 text, and showing the change as a diff.

Every other character stays as it is: comments, order, indentation and line ends.
"""

import json
import re
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from difflib import Match, SequenceMatcher
from typing import Any

import pyjson5

from mlassay.config.reading import Span, scan

_BLANK = " \t"
_CONTEXT_LINES = 2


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
    comma_after_entry = text[start:end] == "," and not before.endswith(("\n", *_BLANK))
    if comma_after_entry and re.match(r"/| [ \t]*/", after):  # A comment keeps its distance.
        return before + after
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
    if previous is None:
        at = parent.start + 1
    elif previous.comma is None:
        at = previous.end
    else:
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
    if members and (indent := _indent_at(text, members[0].first)):
        return indent
    return "  "


def unified_diff(name: str, before: str, after: str) -> str:
    """Take linear time. `difflib.unified_diff` is quadratic when many scattered lines change."""
    old, new = before.splitlines(), after.splitlines()
    lines = [f"--- {name}", f"+++ {name}"]
    for hunk in _NearestLineMatcher(old, new).get_grouped_opcodes(_CONTEXT_LINES):
        (_, old_start, _, new_start, _), (_, _, old_end, _, new_end) = hunk[0], hunk[-1]
        old_range = f"{old_start + 1},{old_end - old_start}"
        lines.append(f"@@ -{old_range} +{new_start + 1},{new_end - new_start} @@")
        for tag, old_from, old_to, new_from, new_to in hunk:
            if tag == "equal":
                lines += [f" {line}" for line in old[old_from:old_to]]
            else:
                lines += [f"-{line}" for line in old[old_from:old_to]]
                lines += [f"+{line}" for line in new[new_from:new_to]]
    return "".join(f"{line}\n" for line in lines)


class _NearestLineMatcher(SequenceMatcher[str]):
    """Walks both texts. Where they differ, it drops the line whose match is further away.

    The diff is always right, and for edits to lists it is usually the shortest.
    """

    def __init__(self, old: Sequence[str], new: Sequence[str]) -> None:
        super().__init__(None, old, new)
        self._old, self._new = old, new

    def get_matching_blocks(self) -> list[Match]:
        blocks: list[Match] = []
        for i, j in self._equal_lines():
            last = blocks[-1] if blocks else None
            if last and (last.a + last.size, last.b + last.size) == (i, j):
                blocks[-1] = last._replace(size=last.size + 1)
            else:
                blocks.append(Match(i, j, 1))
        return [*blocks, Match(len(self._old), len(self._new), 0)]

    def _equal_lines(self) -> Iterator[tuple[int, int]]:
        old, new = self._old, self._new
        in_old, in_new = _places(old), _places(new)
        i = j = 0
        while i < len(old) and j < len(new):
            if old[i] == new[j]:
                yield i, j
                i, j = i + 1, j + 1
            elif _distance(in_new[old[i]], j) >= _distance(in_old[new[j]], i):
                i += 1
            else:
                j += 1


def _places(lines: Sequence[str]) -> dict[str, deque[int]]:
    places: dict[str, deque[int]] = defaultdict(deque)
    for index, line in enumerate(lines):
        places[line].append(index)
    return places


def _distance(places: deque[int], position: int) -> float:
    while places and places[0] < position:
        places.popleft()
    return places[0] - position if places else float("inf")
