"""Configs: how to compile, where to run, and what is expected to fail.

`ConfigFile` has the keys that every config shares, and each back end adds a `Section` of its own.
`load_configs` reads the files, with their lists, into `Config`s.
"""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import Field, create_model, model_validator

from mlassay.cases.case import Case, OwnConfig
from mlassay.cases.goldens import DEFAULT_TIME_FACTOR, Positive
from mlassay.config.entry_points import BACKENDS, registered
from mlassay.config.lists import (
    CasePattern,
    ListIndex,
    Listing,
    Lists,
    ListsFile,
    listings_of,
)
from mlassay.config.reading import Document, did_you_mean, read_document
from mlassay.errors import BadFileError, UnfitError
from mlassay.machine.facts import bundle_root
from mlassay.storage.redaction import hide_variables

DEFAULT_CONFIG = "iree_cpu_default"
CONFIG_FILES_VARIABLE = "IREE_TEST_CONFIG_FILES"

SectionT = TypeVar("SectionT", bound="Section")
VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")]
ExpectedOutcome = Literal["pass", "skip", "fail-import", "fail-compile", "fail-run"]


class Section(Document):
    """A back end's settings, which lie in a config under the back end's name.

    A subclass declares them as pydantic fields. Each field is one setting for `bisect flags`, and
    so is each key of a `dict` field.
    """

    at_top_level: ClassVar[bool] = False
    """Its keys lie beside `config_name`, and a config without a section is for this back end."""
    flag_lists: ClassVar[tuple[str, ...]] = ()
    """The fields that hold command-line flags, which `bisect flags` tries one by one."""

    def problems(self, folder: Path) -> Iterator[str]:
        """Yield what `mlassay check` can find wrong without the stack. `folder` is the config's."""
        yield from ()

    def case_patterns(self, suites: Collection[str]) -> set[str]:
        """Return the patterns by which it names cases of these suites, to find stale ones."""
        return set()

    def error_bound(self, case: Case) -> float | None:
        """Return the relative L2 error that it allows this case, in place of its tolerances."""
        return None

    def for_case(self, case: Case, folder: Path) -> Self:
        """Return what holds for this case, in a form that depends on neither's name or place."""
        return self

    def for_piece(self) -> Self:
        """Leave out whatever fits only a whole model, such as its calibration files."""
        return self

    def keys_for_row(
        self, eight_bits: str | None, floats: str | None, samples: str | None
    ) -> dict[str, Any]:
        """Return its keys for a row of a model list, whose precision replaces its own.

        `eight_bits` is int8 or fp8, `floats` is f16 or bf16, and `samples` is a glob to calibrate
        on. Raises `UnfitError` for a precision that the stack does not have.
        """
        if eight_bits or floats:
            raise UnfitError(f"this stack does not lower a model to {eight_bits or floats}")
        return self.model_dump(exclude_unset=True)


