"""What a back end must offer, and finding those that are installed."""

import shlex
import shutil
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

from mlassay.backends.job import Job, Program
from mlassay.cases.calibration import Sample
from mlassay.cases.case import Case, Flag, Invocation
from mlassay.config.configs import Config, Section
from mlassay.config.entry_points import BACKENDS, registered
from mlassay.errors import UnfitError
from mlassay.numerics.element_types import Tensor
from mlassay.options import Option, full_path
from mlassay.records import Stack, Stage
from mlassay.storage.files import MIB

Range = tuple[float, float]
"""The least and the greatest value that a tensor's int8 levels must cover."""

LARGEST_COPIED = 20 * MIB
"""GitHub takes no attachment over 25 MB."""
OUTPUT_FOLDER = "out"
IR_FOLDER = "ir"

TIME_KERNELS = Option(
    "--time-kernels",
    action="store_true",
    help="compile a benchmark of each IREE kernel, so that it can be timed alone on a GPU",
)
"""A back end that needs more than its usual timing to time kernels lists this in its `options`."""
COMPILE_FLAG = Option(
    "--compile-flag",
    action="append",
    metavar="FLAG",
    help="add a flag to those of IREE's configs, as in --compile-flag=--iree-opt-level=O3",
)
"""A back end whose compiler takes flags lists this in its `options`."""


@dataclass(frozen=True, kw_only=True)
class Int8Plan:
    """The defaults are the plainest scheme: one symmetric scale for each operand of a product."""

    samples: Sequence[Sample]
    """The calibration samples. There are none if a table gives the ranges."""
    ranges: Mapping[str, Range] | None = None
    """What the stack's calibration found. None stands for the extremes over the samples."""
    operators: Collection[str] = ("Conv", "Gemm", "MatMul")
    symmetric: bool = True
    """Activations have no zero point. Weights never have one."""
    per_channel: bool = False
    rounds_in_place: bool = False
    """A node's result is rounded too, and every reader of a rounded tensor gets its rounding."""
    float_nodes: Collection[str] = ()


@dataclass
class Reproducer:
    """All names are relative to the folder, so that it can be moved."""

    folder: Path
    dump_ir: bool = False
    failed_stage: Stage | None = None
    preamble: list[str] = field(default_factory=list)
    """Shell lines that come first. `require PACKAGE PYTHON...` stops if that Python lacks it."""
    commands: list[tuple[Stage, str]] = field(default_factory=list)
    results: list[str | None] = field(default_factory=list)
    """For each reference, the .npy file or raw buffer to which the commands write its result."""
    large_weights: dict[str, Path] = field(default_factory=dict)
    """By the name under which the commands expect it, each file that is too large to copy."""
    requirements: list[str] = field(default_factory=list)
    """For pip."""
    tools: set[str] = field(default_factory=set)
    """The programs that the commands name."""
    tool_folders: list[Path] = field(default_factory=list)
    """Where this machine has them."""
    with_driver: "Reproducer | None" = None
    """The same with only the stack's own command-line tool, which may not show the failure."""
    _names: dict[Path, str] = field(default_factory=dict)

    def add(self, origin: Path, name: str, *, weights: bool = False) -> str:
        """Copy a file or a folder in, once, and return its name here."""
        if origin in self._names:
            return self._names[origin]
        place = Path(name)
        while str(place) in self._names.values():
            place = place.with_stem(f"{place.stem}_")
        self._names[origin] = str(place)
        (self.folder / place).parent.mkdir(parents=True, exist_ok=True)
        if origin.is_dir():
            shutil.copytree(origin, self.folder / place, ignore=shutil.ignore_patterns(".*"))
        elif weights and origin.stat().st_size > LARGEST_COPIED:
            self.large_weights[str(place)] = origin
        else:
            shutil.copyfile(origin, self.folder / place)
        return str(place)

    def command(self, stage: Stage, argv: Sequence[str]) -> None:
        words = (("\\\n  " if word.startswith("-") else "") + shlex.quote(word) for word in argv)
        self.commands.append((stage, " ".join(words)))
        self.tools.add(argv[0])


@dataclass(frozen=True)
class Toolchains:
    """Where programs come from and go, when that is not the installed compiler and the cache."""

    options: Mapping[str, Any] = field(default_factory=dict)
    """The values of the back ends' own options, by flag. Those not given are left out."""
    bundle: Path | None = None
    write_bundle: Path | None = None

    def value_of(self, option: Option) -> Any:
        return self.options.get(option.flag)

    def with_value(self, option: Option, value: Any) -> Self:
        return replace(self, options={**self.options, option.flag: value})


@dataclass(frozen=True)
class Timing:
    """What a stack's own timer measured in one process, after warming up."""

    timer: str
    latencies_ms: tuple[float, ...]
    kernels_ms: Mapping[str, float] = field(default_factory=dict)
    """Time per inference by kernel, where the stack reports it."""
    launches: Mapping[str, int] = field(default_factory=dict)
    """Of each of those kernels in one inference, if the program's own kernels do not say."""


