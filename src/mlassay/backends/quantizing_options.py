"""The keys that the sections of all quantizing stacks share."""

import glob
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import Field, model_validator

from mlassay.backends.workers.config import Name, WorkerOptions
from mlassay.cases.calibration import Calibration
from mlassay.cases.case import Case
from mlassay.config.lists import names_path

_ANY_CASE = "*"
_BY_CASE = ("float_nodes", "max_relative_l2")

Value = TypeVar("Value")


class QuantizingOptions(WorkerOptions):
    calibration: Calibration = Calibration()
    """How the ranges for int8 are found."""
    float_nodes: dict[Name, tuple[Name, ...]] = {}
    """By a case's name or glob, the nodes that are not quantized to int8. A node without a name
    goes by its result's, and an unknown name is an error. For ONNX Runtime only."""
    max_relative_l2: dict[Name, Annotated[float, Field(gt=0, lt=1)]] = {}
    """By a case's name or glob, the error allowed to each floating-point output, in place of the
    case's tolerance. It bounds only the whole output, and the record says so."""

    @property
    def precision(self) -> str | None:
        """The precision to which the config lowers every model, if it does."""
        raise NotImplementedError

    @property
    def why_no_float_nodes(self) -> str | None:
        """Why this config cannot leave single nodes in float, if it cannot."""
        raise NotImplementedError

    def paths(self) -> list[tuple[str, ...]]:
        """Return the keys of the settings that are paths relative to the config."""
        return [("calibration", "files")]

    @model_validator(mode="after")
    def _keys_by_case_take_effect(self) -> Self:
        if self.float_nodes and self.why_no_float_nodes:
            raise ValueError(f"'float_nodes' has no effect: {self.why_no_float_nodes}")
        if self.max_relative_l2 and self.precision is None:
            raise ValueError("'max_relative_l2' is for a config that lowers precision")
        return self

    def float_nodes_of(self, case: Case) -> list[str]:
        return sorted({name for names in _naming(self.float_nodes, case) for name in names})

    def error_bound(self, case: Case) -> float | None:
        return min(_naming(self.max_relative_l2, case), default=None)

    def case_patterns(self, suites: Collection[str]) -> set[str]:
        return {*self.float_nodes, *self.max_relative_l2}

    def for_case(self, case: Case, folder: Path) -> Self:
        settings = self.model_dump(exclude_unset=True, exclude=set(_BY_CASE))
        if nodes := self.float_nodes_of(case):
            settings["float_nodes"] = {_ANY_CASE: nodes}
        if bound := self.error_bound(case):
            settings["max_relative_l2"] = {_ANY_CASE: bound}
        return self.model_validate(settings)

    def for_piece(self) -> Self:
        whole_model_only: Any = {"calibration": {"files"}, **dict.fromkeys(_BY_CASE, True)}
        return self.model_validate(self.model_dump(exclude_unset=True, exclude=whole_model_only))

    def with_target(self, case: Case, float_nodes: Sequence[str], bound: float) -> Self:
        """Return the settings with these nodes of the case in float, and this error allowed."""
        settings, name = self.model_dump(exclude_unset=True), glob.escape(case.name)
        if float_nodes:
            settings["float_nodes"] = self.float_nodes | {name: float_nodes}
        settings["max_relative_l2"] = self.max_relative_l2 | {name: bound}
        return self.model_validate(settings)

    def moved(self, old: Path, new: Path) -> Self:
        """Return the settings of a config in the folder `old`, for one in the folder `new`."""
        settings = self.model_dump(exclude_unset=True)
        for *parents, key in self.paths():
            owner = settings
            for parent in parents:
                owner = owner.get(parent) or {}
            if owner.get(key) and not Path(owner[key]).is_absolute():
                owner[key] = os.path.relpath(old / owner[key], new)
        return self.model_validate(settings)


def _naming(by_pattern: Mapping[str, Value], case: Case) -> list[Value]:
    return [
        value
        for pattern, value in by_pattern.items()
        if any(names_path(pattern, path) for path in case.paths)
    ]
