import subprocess
import sys
import threading

import pytest

from mlassay.system import gpus
from mlassay.system.file_locks import is_held
from mlassay.system.gpus import Gpu, usable_gpus
from mlassay.system.leases import Leases

HOLDER = """
import sys
from mlassay.system.gpus import Gpu
from mlassay.system.leases import Leases
leases = Leases()
print("asking", flush=True)
with leases.host(alone=sys.argv[1] == "alone"), leases.host(), leases.device(lambda: [Gpu("x")]):
    print("holding", flush=True)
    sys.stdin.read()
"""


def start_holder(mode):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    holder = subprocess.Popen([sys.executable, "-c", HOLDER, mode], **pipes)
    assert holder.stdout.readline() == b"asking\n"
    return holder


def test_a_lease_is_freed_when_its_holder_is_killed():
    with start_holder("shared") as holder:
        assert holder.stdout.readline() == b"holding\n"
        with Leases().device(lambda: [Gpu("x"), Gpu("y")]) as other:
            assert other.name == "y"
        holder.kill()
    with Leases().device(lambda: [Gpu("x"), Gpu("y")]) as freed:
        assert freed.name == "x"


def test_a_benchmark_waits_for_the_host_and_later_tests_wait_for_it():
    leases, entered = Leases(), threading.Event()

    def later_test():
        with leases.host():
            entered.set()

    with leases.host():
        benchmark = start_holder("alone")
        while not is_held(leases.folder / "gate"):
            assert benchmark.poll() is None
        threading.Thread(target=later_test).start()
        assert not entered.wait(0.2)
        assert not is_held(leases.folder / "device-x")
    assert benchmark.stdout.readline() == b"holding\n"
    assert not entered.wait(0.2)
    benchmark.communicate()
    assert entered.wait(30)


@pytest.fixture
def mi250_node(tmp_path, monkeypatch):
    """KFD's view of a CPU, eight dies and a card of another model; die 7 is not ours to use."""
    for variable in ("HIP", "ROCR", "CUDA"):
        monkeypatch.delenv(f"{variable}_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(gpus, "KFD_NODES", tmp_path / "nodes")
    monkeypatch.setattr(gpus, "RENDER_NODES", tmp_path)
    for node, target in [(0, 0), *((2 + die, 90010) for die in range(8)), (10, 110000)]:
        (tmp_path / f"nodes/{node}").mkdir(parents=True)
        (tmp_path / f"nodes/{node}/properties").write_text(
            f"simd_count {416 if target else 0}\ngfx_target_version {target}\n"
            f"drm_render_minor {126 + node}\nunique_id {0xA0 + node - 2}\n"
        )
        if node != 9:
            (tmp_path / f"renderD{126 + node}").touch()


@pytest.mark.usefixtures("mi250_node")
@pytest.mark.parametrize(
    ("uri", "environment", "dies_and_selectors"),
    [
        ("hip", {}, [(die, str(die)) for die in range(7)]),
        ("hip", {"HIP_VISIBLE_DEVICES": "5, 2"}, [(5, "5"), (2, "2")]),
        ("hip", {"CUDA_VISIBLE_DEVICES": "1,3,99,4"}, [(1, "1"), (3, "3")]),
        ("hip", {"ROCR_VISIBLE_DEVICES": "4,GPU-00000000000000a6"}, [(4, "0"), (6, "1")]),
        ("hip", {"ROCR_VISIBLE_DEVICES": "4,6", "HIP_VISIBLE_DEVICES": "1"}, [(6, None)]),
        ("hip://1", {"HIP_VISIBLE_DEVICES": "5,2"}, [(2, None)]),
    ],
)
def test_a_die_has_one_name_however_it_is_made_visible(uri, environment, dies_and_selectors):
    found = usable_gpus(uri, environment)
    assert [(gpu.name, dict(gpu.environment).get("HIP_VISIBLE_DEVICES")) for gpu in found] == [
        (f"hip-GPU-{0xA0 + die:016x}", selector) for die, selector in dies_and_selectors
    ]
