"""A benchmark run: for each case, test it under each target, and then time it."""

import shlex
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from mlassay.backends.interface import COMPILE_FLAG, TIME_KERNELS, old_build_option
from mlassay.bench.changed_kernels import time_changed_kernels
from mlassay.bench.results import BENCHMARKS_FORMAT, Benchmark, BenchmarkRun
from mlassay.bench.sampling import BenchmarkSubject, SamplingBudget, share_processes, time_subjects
from mlassay.cases.case import OPT_IN_MARK, Case
from mlassay.config.configs import Config
from mlassay.errors import UnfitError
from mlassay.metrics import COMPILE_TIME, program_metrics
from mlassay.pipeline.next_step import command_for, name_of, name_of_config
from mlassay.pipeline.stages import Attempt
from mlassay.pipeline.target import Target
from mlassay.pipeline.workspace import Workspace
from mlassay.records import Extent, FailureKind, Record, Stage
from mlassay.storage.files import portable

Side = Sequence[Target]
"""The targets of one run. With two sides, the n-th of each take turns."""

_RAN = (Extent.VERIFIED, Extent.RAN_UNCHECKED)
_MOST_RECOMPILES = 4
_MOST_IN_A_BATCH = 64
_MOST_BYTES_IN_A_BATCH = 4 << 30
"""Of inputs, which wait on disk."""


def choose_cases(found: Sequence[Case], weights: str | None, *, full: bool) -> list[Case]:
    """Keep one kind of weights for each model: the kinds differ in values, not in work."""
    distinct = {(case.folder, case.file, case.variant): case for case in found}.values()
    wanted = [case for case in distinct if full or OPT_IN_MARK not in case.marks]
    if not wanted:
        raise UnfitError("these are all full-size models: add --full" if found else "no case found")
    kinds: dict[Path, str | None] = {}
    for case in wanted:
        kinds.setdefault(case.file, weights or case.weights_kind)
    if chosen := [case for case in wanted if case.weights_kind in (None, kinds[case.file])]:
        return chosen
    raise UnfitError(f"none of these cases has weights of the kind '{weights}'")


def benchmark_all(
    sides: Sequence[Side],
    cases: Sequence[Case],
    budget: SamplingBudget,
    announce: Callable[[Benchmark], None],
    cost_in_doubt: Callable[[Sequence[Benchmark]], bool],
    is_selected: Callable[[Case, Config], bool],
) -> list[BenchmarkRun]:
    """Return a run for each side. An interrupt ends them early, with what they have.

    `cost_in_doubt` tells from one case's benchmarks whether its compile cost needs confirming.
    """
    turns = _plan_turns(sides, cases)
    turns = [(targets, case) for targets, case in turns if is_selected(case, targets[-1].config)]
    started, clock, incomplete = datetime.now(UTC), time.monotonic(), None
    done: list[list[Benchmark]] = []
    pairing = uuid.uuid4().hex if len(sides) > 1 else None
    try:
        for (targets, case), benchmarks in zip(turns, _benchmark(turns, budget), strict=True):
            for benchmark in benchmarks:
                benchmark.compile_pairing = pairing
            compiled = [(t, b.record) for t, b in zip(targets, benchmarks, strict=True)]
            confirm_compile_cost(case, compiled, partial(cost_in_doubt, benchmarks))
            time_changed_kernels(targets, case, benchmarks)
            done.append(benchmarks)
            for benchmark in benchmarks:
                announce(benchmark)
    except KeyboardInterrupt:
        incomplete = f"Interrupted after {len(done):,} of {len(turns):,} benchmarks."
    return [
        BenchmarkRun(
            file_format=BENCHMARKS_FORMAT,
            started=started,
            seconds=time.monotonic() - clock,
            incomplete=incomplete,
            benchmarks=[benchmarks[side] for benchmarks in done],
        )
        for side in range(len(sides))
    ]


def _plan_turns(
    sides: Sequence[Side], cases: Sequence[Case]
) -> list[tuple[Sequence[Target], Case]]:
    """Pair each case with the targets, one from each side, that take turns on it."""
    turns: list[tuple[Sequence[Target], Case]] = []
    for targets in zip(*sides, strict=True):
        readable = False
        for case in cases:
            readable = readable or all(target.takes(case) for target in targets)
            if targets[-1].config.is_for(case):
                turns.append((targets, case.without_goldens()))
        if not readable:
            names = " and ".join(dict.fromkeys(target.config.name for target in targets))
            raise UnfitError(f"none of these cases has a form that {names} can read")
    return turns


def benchmark_case(
    targets: Sequence[Target], case: Case, budget: SamplingBudget
) -> list[Benchmark]:
    return next(_benchmark([(targets, case)], budget))


