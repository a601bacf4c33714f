import os
import shutil
import subprocess
import sys
import threading
from contextlib import ExitStack

import pytest

from gpu_host import write_kfd_nodes
from mlassay.errors import UnfitError
from mlassay.machine.gpus import Gpu, usable_gpus
from mlassay.machine.leases import Leases
from mlassay.storage.files import is_held

HOLDER = """
import sys
from mlassay.machine.gpus import Gpu
from mlassay.machine.leases import Leases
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
        while not is_held(leases.folders[0] / "gate"):
            assert benchmark.poll() is None
        threading.Thread(target=later_test).start()
        assert not entered.wait(0.2)
        assert not is_held(leases.folders[0] / "device-x")
    assert benchmark.stdout.readline() == b"holding\n"
    assert not entered.wait(0.2)
    benchmark.communicate()
    assert entered.wait(30)


@pytest.fixture
def mi250_node(tmp_path, monkeypatch):
    """Eight dies and a card of another model. Die 7 is not ours to use."""
    write_kfd_nodes(tmp_path, monkeypatch, [90010] * 8 + [110000])
    (tmp_path / "renderD135").unlink()


@pytest.mark.usefixtures("mi250_node")
@pytest.mark.parametrize(
    ("uri", "environment", "dies_and_selectors"),
    [
        ("hip", {}, [(die, str(die)) for die in range(7)]),
        ("hip", {"HIP_VISIBLE_DEVICES": "5, 2"}, [(5, "5"), (2, "2")]),
        ("hip", {"CUDA_VISIBLE_DEVICES": "1,3,99,4"}, [(1, "1"), (3, "3")]),
        ("hip", {"ROCR_VISIBLE_DEVICES": "4,GPU-00000000000000a6"}, [(4, "0"), (6, "1")]),
        ("hip", {"ROCR_VISIBLE_DEVICES": "4,6", "HIP_VISIBLE_DEVICES": "1"}, [(6, "1")]),
        ("hip", {"GPU_DEVICE_ORDINAL": "3"}, [(3, "3")]),
        ("hip://1", {"HIP_VISIBLE_DEVICES": "5,2"}, [(2, "5,2")]),
        ("hip://1", {"GPU_DEVICE_ORDINAL": "5,2"}, [(2, "5,2")]),
        ("hip://4?option=1", {}, [(4, None)]),
        ("hip://GPU-30303030-3030-3030-3030-303030306135", {}, [(5, None)]),
    ],
)
def test_a_die_has_one_name_however_it_is_made_visible(uri, environment, dies_and_selectors):
    found = usable_gpus(uri, environment)
    assert [(gpu.name, dict(gpu.environment).get("HIP_VISIBLE_DEVICES")) for gpu in found] == [
        (f"hip-GPU-{0xA0 + die:016x}", selector) for die, selector in dies_and_selectors
    ]
    # A container numbers its devices in its own way, so there a die goes by its UUID.
    assert [dict(gpu.launcher_environment) for gpu in found] == [
        {"ROCR_VISIBLE_DEVICES": gpu.name.removeprefix("hip-"), "HIP_VISIBLE_DEVICES": "0"}
        for gpu in found
    ]


def leases_with_private_tmp(monkeypatch, folder, name):
    monkeypatch.delenv("MLASSAY_LEASE_DIR", raising=False)
    monkeypatch.setattr("mlassay.machine.leases._DEFAULT_FOLDERS", [folder / name, folder / "shm"])
    leases = Leases()
    assert len(leases.folders) == 2
    return leases


def test_a_job_with_a_tmp_of_its_own_waits_and_names_the_holder(tmp_path, monkeypatch):
    first, second = (leases_with_private_tmp(monkeypatch, tmp_path, name) for name in "ab")
    said = []

    def report(activity):
        said.append(activity)
        held.close()

    with ExitStack() as held:
        held.enter_context(first.device(lambda: [Gpu("x")], "unet [nightly]"))
        with second.device(lambda: [Gpu("x")], "vae", report):
            assert f"x is held by unet [nightly] (process {os.getpid()} " in said[0]


def test_leases_go_on_after_their_folder_is_wiped(tmp_path, monkeypatch):
    monkeypatch.setenv("MLASSAY_LEASE_DIR", str(folder := tmp_path / "leases"))
    with (leases := Leases()).host():
        shutil.rmtree(folder)
        with leases.device(lambda: [Gpu("x")]):
            assert is_held(folder / "device-x")


def test_a_time_or_a_failure_under_a_wiped_lease_is_the_machines(tmp_path, monkeypatch):
    leases = leases_with_private_tmp(monkeypatch, tmp_path / "host", "tmp")
    with leases.host(alone=True):
        shutil.rmtree(tmp_path / "host/tmp")
        assert leases.is_taken_for_benchmark()  # By its other file.
        leases.confirm_alone()
        shutil.rmtree(tmp_path / "host")
        with pytest.raises(UnfitError, match="was wiped"):
            leases.confirm_alone()

    def fail_on_the_device(wipe):
        with leases.device(lambda: [Gpu("x")]):
            wipe(tmp_path / "host")
            raise ValueError("out of memory")

    with pytest.raises(ValueError, match="out of memory"):
        fail_on_the_device(os.listdir)
    with pytest.raises(UnfitError, match="was wiped"):
        fail_on_the_device(shutil.rmtree)
