"""The config under which a row of a model list runs: the user's, with that row's settings."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pyjson5
from pydantic import ValidationError

from mlassay.cases.case import Case
from mlassay.config.configs import Config, Section, config_model
from mlassay.config.reading import did_you_mean
from mlassay.errors import BadFileError
from mlassay.references.precisions import QUANTIZED


def for_row(config: Config, case: Case) -> Config:
    """Take a prepared case. The config keeps its name, its file and its lists.

    Raises `UnfitError` if the stack lacks the precision, and `BadFileError` for bad flags.
    """
    row, section = case.row, config.settings.section
    if row is None or config.has_row_settings:
        return config
    # What the model is in already needs no lowering, which not every stack could do.
    eight_bits = None if case.precision == QUANTIZED else row.eight_bits
    floats = None if case.precision == row.floats else row.floats
    keys = section.keys_for_row(eight_bits, floats, row.samples)
    _add_flags(keys, row.flags, section)
    settings = config.settings.model_dump(exclude_unset=True, by_alias=True)
    settings |= keys if section.at_top_level else {config.settings.backend: keys}
    try:
        adjusted = config_model().model_validate(settings)
    except ValidationError as error:
        first = error.errors()[0]
        where, why = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
        raise BadFileError(f"with this row's precision and flags, {where}: {why}") from error
    return replace(config, settings=adjusted, has_row_settings=True)


def _add_flags(keys: dict[str, Any], flags: Sequence[str], section: Section) -> None:
    """A compiler that takes flags gets them. For another, each sets a key of its section.

    That is `KEY=VALUE`, `KEY.INNER=VALUE`, or as `migraphx-driver` has it, `--disable-fast-math`.
    """
    if section.flag_lists:
        keys[section.flag_lists[0]] = [*keys[section.flag_lists[0]], *flags]
        return
    for flag in flags:
        name, has_value, text = flag.lstrip("-").partition("=")
        name = name.replace("-", "_")
        value = _value(text) if has_value else not name.startswith("disable_")
        key, _, inner = name.removeprefix("enable_").removeprefix("disable_").partition(".")
        if key not in (known := type(section).model_fields):
            raise BadFileError(f"the flag '{flag}' is no key of a config{did_you_mean(key, known)}")
        if inner:
            others = keys[key] if isinstance(keys.get(key), dict) else {}
            value = others | {inner: value}
        keys[key] = value


def _value(text: str) -> Any:
    try:
        return pyjson5.decode(text)
    except pyjson5.Json5Exception:
        return text
