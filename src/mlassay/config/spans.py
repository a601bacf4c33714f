"""Where each key and value lies in a JSON5 text, which no parser reports.

It gives errors their line, and lets a list be edited with its comments and layout kept. The text
must already have parsed.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import pyjson5

_TOKEN = re.compile(
    r"""(?P<comment>//[^\r\n]*|/\*.*?\*/)
      | "(?:[^"\\]|\\.)*" | '(?:[^'\\]|\\.)*'
      | [{}\[\],:]
      | [^\s\ufeff{}\[\],:/"']+""",
    re.DOTALL | re.VERBOSE,
)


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
