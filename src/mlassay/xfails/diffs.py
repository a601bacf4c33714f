"""A unified diff in linear time. difflib's is quadratic when many scattered lines change."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from difflib import Match, SequenceMatcher

_CONTEXT_LINES = 2


def unified_diff(name: str, before: str, after: str) -> str:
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
    """Walks both texts. Where they differ, it drops the line whose twin is further away.

    The diff is always right, and for edits to lists it is usually the shortest.
    """

    def __init__(self, old: Sequence[str], new: Sequence[str]) -> None:
        super().__init__(None, old, new)
        self._old, self._new = old, new

    def get_matching_blocks(self) -> list[Match]:
        blocks: list[Match] = []
        for i, j in self._equal_lines():
            if blocks and (blocks[-1].a + blocks[-1].size, blocks[-1].b + blocks[-1].size) == (
                i,
                j,
            ):
                blocks[-1] = blocks[-1]._replace(size=blocks[-1].size + 1)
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
