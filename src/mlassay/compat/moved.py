"""The one table of released names that have moved, and the import hook that serves it."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

_ADAPTERS = "compat.adapters"

MOVED = {
    "backends.protocol": {
        "Backend": "backends.interface:Backend",
        "Timing": "backends.interface:Timing",
        "Toolchains": f"{_ADAPTERS}:Toolchains",
    },
    "backends.registry": {"create_backend": "backends.interface:create_backend"},
    "export.generated_suites": {"generated_cases": "cases.generated:generated_cases"},
    "perf.history.csv_import": {
        "CSV_LIMIT": "perf.history.importing:IMPORT_LIMIT",
        "Sheet": "perf.history.importing:Imported",
        "entry_of_new": "perf.history.importing:entry_of_new",
    },
    "perf.history.entries": {
        "Entry": "perf.history.entries:HistoryEntry",
        "Row": "perf.history.entries:HistoryRow",
    },
    "perf.history.findings": {"beyond_luck": "perf.history.findings:control_false_discoveries"},
    "perf.sampling": {
        "Effort": "perf.sampling:SamplingBudget",
        "time_case": f"{_ADAPTERS}:time_case",
    },
    "report.perf_wording": {
        "Table": "report.markdown:Table",
        "percent_text": "report.wording:percent_text",
    },
    "spec.case": {"Case": f"{_ADAPTERS}:Case"},
}
"""By the old module and the old name, where it is now. All are below `mlassay`."""


class _Loader(SourceFileLoader):
    """Gives a module its old names. One that no longer has a file gets nothing else."""

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        names = MOVED[spec.name.removeprefix("mlassay.")]

        def find_moved(name: str) -> object:
            if name not in names:
                raise AttributeError(f"module '{spec.name}' has no attribute '{name}'")
            place, _, new_name = names[name].partition(":")
            return getattr(import_module(f"mlassay.{place}"), new_name)

        module = ModuleType(spec.name)
        vars(module)["__getattr__"] = find_moved
        return module

    def exec_module(self, module: ModuleType) -> None:
        if self.path:
            super().exec_module(module)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if package != "mlassay" or module not in MOVED:
            return None
        spec = PathFinder.find_spec(name, path) or ModuleSpec(name, None)
        spec.loader = _Loader(name, spec.origin or "")
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder())
