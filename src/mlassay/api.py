"""`mlassay.run` and `mlassay.add`: what the commands of those names do, as functions."""

import argparse
import os
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NoReturn
from warnings import warn

import numpy as np

from mlassay.cases.case import OPT_IN_MARK, Case
from mlassay.cases.walk import find_cases, locate
from mlassay.ci.runner import identify_job
from mlassay.config.configs import load_configs
from mlassay.config.reading import did_you_mean
from mlassay.errors import UnfitError
from mlassay.machine.facts import bundle_root
from mlassay.options import full_path
from mlassay.pipeline.options import RunOptions, add_run_options, run_option_table, run_options
from mlassay.pipeline.preflight import check_lists, probe_all, refuse_unfit, targets_for
from mlassay.pipeline.workspace import Workspace
from mlassay.records import Results
from mlassay.storage.cache import Cache, default_cache_root

StrPath = str | os.PathLike[str]


def run(
    *cases: StrPath | Case,
    configs: StrPath | Sequence[StrPath] | None = None,
    full: bool = False,
    **options: Any,
) -> Results:
    """Test cases under configs, one after another, and return their records.

    Each case is a path that `mlassay run` takes, or a `Case`; with none, the bundled suites run.
    `configs` are files or the names of bundled configs, and `full` includes the full-size models.
    `options` are the command's, spelt as in `skip_all_runs=True` or `timeout=60`.

    A red test does not raise: see `Results.green`. A bad config or an unfit machine raises
    `MlassayError` before any test runs.
    """
    identify_job()
    started, clock = datetime.now(UTC), time.monotonic()
    workspace = Workspace(_parse_options(options))
    workspace.check_writable()
    cases = cases or (bundle_root() / "suites",)
    paths = [locate(item) for item in cases if not isinstance(item, Case)]
    found = find_cases(paths, workspace.cache, directories=workspace.options.directories)
    chosen = [case for case in found if full or OPT_IN_MARK not in case.marks]
    left_out = len(found) - len(chosen)
    chosen += [case for case in cases if isinstance(case, Case)]
    if not chosen:
        raise UnfitError(
            "these are all full-size models: give full=True" if found else "no case found"
        )

    if isinstance(configs, str | os.PathLike):
        configs = [configs]
    names = [os.fspath(config) for config in configs or ()]
    targets = targets_for(load_configs(names), chosen, workspace)
    records = []
    try:
        probe_all(targets, chosen)
        refuse_unfit(targets)
        warnings = check_lists(targets, chosen, paths)
        if left_out:
            warnings.append(f"full-size cases left out: {left_out}; full=True includes them")
        for case in chosen:
            records += [target.test(case) for target in targets if target.config.is_for(case)]
    finally:
        workspace.close(keep=not all(record.outcome.green for record in records))
    return Results(
        file_format="mlassay_results_v1",
        started=started,
        seconds=time.monotonic() - clock,
        warnings=warnings,
        records=records,
    )


def add(
    model: Any,
    *,
    to: StrPath,
    inputs: Any = (),
    expected: Any = (),
    data_sets: Sequence[Mapping[str, Any]] = (),
    calls: Sequence[Any] = (),
    dims: Mapping[str, int | Sequence[int]] | None = None,
    dynamic: bool = False,
    ranges: Mapping[str, tuple[float, float]] | None = None,
    seed: int = 0,
    trust: str | None = None,
    function: str | None = None,
    reference_config: StrPath | None = None,
    layers: bool = False,
    parameters: StrPath | Mapping[str, StrPath] | None = None,
    force: bool = False,
    cache_dir: StrPath | None = None,
) -> Path:
    """Make a model a case in the folder `to`, and return that folder, which `run` takes.

    `model` is a `torch.nn.Module`, or what `mlassay add` takes: an ONNX, .pt2 or MLIR file, or a
    Model Zoo folder. `inputs` and `expected` hold arrays, PyTorch tensors or files, by name or in
    the model's order. Inputs that are not given are seeded, within `ranges` if given; a module
    needs all of its inputs, to be traced with. For several tests of one program, `data_sets`
    holds a mapping with the keys `inputs` and `expected` for each. For a module with state,
    `calls` holds the inputs of successive calls, each of which is a test.

    The other keywords are the command's options. What the command would print as a warning is
    issued as one.
    """
    from mlassay.adding.add import add_model
    from mlassay.adding.request import AddRequest, UserData, as_given

    data = [UserData(as_given(inputs), as_given(expected))]
    if data_sets:
        if data[0].inputs or data[0].expected:
            raise TypeError("with data_sets, give 'inputs' and 'expected' in each of them")
        if unknown := {key for one in data_sets for key in one} - {"inputs", "expected"}:
            raise TypeError(f"a data set has 'inputs' and 'expected', but no '{min(unknown)}'")
        data = [
            UserData(as_given(one.get("inputs", ())), as_given(one.get("expected", ())))
            for one in data_sets
        ]
    if calls:
        if data_sets or data[0].inputs or data[0].expected:
            raise TypeError("'calls' takes the place of 'inputs', 'expected' and 'data_sets'")
        data = [UserData(as_given(one), name=f"step_{n}") for n, one in enumerate(calls)]
    sizes = {name: tuple(np.ravel(size).tolist()) for name, size in (dims or {}).items()}
    archives = {"": parameters} if isinstance(parameters, str | os.PathLike) else parameters or {}
    request = AddRequest(
        data,
        is_sequence=bool(calls),
        sizes=sizes,
        ranges=ranges or {},
        seed=seed,
        dynamic=dynamic,
        trusted=trust,
        function=function,
        reference_config=os.fspath(reference_config) if reference_config else None,
        layers=layers,
        parameters={scope: full_path(os.fspath(file)) for scope, file in archives.items()},
        force=force,
    )
    folder = full_path(os.fspath(to))
    cache = Cache(Path(cache_dir).expanduser() if cache_dir else default_cache_root())
    for warning in add_model(model, folder, request, cache, lambda _line: None):
        warn(warning, stacklevel=2)
    return folder


class _KeywordParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UnfitError(message)


def _parse_options(keywords: Mapping[str, Any]) -> RunOptions:
    """Go through the commands' own table, so that a keyword is checked as its option is."""
    parser = _KeywordParser()
    add_run_options(parser.add_argument)
    parsed = parser.parse_args([])
    flags = {option.name: option.flag for option in run_option_table()}
    del flags["config_files"]
    for name, value in keywords.items():
        if name not in flags:
            hint = did_you_mean(name, [*flags, "configs", "full"])
            raise TypeError(f"run() has no option '{name}'{hint}")
        if value is None or isinstance(value, bool):
            setattr(parsed, name, value)
        else:
            parser.parse_args([f"{flags[name]}={value}"], parsed)
    return run_options(parsed)
