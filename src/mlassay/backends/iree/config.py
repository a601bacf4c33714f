"""IREE's keys in a config. They lie at its top level, as in the files that users already have."""

from collections.abc import Collection, Iterator
from itertools import product
from pathlib import Path
from typing import Any, ClassVar, Self

from mlassay.backends.iree.compile_flags import resolve_flags
from mlassay.cases.case import Case
from mlassay.config.configs import Section
from mlassay.config.lists import CasePattern, names_path
from mlassay.config.reading import Document


class CaseFlags(Document):
    """Flags added, after the config's own, for some cases."""

    cases: tuple[CasePattern, ...] = ("*",)
    """Names or globs, as in a list."""
    suite: str | None = None
    """Only for cases of the suite with this name."""
    reason: str = ""
    """Why these cases need the flags."""
    iree_compile_flags: tuple[str, ...] = ()
    """Added to the config's compile flags."""
    iree_run_module_flags: tuple[str, ...] = ()
    """Added to the config's run flags."""

    def applies_to(self, case: Case) -> bool:
        if self.suite not in (None, case.suite.name):
            return False
        return any(names_path(*pair) for pair in product(self.cases, case.paths))


class IreeOptions(Section):
    iree_compile_flags: tuple[str, ...]
    """Passed to `iree-compile` as they are, with no shell. Required for IREE."""
    iree_run_module_flags: tuple[str, ...]
    """Passed to `iree-run-module` in the same way. Required for IREE."""
    tuning_spec: str | None = None
    """An IREE tuning spec, relative to this file."""
    case_flags: tuple[CaseFlags, ...] = ()
    """Further IREE flags for some cases, or for a whole suite."""
    module_compile_flags: dict[str, tuple[str, ...]] = {}
    """By the name that a case gives one of its modules, flags in place of iree_compile_flags."""

    at_top_level: ClassVar[bool] = True
    flag_lists: ClassVar[tuple[str, ...]] = ("iree_compile_flags", "iree_run_module_flags")

    def flags_for(self, case: Case) -> list[CaseFlags]:
        return [extra for extra in self.case_flags if extra.applies_to(case)]

    def problems(self, folder: Path) -> Iterator[str]:
        if self.tuning_spec and not (folder / self.tuning_spec).is_file():
            yield f"the tuning spec {self.tuning_spec} is missing"

    def case_patterns(self, suites: Collection[str]) -> set[str]:
        patterns: set[str] = set()
        for extra in self.case_flags:
            if extra.suite in (None, *suites):
                patterns.update(extra.cases)
        return patterns

    def for_case(self, case: Case, folder: Path) -> Self:
        compile_flags, run_flags = list(self.iree_compile_flags), list(self.iree_run_module_flags)
        for extra in self.flags_for(case):
            compile_flags += extra.iree_compile_flags
            run_flags += extra.iree_run_module_flags
        resolved = resolve_flags(compile_flags, [folder, case.folder])
        spec: dict[str, Any] = {}
        if self.tuning_spec:
            spec["tuning_spec"] = str(folder / self.tuning_spec)
        if self.module_compile_flags:
            spec["module_compile_flags"] = self.module_compile_flags
        return type(self)(
            iree_compile_flags=(*resolved.flags, *resolved.missing),
            iree_run_module_flags=tuple(run_flags),
            **spec,
        )
