"""Selecting cases as pytest selects tests, for a command that runs without it."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from mlassay.cases.case import Case
from mlassay.cases.suite import Directories, is_model_list
from mlassay.cases.walk import find_cases, locate, variants_at
from mlassay.config.configs import Config, own_config_of
from mlassay.config.reading import did_you_mean
from mlassay.errors import BadFileError, UnfitError
from mlassay.storage.cache import Cache

_TEST_ID = re.compile(r"(.*?)(?:\[(.*)\])?")


class Selection:
    """The tests that some arguments and a `-k` expression name.

    An argument is a path, `PATH/VARIANT`, or a test's id, as in `FILE::VARIANT[CONFIG]`.
    """

    def __init__(
        self, arguments: Sequence[str], keywords: str, cache: Cache, directories: Directories
    ) -> None:
        self._wanted = list(map(_split, arguments))
        self.paths = [path for path, _, _ in self._wanted]
        self.cases = find_cases(self.paths, cache, directories=directories)
        self._matches: Callable[[Sequence[str]], bool] = lambda _names: True
        if keywords.strip():
            from mlassay.plugin.patches import keyword_filter  # It imports pytest.

            self._matches = keyword_filter(keywords)
        for path, variant, _ in self._wanted:
            known = [case.variant or "test" for case in self.cases if _lies_in(case, path)]
            if variant and variant not in known:
                raise BadFileError(f"{path} has no test '{variant}'{did_you_mean(variant, known)}")

    def under(self, configs: Sequence[Config]) -> list[Case]:
        """Return the cases that are selected under one of these configs, or under their own."""
        chosen = []
        for case in self.cases:
            own = own_config_of(case)
            if any(self.includes(case, config) for config in ([own] if own else configs)):
                chosen.append(case)
        if self.cases and not chosen:
            raise UnfitError(f"none of the {len(self.cases):,} cases is selected")
        return chosen

    def includes(self, case: Case, under: Config) -> bool:
        variant, config = case.variant or "test", under.name
        if any(named for _, named, _ in self._wanted) and not any(
            _lies_in(case, path) and named in ("", variant) and named_config in ("", config)
            for path, named, named_config in self._wanted
        ):
            return False
        folder, cwd = case.file.parent, Path.cwd()
        folders = folder.relative_to(cwd).parts if folder.is_relative_to(cwd) else ()
        names = [*folders, *case.name.split("/"), case.file.name, f"{variant}[{config}]"]
        return self._matches([*names, *case.marks, f"{config}_{variant}"])


def _split(argument: str) -> tuple[Path, str, str]:
    place, _, test = argument.partition("::")
    path = Path(os.path.normpath(locate(place)))
    if test and (named := _TEST_ID.fullmatch(test)):
        return path, named[1], named[2] or ""
    parent = Path(os.path.normpath(locate(Path(place).parent)))
    if not path.exists() and (is_model_list(parent) or any(variants_at(parent))):
        return parent, path.name, ""
    return path, "", ""


def _lies_in(case: Case, path: Path) -> bool:
    return case.file.is_relative_to(path) or bool(case.suite.settings.generator)
