from .api import add, run
from .backends.interface import Backend, Timing, Toolchains
from .backends.job import Job, Program
from .cases.case import Argument, Case, FileFinder, Flag, Invocation
from .cases.suite import Suite
from .cases.walk import CaseFormat
from .config.configs import Config, Section
from .errors import BadFileError, MlassayError, UnfitError
from .numerics.compare import Reference
from .numerics.element_types import Tensor
from .numerics.tolerance import Tolerance
from .options import Option
from .plugin.fixture import Assay
from .process.running import Command
from .records import (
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
