#!/usr/bin/env python3
"""Write a simulated history, in which to try `mlassay history check` and the dashboard.

Every figure in it is made up. It holds one of each thing that a history can show.
"""

import argparse
import hashlib
from collections.abc import Iterator
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import numpy as np

from mlassay.bench.results import BENCHMARKS_FORMAT, Benchmark, BenchmarkRun
from mlassay.history.store import add_entry, entries_of
from mlassay.kernels import Kernel, MatrixOperation
from mlassay.metrics import COMPILE_TIME, kernel_figures
from mlassay.records import (
    Extent,
    Failure,
    FailureKind,
    Outcome,
    OutputError,
    Record,
    Runner,
    Stack,
    Stage,
)

NIGHTS = 70
CONFIGS = {"simulated_default": 1.0, "simulated_tuned": 0.8, "simulated_other_stack": 1.25}
"""With how long each takes, beside the first."""
DEFAULT, TUNED, OTHER = CONFIGS
MODELS = {"unet": 120, "vae_decoder": 48, "clip": 6.5, "resnet": 3.2, "minilm": 1.4}
"""With their milliseconds."""
LAYERS = [(channels, side) for channels in range(64, 1281, 64) for side in (16, 26, 32, 64, 128)]
"""Of convolutions."""
OPERATORS = ["add", "conv", "cumsum", "einsum", "gather", "gelu", "resize", "softmax", "topk"]


