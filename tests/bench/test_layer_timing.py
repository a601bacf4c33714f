"""Layers share the processes that time them."""

import json

import pytest

from mlassay.backends.iree.backend import IreeBackend
from mlassay.bench.results import read_run
from mlassay.records import FailureKind
from support import write_config

pytestmark = pytest.mark.slow


@pytest.fixture
def bench(command, tmp_path):
    write_config(tmp_path / "cpu.json")
    row = {"op": "matmul", "m": [4, 2048], "n": 64, "k": 64, "dtype": "f32"}
    (tmp_path / "layers").mkdir()
    listed = {"file_format": "mlassay_layers_v1", "layers": [row]}
    (tmp_path / "layers/layers.json").write_text(json.dumps(listed))

    def run(*options):
        quick = "--config-files", "cpu.json", "--budget", "0.05", "--baselines", "baselines"
        done = command("bench", "layers", *quick, "--results-file", "new.json", *options)
        return done, read_run(tmp_path / "new.json").benchmarks

    return run


def test_one_command_holds_iree_against_pytorch(bench, tmp_path):
    against = "--against-config", "pytorch_cpu_eager", "--against-results-file", "old.json"
    done, new = bench(*against)
    assert "times as long as pytorch_cpu_eager (95% interval" in done.out
    assert "| Layer | Time | TFLOP/s | Time of pytorch_cpu_eager | Ratio |" in done.out
    old = read_run(tmp_path / "old.json").benchmarks
    for small, large in (new, old):
        assert small.command == large.command
        assert len(small.samples_ms) >= 3
        assert min(map(min, small.samples_ms)) < min(map(min, large.samples_ms))
    assert [one.pairing for one in new] == [one.pairing for one in old]


def test_a_layer_that_ends_a_shared_process_costs_no_other_its_time(bench, monkeypatch):
    """No real program passes its check, and then reliably fails only when it is timed."""
    real = IreeBackend.measure_together

    def failing(self, job, listed, seconds):
        if "[2048, 64]" in listed.read_text():
            raise job.fail(FailureKind.CRASH, "it crashed")
        return real(self, job, listed, seconds)

    monkeypatch.setattr(IreeBackend, "measure_together", failing)
    done, (small, large) = bench()
    assert done.code == 1
    assert (small.record.failure, len(small.samples_ms) >= 3) == (None, True)
    assert (large.record.failure.cause, large.samples_ms) == ("it crashed", [])
    assert "Where the time goes:" in done.out
