"""List a case's kernels: first those that spill, then matrix operations without matrix cores.

It only compiles, so it needs no device. With --against-*, it lists the kernels that were added,
removed or changed. With --time-kernels, it verifies and times the case, and each kernel alone.
The exit code is 1 if the case fails.
"""

import argparse
import sys
from dataclasses import replace
from typing import Literal

from mlassay.backends.interface import TIME_KERNELS
from mlassay.bench.benchmarking import benchmark_case
from mlassay.bench.results import Benchmark
from mlassay.bench.sampling import SamplingBudget
from mlassay.cases.case import Case
from mlassay.cli import old_side, perf_common, triage_common
from mlassay.config.lists import ListIndex
from mlassay.errors import UnfitError
from mlassay.kernels import Kernel, KernelPair, match_kernels
from mlassay.pipeline.options import run_options
from mlassay.pipeline.target import Target
from mlassay.pipeline.workspace import Workspace
from mlassay.process.progress import Progress
from mlassay.records import Outcome, Stored
from mlassay.report import programs
from mlassay.text import kernels as report
from mlassay.text import wording


class ChangedKernel(Stored):
    change: str
    old: Kernel | None
    new: Kernel | None


class KernelListing(Stored):
    """What --json prints."""

    file_format: Literal["mlassay_kernels_v1"] = "mlassay_kernels_v1"
    case: str
    config: str
    kernels: list[Kernel]
    changes: list[ChangedKernel] | None
    median_ms: float | None
    kernels_ms: dict[str, float]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    triage_common.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print every fact as JSON")
    perf_common.add_budget(parser.add_argument, "for timing the whole case")
    old_side.add_arguments(parser.add_argument_group("the old side").add_argument)


def run(args: argparse.Namespace) -> int:
    options, timed = run_options(args), bool(TIME_KERNELS.value_in(args))
    if timed and options.skip_all_runs:
        raise UnfitError("--time-kernels runs the case: drop --skip-all-runs")
    options = replace(options, skip_all_runs=not timed, skip_missing_files=False)
    workspace = Workspace(options, Progress(sys.stderr))
    workspace.check_writable()
    case = triage_common.case_named(args.case, args).without_goldens()
    new = Target(triage_common.one_config(args, case), workspace)
    targets = [_probed(target, case) for target in (*old_side.targets(args, [new]), new)]
    benchmarks = benchmark_case(targets, case, SamplingBudget(args.budget))
    failed = [benchmark.record for benchmark in benchmarks if benchmark.record.failure]
    workspace.close(keep=bool(failed))
    for record in failed:
        print(f"{record.label}: {wording.failure_text(record)}", file=sys.stderr)
    if failed:
        return 1
    for benchmark in benchmarks:
        _refuse_empty(benchmark, timed=timed)
    lists = [benchmark.record.kernels for benchmark in benchmarks]
    pairs = match_kernels(*lists) if len(lists) == 2 else None
    print(_as_json(benchmarks[-1], pairs) if args.json else _as_text(benchmarks, pairs))
    return 0


def _probed(target: Target, case: Case) -> Target:
    """Its lists are left out: whoever names a case wants it compiled, even if it is skipped."""
    if not target.takes(case):
        raise UnfitError(f"{case.name} has no form that {target.config.name} can read")
    target = Target(replace(target.config, lists=ListIndex([])), target.workspace)
    target.probe([case])
    return target


def _refuse_empty(benchmark: Benchmark, *, timed: bool) -> None:
    record = benchmark.record
    for warning in record.warnings:
        print(f"{record.label}: {warning}", file=sys.stderr)
    if record.outcome is Outcome.SKIPPED:
        raise UnfitError(f"{record.label} is skipped: {record.reason}")
    if timed and not benchmark.kernels_ms:
        raise UnfitError(f"{record.label}: none of its kernels could be timed")
    if not (timed or record.kernels or record.dispatch_count == 0):
        raise UnfitError(f"{record.label}: this stack names kernels only with --time-kernels")


def _as_text(benchmarks: list[Benchmark], pairs: list[KernelPair] | None) -> str:
    new = benchmarks[-1]
    sides = [""] if pairs is None else ["Old: ", "New: "]
    overviews = [
        f"{side}{benchmark.record.label}: {report.overview(benchmark.record.kernels)}"
        for side, benchmark in zip(sides, benchmarks, strict=True)
        if benchmark.record.kernels or not benchmark.kernels_ms
    ]
    parts = ["\n".join(overviews)]
    if pairs is not None:
        same = benchmarks[0].record.binary_sha256 == new.record.binary_sha256
        parts.append(report.change_counts(pairs, same_binary=same))
        tables = report.changes_table(pairs), report.choices_table(report.changed_pairs(pairs))
    else:
        alone = [KernelPair(None, kernel) for kernel in new.record.kernels]
        tables = report.kernel_table(new.record.kernels), report.choices_table(alone)
    parts += [table.aligned() for table in tables if table.rows]
    if new.kernels_ms:
        parts += [programs.times_table(new).aligned(), programs.times_overview(new)]
    return "\n\n".join(filter(None, parts))


def _as_json(benchmark: Benchmark, pairs: list[KernelPair] | None) -> str:
    changes = [
        ChangedKernel(change=report.change_word(pair), old=pair.old, new=pair.new)
        for pair in pairs or ()
        if pair.changed
    ]
    return KernelListing(
        case=benchmark.record.name,
        config=benchmark.record.config,
        kernels=sorted(benchmark.record.kernels, key=report.concern),
        changes=None if pairs is None else changes,
        median_ms=benchmark.latency.median_ms if benchmark.latency else None,
        kernels_ms=benchmark.kernels_ms,
    ).model_dump_json(indent=1)
