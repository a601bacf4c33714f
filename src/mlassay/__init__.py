"""A regression and benchmark suite for ML compilers. The names here are its public interface.

They are imported on first use, so that the command starts quickly.

PYTEST_DONT_REWRITE: `mlassay run` imports this package before pytest starts.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from mlassay.compat import moved

if TYPE_CHECKING:
    from mlassay.api import add, run
    from mlassay.backends.interface import Backend, Timing, Toolchains
    from mlassay.backends.job import Job, Program
    from mlassay.cases.walk import CaseFormat
    from mlassay.numerics.compare import Reference
    from mlassay.numerics.element_types import Tensor
    from mlassay.numerics.tolerance import Tolerance
    from mlassay.plugin.fixture import Assay
    from mlassay.records import (
        Extent,
        Failure,
        FailureKind,
        Outcome,
        Record,
        Results,
        Stack,
        Stage,
        read_results,
        write_results,
    )
    from mlassay.spec.cases import Argument, Case, FileFinder, Flag, Invocation
    from mlassay.spec.config import Config
    from mlassay.spec.section import Section
    from mlassay.spec.suite import Suite
    from mlassay.system.command import Command
    from mlassay.system.errors import BadFileError, MlassayError, UnfitError
    from mlassay.system.options import Option

__all__ = [
    "Argument",
    "Assay",
    "Backend",
    "BadFileError",
    "Case",
    "CaseFormat",
    "Command",
    "Config",
    "Extent",
    "Failure",
    "FailureKind",
    "FileFinder",
    "Flag",
    "Invocation",
    "Job",
    "MlassayError",
    "Option",
    "Outcome",
    "Program",
    "Record",
    "Reference",
    "Results",
    "Section",
    "Stack",
    "Stage",
    "Suite",
    "Tensor",
    "Timing",
    "Tolerance",
    "Toolchains",
    "UnfitError",
    "add",
    "read_results",
    "run",
    "write_results",
]

_NAMES_BY_MODULE = {
    "api": "add run",
    "backends.interface": "Backend Timing Toolchains",
    "backends.job": "Job Program",
    "cases.walk": "CaseFormat",
    "numerics.compare": "Reference",
    "numerics.element_types": "Tensor",
    "numerics.tolerance": "Tolerance",
    "plugin.fixture": "Assay",
    "records": "Extent Failure FailureKind Outcome Record Results Stack Stage "
    "read_results write_results",
    "spec.cases": "Argument Case FileFinder Flag Invocation",
    "spec.config": "Config",
    "spec.section": "Section",
    "spec.suite": "Suite",
    "system.command": "Command",
    "system.errors": "BadFileError MlassayError UnfitError",
    "system.options": "Option",
}

if not TYPE_CHECKING:  # A type checker would accept any misspelt name.

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names.split():
                return getattr(import_module(f"mlassay.{module}"), name)
        raise AttributeError(f"module 'mlassay' has no attribute '{name}'")


moved.install()
