"""Verify cases, time them, and check them against their baselines.

With --against-*, each case is compiled and timed in turns with an old config or an old compiler,
and the two are compared with each other instead.

The exit code is 1 for a failure or a regression.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import cycle
from pathlib import Path

from mlassay.backends.interface import COMPILE_FLAG, TIME_KERNELS
from mlassay.bench.baselines import Baselines, check_all
from mlassay.bench.benchmarking import benchmark_all, choose_cases
from mlassay.bench.comparison import Rules, compare_runs, programs_of
from mlassay.bench.results import Benchmark, BenchmarkRun
from mlassay.bench.sampling import SamplingBudget
from mlassay.cli import old_side, timing_common
from mlassay.config.configs import load_configs
from mlassay.errors import UnfitError
from mlassay.machine.facts import bundle_root
from mlassay.options import full_path
from mlassay.pipeline.options import add_run_options, run_options
from mlassay.pipeline.preflight import check_lists, probe_all, refuse_unfit, targets_for
from mlassay.pipeline.target import Target
from mlassay.pipeline.workspace import Workspace
from mlassay.plugin.selection import Selection
from mlassay.process.progress import Progress
from mlassay.records import write_stored
from mlassay.report import benchmarks as report
from mlassay.report import programs
from mlassay.report.comparison import render_comparison, verdict_of
from mlassay.storage.files import GrowingFile, check_writable
from mlassay.text import wording

_BASELINES = Path("benchmarks/baselines")
_INTERRUPTED = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    path, add = full_path, parser.add_argument
    text = "a case's folder, a tree of them, a model list, or one test, as in PATH/VARIANT"
    add("paths", nargs="+", metavar="PATH", help=text)
    text = "only the tests whose names match, as for 'mlassay run'"
    add("-k", dest="keywords", default="", metavar="EXPRESSION", help=text)
    text = "the kind of weights (default: the first that the case lists)"
    add("--weights", choices=("seeded", "splats", "real_weights"), help=text)
    add("--full", action="store_true", help="include the full-size models")
    add("--results-file", type=path, metavar="FILE", help="write the figures and samples as JSON")
    timing_common.add_report_files(parser)
    add = parser.add_argument_group("testing, as for 'mlassay run'").add_argument
    add_run_options(add, hidden=timing_common.FOR_GOLDEN_TIMES)

    add = parser.add_argument_group("sampling").add_argument
    timing_common.add_budget(add, "how long to time each case under each config")
    add(
        "--precision",
        type=timing_common.percentage,
        default=SamplingBudget.precision,
        metavar="PERCENT",
        help="stop early once the 95%% interval is within this much of the time "
        f"(default: {100 * SamplingBudget.precision:g})",
    )

    timing_common.add_rules(parser)
    add = parser.add_argument_group("baselines").add_argument
    add("--baselines", type=path, metavar="DIR", help=f"their folder (default: {_BASELINES})")
    add("--update-baseline", action="store_true", help="make this run the baseline")

    add = parser.add_argument_group("comparing with an old config or build").add_argument
    old_side.add_arguments(add)
    add("--against-results-file", type=path, metavar="FILE", help="write the old side's results")


def run(args: argparse.Namespace) -> int:
    files = args.results_file, args.against_results_file, args.summary_file, args.report_file
    for path in filter(None, files):
        check_writable(path)
    old_file, new_file = map(_begin_results, (args.against_results_file, args.results_file))
    workspace = Workspace(run_options(args), Progress(sys.stderr))
    workspace.check_writable()

    configs = load_configs(args.config_files)
    selection = Selection(args.paths, args.keywords, workspace.cache, workspace.options.directories)
    cases = choose_cases(selection.under(configs), args.weights, full=args.full)
    new = [
        target
        for target in targets_for(configs, cases, workspace)
        if any(selection.includes(case, target.config) for case in cases)
    ]
    old = _old_targets(args, new)
    sides = [old, new] if old else [new]
    baselines = Baselines(args.baselines or _default_baselines())
    for side in sides:
        probe_all(side, cases)
        refuse_unfit(side)
    if args.strict_checks:
        check_lists(new, selection.cases, selection.paths)

    budget = SamplingBudget(args.budget, args.precision)
    announce = partial(_announce, cycle([old_file, new_file] if old else [new_file]))
    cost_in_doubt = partial(_cost_in_doubt, baselines)
    runs = benchmark_all(sides, cases, budget, announce, cost_in_doubt, selection.includes)
    workspace.close(keep=not all(run.as_test_results().green for run in runs))

    for path, result in ((args.results_file, runs[-1]), (args.against_results_file, runs[0])):
        if path:
            write_stored(path, result)
    code = _compare(args, *runs) if old else _gate(args, runs[0], baselines)
    return _INTERRUPTED if runs[0].incomplete else code


def _old_targets(args: argparse.Namespace, new: list[Target]) -> list[Target]:
    old = old_side.targets(args, new)
    if old and args.update_baseline:
        raise UnfitError("--against-* does not use baselines: drop --update-baseline")
    if args.update_baseline and COMPILE_FLAG.value_in(args):
        raise UnfitError("a baseline cannot be recorded with --compile-flag: put it in the config")
    if args.against_results_file and not old:
        raise UnfitError("--against-results-file needs an old config or compiler: see --help")
    return old


def _cost_in_doubt(baselines: Baselines, benchmarks: Sequence[Benchmark]) -> bool:
    """`benchmarks` are one case's: the old and the new side's, or one for the baseline to judge."""
    if len(benchmarks) == 1:
        return check_all(benchmarks, baselines, Rules())[0].program.cost_regressed
    program = programs_of(*benchmarks)
    # A gain that is only noise could excuse a real loss.
    return program is not None and any(change.metric.compile_cost for change in program.changes)


def _default_baselines() -> Path:
    """An installed package has no baselines, and must not be written to."""
    ours = bundle_root() / _BASELINES
    return ours if ours.parent.is_dir() else _BASELINES.absolute()


def _begin_results(path: Path | None) -> GrowingFile | None:
    return GrowingFile(path, BenchmarkRun.unfinished().model_dump_json()) if path else None


def _announce(files: Iterator[GrowingFile | None], benchmark: Benchmark) -> None:
    """The sides take turns, and so do their results files."""
    if file := next(files):
        file.add(benchmark.model_dump_json())
    record, latency = benchmark.record, benchmark.latency
    time = f", {wording.ms_text(latency.median_ms)}" if latency else ""
    print(f"{record.label}: {wording.status_word(record)}{time}", file=sys.stderr)


def _compare(args: argparse.Namespace, old: BenchmarkRun, new: BenchmarkRun) -> int:
    comparison = compare_runs(old, new, timing_common.rules(args))
    sections = list(render_comparison(comparison))
    print("\n\n".join(sections))
    sections += [*report.what_was_measured(new, "new"), *report.what_was_measured(old, "old")]
    timing_common.publish(args, verdict_of(comparison), sections)
    return timing_common.exit_code(comparison)


def _gate(args: argparse.Namespace, run: BenchmarkRun, baselines: Baselines) -> int:
    checks = check_all(run.benchmarks, baselines, timing_common.rules(args))
    failed = [
        benchmark.record for benchmark in run.benchmarks if not benchmark.record.outcome.green
    ]
    parts = [f"{record.label}: {wording.failure_text(record)}" for record in failed]
    parts += report.terminal_text(checks)
    for check in checks:
        label = check.benchmark.record.label
        texts = programs.regressions_text(check.program) + programs.kernels_text(check.program)
        if command := report.command_to_the_code(check):
            texts.append(f"{programs.TO_THE_CODE}\n  {command}")
        parts += [f"{label}: {text}" for text in texts]
    if TIME_KERNELS.value_in(args):
        for benchmark in run.benchmarks:
            parts += report.kernel_times_text(benchmark)
    reasons = wording.unchecked_reasons(run.as_test_results().records)
    parts += [f"ran unchecked: {line}" for line in reasons]
    print("\n\n".join([*parts, report.verdict_line(run, checks)]))
    timing_common.publish(
        args, report.verdict_of(run, checks), list(report.render_benchmarks(run, checks))
    )
    if not args.update_baseline:
        return int(report.is_red(run, checks))
    for path in baselines.update(run.benchmarks):
        print(f"Wrote {path}")
    return int(bool(failed) or run.as_test_results().tested_nothing)