class Night:
    """What the simulated stacks did, `ago` nights before the last one."""

    def __init__(self, last: date, ago: int, rerun: bool = False) -> None:
        self.ago, self.random = ago, np.random.default_rng([ago, rerun])
        midnight = datetime(last.year, last.month, last.day, tzinfo=UTC) - timedelta(days=ago)
        self.start = midnight + timedelta(hours=9 if rerun else 2)

    def benchmarks(self) -> Iterator[Benchmark]:
        for config in CONFIGS:
            for model in MODELS:
                if (model, config) != ("minilm", OTHER) or self.ago > 11:
                    yield self._benchmark(model, config)

    def tests(self) -> Iterator[Benchmark]:
        for config in (DEFAULT, OTHER):
            for operator in OPERATORS:
                if (operator, config) != ("einsum", DEFAULT) or self.ago > 15:
                    ending = self._ending(operator, config)
                    yield Benchmark(record=self._record(f"ops/{operator}", config, **ending))

    def layers(self) -> Iterator[Benchmark]:
        for config in (DEFAULT, TUNED):
            for channels, side in LAYERS:
                ms = (channels * side) ** 2 / 1e9 * CONFIGS[config] * self.random.normal(1, 0.012)
                if config == TUNED and side in (26, 32) and self.ago < 17:
                    ms *= 1.1 + channels / 4000
                name = f"sdxl/layers/conv_2x{channels}x{side}x{side}_3x3_stride1_f16"
                yield Benchmark(record=self._record(name, config), samples_ms=[[ms]])

    def _benchmark(self, model: str, config: str) -> Benchmark:
        ms = MODELS[model] * CONFIGS[config] * self.random.normal(1, 0.012)
        ms *= 1.25 if self.ago > 3 and self.random.random() < 0.02 else 1
        spills = (model, config) == ("unet", TUNED) and self.ago < 12
        ms *= 1.14 if spills else 1
        match model, config:
            case "vae_decoder", "simulated_other_stack":
                ms *= 1 + 0.004 * max(30 - self.ago, 0)
            case "clip", "simulated_default":
                ms *= 2 if self.ago < 2 else 1
            case "resnet", "simulated_tuned":
                ms *= 0.85 if self.ago < 25 else 1
            case "minilm", "simulated_default":
                ms *= 1.2 if 30 < self.ago < 40 else 1
        kernels = [_matmul(1, 1024, spills=0), _matmul(2, 77, spills=96 if spills else 0)]
        error = 9e-5 if (model, config) == ("vae_decoder", TUNED) and self.ago < 8 else 2e-5
        compile_seconds = (8 + MODELS[model] / 4) * self.random.normal(1, 0.03)
        record = self._record(
            f"models/{model}",
            config,
            kernels=kernels,
            dispatch_count=40 + round(9 * MODELS[model] * CONFIGS[config]),
            binary_bytes=round(9000 * MODELS[model]),
            metrics={**kernel_figures(kernels), COMPILE_TIME.name: compile_seconds},
            outputs=[OutputError(name="y", matches=True, relative_l2=error)],
        )
        share = 0.21 if spills else 0.1
        times = {kernels[0].name: (1 - share) * ms, kernels[1].name: share * ms}
        return Benchmark(record=record, samples_ms=[[ms]], kernels_ms=times)

    def _ending(self, operator: str, config: str) -> dict:
        wrong = Failure(stage=Stage.COMPARE, kind=FailureKind.WRONG_OUTPUT, cause="values differ")
        refused = Failure(stage=Stage.COMPILE, kind=FailureKind.DIAGNOSTIC, cause="cannot legalize")
        crash = Failure(stage=Stage.RUN, kind=FailureKind.CRASH, cause="killed by SIGSEGV")
        match operator, config:
            case "softmax", "simulated_default" if self.ago < 4:
                return {"outcome": Outcome.FAILED, "failure": wrong}
            case "conv", "simulated_other_stack" if self.ago < 1:
                return {"outcome": Outcome.FAILED, "failure": crash}
            case "einsum", "simulated_default" if self.ago < 20:
                return {"outcome": Outcome.FAILED, "failure": refused}
            case "topk", "simulated_default" if self.ago % 17 == 5:
                return {"outcome": Outcome.FLAKY, "retried_failures": [crash]}
            case "resize", _ if config == OTHER or self.ago > 33:
                return {"outcome": Outcome.EXPECTED_FAILURE, "failure": refused}
        return {}

    def _record(self, case: str, config: str, **fields: object) -> Record:
        number = NIGHTS - self.ago
        runner = Runner(
            name="simulated",
            system="Linux",
            cpu="Simulated machine",
            cores=8,
            memory_bytes=1 << 34,
            python="3.11",
            harness_version="0",
            tested_commit=hashlib.sha1(bytes(number)).hexdigest(),
            job_url=f"https://example.org/simulated/actions/runs/{number}",
        )
        stack = Stack(backend="simulated", compiler_version=f"1.{number}", device=runner.cpu)
        passed = {"outcome": Outcome.PASSED, "extent": Extent.VERIFIED}
        return Record(
            case=case,
            config=config,
            started=self.start,
            stack=stack,
            runner=runner,
            **passed | fields,
        )


def _matmul(number: int, rows: int, spills: int) -> Kernel:
    return Kernel(
        name=f"dispatch_{number}_matmul_{rows}x640x2048",
        operation="matmul",
        shape=(rows, 640, 2048),
        matrix_operation=MatrixOperation.MATMUL,
        launches=20,
        vector_spills=spills,
    )


def write_history(folder: Path, last: date, layers: bool = False) -> None:
    nights = [Night(last, ago) for ago in range(NIGHTS)] + [Night(last, 9, rerun=True)]
    for night in nights:
        timed = BenchmarkRun(
            file_format=BENCHMARKS_FORMAT,
            started=night.start,
            seconds=600,
            benchmarks=[*night.benchmarks(), *(night.layers() if layers else [])],
        )
        tested = timed.model_copy(update={"benchmarks": list(night.tests())}).as_test_results()
        if night.ago == 22:
            tested.incomplete, tested.records = "interrupted", tested.records[:3]
        for entry in [*entries_of(timed), *entries_of(tested)]:
            add_entry(folder, entry)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    write_history(parser.parse_args().folder, datetime.now(UTC).date(), layers=True)
