"""A config's compiler flags: the files that they name, and the flags that IREE has retired."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlassay.system.cache import Cache
from mlassay.system.machine import cpu_identity

RETIRED = {
    "--iree-rocm-target-chip": "use --iree-rocm-target={value} with --iree-hal-target-device=hip",
    "--iree-hip-target": "use --iree-rocm-target={value}",
    "--iree-llvmgpu-enable-prefetch": "the nearest is --iree-llvmgpu-prefetch-num-stages=2",
    "--iree-codegen-gpu-native-math-precision": "it has no successor; remove it",
}

# The old harness ran flags through a shell that had this variable, by default the case's folder.
_PATH_VARIABLE = "IREE_TEST_PATH_EXTENSION"
_NAMES_AN_OUTPUT = re.compile(r"-(dump|export|output|log|print|reproducer|splat-param\w*)\b|^-o$")
_INPUT_FILE = re.compile(r"[^\s=,@{}()]+\.(?:mlirbc|mlir|bc|irpa|safetensors|gguf)(?![\w.])")


@dataclass(frozen=True)
class ResolvedFlags:
    flags: list[str]
    """With each file by its full path."""
    files: list[Path]
    missing: dict[str, str]
    """By flag, the file that was not found. Such a flag is left out of `flags`."""

    @property
    def host_cpu(self) -> tuple[str, str] | None:
        """The processor that the flags stand for, if they target this machine's."""
        on_host = any(re.search(r"=(.*,)?(host|native)\b", flag) for flag in self.flags)
        return cpu_identity() if on_host else None

    def key(self, cache: Cache) -> list[str]:
        """Return the flags with each file's content in place of its path."""
        flags = self.flags
        for path in self.files:
            inside = sorted(file for file in path.rglob("*") if file.is_file())
            digests = [f"{file.relative_to(path)}:{cache.file_digest(file)}" for file in inside]
            content = " ".join(digests) if path.is_dir() else cache.file_digest(path)
            flags = [flag.replace(str(path), f"<{content}>") for flag in flags]
        return flags


def resolve_flags(flags: Iterable[str], folders: Sequence[Path]) -> ResolvedFlags:
    """Look each named file up in `folders`, in order."""
    resolved = ResolvedFlags([], [], {})
    for flag in flags:
        try:
            resolved.flags.append(_resolve(flag, folders, resolved.files))
        except FileNotFoundError as absent:
            resolved.missing[flag] = str(absent)
    return resolved


def retirement_notes(flags: Iterable[str], diagnostics: str) -> list[str]:
    """Name the successor of each flag that the compiler rejected."""
    return [
        f"{name} is retired: {RETIRED[name].format(value=value)}"
        for name, _, value in (flag.partition("=") for flag in flags)
        if name in RETIRED and f"argument '{name}" in diagnostics
    ]


def _resolve(flag: str, folders: Sequence[Path], files: list[Path]) -> str:
    flag = flag.replace(f"${{{_PATH_VARIABLE}}}", os.environ.get(_PATH_VARIABLE, "."))
    name, equals, value = flag.partition("@" if flag.startswith("@") else "=")
    if _NAMES_AN_OUTPUT.search(name):
        return flag

    def find(text: str) -> Path | None:
        paths = (Path(os.path.normpath(folder / text)) for folder in folders)
        return next((path for path in paths if os.path.exists(path)), None)  # noqa: PTH110

    def full_path(text: str) -> str:
        if (path := find(text)) is None:
            raise FileNotFoundError(text)
        files.append(path)
        return str(path)

    if equals == "@" or (re.search(r"[./]", value) and find(value)):
        return f"{name}{equals}{full_path(value)}"
    return f"{name}{equals}{_INPUT_FILE.sub(lambda named: full_path(named[0]), value)}"
