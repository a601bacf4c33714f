"""A config as a flat set of settings, which can be compared and mixed with another's."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

from pydantic import ValidationError

from mlassay.backends.iree.compile_flags import resolve_flags
from mlassay.spec.case import Case
from mlassay.spec.config import Config, ConfigFile
from mlassay.spec.onnxruntime_options import NATIVE_TABLE_OPTION, TABLE_OPTION
from mlassay.system.errors import UnfitError

Key = tuple[str, ...]
"""The path in the config to a flag, an option or a variable."""
Settings = dict[Key, Any]

_FLAG_LISTS = ("iree_compile_flags", "iree_run_module_flags")
_SECTIONS = ("environment", "migraphx", "onnxruntime")
# Any other nested object is one setting: its mere presence can switch something on.
_MAPS = ("session_entries", "provider_options")


def settings_of(config: Config, case: Case) -> Settings:
    """Return what holds for this case, with the files that flags name by their full paths."""
    stated = config.settings.model_dump(mode="json", exclude_unset=True)
    settings: Settings = {}
    for section in filter(stated.get, _SECTIONS):
        settings |= _flattened((section,), stated[section])
    for key in _FLAG_LISTS:
        extra = [flag for extras in config.flags_for(case) for flag in getattr(extras, key)]
        flags = [*(stated.get(key) or ()), *extra]
        if key == "iree_compile_flags":
            resolved = resolve_flags(flags, [config.path.parent, case.folder])
            flags = [*resolved.flags, *resolved.missing]
        settings |= {(key, name): group for name, group in _by_name(flags).items()}
    if spec := config.settings.tuning_spec:
        settings["tuning_spec",] = str(config.path.parent / spec)
    return settings


def with_settings(config: Config, settings: Mapping[Key, Any]) -> Config:
    """Return the config with these settings in place of its own."""
    data: dict[str, Any] = {"config_name": config.settings.config_name}
    data |= {key: [] for key in _FLAG_LISTS if getattr(config.settings, key) is not None}
    for key, value in settings.items():
        if key[0] in _FLAG_LISTS:
            data[key[0]] += value
        else:
            reduce(lambda outer, name: outer.setdefault(name, {}), key[:-1], data)[key[-1]] = value
    try:
        return replace(config, settings=ConfigFile.model_validate(data))
    except ValidationError as error:
        raise UnfitError(error.errors()[0]["msg"]) from error


def without_case_files(settings: Settings) -> Settings:
    """Leave out the calibration samples and tables that fit only the whole of a model."""
    kept = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            value = {name: item for name, item in value.items() if name not in ("files", "table")}
        if key[-1] not in ("write_tables_to", TABLE_OPTION, NATIVE_TABLE_OPTION):
            kept[key] = value
    return kept


def spell(key: Key, value: Any) -> str:
    if key[0] in _FLAG_LISTS:
        return " ".join(value)
    return f"{'.'.join(key)}={value}"


def _flattened(key: Key, value: Any) -> Settings:
    if not isinstance(value, dict) or (len(key) > 1 and key[1] not in _MAPS):
        return {key: value}
    return {k: v for name, item in value.items() for k, v in _flattened((*key, name), item).items()}


def _by_name(flags: Iterable[str]) -> dict[str, list[str]]:
    """A flag that is repeated is one setting, and so is a flag with its value in the next word."""
    groups: dict[str, list[str]] = {}
    name = ""
    for flag in flags:
        if flag.startswith(("-", "@")):
            name = flag.partition("=")[0].lstrip("-")
        groups.setdefault(name, []).append(flag)
    return groups
