"""A config as a flat set of settings, which can be compared and mixed with another's."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from mlassay.backends.iree.compile_flags import resolve_flags
from mlassay.spec.case import Case
from mlassay.spec.config import Config, ConfigFile
from mlassay.system.errors import UnfitError

Key = tuple[str, str]
"""A key of the config, and within it the name of a flag, an option or a variable."""
Settings = dict[Key, Any]

_FLAG_LISTS = ("iree_compile_flags", "iree_run_module_flags")
_SECTIONS = ("environment", "migraphx", "onnxruntime")


def settings_of(config: Config, case: Case) -> Settings:
    """Return what holds for this case, with the files that flags name by their full paths."""
    stated = config.settings.model_dump(mode="json", exclude_unset=True)
    settings: Settings = {
        (section, name): value
        for section in _SECTIONS
        for name, value in (stated.get(section) or {}).items()
    }
    for key in _FLAG_LISTS:
        extra = [flag for extras in config.flags_for(case) for flag in getattr(extras, key)]
        flags = [*(stated.get(key) or ()), *extra]
        if key == "iree_compile_flags":
            resolved = resolve_flags(flags, [config.path.parent, case.folder])
            flags = [*resolved.flags, *resolved.missing]
        settings |= {(key, name): group for name, group in _by_name(flags).items()}
    if spec := config.settings.tuning_spec:
        settings["tuning_spec", ""] = str(config.path.parent / spec)
    return settings


def with_settings(config: Config, settings: Mapping[Key, Any]) -> Config:
    """Return the config with these settings in place of its own."""
    data: dict[str, Any] = {"config_name": config.settings.config_name}
    data |= {key: [] for key in _FLAG_LISTS if getattr(config.settings, key) is not None}
    for (key, name), value in settings.items():
        if key in _FLAG_LISTS:
            data[key] += value
        elif key in _SECTIONS:
            data.setdefault(key, {})[name] = value
        else:
            data[key] = value
    try:
        return replace(config, settings=ConfigFile.model_validate(data))
    except ValidationError as error:
        raise UnfitError(error.errors()[0]["msg"]) from error


def spell(key: Key, value: Any) -> str:
    if key[0] in _FLAG_LISTS:
        return " ".join(value)
    return f"{'.'.join(filter(None, key))}={value}"


def _by_name(flags: Iterable[str]) -> dict[str, list[str]]:
    """A flag that is repeated is one setting, and so is a flag with its value in the next word."""
    groups: dict[str, list[str]] = {}
    name = ""
    for flag in flags:
        if flag.startswith(("-", "@")):
            name = flag.partition("=")[0].lstrip("-")
        groups.setdefault(name, []).append(flag)
    return groups