class ConfigFile(Lists):
    """One stack, one device and one set of options."""

    file_format: Literal["mlassay_config_v1"] | None = None
    """Absent in files written for other harnesses, which read as version 1."""
    json_schema: str | None = Field(None, alias="$schema")
    """A JSON Schema, for completion in an editor."""
    config_name: Annotated[str, Field(pattern=r"^[^\x00-\x1f]+$")]
    """Names the tests. Configs that share a name go by their file names."""
    description: str = ""
    """What the config is for."""
    environment: dict[VariableName, str] = {}
    """Set for every compiler and runtime process, and recorded."""
    suite_lists: dict[str, str] = {}
    """By a suite's name, a file with that suite's lists, so that long ones do not bury the config.
    It is relative to this file."""
    golden_times_ms: dict[CasePattern, Positive] = {}
    """For the tests that are timed, by their names as in a list."""
    tolerance_factor: Positive = DEFAULT_TIME_FACTOR
    """A timed test fails if it takes longer than its golden time multiplied by this."""
    tests_and_expected_outcomes: dict[str, ExpectedOutcome] | None = None
    """As in iree-test-suites' `onnx_models`, by a Python test's FILE::NAME. The key `default` is
    for all other tests, which are skipped without it."""

    @model_validator(mode="before")
    @classmethod
    def _is_an_object(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError("a config is an object, in braces")
        return data

    @model_validator(mode="after")
    def _hides_secrets(self) -> Self:
        hide_variables(self.environment)
        return self

    @model_validator(mode="after")
    def _names_one_stack(self) -> Self:
        given = [keys[0] for name in _sections() if (keys := self._keys_given(name))]
        if len(given) > 1:
            raise ValueError(f"a config is for one stack, but has '{given[0]}' and '{given[1]}'")
        section = _sections()[self.backend]
        if section.at_top_level:
            for key, field in section.model_fields.items():
                if field.is_required() and getattr(self, key) is None:
                    raise ValueError(f"the key '{key}' is missing")
        return self

    @property
    def backend(self) -> str:
        """The back end whose keys are given, or else the one whose keys lie at the top level."""
        for name in _sections():
            if self._keys_given(name):
                return name
        return next(name for name, section in _sections().items() if section.at_top_level)

    @cached_property
    def section(self) -> Section:
        model = _sections()[self.backend]
        if model.at_top_level:
            return model(**{key: getattr(self, key) for key in self._keys_given(self.backend)})
        section: Section = getattr(self, self.backend)
        return section

    def _keys_given(self, backend: str) -> list[str]:
        model = _sections()[backend]
        keys = list(model.model_fields) if model.at_top_level else [backend]
        return [k for k in keys if k in self.model_fields_set and getattr(self, k) is not None]


def _sections() -> dict[str, type[Section]]:
    """Return each back end's section, with the one at the top level last."""
    sections = {name: backend.section for name, backend in registered(BACKENDS).items()}
    return dict(sorted(sections.items(), key=lambda item: item[1].at_top_level))


@cache
def config_model() -> type[ConfigFile]:
    """Return the model of a config file: `ConfigFile` and the keys of every installed back end."""
    fields: dict[str, Any] = {}
    for name, section in _sections().items():
        if not section.at_top_level:
            description = f"The settings of the back end `{name}`. A config is for one back end."
            fields[name] = section | None, Field(None, description=description)
            continue
        for key, field in section.model_fields.items():
            fields[key] = field.annotation, field
            if field.is_required():  # But only in a config that is for this back end.
                optional: Any = field.annotation
                fields[key] = optional | None, Field(None, description=field.description)
    return create_model("ConfigFile", __base__=ConfigFile, __doc__=ConfigFile.__doc__, **fields)


@dataclass(frozen=True)
class Config:
    name: str
    """`config_name`, made unique among the configs of a run."""
    path: Path
    settings: ConfigFile
    lists: ListIndex
    own: OwnConfig | None = None
    """What it was made from, if it is one case's own."""
    has_row_settings: bool = False
    """A row of a model list has put its precision and flags into `settings`."""

    def is_for(self, case: Case) -> bool:
        """A config from a file is for all cases but those that carry their own."""
        return case.own_config is self.own

    def section(self, model: type[SectionT]) -> SectionT:
        """Return the back end's own settings, as an instance of the class that it declared."""
        section = self.settings.section
        assert isinstance(section, model)
        return section

    def listings_for(self, case: Case) -> list[Listing]:
        return self.lists.naming(case.place.parts, case.variant, case.suite_name)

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
    settings = read_document(path, config_model())
    listings = listings_of(settings, path)
    for suite, name in settings.suite_lists.items():
        file = path.parent / name
        listings += listings_of(read_document(file, ListsFile), file, suite)
    return Config(settings.config_name, path, settings, ListIndex(listings))


def own_config_of(case: Case) -> Config | None:
    if case.own_config is None:
        return None
    settings = config_model().model_validate(case.own_config.settings)
    lists = ListIndex(listings_of(settings, case.file))
    return Config(settings.config_name, case.file, settings, lists, case.own_config)


def load_configs(names: Sequence[str] | None) -> list[Config]:
    """Load the named configs; with none, those in the environment, or else the default."""
    if not names:
        listed = os.environ.get(CONFIG_FILES_VARIABLE, "").split(";")
        names = [name.strip() for name in listed if name.strip()] or [DEFAULT_CONFIG]
    configs = [load_config(path) for path in dict.fromkeys(map(find_config, names))]
    # Users' files often share a config_name. Their tests must not.
    configs = _rename_duplicates(configs, lambda path: path.stem)
    return _rename_duplicates(configs, str)


def _rename_duplicates(configs: list[Config], name_of: Callable[[Path], str]) -> list[Config]:
    uses = Counter(config.name for config in configs)
    return [replace(c, name=name_of(c.path)) if uses[c.name] > 1 else c for c in configs]
