"""Configs: how to compile, where to run, and what is expected to fail."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from mlassay.spec.case import Case
from mlassay.spec.documents import Document, did_you_mean, read_document
from mlassay.spec.lists import (
    CasePattern,
    ListIndex,
    Listing,
    Lists,
    ListsFile,
    listings_of,
    names_path,
)
from mlassay.spec.migraphx_options import MigraphxOptions
from mlassay.spec.onnxruntime_options import OnnxRuntimeOptions
from mlassay.system.errors import BadFileError
from mlassay.system.machine import bundle_root

DEFAULT_CONFIG = "iree_cpu_default"
CONFIG_FILES_VARIABLE = "IREE_TEST_CONFIG_FILES"
_SECTIONS = ("migraphx", "onnxruntime")
_IREE_KEYS = ("iree_compile_flags", "iree_run_module_flags", "tuning_spec", "case_flags")

VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")]


class CaseFlags(Document):
    """Flags added, after the config's own, for some cases."""

    cases: tuple[CasePattern, ...] = ("*",)
    suite: str | None = None
    """Only for cases of the suite with this name."""
    reason: str = ""
    iree_compile_flags: tuple[str, ...] = ()
    iree_run_module_flags: tuple[str, ...] = ()


class ConfigFile(Lists):
    """One stack, one device and one set of options."""

    file_format: Literal["mlassay_config_v1"] | None = None
    """Absent in files written for other harnesses, which read as version 1."""
    json_schema: str | None = Field(None, alias="$schema")
    config_name: Annotated[str, Field(pattern=r"^[^\x00-\x1f]+$")]
    description: str = ""
    iree_compile_flags: tuple[str, ...] | None = None
    iree_run_module_flags: tuple[str, ...] | None = None
    tuning_spec: str | None = None
    """An IREE tuning spec, relative to this file."""
    case_flags: tuple[CaseFlags, ...] = ()
    migraphx: MigraphxOptions | None = None
    onnxruntime: OnnxRuntimeOptions | None = None
    environment: dict[VariableName, str] = {}
    """Set for every compiler and runtime process."""
    suite_lists: dict[str, str] = {}
    """By a suite's name, a file with that suite's lists, relative to this file."""

    @model_validator(mode="before")
    @classmethod
    def _is_an_object(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError("a config is an object, in braces")
        return data

    @model_validator(mode="after")
    def _names_a_stack(self) -> Self:
        given = [key for key in (*_SECTIONS, *_IREE_KEYS) if key in self.model_fields_set]
        if self.backend != "iree" and len(given) > 1:
            raise ValueError(f"a config is for one stack, but has '{given[0]}' and '{given[1]}'")
        for key in _IREE_KEYS[:2] if self.backend == "iree" else ():
            if getattr(self, key) is None:
                raise ValueError(f"the key '{key}' is missing")
        return self

    @property
    def backend(self) -> str:
        return next((name for name in _SECTIONS if getattr(self, name) is not None), "iree")


@dataclass(frozen=True)
class Config:
    name: str
    """`config_name`, made unique among the configs of a run."""
    path: Path
    settings: ConfigFile
    lists: ListIndex

    def listings_for(self, case: Case) -> list[Listing]:
        return self.lists.naming(case.folder.parts, case.variant, case.suite.name)

    def flags_for(self, case: Case) -> list[CaseFlags]:
        return [
            extra
            for extra in self.settings.case_flags
            if extra.suite in (None, case.suite.name)
            and any(names_path(pattern, path) for pattern in extra.cases for path in case.paths)
        ]

    def lists_file(self, suite: str | None) -> Path:
        """Return the file in which this suite's cases are listed."""
        own = self.settings.suite_lists.get(suite or "")
        return self.path.parent / own if own else self.path


def bundled_configs() -> list[Path]:
    return sorted((bundle_root() / "configs").glob("*.json"))


def find_config(name: str) -> Path:
    """Return the file that a path, or the bare name of a bundled config, stands for."""
    path = Path(name).expanduser()
    if path.is_file():
        return Path(os.path.normpath(path.absolute()))
    bundled = {file.stem: file for file in bundled_configs()}
    stem = path.name.removesuffix(".json")
    if path.name == name and stem in bundled:
        return bundled[stem]
    known = {*bundled, *(file.stem for file in path.parent.glob("*.json"))} - {stem}
    problem = "is a folder, not a config file" if path.is_dir() else "no such config file"
    raise BadFileError(f"{name}: {problem}{did_you_mean(stem, known)}")


def load_config(path: Path) -> Config:
    settings = read_document(path, ConfigFile)
    listings = listings_of(settings, path)
    for suite, name in settings.suite_lists.items():
        file = path.parent / name
        listings += listings_of(read_document(file, ListsFile), file, suite)
    return Config(settings.config_name, path, settings, ListIndex(listings))


def load_configs(names: Sequence[str] | None) -> list[Config]:
    """Load the named configs; with none, those in the environment, or else the default."""
    listed = [name.strip() for name in os.environ.get(CONFIG_FILES_VARIABLE, "").split(";")]
    names = names or list(filter(None, listed)) or [DEFAULT_CONFIG]
    configs = [load_config(path) for path in dict.fromkeys(map(find_config, names))]
    # Users' files often share a config_name. Their tests must not.
    for label in (lambda config: config.path.stem, lambda config: str(config.path)):
        uses = Counter(config.name for config in configs)
        configs = [replace(c, name=label(c)) if uses[c.name] > 1 else c for c in configs]
    return configs
