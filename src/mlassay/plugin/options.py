"""The command-line options, and their translation for the pipeline."""

import argparse
import re
from pathlib import Path

import pytest
from pytest_timeout import get_env_settings

from mlassay.backends.protocol import Toolchains
from mlassay.pipeline.options import RunOptions
from mlassay.spec.config import CONFIG_FILES_VARIABLE, DEFAULT_CONFIG
from mlassay.system.remote_cache import REMOTE_CACHE_VARIABLE

_MOST_SHARDS = 256  # The most jobs that an Actions matrix may have.


def full_path(text: str) -> Path:
    return Path(text).expanduser().absolute()


def _count(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number of 1 or more")
    return int(text)


def _shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d+)/(\d+)", text.strip())
    if not found or not 1 <= int(found[1]) <= int(found[2]) <= _MOST_SHARDS:
        raise argparse.ArgumentTypeError(f"'{text}' is not I/N with 1 <= I <= N <= {_MOST_SHARDS}")
    return int(found[1]), int(found[2])


def add_options(parser: pytest.Parser) -> None:
    add = parser.getgroup("mlassay", "compiler tests (mlassay)").addoption
    add(
        "--config-files",
        nargs="+",
        action="extend",
        metavar="CONFIG",
        help=f"Config files, or names of bundled configs. Default: ${CONFIG_FILES_VARIABLE} "
        f"(separated by ';'), or {DEFAULT_CONFIG}.",
    )
    add("--skip-all-runs", action="store_true", help="Compile only. Needs no device.")
    add("--ignore-xfails", action="store_true", help="Show expected failures as failures.")
    add(
        "--skip-tests-missing-files",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="Skip a test whose Git LFS, remote or real-weights files cannot be had.",
    )
    add(
        "--strict-checks",
        action=argparse.BooleanOptionalAction,
        default=None,
        help="Fail on weak checks and stale list entries. Default: on for the bundled suites.",
    )
    add("--iree-bin-dir", type=full_path, metavar="DIR", help="Test this build of IREE.")
    add("--migraphx-root", type=full_path, metavar="DIR", help="Test this install of MIGraphX.")
    add(
        "--repeat",
        type=_count,
        default=1,
        metavar="N",
        help="Run each test N times; outputs that vary beyond its tolerance fail.",
    )
    add("--results-file", type=full_path, metavar="FILE", help="Write the records as JSON.")
    add(
        "--summary-file",
        type=full_path,
        metavar="FILE",
        help="Write the Markdown summary. Default: add it to $GITHUB_STEP_SUMMARY.",
    )
    add(
        "--cache-dir",
        dest="mlassay_cache",
        type=full_path,
        metavar="DIR",
        help="For modules, weights and downloads. Default: $MLASSAY_CACHE, or ~/.cache/mlassay.",
    )
    add("--no-compile-cache", action="store_true", help="Reuse no other run's compiled modules.")
    add(
        "--remote-cache",
        metavar="URL",
        help=f"Share compiled modules at an fsspec URL. Default: ${REMOTE_CACHE_VARIABLE}.",
    )
    add("--write-bundle", type=full_path, metavar="DIR", help="Keep the programs for --bundle.")
    add("--bundle", type=full_path, metavar="DIR", help="Run these programs; compile nothing.")
    add("--shard", type=_shard, metavar="I/N", help="Run the I-th of N parts of the tests.")
    add(
        "--durations-file",
        type=full_path,
        metavar="FILE",
        help="An earlier --results-file, by whose times shards are balanced and tests ordered.",
    )
    add("--cases-only", action="store_true", help=argparse.SUPPRESS)


def run_options(config: pytest.Config) -> RunOptions:
    given = config.option
    if given.bundle and given.write_bundle:
        raise pytest.UsageError("give --bundle or --write-bundle, not both")
    defaults, results = RunOptions(), given.results_file
    return RunOptions(
        cache_dir=given.mlassay_cache or defaults.cache_dir,
        remote_cache=given.remote_cache or defaults.remote_cache,
        compile_cache=not given.no_compile_cache,
        toolchains=Toolchains(
            given.iree_bin_dir, given.migraphx_root, given.bundle, given.write_bundle
        ),
        skip_all_runs=given.skip_all_runs,
        ignore_xfails=given.ignore_xfails,
        skip_missing_files=given.skip_tests_missing_files,
        strict_checks=given.strict_checks,
        timeout=get_env_settings(config).timeout if hasattr(given, "timeout") else None,
        retries=int(_retry_setting(config, "retries")),
        retry_delay=_retry_setting(config, "retry_delay"),
        repeat=given.repeat,
        images_dir=results.with_name(f"{results.stem}-images") if results else None,
    )


def _retry_setting(config: pytest.Config, name: str) -> float:
    if not hasattr(config.option, name):  # pytest-retry is switched off.
        return 0
    value = getattr(config.option, name)
    return float(config.getini(name) if value is None else value)
