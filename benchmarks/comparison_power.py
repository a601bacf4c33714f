#!/usr/bin/env python3
"""Measure how often an interleaved comparison is right, on this machine's real CPU.

A chain of ten matmuls is compared with itself, with the rule for identical binaries off, and with
a chain of eleven. Run it on an idle machine. The exit code is 1 if a target is missed.
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path
from statistics import median

from mlassay.bench.benchmarking import verify
from mlassay.bench.comparison import Change, Judgement, Rules, judge, times_of
from mlassay.bench.sampling import SamplingBudget, time_subjects
from mlassay.cases.case import Case
from mlassay.cases.flag_files import FlagFileCase
from mlassay.cases.suite import Suite
from mlassay.config.configs import DEFAULT_CONFIG, find_config, load_config
from mlassay.pipeline.options import RunOptions
from mlassay.pipeline.target import Target
from mlassay.pipeline.workspace import Workspace
from mlassay.text.markdown import Table
from mlassay.text.wording import percent_text

SIZE = 256
MOST_FALSE_ALARMS, FEWEST_FOUND = 1 / 40, 18 / 20
_VERDICTS = (Change.SLOWER, Change.NOISY, Change.SAME, Change.FASTER)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20, help="twice as many are with itself")
    parser.add_argument("--budget", type=float, default=4.0, help="seconds for each side of one")
    parser.add_argument("--config", default=DEFAULT_CONFIG)
    args = parser.parse_args()
    workspace, budget = Workspace(RunOptions()), SamplingBudget(args.budget)
    target = Target(load_config(find_config(args.config)), workspace)
    stack = target.probe()
    with tempfile.TemporaryDirectory() as folder:
        usual, heavier = (_write_chain(Path(folder), length) for length in (10, 11))
        same = [_compare(target, usual, usual, budget) for _ in range(2 * args.trials)]
        more = [_compare(target, usual, heavier, budget) for _ in range(args.trials)]
    workspace.close(keep=False)
    quiet, keen = _share_slower(same) <= MOST_FALSE_ALARMS, _share_slower(more) >= FEWEST_FOUND
    rows = [
        _row("itself", same, "at most 1 in 40 slower", quiet),
        _row("10% more work", more, "at least 18 in 20 slower", keen),
    ]
    header = ["Compared with", "Trials", *(v.capitalize() for v in _VERDICTS), "Median change"]
    print(Table([*header, "Target"], rows, range(1, 7)).markdown())
    print(f"\n{args.config}, compiler {stack.compiler_version}, {stack.device}")
    return int(not (quiet and keen))


def _write_chain(root: Path, length: int) -> Case:
    """A matrix filled with 1/SIZE is its own square, so every chain has that as its result."""
    matrix, folder = f"tensor<{SIZE}x{SIZE}xf32>", root / f"chain_{length}"
    operands = f"ins(%m{{}}, %m0 : {matrix}, {matrix}) outs(%zero : {matrix}) -> {matrix}"
    lines = [
        f"func.func @main(%m0: {matrix}) -> {matrix} {{",
        f"  %zero = arith.constant dense<0.0> : {matrix}",
        *(f"  %m{link + 1} = linalg.matmul {operands.format(link)}" for link in range(length)),
        f"  return %m{length} : {matrix}",
        "}",
    ]
    value, flags = f"{SIZE}x{SIZE}xf32={1 / SIZE}", folder / "run_module_io_flags.txt"
    folder.mkdir()
    (folder / "model.mlir").write_text("\n".join(lines) + "\n")
    flags.write_text(f"--function=main\n--input={value}\n--expected_output={value}\n")
    return FlagFileCase(Suite(root), folder, flags, modules=("model.mlir",), flag_file=flags.name)


def _compare(target: Target, old: Case, new: Case, budget: SamplingBudget) -> Judgement:
    verified = [verify(target, case) for case in (old, new)]
    time_subjects([[subject for _, subject in verified if subject]], budget)
    for benchmark, _ in verified:
        if not benchmark.samples_ms:
            sys.exit(f"{benchmark.record.name} got no time: {benchmark.record.failure}")
    before, after = (times_of(benchmark) for benchmark, _ in verified)
    return judge([(before, after)], Rules(excuse_identical=False))[0]


def _share_slower(judgements: list[Judgement]) -> float:
    return sum(judgement.change is Change.SLOWER for judgement in judgements) / len(judgements)


def _row(name: str, judgements: list[Judgement], target: str, met: bool) -> list[str]:
    counts = Counter(judgement.change for judgement in judgements)
    change = median(judgement.effect.change for judgement in judgements if judgement.effect)
    figures = [len(judgements), *(counts[verdict] for verdict in _VERDICTS)]
    return [
        name,
        *map(str, figures),
        percent_text(change),
        f"{target}: {'met' if met else 'MISSED'}",
    ]


if __name__ == "__main__":
    sys.exit(main())
