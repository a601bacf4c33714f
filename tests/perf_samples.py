"""Benchmark runs and histories made from seeded numbers, for tests that need no timer."""

from datetime import UTC, datetime, timedelta

import numpy as np

from mlassay.bench.results import BENCHMARKS_FORMAT, Benchmark, BenchmarkRun
from mlassay.records import Extent, Failure, FailureKind, Outcome, Record, Runner, Stack, Stage

FIRST_NIGHT = datetime(2026, 3, 1, 2, tzinfo=UTC)
WRONG_OUTPUT = {
    "outcome": Outcome.FAILED,
    "extent": Extent.COMPILED,
    "failure": Failure(stage=Stage.COMPARE, kind=FailureKind.WRONG_OUTPUT, cause="values are off"),
}


def noisy(level, count, noise=0.01, seed=0):
    return (level * np.exp(np.random.default_rng(seed).normal(0, noise, count))).tolist()


def benchmark(name="unet", times=(), *, version="1.0", cpu="Test CPU", kernels=None, **record):
    """One process for each time. The binary differs from version to version."""
    stack = Stack(
        backend="iree", compiler_version=version, device=cpu, details={"runtime_sha256": "same"}
    )
    runner = Runner(
        name="runner",
        system="Linux",
        cpu=cpu,
        cores=4,
        memory_bytes=1,
        python="3",
        harness_version="0",
        tested_commit=f"commit{version}",
    )
    defaults = {
        "config": "cpu",
        "outcome": Outcome.PASSED,
        "extent": Extent.VERIFIED,
        "binary_sha256": f"built by {version}",
        "binary_bytes": 1000,
        "dispatch_count": 10,
    }
    return Benchmark(
        record=Record(
            case=name, started=FIRST_NIGHT, stack=stack, runner=runner, **defaults | record
        ),
        samples_ms=[[time] for time in times],
        kernels_ms=kernels or {},
    )


def run_of(*benchmarks, night=0, incomplete=None):
    return BenchmarkRun(
        file_format=BENCHMARKS_FORMAT,
        started=FIRST_NIGHT + timedelta(days=night),
        seconds=1,
        incomplete=incomplete,
        benchmarks=list(benchmarks),
    )


def stepped(at=30, factor=1.1, nights=40, seed=0):
    return [
        time * (factor if n >= at else 1) for n, time in enumerate(noisy(100, nights, seed=seed))
    ]
