"""List a case's kernels: first those that spill, then matrix operations without matrix cores.

The command only compiles, so it needs no device. CASE may also be a suite, whose cases are then
subject to the config's lists. With --against-*, it lists the kernels that were added, removed or
changed. With --kernel, it writes that kernel's IR, assembly and benchmark. With --time-kernels, it
verifies and times the case, and then times each kernel alone.

The exit code is 1 if a case fails.
"""

import argparse
import difflib
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Literal

from mlassay.backends.faults import StageError
from mlassay.backends.interface import TIME_KERNELS
from mlassay.bench.benchmarking import benchmark_case, choose_cases
from mlassay.bench.comparison import kernel_changes
from mlassay.bench.results import Benchmark
from mlassay.bench.sampling import SamplingBudget
from mlassay.cases.case import Case
from mlassay.cases.walk import cases_at, find_cases, locate
from mlassay.cli import old_side, timing_common, triage_common
from mlassay.config.lists import ListIndex
from mlassay.config.reading import did_you_mean
from mlassay.errors import UnfitError
from mlassay.kernels import Kernel, KernelPair, match_kernels
from mlassay.pipeline.options import run_options
from mlassay.pipeline.preflight import refuse_unused_flags
from mlassay.pipeline.target import Target
from mlassay.pipeline.workspace import Workspace
from mlassay.process.progress import Progress
from mlassay.records import Outcome, Stored
from mlassay.report import programs
from mlassay.text import kernels as report
from mlassay.text import wording

_DIFF_FILE = "changes.diff"


class ChangedKernel(Stored):
    change: str
    old: Kernel | None
    new: Kernel | None


class KernelListing(Stored):
    """What --json prints. For a suite, it prints a list of them."""

    file_format: Literal["mlassay_kernels_v1"] = "mlassay_kernels_v1"
    case: str
    config: str
    kernels: list[Kernel]
    changes: list[ChangedKernel] | None
    median_ms: float | None
    kernels_ms: dict[str, float]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    triage_common.add_arguments(parser, hidden=("--skip-all-runs", *timing_common.FOR_GOLDEN_TIMES))
    parser.add_argument("--json", action="store_true", help="print every fact as JSON")
    parser.add_argument("--full", action="store_true", help="include a suite's full-size models")
    text = "write the files of one kernel, given by its name or a unique part of it"
    parser.add_argument("--kernel", metavar="NAME", help=text)
    triage_common.add_destination(parser, "kernel")
    timing_common.add_budget(parser.add_argument, "how long --time-kernels times the whole case")
    group = parser.add_argument_group("comparing with an old config or build")
    old_side.add_arguments(group.add_argument)


def run(args: argparse.Namespace) -> int:
    options, timed = run_options(args), bool(TIME_KERNELS.value_in(args))
    if timed and options.skip_all_runs:
        raise UnfitError("--time-kernels runs the case: drop --skip-all-runs")
    if args.to and not args.kernel:
        raise UnfitError("--to is for one kernel's files: name it with --kernel")
    if args.kernel and (args.json or timed):
        raise UnfitError("--kernel writes files: drop --json and --time-kernels")
    options = replace(options, skip_all_runs=not timed, skip_missing_files=False)
    workspace = Workspace(options, Progress(sys.stderr))
    workspace.check_writable()
    suite = _suite_cases(args, workspace)
    failed = _show_suite(args, suite, workspace) if suite else _show_case(args, workspace)
    workspace.close(keep=failed)
    return int(failed)


def _suite_cases(args: argparse.Namespace, workspace: Workspace) -> list[Case]:
    """Return none if the command names one case."""
    path, directories = locate(args.case), workspace.options.directories
    if not path.is_dir():
        return []
    own = cases_at(path, directories)
    if len(own) == 1 or (own and own[0].first_variant_is_default):
        return []
    if args.kernel:
        raise UnfitError(f"--kernel takes one case, and {args.case} is not the folder of one")
    found = find_cases([path], workspace.cache, directories=directories)
    return choose_cases(found, None, full=args.full)


def _show_case(args: argparse.Namespace, workspace: Workspace) -> bool:
    """Return whether it failed. Whoever names a case wants it compiled, so no list applies."""
    case = triage_common.case_named(args.case, args).without_goldens()
    folder = triage_common.destination(args, "kernel")
    targets = []
    for target in _sides(args, case, workspace):
        if not target.takes(case):
            raise UnfitError(f"{case.name} has no form that {target.config.name} can read")
        targets.append(Target(replace(target.config, lists=ListIndex([])), target.workspace))
        targets[-1].probe([case])
    benchmarks = benchmark_case(targets, case, SamplingBudget(args.budget))
    if _report_failures(benchmarks):
        return True
    for benchmark in benchmarks:
        _refuse_empty(benchmark, timed=bool(TIME_KERNELS.value_in(args)))
    if args.kernel:
        return _write_kernel(targets, case, _pair_named(args.kernel, benchmarks), folder)
    print(_as_json(benchmarks) if args.json else _as_text(benchmarks))
    return False


