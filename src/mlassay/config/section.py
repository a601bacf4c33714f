"""The part of a config that one back end owns."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import ClassVar, Self

from mlassay.cases.case import Case
from mlassay.config.reading import Document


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
