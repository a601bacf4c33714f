from dataclasses import dataclass

import pytest

from mlassay.cli.main import main
from mlassay.perf.history.entries import entries_of
from mlassay.perf.history.store import add_entry
from perf_samples import benchmark, run_of


@dataclass
class Printed:
    code: int
    out: str
    err: str


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Run `mlassay` in this process, in the test's folder: starting Python is most of its cost."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        code = main(list(map(str, arguments)))
        return Printed(code, *capsys.readouterr())

    return run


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
