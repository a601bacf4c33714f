"""The model of `layers.json`, the shapes that its rows stand for, and writing such a file."""

import itertools
import json
import math
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, fields
from functools import cached_property, partial
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, PlainValidator, PositiveInt, model_validator

from mlassay.cases.layers.operations import (
    OPERATIONS,
    Activation,
    AttentionMask,
    LayerType,
    Operation,
    spell_pair,
)
from mlassay.config.reading import Document, did_you_mean

LAYERS_FILE = "layers.json"
MOST_SHAPES = 20_000
_MOST_MISSES = 2000
"""Draws in a row that give no new shape."""
_SHARED_KEYS = ("op", "count", "samples", "seed", "skip", "name")


class SizeRange(Document):
    """Sizes that are drawn from a seed, with both ends included."""

    low: PositiveInt = Field(alias="from")
    to: PositiveInt

    def draw(self, source: random.Random) -> int:
        """Favour what tiled code gets wrong: a tile and one more or less, a prime, and the ends.

        Only `random()` is used, since Python keeps its stream the same in every release.
        """
        size = round(self.low * (self.to / self.low) ** source.random())
        tile = 2 ** (3 + int(5 * source.random()))
        whole = max(round(size / tile), 1) * tile
        end = self.low if source.random() < 0.5 else self.to
        choices = [whole - 1, whole + 1, whole, next(primes_from(size)), size, size | 1, end]
        choice = choices[int(len(choices) * source.random())]
        return choice if self.low <= choice <= self.to else size


def primes_from(least: int) -> Iterator[int]:
    for number in itertools.count(max(least, 2)):
        if all(number % factor for factor in range(2, math.isqrt(number) + 1)):
            yield number


def _listed(value: Any) -> list[Any]:
    if value == []:
        raise ValueError("a list needs at least one value")
    return value if isinstance(value, list) else [value]


def _size(value: Any, least: int = 1) -> int:
    if type(value) is not int or not least <= value < 2**31:
        raise ValueError(f"{value!r} is not a whole number from {least} to {2**31 - 1:,}")
    return value


def _sizes(value: Any) -> list[int] | SizeRange:
    if not isinstance(value, dict):
        return [_size(item) for item in _listed(value)]
    if value.keys() != {"from", "to"} or _size(value["from"]) > _size(value["to"]):
        raise ValueError('write a range as in {"from": 1, "to": 512}')
    return SizeRange.model_validate(value)


def _pairs(value: Any, least: int = 1) -> list[tuple[int, int]]:
    pairs = []
    for item in _listed(value):
        sides = [item, item]
        if isinstance(item, str):
            if not re.fullmatch(r"[0-9]+x[0-9]+", item):
                raise ValueError(f'{item!r} is neither a number nor a height and width, as "7x1"')
            sides = list(map(int, item.split("x")))
        pairs.append((_size(sides[0], least), _size(sides[1], least)))
    return pairs


def _words(value: Any, known: Sequence[Any]) -> list[Any]:
    for item in _listed(value):
        if not any(item == word and type(item) is type(word) for word in known):
            spelt = [json.dumps(word).strip('"') for word in known]
            raise ValueError(
                f"{item!r} is none of {', '.join(spelt)}{did_you_mean(str(item), spelt)}"
            )
    return _listed(value)


def _one_or_more(words: Any) -> PlainValidator:
    check = partial(_words, known=get_args(words))
    return PlainValidator(lambda value: check(value), json_schema_input_type=words | list[words])


_Layout = Literal["nchw", "nhwc", "nn", "nt", "tn", "tt", "bhsd", "bshd", "mn"]
_PairText = int | str | list[int | str]
SizeChoices = Annotated[
    Any, PlainValidator(_sizes, json_schema_input_type=PositiveInt | list[PositiveInt] | SizeRange)
]
Pairs = Annotated[Any, PlainValidator(lambda v: _pairs(v), json_schema_input_type=_PairText)]
Pads = Annotated[Any, PlainValidator(lambda v: _pairs(v, 0), json_schema_input_type=_PairText)]


