"""A pytest session's options: our own, their defaults, and those that other plugins declare."""

import argparse
import os
import re
from dataclasses import replace
from pathlib import Path

import pytest
from pytest_timeout import get_env_settings

from mlassay.cases.walk import locate
from mlassay.config.configs import CONFIG_FILES_VARIABLE
from mlassay.errors import MlassayError
from mlassay.machine.facts import bundle_root
from mlassay.options import Option, full_path
from mlassay.pipeline import options
from mlassay.pipeline.options import RunOptions
from mlassay.plugin import patches
from mlassay.storage.cache import digest_of

_MOST_SHARDS = 256  # The most jobs that an Actions matrix may have.
_CONFIG_FILE_VARIABLE = "IREE_TEST_CONFIG_FILE"


def _shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d+)/(\d+)", text.strip())
    if not found or not 1 <= int(found[1]) <= int(found[2]) <= _MOST_SHARDS:
        raise argparse.ArgumentTypeError(f"'{text}' is not I/N with 1 <= I <= N <= {_MOST_SHARDS}")
    return int(found[1]), int(found[2])


SESSION_OPTIONS = (
    Option("--results-file", type=full_path, metavar="FILE", help="write the records as JSON"),
    Option(
        "--summary-file",
        type=full_path,
        metavar="FILE",
        help="write the Markdown summary (default: add it to $GITHUB_STEP_SUMMARY)",
    ),
    Option("--shard", type=_shard, metavar="I/N", help="run the I-th of N parts of the tests"),
    Option(
        "--durations-file",
        type=full_path,
        metavar="FILE",
        help="an earlier --results-file, by whose times shards are balanced and tests ordered",
    ),
    Option(
        "--reuse-results",
        type=full_path,
        metavar="FILE",
        help="an earlier --results-file; a test keeps its result if nothing it depends on differs",
    ),
    # The three by which IREE's workflows name their tests and summaries.
    Option(
        "--test-file-directory",
        type=full_path,
        metavar="DIR",
        help="run the tests here; a PATH outside it is taken for the old harness, and ignored",
    ),
    Option(
        "--job-summary-path",
        type=full_path,
        metavar="DIR",
        help="write the summary and the results here, as job_summary.md and job_summary.json",
    ),
    Option(
        "--test-config-file",
        metavar="CONFIG",
        help=f"one more config, as onnx_models names it (default: ${_CONFIG_FILE_VARIABLE})",
    ),
    Option("--cache-modules", action="store_true", help="has no effect: modules are always cached"),
    Option("--cases-only", action="store_true", help=argparse.SUPPRESS),
)


def add_options(parser: pytest.Parser) -> None:
    add = parser.getgroup("mlassay", "compiler tests (mlassay)").addoption
    # pytest-timeout and pytest-retry declare these two, and the pipeline takes their values.
    options.add_run_options(add, leave_out=("--timeout", "--retries"))
    for option in SESSION_OPTIONS:
        option.add_to(add)


def is_guest(config: pytest.Config) -> bool:
    """Tell whether another project loaded the plugin for the fixture, beside tests of its own."""
    return config.pluginmanager.has_plugin("mlassay.plugin") and not config.option.cases_only


def set_defaults(config: pytest.Config) -> None:
    if not (config.option.help or config.option.version or is_guest(config)):
        _default_to_bundled_suites(config)
        _translate_iree_options(config)
        _keep_pytests_cache_out_of_suites(config)
    if name := config.option.test_config_file:
        config.option.config_files = [*(config.option.config_files or ()), name]


def run_options(config: pytest.Config) -> RunOptions:
    given, results = config.option, config.option.results_file
    try:
        shared = options.run_options(given)
    except MlassayError as error:
        raise pytest.UsageError(str(error)) from error
    return replace(
        shared,
        timeout=get_env_settings(config).timeout if hasattr(given, "timeout") else None,
        retries=int(_retry_setting(config, "retries")),
        retry_delay=_retry_setting(config, "retry_delay"),
        images_dir=results.with_name(f"{results.stem}-images") if results else None,
    )


def _retry_setting(config: pytest.Config, name: str) -> float:
    if not hasattr(config.option, name):  # pytest-retry is switched off.
        return 0
    value = getattr(config.option, name)
    return float(config.getini(name) if value is None else value)


def _default_to_bundled_suites(config: pytest.Config) -> None:
    """Outside the checkout, no path means the bundled suites, and `suites/sdxl` one of them."""
    if config.args_source is pytest.Config.ArgsSource.INVOCATION_DIR:
        cwd = config.invocation_params.dir
        if config.option.cases_only or not cwd.is_relative_to(bundle_root() / "suites"):
            config.args[:] = [str(bundle_root() / "suites")]
    for index, argument in enumerate(config.args):
        path, colons, test = argument.partition("::")
        if not Path(path).exists() and locate(path).exists():
            config.args[index] = f"{locate(path)}{colons}{test}"


def _translate_iree_options(config: pytest.Config) -> None:
    """Express the options of IREE's workflows in terms of our own."""
    given = config.option
    if not (given.config_files or os.environ.get(CONFIG_FILES_VARIABLE)):
        given.test_config_file = given.test_config_file or os.environ.get(_CONFIG_FILE_VARIABLE)
    summaries: Path | None = given.job_summary_path
    if tests := given.test_file_directory:
        inside = [path for path in config.args if full_path(path).is_relative_to(tests)]
        config.args[:] = inside or [str(tests)]
        if not summaries and (variable := os.environ.get("JOB_SUMMARY_PATH")):
            summaries = full_path(variable)
    if summaries:
        given.summary_file = given.summary_file or summaries / "job_summary.md"
        given.results_file = given.results_file or summaries / "job_summary.json"


def _keep_pytests_cache_out_of_suites(config: pytest.Config) -> None:
    """pytest keeps what --lf needs in its root folder, which may be a user's suite."""
    if not config.pluginmanager.has_plugin("cacheprovider") or config.rootpath == bundle_root():
        return
    if config.getini("cache_dir") == ".pytest_cache":
        folder = run_options(config).cache_dir / "pytest" / digest_of(str(config.rootpath))[:16]
        patches.set_cache_folder(config, folder)
