"""A compile that uses the GPU leases one. Here `ref` is declared to, on a host with two dies."""

from backends.onnx_support import relu_case
from gpu_host import write_kfd_nodes
from mlassay.system.gpus import usable_gpus
from mlassay.system.leases import Leases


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
