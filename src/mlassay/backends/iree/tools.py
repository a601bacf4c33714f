"""Finding IREE's binaries, and identifying their build and the device that they run on."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from mlassay.backends.faults import OUTSIDE_SIGNALS
from mlassay.backends.rocm import chosen_rocm, rocm_folder
from mlassay.errors import UnfitError
from mlassay.machine.facts import cpu_identity
from mlassay.process.running import Command, run_tool
from mlassay.storage.cache import Cache, digest_of

COMPILER = "iree-compile"
RUNTIME = "iree-run-module"
TIMER = "iree-benchmark-module"
BINDINGS = "_runtime.*so"
# The commands that pip installs are Python wrappers, which cost more than a small run does.
_WHEEL_FOLDERS = ("compiler/_mlir_libs", "_runtime_libs")
# Those that `pip install --target` leaves in bin/ even start the installed IREE, not their own.
_BUILD_FOLDERS = (*(f"iree/{folder}" for folder in _WHEEL_FOLDERS), ".", "tools", "bin")
_COMPILER_PARTS = (
    *(f"{folder}/libIREECompiler*" for folder in (".", "../lib", "../lib64")),
    "iree-lld",
    "iree_platform_libs/*/*",
)
_TRACING = {"LD_DEBUG": "libs"}
# glibc's loader then prints these, also for the processes that a wrapper starts.
_LOADED_FILE = re.compile(r"^\s*\d+:\s+(?:calling init|initialize program): (/.+)$", re.MULTILINE)
_SYSTEM_FOLDERS = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/bin", "/usr/bin")

_HIP_LIBRARY = "libamdhip64.so"
_HIP_SEARCH_VARIABLE = "IREE_HIP_DYLIB_PATH"


@dataclass(frozen=True)
class Build:
    version: str | None
    commit: str | None
    digests: tuple[str, ...]
    """Of its own files. They are the same on every machine that has this build."""
    system_digests: tuple[str, ...] = ()
    """Of the machine's libraries that it loads, which can change what it computes too."""


@cache
def find_tool(name: str, bin_dir: Path | None) -> Path:
    """Look in the local build if one is given, and then only there: it is what is under test."""
    if bin_dir is not None:
        is_wrappers = bin_dir.name == "bin" and any(bin_dir.parent.glob("iree_base_*.dist-info"))
        top = bin_dir.parent if is_wrappers else bin_dir
        folders = [top / folder for folder in _BUILD_FOLDERS]
        remedy = f"--iree-bin-dir {bin_dir} has no {name}"
    else:
        package = find_spec("iree")
        folders = []
        if package and package.submodule_search_locations:
            for root in package.submodule_search_locations:
                folders += [Path(root, folder) for folder in _WHEEL_FOLDERS]
        wheel = "iree-base-compiler" if name == COMPILER else "iree-base-runtime"
        remedy = f"{name} is not installed: run 'pip install {wheel}', or give --iree-bin-dir"
    for folder in folders:
        if (folder / name).is_file() and os.access(folder / name, os.X_OK):
            return folder / name
    raise UnfitError(remedy)


def compiler_build(
    compiler: Path, store: Cache, environment: Mapping[str, str] | None = None
) -> Build:
    """Identify the compiler by the content of all that it loads: two builds of a commit differ."""
    tracing = {**(environment or {}), **_TRACING}
    done = run_tool(Command([str(compiler), "--version"], None, tracing), timeout=60)
    if done.timed_out or done.signal_name in OUTSIDE_SIGNALS:
        raise UnfitError(f"{compiler} --version was stopped before it could answer")
    found = re.search(r"IREE compiler version (\d\S*)(?: @ (\w+))?", done.stdout)
    folder = compiler.resolve().parent
    own = [compiler]
    for pattern in _COMPILER_PARTS:
        own += sorted(folder.glob(pattern))
    version, commit = found.groups() if found else (None, None)
    return Build(version, commit, *_digests(own, done.stderr, store))


