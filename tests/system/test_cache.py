import os
import subprocess
import sys

import pytest

from mlassay.system import cache as cache_module
from mlassay.system.cache import Cache

BUILDER = """
import os, sys, time
from pathlib import Path
from mlassay.system.cache import Cache

def build(folder):
    print("building", flush=True)
    (folder / "file").write_text("half")
    os.kill(os.getpid(), 9) if sys.argv[2] == "die" else time.sleep(0.5)
    (folder / "file").write_text("whole")

print((Cache(Path(sys.argv[1])).entry("kind", "key", build).folder / "file").read_text())
"""


def start_builder(root, fate):
    return subprocess.Popen([sys.executable, "-c", BUILDER, root, fate], stdout=subprocess.PIPE)


def fill(folder):
    (folder / "file").write_text("whole")


def test_concurrent_jobs_build_once(tmp_path):
    outputs = [job.communicate()[0] for job in [start_builder(tmp_path, "live") for _ in range(3)]]
    assert sorted(outputs) == [b"building\nwhole\n", b"whole\n", b"whole\n"]


def test_a_kill_in_mid_write_leaves_no_entry_and_no_lock(tmp_path):
    assert start_builder(tmp_path, "die").communicate()[0] == b"building\n"
    entry = Cache(tmp_path).entry("kind", "key", fill)
    assert not entry.reused
    assert (entry.folder / "file").read_text() == "whole"


@pytest.mark.parametrize("name", ["file", cache_module.MANIFEST])
@pytest.mark.parametrize("damage", [lambda path: path.write_text("wh0le"), os.unlink])
def test_a_damaged_entry_is_rebuilt(tmp_path, name, damage):
    cache = Cache(tmp_path)
    damage(cache.entry("kind", "key", fill).folder / name)
    assert not cache.entry("kind", "key", fill).reused
    assert cache.entry("kind", "key", fill).reused


def test_a_large_file_is_hashed_again_only_when_written(tmp_path, monkeypatch):
    hashed, sha256 = [], cache_module._sha256
    monkeypatch.setattr(cache_module, "_sha256", lambda path: hashed.append(path) or sha256(path))
    cache, path = Cache(tmp_path), tmp_path / "weights"
    path.write_bytes(bytes(40 << 20))
    first, before = cache.file_digest(path), path.stat()
    assert (cache.file_digest(path), len(hashed)) == (first, 1)
    with path.open("r+b") as file:
        file.write(b"x")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cache.file_digest(path) != first