def _show_suite(args: argparse.Namespace, cases: list[Case], workspace: Workspace) -> bool:
    """Return whether any case failed. One that the config's lists skip or excuse is only named."""
    probed: dict[Path, list[Target]] = {}
    shown, failed = [], False
    for case in cases:
        targets = _sides(args, case, workspace)
        if (config := targets[-1].config).own or config.path not in probed:
            for target in targets:
                target.probe([case] if config.own else cases)
            probed[config.path] = targets
        budget = SamplingBudget(args.budget)
        benchmarks = benchmark_case(probed[config.path], case.without_goldens(), budget)
        records = [benchmark.record for benchmark in benchmarks]
        failed |= not all(record.outcome.green for record in records)
        for record in records:
            if record.outcome is Outcome.SKIPPED:
                print(f"{record.label} is skipped: {record.reason}", file=sys.stderr)
        if _report_failures(benchmarks) or any(r.outcome is Outcome.SKIPPED for r in records):
            continue
        for benchmark in benchmarks:
            _refuse_empty(benchmark, timed=False)
        shown.append(_as_json(benchmarks) if args.json else _as_text(benchmarks))
        if not args.json:
            print(shown[-1], end="\n\n", flush=True)
    if not (shown or failed):
        raise UnfitError("none of these cases was compiled")
    if args.json:
        print(f"[{', '.join(shown)}]")
    return failed


def _sides(args: argparse.Namespace, case: Case, workspace: Workspace) -> list[Target]:
    """Return the new target, after the old if there is one."""
    new = [Target(triage_common.one_config(args, case), workspace)]
    refuse_unused_flags(new)
    return [*old_side.targets(args, new), *new]


def _report_failures(benchmarks: list[Benchmark]) -> bool:
    failed = [benchmark.record for benchmark in benchmarks if benchmark.record.failure]
    for record in failed:
        print(f"{record.label}: {wording.failure_text(record)}", file=sys.stderr)
    return bool(failed)


def _pairs(benchmarks: list[Benchmark]) -> list[KernelPair] | None:
    lists = [benchmark.record.kernels for benchmark in benchmarks]
    return match_kernels(*lists) if len(lists) == 2 else None


def _pair_named(text: str, benchmarks: list[Benchmark]) -> KernelPair:
    """A name is the new side's if it can be, since the sides number their kernels differently."""
    pairs = _pairs(benchmarks) or match_kernels([], benchmarks[-1].record.kernels)
    names = {pair.old.name: pair for pair in pairs if pair.old}
    names |= {pair.new.name: pair for pair in pairs if pair.new}
    if text in names:
        return names[text]
    found = [pair for pair in pairs if text in pair.kernel.name]
    if not found:
        raise UnfitError(f"no kernel has '{text}' in its name{did_you_mean(text, names)}")
    if len(found) > 1:
        examples = ", ".join(pair.kernel.name for pair in found[:3])
        raise UnfitError(f"{len(found):,} kernels have '{text}' in their names, such as {examples}")
    return found[0]


def _write_kernel(targets: list[Target], case: Case, pair: KernelPair, folder: Path) -> bool:
    """Return whether a compile failed."""
    places = [(pair.new, folder)]
    if len(targets) == 2:
        places = [(pair.old, folder / "old"), (pair.new, folder / "new")]
    for target, (kernel, place) in zip(targets, places, strict=True):
        if kernel is None:
            print(f"The {place.name} side has no such kernel.")
            continue
        place.mkdir(parents=True, exist_ok=True)
        try:
            with target.compiled(case) as attempt:
                target.backend.write_kernel(attempt.job, kernel.name, place)
        except StageError as error:
            print(f"{error.failure.cause}\n{error.failure.details}", file=sys.stderr)
            return True
        print(f"{kernel.name}\n  {place}: {', '.join(sorted(p.name for p in place.iterdir()))}")
    if pair.old and pair.new:
        (folder / _DIFF_FILE).write_text(_diff(folder))
        print(*report.changed_facts(pair), f"The diff is {folder / _DIFF_FILE}", sep="\n")
    return False


def _diff(folder: Path) -> str:
    """Leave out the benchmark, which repeats the rest, and the number that shifts in a name."""

    def lines(name: str) -> list[str]:
        text = (folder / name).read_text() if (folder / name).exists() else ""
        return re.sub(r"dispatch_\d+", "dispatch_N", text).splitlines(keepends=True)

    diff: list[str] = []
    for name in sorted({path.name for path in folder.glob("*/*")}, reverse=True):
        if not name.startswith("benchmark"):
            old, new = f"old/{name}", f"new/{name}"
            diff += difflib.unified_diff(lines(old), lines(new), old, new)
    return "".join(diff)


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


def _as_text(benchmarks: list[Benchmark]) -> str:
    new, pairs = benchmarks[-1], _pairs(benchmarks)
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
    if pairs and (timed := kernel_changes(benchmarks[0], new, only_changed=True)):
        parts.append(programs.time_changes_table(timed).aligned())
    if new.kernels_ms:
        parts += [programs.times_table(new).aligned(), programs.times_overview(new)]
    return "\n\n".join(filter(None, parts))


def _as_json(benchmarks: list[Benchmark]) -> str:
    benchmark, pairs = benchmarks[-1], _pairs(benchmarks)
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