def _benchmark(
    turns: Sequence[tuple[Sequence[Target], Case]], budget: SamplingBudget
) -> Iterator[list[Benchmark]]:
    """Yield each turn's benchmarks. Layers wait to be timed together, a batch at a time."""
    waiting: list[list[Benchmark]] = []
    subjects: list[list[BenchmarkSubject]] = []
    input_bytes = 0
    for number, (targets, case) in enumerate(turns, 1):
        verified = [verify(target, case) for target in targets]
        waiting.append([benchmark for benchmark, _ in verified])
        subjects.append([subject for _, subject in verified if subject])
        input_bytes += sum(map(_input_bytes, subjects[-1]))
        has_room = len(waiting) < _MOST_IN_A_BATCH and input_bytes < _MOST_BYTES_IN_A_BATCH
        next_is_a_layer = number < len(turns) and turns[number][1].layer is not None
        if share_processes(subjects[-1]) and has_room and next_is_a_layer and any(subjects):
            continue
        time_subjects(subjects, budget)
        yield from waiting
        waiting, subjects, input_bytes = [], [], 0


def _input_bytes(subject: BenchmarkSubject) -> int:
    arguments = subject.attempt.invocation.arguments if subject.attempt.invocation else ()
    return sum(one.value.nbytes for one in arguments if not isinstance(one.value, str))


def verify(target: Target, case: Case) -> tuple[Benchmark, BenchmarkSubject | None]:
    """Test the case. A program that ran to its end is timed, whether it is right or wrong."""
    record, attempt = target.test_with_attempt(case, second_call=True)
    benchmark = Benchmark(record=record, batch_size=case.batch_size)
    if record.kernels:
        _note_kernels_command(benchmark, target, case)
    if attempt is None or attempt.invocation is None:
        return benchmark, None
    benchmark.wrong = _gave_wrong_output(attempt)
    if not benchmark.wrong and (attempt.failure or attempt.extent not in _RAN):
        return benchmark, None
    return benchmark, BenchmarkSubject(benchmark, attempt)


def _gave_wrong_output(attempt: Attempt) -> bool:
    failure = attempt.failure
    if failure is None or failure.stage is not Stage.COMPARE:
        return False
    return failure.kind in (FailureKind.WRONG_OUTPUT, FailureKind.GOLDEN)


def _note_kernels_command(benchmark: Benchmark, target: Target, case: Case) -> None:
    options, build_option = target.workspace.options, target.backend.build_option
    toolchains = options.toolchains.with_value(TIME_KERNELS, False)
    options = replace(options, toolchains=toolchains, skip_all_runs=False, repeat=1)
    benchmark.kernels_command = command_for("kernels", name_of(case), target.config, options)
    if not (target.config.own or toolchains.value_of(COMPILE_FLAG)):
        benchmark.against_config = shlex.join(["--against-config", name_of_config(target.config)])
    if build_option and (build := toolchains.value_of(build_option)):
        benchmark.against_build = shlex.join([old_build_option(build_option).flag, portable(build)])


def confirm_compile_cost(
    case: Case, compiled: Sequence[tuple[Target, Record]], in_doubt: Callable[[], bool]
) -> None:
    """While the records' cost is in doubt, compile all again, and give each its new cost.

    So a change stands only if every round shows it. The lowest of each side would not do: on a busy
    host, one side's single quiet moment would decide.
    """
    for _ in range(_MOST_RECOMPILES):
        if not in_doubt():
            return
        for target, record in compiled:
            _take_cost(record, _compile_again(target, case))


def _compile_again(target: Target, case: Case) -> Record:
    options = target.workspace.options
    afresh = replace(
        options,
        compile_cache=False,
        skip_all_runs=True,
        toolchains=replace(options.toolchains, write_bundle=None).with_value(TIME_KERNELS, False),
        run_id=uuid.uuid4().hex[:12],
    )
    workspace = Workspace(afresh, target.workspace.progress)
    try:
        return Target(target.config, workspace, target.stack).test(case)
    finally:
        workspace.close(keep=False)


def _take_cost(record: Record, again: Record) -> None:
    for metric in program_metrics():
        first, second = record.figures.get(metric.name), again.figures.get(metric.name)
        if not metric.compile_cost or first is None or second is None:
            continue
        record.set_figures({metric.name: second})
        if metric is COMPILE_TIME:  # The times by pass must be those of the same compile.
            others = [step for step in record.steps if step.stage is not Stage.COMPILE]
            steps = [*others, *(step for step in again.steps if step.stage is Stage.COMPILE)]
            record.steps = sorted(steps, key=lambda step: list(Stage).index(step.stage))