def runtime_build(runtime: Path, store: Cache, environment: Mapping[str, str]) -> Build:
    """The runtime's tools have no --version, so only a wheel's version is known.

    In a build with shared libraries the tools are mere launchers, so all that they load counts.
    """
    notes = runtime.with_name("version.py")
    text = notes.read_text() if notes.exists() else ""
    version, commit = (re.search(rf'{key} "(.+?)"', text) for key in ("VERSION =", '"IREE":'))
    done = run_tool(Command([str(runtime), "--help"], None, {**environment, **_TRACING}), 60)
    return Build(
        version[1] if version else None,
        commit[1] if commit else None,
        *_digests([runtime], done.stderr, store),
    )


def _digests(own: list[Path], trace: str, store: Cache) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return those of a build's files, and of the machine's, given what the loader printed."""
    loaded = {Path(name).resolve() for name in _LOADED_FILE.findall(trace)}
    others = loaded - {path.resolve() for path in own}
    system = {path for path in others if any(map(path.is_relative_to, _SYSTEM_FOLDERS))}

    def digests(paths: Iterable[Path]) -> list[str]:
        return [store.file_digest(path) for path in paths if path.is_file()]

    return (*digests(own), *sorted(digests(others - system))), tuple(sorted(digests(system)))


def device_uri(flags: Sequence[str]) -> str:
    uris = [flag.removeprefix("--device=") for flag in flags if flag.startswith("--device=")]
    return uris[0] if uris else "local-task"


def driver_of(uri: str) -> str:
    return re.split(r"[:?]", uri)[0]


def run_environment(uri: str, settings: Mapping[str, str]) -> dict[str, str]:
    """Add where ROCm has HIP. By itself, IREE only asks the loader for the unversioned name."""
    environment = {**os.environ, **settings}
    if driver_of(uri) != "hip" or environment.get(_HIP_SEARCH_VARIABLE):
        return dict(settings)
    in_rocm = sorted(rocm_folder(environment).glob(f"lib/{_HIP_LIBRARY}*"))
    if not in_rocm:
        return dict(settings)
    places = [f"file:{_HIP_LIBRARY}", f"file:{in_rocm[0]}"]
    if chosen_rocm(environment):  # The user's choice goes before the loader's.
        places.reverse()
    return {**settings, _HIP_SEARCH_VARIABLE: ";".join(places)}


def describe_device(
    runtime: Path, uri: str, environment: Mapping[str, str], store: Cache
) -> tuple[str, str, str]:
    """Return its name, its driver, and a digest of what a run may load beside the runtime."""
    driver, _, which = uri.partition("://")
    beside = [runtime.with_name(TIMER), *sorted(runtime.parent.glob(BINDINGS))]
    if driver.startswith("local"):
        return cpu_identity()[0], driver, digest_of(_digests(beside, "", store))
    argv = [str(runtime), f"--dump_devices={driver}"]
    dump = run_tool(Command(argv, None, {**environment, **_TRACING}), 60)
    devices = re.findall(r"^# --device=(\S+)\n#\s+(.+)$", dump.stdout, re.MULTILINE)
    chosen = [
        name
        for index, (address, name) in enumerate(devices)
        if address == uri or str(index) == (which or "0")
    ]
    versions = [
        f"{name} {file.read_text().strip()}"
        for name, file in _version_files(driver, {**os.environ, **environment}).items()
        if file.exists()
    ]
    loaded = digest_of(_digests(beside, dump.stderr, store))
    return chosen[0].strip() if chosen else uri, ", ".join([driver, *versions]), loaded


def _version_files(driver: str, environment: Mapping[str, str]) -> dict[str, Path]:
    if driver == "hip":
        rocm = rocm_folder(environment) / ".info/version"
        return {"amdgpu": Path("/sys/module/amdgpu/version"), "ROCm": rocm}
    return {"nvidia": Path("/sys/module/nvidia/version")} if driver == "cuda" else {}
