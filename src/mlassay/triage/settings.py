"""A config as a flat set of settings, which can be compared and mixed with another's."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from mlassay.cases.case import Case
from mlassay.config.configs import Config, config_model
from mlassay.errors import UnfitError

SettingKey = tuple[str, ...]
"""The path in the config to a flag, an option or a variable."""
FlatSettings = dict[SettingKey, Any]


class _Flags(list[str]):
    """The words of one flag. Its key is the path to a list of flags, and then the flag's name."""


def settings_of(config: Config, case: Case, *, for_piece: bool = False) -> FlatSettings:
    """Return what holds for this case, or for a piece that is cut out of it."""
    section = config.settings.section.for_case(case, config.path.parent)
    if for_piece:
        section = section.for_piece()
    settings = _flattened(("environment",), config.settings.environment)
    for name, value in section.model_dump(mode="json", exclude_unset=True).items():
        key = (*_place_of_section(config), name)
        if name in section.flag_lists:
            settings |= {(*key, flag): words for flag, words in _by_name(value).items()}
        elif isinstance(getattr(section, name), dict):
            settings |= _flattened(key, value)
        else:  # Even a nested object is one setting: its mere presence can switch something on.
            settings[key] = value
    return settings


def with_settings(config: Config, settings: Mapping[SettingKey, Any]) -> Config:
    """Return the config with these settings in place of its own."""
    data: dict[str, Any] = config.settings.model_dump(
        include={"config_name", "golden_times_ms", "tolerance_factor"}
    )

    def object_at(path: SettingKey) -> Any:
        inner = data
        for name in path:
            inner = inner.setdefault(name, {})
        return inner

    section = object_at(_place_of_section(config))
    section |= {name: [] for name in config.settings.section.flag_lists}
    for key, value in settings.items():
        if isinstance(value, _Flags):
            section[key[-2]] += value
        else:
            object_at(key[:-1])[key[-1]] = value
    try:
        return replace(config, settings=config_model().model_validate(data))
    except ValidationError as error:
        raise UnfitError(error.errors()[0]["msg"]) from error


def differing_keys(one: FlatSettings, other: FlatSettings) -> list[SettingKey]:
    return [key for key in one | other if one.get(key) != other.get(key)]


def spell(key: SettingKey, value: Any) -> str:
    if isinstance(value, _Flags):
        return " ".join(value)
    return f"{'.'.join(key)}={value}"


def _place_of_section(config: Config) -> SettingKey:
    return () if config.settings.section.at_top_level else (config.settings.backend,)


def _flattened(key: SettingKey, value: Any) -> FlatSettings:
    if not isinstance(value, dict):
        return {key: value}
    settings: FlatSettings = {}
    for name, item in value.items():
        settings |= _flattened((*key, name), item)
    return settings


def _by_name(flags: Iterable[str]) -> dict[str, _Flags]:
    """A flag that is repeated is one setting, and so is a flag with its value in the next word."""
    groups: dict[str, _Flags] = {}
    name = ""
    for flag in flags:
        if flag.startswith(("-", "@")):
            name = flag.partition("=")[0].lstrip("-")
        groups.setdefault(name, _Flags()).append(flag)
    return groups
