"""Where the time goes among layers: their cliffs, and their shares of their models."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from mlassay.bench.results import Benchmark, hardware_of
from mlassay.records import LayerFacts, Record

CLIFF_FACTOR = 3.0
"""Well above noise, and above what a partly filled tile can cost."""
_FAR_SMALLER = 16
"""Such a size, as a matmul of two rows is, may have no use for matrix cores."""


@dataclass(frozen=True)
class LayerResult:
    """One layer under one config. A test run or a failure gives it no time."""

    record: Record
    ms: float | None = None
    other_ms: float | None = None
    """On the other side of a comparison."""
    unchecked: bool = False
    """One of these times is of a program that ran unchecked."""

    @property
    def layer(self) -> LayerFacts:
        assert self.record.layer is not None
        return self.record.layer

    @property
    def ms_in_model(self) -> float:
        return self.layer.count * (self.ms or 0)


@dataclass(frozen=True)
class Cliff:
    """The worst size of a layer, and the size that it is held against."""

    bad: LayerResult
    good: LayerResult
    sizes: int
    """How many of the layer's sizes are bad."""
    factor: float | None = None
    """None for a layer that has no matrix instructions, whatever its time."""


def layer_results(pairs: Iterable[tuple[Benchmark, Benchmark | None]]) -> list[LayerResult]:
    """Each benchmark comes with its twin from the other side, if there is one."""
    results = []
    for benchmark, other in pairs:
        if benchmark.record.layer:
            if other and hardware_of(other.record) != hardware_of(benchmark.record):
                other = None
            unchecked = benchmark.unchecked or bool(other and other.unchecked)
            results.append(LayerResult(benchmark.record, _ms(benchmark), _ms(other), unchecked))
    return results


def by_model(results: Iterable[LayerResult]) -> dict[tuple[str, str], list[LayerResult]]:
    """Group by the model's name and the config. A list of shapes is no model."""
    models = defaultdict(list)
    for result in results:
        if result.layer.model:
            models[result.layer.model, result.record.config].append(result)
    return models


def find_cliffs(results: Iterable[LayerResult]) -> list[Cliff]:
    """Return at most one for each layer and config.

    Those in time come first, the steepest first. The others go by the arithmetic in their model.
    """
    families: dict[tuple[str, str], dict[str, LayerResult]] = defaultdict(dict)
    # A size may be in several models. The one that runs it most often stands for it.
    for result in sorted(results, key=lambda result: result.layer.count):
        families[result.record.config, result.layer.family][result.layer.size] = result
    cliffs = []
    for family in families.values():
        sizes = list(family.values())
        if cliff := _cliff_in_time(sizes) or _cliff_in_matrix_cores(sizes):
            cliffs.append(cliff)
    return sorted(cliffs, key=lambda cliff: (-(cliff.factor or 0), -_work(cliff.bad)))


def lacks_matrix_cores(record: Record) -> bool | None:
    """None unless the compiler's kernels tell, and one of them is a matrix operation."""
    lacks = [kernel.lacks_matrix_cores for kernel in record.kernels if kernel.matrix_operation]
    return any(lacks) if lacks and None not in lacks else None


def _cliff_in_time(sizes: Sequence[LayerResult]) -> Cliff | None:
    """A size must be slower both for its arithmetic and outright.

    A small size does little arithmetic in the time that any launch takes, which is no cliff.
    """
    timed = [size for size in sizes if size.ms]
    times = np.array([size.ms for size in timed])
    flops = np.array([size.layer.flops for size in timed], float)
    found = []
    for size in timed:
        factors = size.ms / times * np.minimum(1, flops / size.layer.flops)
        if factors.max() >= CLIFF_FACTOR:
            found.append((float(factors.max()), size, timed[factors.argmax()]))
    if not found:
        return None
    factor, bad, good = max(found, key=lambda cliff: cliff[0])
    return Cliff(bad, good, len(found), factor)


def _cliff_in_matrix_cores(sizes: Sequence[LayerResult]) -> Cliff | None:
    with_them = [size for size in sizes if lacks_matrix_cores(size.record) is False]
    least = min((size.layer.flops for size in with_them), default=math.inf) / _FAR_SMALLER
    without = [s for s in sizes if lacks_matrix_cores(s.record) and s.layer.flops >= least]
    if not without:
        return None
    bad = max(without, key=_work)
    nearest = min(with_them, key=lambda size: abs(size.layer.flops - bad.layer.flops))
    return Cliff(bad, nearest, len(without))


def _work(result: LayerResult) -> int:
    return result.layer.count * result.layer.flops


def _ms(benchmark: Benchmark | None) -> float | None:
    if benchmark is None or benchmark.wrong or not benchmark.samples_ms:
        return None
    return median(benchmark.process_medians)
