import os
import shutil
import socket
import subprocess
import sys

import fsspec
import pytest

from mlassay.storage import cache as cache_module
from mlassay.storage.cache import Cache, RemoteCache
from support import ABS, CPU_FLAGS, UNCOMPILABLE, write_case, write_config, write_faulty_tools

BUILDER = """
import os, sys, time
from pathlib import Path
from mlassay.storage.cache import Cache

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


USER = """
import sys
from pathlib import Path
from mlassay.storage.cache import Cache
print(Cache(Path(sys.argv[1])).entry("kind", "used", None).folder, flush=True)
sys.stdin.read()
"""


@pytest.mark.slow
def test_pruning_takes_the_oldest_first_and_spares_what_a_running_job_uses(mlassay, tmp_path):
    def build(folder):
        (folder / "file").write_bytes(bytes(1 << 20))

    made = Cache(tmp_path / "made")
    names = {key: made.entry("kind", key, build).folder.name for key in ("used", "old", "new")}
    root = shutil.copytree(tmp_path / "made", tmp_path / "cache")  # One that we are not using.
    for age, name in enumerate(names.values()):
        os.utime(root / "v1/kind" / name / cache_module.MANIFEST, (age, age))

    def left_after_pruning(size):
        assert mlassay("cache", "prune", "--max-size", size, "--cache-dir", root).code == 0
        return {key for key, name in names.items() if (root / "v1/kind" / name).exists()}

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", USER, root], **pipes) as job:
        assert job.stdout.readline()
        assert left_after_pruning("2.5M") == {"used", "new"}
        assert left_after_pruning("0") == {"used"}
        job.kill()
    assert left_after_pruning("0") == set()


@pytest.mark.parametrize("scheme", ["memory://", "file://", ""])
def test_runners_share_entries_through_a_url_or_a_folder(tmp_path, scheme):
    def entry(runner):
        remote = RemoteCache(f"{scheme}{tmp_path}/shared")
        return Cache(tmp_path / runner, remote).entry("kind", "key", fill, share=True)

    assert not entry("a").reused
    fetched = entry("b")
    assert (fetched.reused, (fetched.folder / "file").read_text()) == (True, "whole")
    (stored,) = fsspec.open_files(f"{scheme}{tmp_path}/shared/**/*.zip")
    stored.fs.pipe_file(stored.path, stored.fs.cat_file(stored.path).replace(b"whole", b"wh0le"))
    assert [entry(runner).reused for runner in "cd"] == [False, True]


def test_a_remote_cache_that_fails_costs_only_time(tmp_path):
    (tmp_path / "blocked").touch()
    remote = RemoteCache(f"{tmp_path}/blocked/shared")
    assert Cache(tmp_path, remote).entry("kind", "key", fill, share=True).digests.keys() == {"file"}
    assert "remote cache" in remote.problem


def test_a_remote_cache_that_is_down_costs_only_time(tmp_path):
    with socket.socket() as down:  # A port of our own, on which nothing listens.
        down.bind(("127.0.0.1", 0))
        remote = RemoteCache(f"ftp://127.0.0.1:{down.getsockname()[1]}/cache")
    assert Cache(tmp_path, remote).entry("kind", "key", fill, share=True).digests.keys() == {"file"}
    assert "cannot be reached" in remote.problem


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["compiler", "runtime"])
def test_a_cache_that_is_wiped_in_mid_run_is_not_the_stacks_failure(mlassay, tmp_path, tool):
    write_case(tmp_path / "suite/a")
    write_case(tmp_path / "suite/b", source=UNCOMPILABLE)
    write_config(tmp_path / "c.json")
    write_faulty_tools(tmp_path / "bin", **{tool: f'[ $calls = 1 ] && rm -r "{tmp_path}/cache"'})
    options = ["--config-files=c.json", "--iree-bin-dir=bin", "--cache-dir=cache"]
    done = mlassay("run", "suite", *options)
    assert done.outcomes == {"a": "error", "b": "failed"}
    assert "removed from the cache" in done.records["a"].failure.cause


@pytest.mark.slow
def test_an_object_file_that_a_source_names_is_part_of_the_key(mlassay, tmp_path):
    named = '#hal.executable.object<{path = "scale.o"}>'
    write_case(tmp_path / "case", source=f"module attributes {{test.object = {named}}} {{{ABS}}}")
    search = "--iree-hal-executable-object-search-path=objects"
    write_config(tmp_path / "c.json", iree_compile_flags=[*CPU_FLAGS, search])
    (tmp_path / "case/objects").mkdir()

    def is_cached(place, content):
        (tmp_path / place / "scale.o").write_text(content)
        record = mlassay("run", "case", "--config-files=c.json", "--skip-all-runs").record
        assert record.failure is None
        return any(step.cached for step in record.steps)

    edits = [("case", "old"), ("case", "old"), ("case", "new"), ("case/objects", "other")]
    assert [is_cached(*edit) for edit in edits] == [False, True, False, False]


@pytest.mark.slow
def test_adding_mlir_uses_the_cache_that_tests_use(command, tmp_path, shared_cache):
    (tmp_path / "model.mlir").write_text(ABS)
    assert command("add", "model.mlir", "--to=case").code == 0
    assert (shared_cache / "v1/compiled").is_dir()
    assert not (shared_cache / "v1/v1").exists()
