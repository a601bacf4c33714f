"""What the user asks of a run, and the one table of options by which every command takes it."""

import argparse
import os
import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from mlassay.backends.interface import Toolchains, installed_backends
from mlassay.cases.suite import NO_DIRECTORIES, Directories, Suite
from mlassay.config.configs import CONFIG_FILES_VARIABLE, DEFAULT_CONFIG
from mlassay.errors import UnfitError
from mlassay.options import CACHE_DIR, Option, count, full_path, is_given
from mlassay.storage.cache import REMOTE_CACHE_VARIABLE, default_cache_root

DEFAULT_TIMEOUT_SECONDS = 1800.0
_FOLDER = {"type": full_path, "metavar": "DIR"}
DIRECTORY_OPTIONS = {
    "modules": Option(
        "--module-directory", **_FOLDER, help="where torch_models' module definitions are"
    ),
    "external": Option(
        "--external-file-directory", **_FOLDER, help="where tests' tuning specs and pipelines are"
    ),
    "artifacts": Option(
        "--artifact-directory", **_FOLDER, help="use the downloads that iree-test-suites left here"
    ),
}
"""By their fields in `Directories`."""
DIRECTORY_FLAGS = [option.flag for option in DIRECTORY_OPTIONS.values()]


@dataclass(frozen=True)
class RunOptions:
    cache_dir: Path = field(default_factory=default_cache_root)
    compile_cache: bool = True
    remote_cache: str | None = field(default_factory=lambda: os.environ.get(REMOTE_CACHE_VARIABLE))
    toolchains: Toolchains = field(default_factory=Toolchains)
    skip_all_runs: bool = False
    ignore_xfails: bool = False
    skip_missing_files: bool = True
    strict_checks: bool | None = None
    """None leaves it to each suite."""
    timeout: float | None = None
    """None leaves it to each suite, and 0 means no deadline."""
    retries: int = 0
    retry_delay: float = 0.0
    repeat: int = 1
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    """Shared by the workers of one run."""
    images_dir: Path | None = None
    """For pictures of wrong images. By default they go with the test's scratch files."""
    ignore_goldens: bool = False
    directories: Directories = NO_DIRECTORIES

    def is_strict(self, suite: Suite) -> bool:
        return suite.settings.strict_checks if self.strict_checks is None else self.strict_checks

    def seconds_allowed(self, suite: Suite, *, on_gpu: bool = False) -> float | None:
        if self.timeout is not None:
            return self.timeout if self.timeout > 0 else None
        if on_gpu and suite.settings.gpu_timeout:
            return suite.settings.gpu_timeout
        return suite.settings.timeout or DEFAULT_TIMEOUT_SECONDS


def run_option_table() -> list[Option]:
    """Return the options that `run`, `bench` and triage share, the back ends' own included."""
    either = argparse.BooleanOptionalAction
    return [
        Option(
            "--config-files",
            nargs="+",
            action="extend",
            metavar="CONFIG",
            help=f"config files, or names of bundled configs (default: ${CONFIG_FILES_VARIABLE}, "
            f"separated by ';', or else {DEFAULT_CONFIG})",
        ),
        Option("--skip-all-runs", action="store_true", help="compile only, which needs no device"),
        Option("--ignore-xfails", action="store_true", help="show expected failures as failures"),
        Option(
            "--ignore-goldens",
            action="store_true",
            help="record figures, but hold them to no golden value, nor to a model list's limits",
        ),
        Option(
            "--skip-tests-missing-files",
            action=either,
            default=True,
            help="skip a test whose Git LFS, remote or real-weights files are not available",
        ),
        Option(
            "--strict-checks",
            action=either,
            default=None,
            help="fail on weak checks and stale list entries (default: on for the bundled suites)",
        ),
        Option(
            "--repeat",
            type=count,
            default=1,
            metavar="N",
            help="run each test N times, and fail it if its outputs vary beyond its tolerance",
        ),
        Option(
            "--timeout",
            type=float,
            metavar="SECONDS",
            help="the limit for each test and timed process; 0 for none (default: the suite's)",
        ),
        Option(
            "--retries",
            type=int,
            metavar="N",
            help="retry a test up to N times after a fault that may be temporary",
        ),
        CACHE_DIR,
        Option("--no-compile-cache", action="store_true", help="compile everything again"),
        Option(
            "--remote-cache",
            metavar="URL",
            help=f"share compiled programs at an fsspec URL (default: ${REMOTE_CACHE_VARIABLE})",
        ),
        Option("--write-bundle", **_FOLDER, help="save the compiled programs here, for --bundle"),
        Option(
            "--bundle",
            **_FOLDER,
            help="run the programs that --write-bundle saved, and compile nothing",
        ),
        *DIRECTORY_OPTIONS.values(),
        *backend_options(),
    ]


def backend_options() -> list[Option]:
    return [option for backend in installed_backends().values() for option in backend.options]


def add_run_options(
    add_argument: Callable[..., object],
    leave_out: Collection[str] = (),
    hidden: Collection[str] = (),
) -> None:
    """Both lists hold flags that have no effect on the command, and so are not in its help.

    Those in `leave_out` are refused. Those in `hidden` are accepted, since scripts may pass them.
    """
    for option in run_option_table():
        if option.flag not in leave_out:
            option.add_to(add_argument, hidden=option.flag in hidden)


def run_options(parsed: argparse.Namespace) -> RunOptions:
    """Turn what a parser made of the table into options for the pipeline."""
    given = {option.flag: option.value_in(parsed) for option in run_option_table()}
    if given["--bundle"] and given["--write-bundle"]:
        raise UnfitError("give --bundle or --write-bundle, not both")
    of_backends = {o.flag: given[o.flag] for o in backend_options() if is_given(given[o.flag])}
    defaults = RunOptions()
    return RunOptions(
        cache_dir=given["--cache-dir"] or defaults.cache_dir,
        compile_cache=not given["--no-compile-cache"],
        remote_cache=given["--remote-cache"] or defaults.remote_cache,
        toolchains=Toolchains(of_backends, given["--bundle"], given["--write-bundle"]),
        skip_all_runs=bool(given["--skip-all-runs"]),
        ignore_xfails=bool(given["--ignore-xfails"]),
        skip_missing_files=bool(given["--skip-tests-missing-files"]),
        strict_checks=given["--strict-checks"],
        timeout=given["--timeout"],
        retries=int(given["--retries"] or 0),
        repeat=given["--repeat"] or 1,
        ignore_goldens=bool(given["--ignore-goldens"]),
        directories=directories_in(parsed),
    )


def directories_in(parsed: argparse.Namespace) -> Directories:
    return Directories(**{name: o.value_in(parsed) for name, o in DIRECTORY_OPTIONS.items()})
