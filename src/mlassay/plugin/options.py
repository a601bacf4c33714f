"""The options that only a pytest session has, and those that come from other plugins."""

import argparse
import re
from dataclasses import replace

import pytest
from pytest_timeout import get_env_settings

from mlassay.errors import MlassayError
from mlassay.options import Option, full_path
from mlassay.pipeline import options
from mlassay.pipeline.options import RunOptions
from mlassay.plugin import iree_workflows

_MOST_SHARDS = 256  # The most jobs that an Actions matrix may have.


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
    *iree_workflows.OPTIONS,
    Option("--cases-only", action="store_true", help=argparse.SUPPRESS),
)


def add_options(parser: pytest.Parser) -> None:
    add = parser.getgroup("mlassay", "compiler tests (mlassay)").addoption
    # pytest-timeout and pytest-retry declare these two, and the pipeline takes their values.
    options.add_run_options(add, leave_out=("--timeout", "--retries"))
    for option in SESSION_OPTIONS:
        option.add_to(add)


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
