"""A compile that uses the GPU leases one. Here `ref` is declared to, on a host with two dies."""

import numpy as np
from onnx import helper

from backends.onnx_support import X, relu_case, write_onnx_case
from gpu_host import write_kfd_nodes
from mlassay.errors import NoDeviceError
from mlassay.machine.gpus import usable_gpus
from mlassay.machine.leases import Leases


def test_a_compile_takes_a_free_die_and_a_cached_one_takes_none(ref, tmp_path, monkeypatch):
    write_kfd_nodes(tmp_path, monkeypatch, [90010, 90010])
    target = ref(options={"skip_all_runs": True, "compile_cache": False})
    target.backend.gpu, target.backend.compiles_on_gpu = "hip", True
    first, second = usable_gpus("hip", {})
    case = relu_case(tmp_path / "case")
    with Leases().device(lambda: [first]):
        compiled = target.test(case)
        with Leases().device(lambda: [second]):
            cached = target.test(case)
    assert (compiled.outcome, compiled.leased_device) == ("passed", second.name)
    assert (cached.outcome, cached.leased_device) == ("passed", None)


def test_a_compile_that_fails_on_a_dead_die_is_neither_blamed_nor_cached(
    ref, tmp_path, monkeypatch
):
    def dead(**_):
        raise NoDeviceError("no answer")

    write_kfd_nodes(tmp_path, monkeypatch, [90010, 90010])
    target = ref(options={"skip_all_runs": True, "compile_cache": False})
    target.backend.gpu, target.backend.compiles_on_gpu = "hip", True
    nodes = [helper.make_node("Trilu", ["x", "k"], ["y"])]  # MIGraphX needs a constant k.
    case = write_onnx_case(tmp_path / "case", nodes, {"x": X, "k": np.array(1)}, {"y": X})
    monkeypatch.setattr(target, "_probe_backend", dead)
    first = target.test(case)
    monkeypatch.setattr(target, "_probe_backend", lambda **_: None)
    second = target.test(case)
    assert (first.outcome, second.outcome) == ("error", "failed")
    assert second.leased_device not in (None, first.leased_device)