class LayerRow(Document):
    """One layer, or with lists every combination of their values. Each `op` has its own sizes."""

    op: Literal["conv", "matmul", "attention", "group_norm", "layer_norm"] | None = None
    dtype: Annotated[Any, _one_or_more(LayerType)] = None
    """f16 by default. conv and matmul also take the 8-bit types, and are then scaled to f16."""
    layout: Annotated[Any, _one_or_more(_Layout)] = None
    """nchw or nhwc for conv and group_norm, and bhsd or bshd for attention. For matmul, nn, nt, tn
    or tt, with a t for each operand that is transposed. The first of each is the default."""
    bias: Annotated[Any, _one_or_more(Literal[False, True])] = None
    activation: Annotated[Any, _one_or_more(Activation)] = None
    batch: SizeChoices = None
    channels: SizeChoices = None
    height: SizeChoices = None
    width: SizeChoices = None
    filters: SizeChoices = None
    """The channels that a conv gives."""
    kernel: Pairs = None
    """A number, or a height and a width, as in "7x1". So are stride, padding and dilation."""
    stride: Pairs = None
    padding: Pads = None
    dilation: Pairs = None
    groups: SizeChoices = None
    m: SizeChoices = None
    """The rows that a matmul or a layer_norm gives."""
    n: SizeChoices = None
    """Their length."""
    k: SizeChoices = None
    """The terms of each of a matmul's sums."""
    heads: SizeChoices = None
    kv_heads: SizeChoices = None
    """For grouped heads. By default as many as `heads`."""
    queries: SizeChoices = None
    keys: SizeChoices = None
    """By default as many as `queries`."""
    head_size: SizeChoices = None
    mask: Annotated[Any, _one_or_more(AttentionMask)] = None
    count: PositiveInt = 1
    """How often the model runs each of the row's layers."""
    samples: PositiveInt | None = None
    """For a row with a range: how many shapes are drawn, from its ranges and its lists alike."""
    seed: int = 0
    skip: Annotated[str, Field(min_length=1)] | None = None
    """Why a layer cannot be tested. The row then needs only a `name`."""
    name: Annotated[str, Field(pattern=r"^\w[\w.-]*$")] | None = None
    """Of a row that is skipped."""

    @cached_property
    def choices(self) -> dict[str, Any]:
        """The list or the range of each key that describes the layer, in a fixed order."""
        keys = sorted(self.model_fields_set.difference(_SHARED_KEYS))
        return {key: getattr(self, key) for key in keys}

    @property
    def shape_count(self) -> int:
        return self.samples or math.prod(map(len, self.choices.values()))

    @model_validator(mode="after")
    def _has_its_keys(self) -> Self:
        if bool(self.skip) != bool(self.name):
            raise ValueError("give 'skip' and 'name' together")
        if not self.skip:
            if self.op is None:
                raise ValueError("the key 'op' is missing")
            keys = {field.name: field.default for field in fields(OPERATIONS[self.op])}
            if strays := self.choices.keys() - keys.keys():
                raise ValueError(f"{self.op} has no '{min(strays)}'; it has {', '.join(keys)}")
            if lacking := [key for key in keys if keys[key] is MISSING and key not in self.choices]:
                raise ValueError(f"{self.op} needs {', '.join(map(repr, lacking))}")
        if bool(self.samples) != any(
            isinstance(given, SizeRange) for given in self.choices.values()
        ):
            raise ValueError("give 'samples' with a range, and only then")
        return self

    def operations(self) -> list[Operation]:
        """Raises `ValueError` for sizes that no layer has."""
        kind = OPERATIONS[str(self.op)]
        if self.samples:
            return self._drawn(kind, self.samples)
        combinations = itertools.product(*self.choices.values())
        return [kind(**dict(zip(self.choices, values, strict=True))) for values in combinations]

    def _drawn(self, kind: type[Operation], samples: int) -> list[Operation]:
        """More samples keep the earlier ones, so that their names stay in the lists."""
        source = random.Random(self.seed)
        found: dict[Operation, None] = {}
        problem, misses = "", 0
        while len(found) < samples:
            values: dict[str, Any] = {}
            before = len(found)
            for key, given in self.choices.items():
                if isinstance(given, SizeRange):
                    values[key] = given.draw(source)
                else:
                    values[key] = given[int(len(given) * source.random())]
            try:
                found[kind(**values)] = None
            except ValueError as error:
                problem = f"; for others, {error}"
            misses = misses + 1 if len(found) == before else 0
            if misses > _MOST_MISSES:
                raise ValueError(f"only {len(found)} of {samples} shapes could be drawn{problem}")
        return list(found)


class LayerList(Document):
    """Layers by their sizes. Each distinct shape is a test."""

    file_format: Literal["mlassay_layers_v1"]
    json_schema: str | None = Field(None, alias="$schema")
    description: str = ""
    model: str = ""
    """The model that these are the layers of. A summary then gives each one's share of it."""
    layers: Annotated[tuple[LayerRow, ...], Field(min_length=1)]

    @model_validator(mode="after")
    def _is_within_the_limit(self) -> Self:
        if (count := sum(row.shape_count for row in self.layers)) > MOST_SHAPES:
            raise ValueError(f"it has {count:,} shapes, and the limit is {MOST_SHAPES:,}")
        return self


def list_text(
    counts: Mapping[Operation, int], skips: Mapping[str, str], description: str, model: str = ""
) -> str:
    """Return a `layers.json` with one row on each line. `skips` has the reasons, by name."""
    rows = [_row_of(operation, count) for operation, count in counts.items()]
    rows += [{"name": name, "skip": reason} for name, reason in skips.items()]
    head = {"file_format": "mlassay_layers_v1", "description": description, "model": model}
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}," for key, value in head.items() if value]
    body = ",\n".join(f"    {json.dumps(row)}" for row in rows)
    return "\n".join(["{", *lines, '  "layers": [', body, "  ]", "}\n"])


def _row_of(operation: Operation, count: int) -> dict[str, Any]:
    row: dict[str, Any] = {"op": operation.op, "dtype": operation.dtype}
    defaults = {field.name: field.default for field in fields(operation)}
    defaults["layout"] = operation.layouts[0]
    defaults["kv_heads"] = getattr(operation, "heads", 0)
    defaults["keys"] = getattr(operation, "queries", 0)
    shared = fields(Operation)
    for field in (*fields(operation)[len(shared) :], *shared):
        value = getattr(operation, field.name)
        if value != defaults[field.name]:
            row[field.name] = spell_pair(value) if isinstance(value, tuple) else value
    if count > 1:
        row["count"] = count
    return row
