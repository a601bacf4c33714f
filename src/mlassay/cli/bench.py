"""Verify cases, time them with each stack's own timer, and hold them against their baselines.

With --against-*, each case is timed in turns with an old config or an old compiler, and the two
are compared with each other instead. The exit code is 1 for a failure or a regression.
"""

import argparse
import os
import sys
from dataclasses import replace
from pathlib import Path

from mlassay.backends.protocol import Toolchains
from mlassay.cli import common, perf_common
from mlassay.export.generated_suites import cases_under
from mlassay.perf.baselines import Baselines
from mlassay.perf.benchmarking import Side, benchmark_all, choose_cases
from mlassay.perf.comparison import compare_runs
from mlassay.perf.gate import check_all
from mlassay.perf.results import Benchmark, BenchmarkRun, write_run
from mlassay.perf.sampling import Effort
from mlassay.pipeline.target import Target
from mlassay.pipeline.workspace import Workspace
from mlassay.report import benchmarks as report
from mlassay.report import perf_wording as words
from mlassay.report import wording
from mlassay.report.comparison import render_comparison
from mlassay.spec.case import Case
from mlassay.spec.config import DEFAULT_CONFIG, find_config, load_config, load_configs
from mlassay.spec.suite import SuiteFinder
from mlassay.system.errors import BadFileError, UnfitError
from mlassay.system.machine import bundle_root
from mlassay.system.progress import Progress

_BASELINES = Path("benchmarks/baselines")
_INTERRUPTED = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    path, add = common.full_path, parser.add_argument
    add("paths", nargs="+", type=path, metavar="PATH", help="a case's folder, or a tree of them")
    common.add_config_files(parser, default=DEFAULT_CONFIG)
    add("--weights", choices=("seeded", "splats", "real_weights"), help="default: the case's first")
    add("--full", action="store_true", help="include the full-size models")
    add("--skip-all-runs", action="store_true", help="only dispatch counts and sizes; no device")
    add("--timeout", type=float, metavar="SECONDS", help="for the test, and for each timed process")
    add("--no-compile-cache", action="store_true", help="compile afresh, for a new compile time")
    add("--results-file", type=path, metavar="FILE", help="write the figures and samples as JSON")
    perf_common.add_summary_file(parser)
    common.add_toolchains(parser)

    add = parser.add_argument_group("sampling").add_argument
    perf_common.add_budget(add, "for each case and config")
    add(
        "--precision",
        type=perf_common.percentage,
        default=Effort.precision,
        metavar="PERCENT",
        help=f"stop early at an interval this tight (default: {100 * Effort.precision:g})",
    )

    perf_common.add_rules(parser)
    add = parser.add_argument_group("baselines").add_argument
    add("--baselines", type=path, metavar="DIR", help=f"default: {_BASELINES}")
    add("--update-baseline", action="store_true", help="make this run the baseline")

    add = parser.add_argument_group("the old side of an interleaved comparison").add_argument
    add("--against-config", metavar="CONFIG")
    add("--against-iree-bin-dir", type=path, metavar="DIR")
    add("--against-migraphx-root", type=path, metavar="DIR")
    add("--against-results-file", type=path, metavar="FILE", help="write its figures and samples")


def run(args: argparse.Namespace) -> int:
    for path in filter(None, (args.results_file, args.against_results_file, args.summary_file)):
        _check_writable(path)
    options = replace(
        common.run_options(args),
        skip_all_runs=args.skip_all_runs,
        timeout=args.timeout,
        compile_cache=not args.no_compile_cache,
    )
    workspace = Workspace(options, Progress(sys.stderr))
    workspace.check_writable()
    new = [Target(config, workspace) for config in load_configs(args.config_files)]
    old = _old_side(args, new)
    sides, cases = [old, new] if old else [new], _cases(args, workspace)
    baselines = Baselines(args.baselines or _default_baselines())
    for side in sides:
        for target in side:
            target.probe(cases)
    runs = benchmark_all(sides, cases, Effort(args.budget, args.precision), _announce)
    workspace.close(keep=not all(run.as_test_results().green for run in runs))
    for path, result in ((args.results_file, runs[-1]), (args.against_results_file, runs[0])):
        if path:
            write_run(path, result)
    code = _compare(args, *runs) if old else _gate(args, runs[0], baselines)
    return _INTERRUPTED if runs[0].incomplete else code


def _check_writable(path: Path) -> None:
    """Find out now, and not after an hour of timing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UnfitError(f"cannot write the file {path}")


def _cases(args: argparse.Namespace, workspace: Workspace) -> list[Case]:
    if absent := [path for path in args.paths if not path.exists()]:
        raise BadFileError(f"{absent[0]}: no such folder")
    finder = SuiteFinder(args.paths, Path.cwd())
    found = [case for root in finder.given for case in cases_under(root, finder, workspace.cache)]
    return choose_cases(found, args.weights, full=args.full)


def _old_side(args: argparse.Namespace, new: Side) -> Side:
    if not (args.against_config or args.against_iree_bin_dir or args.against_migraphx_root):
        if args.against_results_file:
            raise UnfitError("--against-results-file needs an old config or compiler: see --help")
        return []
    if args.update_baseline or args.skip_all_runs:
        raise UnfitError("--against-* compares times: drop --update-baseline and --skip-all-runs")
    if args.against_config and len(new) > 1:
        raise UnfitError("--against-config is held against one config, not several")
    toolchains = Toolchains(
        args.against_iree_bin_dir or args.iree_bin_dir,
        args.against_migraphx_root or args.migraphx_root,
    )
    workspace = Workspace(
        replace(new[0].workspace.options, toolchains=toolchains), Progress(sys.stderr)
    )
    if args.against_config:
        return [Target(load_config(find_config(args.against_config)), workspace)]
    return [Target(target.config, workspace) for target in new]


def _default_baselines() -> Path:
    """An installed package has no baselines, and must not be written to."""
    ours = bundle_root() / _BASELINES
    return ours if ours.parent.is_dir() else _BASELINES.absolute()


def _announce(benchmark: Benchmark) -> None:
    record, latency = benchmark.record, benchmark.latency
    time = f", {words.ms_text(latency.median_ms)}" if latency else ""
    print(f"{record.label}: {wording.status_word(record)}{time}", file=sys.stderr)


def _compare(args: argparse.Namespace, old: BenchmarkRun, new: BenchmarkRun) -> int:
    comparison = compare_runs(old, new, perf_common.rules(args))
    sections = list(render_comparison(comparison))
    print("\n\n".join(sections))
    sections += [*report.what_was_measured(new, "new"), *report.what_was_measured(old, "old")]
    perf_common.write_sections(args, sections)
    return perf_common.exit_code(comparison)


def _gate(args: argparse.Namespace, run: BenchmarkRun, baselines: Baselines) -> int:
    checks = check_all(run.benchmarks, baselines, perf_common.rules(args))
    failed = [
        benchmark.record for benchmark in run.benchmarks if not benchmark.record.outcome.green
    ]
    parts = [f"{record.label}: {wording.failure_text(record)}" for record in failed]
    parts += [table.aligned() for table in report.tables(checks)]
    print("\n\n".join([*parts, report.verdict_line(run, checks)]))
    perf_common.write_sections(args, list(report.render_benchmarks(run, checks)))
    if not args.update_baseline:
        return int(report.is_red(run, checks))
    for path in baselines.update(run.benchmarks):
        print(f"Wrote {path}")
    return int(bool(failed))
