import pytest

from mlassay.history.store import add_entry, entries_of
from perf_samples import benchmark, run_of


@pytest.fixture
def add_nights(tmp_path):
    """Add series to the history in `h`. Night n has the compiler version 1.n."""

    def add(series, first=0, **record):
        for night, times in enumerate(zip(*series.values(), strict=True), first):
            benchmarks = [
                benchmark(name, [time], **{"version": f"1.{night}"} | record)
                for name, time in zip(series, times, strict=True)
            ]
            for entry in entries_of(run_of(*benchmarks, night=night)):
                add_entry(tmp_path / "h", entry)

    return add