class Backend(ABC):
    """One stack under one config. A subclass registers under the entry points `mlassay.backends`.

    Each process of a run makes one instance for each config, and calls `compile` and `calls` for
    each case that it `accepts`. A benchmark goes on to call `measure` again and again. `probe` is
    called before the tests, though not in every process, and again after a failure that may be the
    machine's.

    For a failure of the stack, which a list may excuse, a method raises `job.fail(...)`. For a
    fault of the case it raises `BadFileError`, and for one of the machine `UnfitError`.
    """

    section: ClassVar[type[Section]]
    """The model of its settings in a config."""
    options: ClassVar[tuple[Option, ...]] = ()
    """Its command-line options, which every command that runs cases offers."""
    build_option: ClassVar[Option | None] = None
    """The one of them that names a local build's folder. Comparing and bisecting builds vary it."""
    release_packages: ClassVar[tuple[str, ...]] = ()
    """Packages that make such a folder when pip installs them, for bisecting releases."""
    has_bundles: ClassVar[bool] = False
    """It can compile on one machine, and run the programs on another."""

    precision: str | None = None
    """The precision to which the config lowers every model, if it does."""
    built_on: tuple[str, ...] = ()
    """Other back ends whose compilers it uses. Their recordings do not verify it."""
    gpu: str | None = None
    """What a run must lease: `hip` or `cuda` for any such device, or one by its URI."""
    compiles_on_gpu: bool = False
    """Its compiles need that device too, and take it with `job.lease_gpu`."""
    invocation_flags: Sequence[Flag] = ()
    """Inputs and thresholds that the config gives to cases."""

    def __init__(self, config: Config, toolchains: Toolchains) -> None:
        self.config, self.toolchains = config, toolchains

    @abstractmethod
    def accepts(self, case: Case) -> bool:
        """Tell whether the case has a form that this stack reads."""

    def fit_checks(self, job: Job, invocation: Invocation) -> Invocation:
        """Return the invocation with the tolerances that only the config's settings can decide."""
        return invocation

    @abstractmethod
    def probe(self, job: Job, cases: Sequence[Case], *, run: bool) -> Stack:
        """Try the config on a trivial model, and with `run` its device; or raise `UnfitError`."""

    @abstractmethod
    def compile(self, job: Job) -> Program:
        """Compile the job's case. `job.compile_once` caches the work."""

    @abstractmethod
    def run(self, job: Job, program: Program, invocation: Invocation) -> list[Tensor | None]:
        """Return one result for each of the invocation's references; None where that is None.

        The pipeline calls only `calls`, which by default calls this with a device leased.
        """

    def calls(
        self, job: Job, program: Program, invocation: Invocation, spare_seconds: float
    ) -> Iterator[list[Tensor | None]]:
        """Yield what `run` returns, then the results of a second call in one process.

        Leave out the second if it would add more than `spare_seconds`, or the stack cannot make it.
        Hold `job.lease_gpu` only while the device is in use, and never across a `yield`: other
        tests can then run while this one's inputs are written and its results compared.
        """
        with job.lease_gpu():
            results = self.run(job, program, invocation)
        yield results

    def measure(self, job: Job, program: Program, invocation: Invocation, seconds: float) -> Timing:
        """Warm up, then time the invocation for about `seconds`, in one fresh process."""
        raise UnfitError(f"the back end {self.config.settings.backend} cannot time a program")

    def shared_timing(self, job: Job, program: Program, invocation: Invocation) -> object | None:
        """Return what `measure_together` needs to time this call, or None if it cannot.

        It goes into a JSON file, and may name files in the job's folder.
        """
        return None

    def measure_together(self, job: Job, listed: Path, seconds: float) -> list[Timing]:
        """Warm up and time each of the listed calls for about `seconds`, all in one process."""
        raise NotImplementedError

    def time_kernels(self, job: Job, program: Program) -> dict[str, float]:
        """Time `job.timed_kernels`, each alone. Only a back end with `TIME_KERNELS` is asked."""
        return {}

    def time_once(
        self, job: Job, program: Program, invocation: Invocation, flags: Sequence[str]
    ) -> Timing:
        """Run the stack's timer with a test's own flags, and return each repetition's time."""
        raise UnfitError(f"the back end {self.config.settings.backend} cannot time a test")

    def reproduce(self, job: Job, reproducer: Reproducer, invocation: Invocation | None) -> None:
        """Add the files and commands that repeat a finished job without mlassay."""
        raise UnfitError(f"the back end {self.config.settings.backend} writes no reproducers")

    def write_kernel(self, job: Job, name: str, folder: Path) -> None:
        """Fill the folder with text files: one kernel's source, code and benchmark."""
        raise UnfitError(f"the back end {self.config.settings.backend} cannot write a kernel")

    def int8_plan(self, job: Job) -> Int8Plan:
        """Calibrate, and say how the job's case is quantized. It needs no device."""
        raise UnfitError(f"the back end {self.config.settings.backend} does not quantize")


def installed_backends() -> Mapping[str, type[Backend]]:
    return registered(BACKENDS)


def old_build_option(build_option: Option) -> Option:
    """Return the option that names such a build for the old side of a comparison."""
    flag = f"--against{build_option.flag[1:]}"
    text = f"compare with this build, given as for {build_option.flag}"
    return Option(flag, type=full_path, metavar="DIR", help=text)


def backend_of(config: Config) -> type[Backend]:
    return installed_backends()[config.settings.backend]


def create_backend(config: Config, toolchains: Toolchains) -> Backend:
    backend = backend_of(config)
    if (toolchains.bundle or toolchains.write_bundle) and not backend.has_bundles:
        name = config.settings.backend
        raise UnfitError(f"{config.path}: {name} compiles where it runs, so it has no bundles")
    return backend(config, toolchains)
