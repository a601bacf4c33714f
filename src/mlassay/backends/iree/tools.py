"""Finding IREE's binaries, and telling one build of them from another."""

import json
import os
import re
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from mlassay.system.cache import Cache
from mlassay.system.command import Command
from mlassay.system.errors import UnfitError
from mlassay.system.process import run_tool

COMPILER = "iree-compile"
RUNTIME = "iree-run-module"
# The commands that pip installs are Python wrappers, which cost more than a small run does.
_WHEEL_FOLDERS = ("compiler/_mlir_libs", "_runtime_libs")
# Those that `pip install --target` leaves in bin/ even start the installed IREE, not their own.
_BUILD_FOLDERS = (*(f"iree/{folder}" for folder in _WHEEL_FOLDERS), ".", "tools", "bin")
_COMPILER_PARTS = (
    *(f"{folder}/libIREECompiler*" for folder in (".", "../lib", "../lib64")),
    "iree-lld",
    "iree_platform_libs/*/*",
)


@dataclass(frozen=True)
class Build:
    version: str | None
    commit: str | None
    digests: tuple[str, ...]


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
        roots = package.submodule_search_locations or [] if package else []
        folders = [Path(root, folder) for root in roots for folder in _WHEEL_FOLDERS]
        wheel = "iree-base-compiler" if name == COMPILER else "iree-base-runtime"
        remedy = f"{name} is not installed: run 'pip install {wheel}', or give --iree-bin-dir"
    for folder in folders:
        if (folder / name).is_file() and os.access(folder / name, os.X_OK):
            return folder / name
    raise UnfitError(remedy)


def compiler_build(compiler: Path, store: Cache) -> Build:
    """Identify the compiler by content: two builds of one commit may differ."""
    folder = compiler.resolve().parent
    parts = [path for pattern in _COMPILER_PARTS for path in sorted(folder.glob(pattern))]
    digests = tuple(store.file_digest(path) for path in [compiler, *parts] if path.is_file())

    def ask(entry: Path) -> None:
        (entry / "version.json").write_text(json.dumps(_reported_version(compiler)))

    if parts:
        answer = store.entry("tools", digests, ask).folder / "version.json"
        version, commit = json.loads(answer.read_text())
    else:  # It may be a wrapper, which stays the same when the compiler behind it changes.
        version, commit = _reported_version(compiler)
    return Build(version, commit, digests)


def runtime_build(runtime: Path, store: Cache) -> Build:
    """The runtime's tools have no --version, so only a wheel's version is known."""
    notes = runtime.with_name("version.py")
    text = notes.read_text() if notes.exists() else ""
    version, commit = (re.search(rf'{key} "(.+?)"', text) for key in ("VERSION =", '"IREE":'))
    return Build(
        version[1] if version else None,
        commit[1] if commit else None,
        (store.file_digest(runtime),),
    )


def _reported_version(compiler: Path) -> tuple[str | None, str | None]:
    done = run_tool(Command([str(compiler), "--version"]), timeout=60)
    found = re.search(r"IREE compiler version (\d\S*)(?: @ (\w+))?", done.stdout)
    return (found[1], found[2]) if found else (None, None)
