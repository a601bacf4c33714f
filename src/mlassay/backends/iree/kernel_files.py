"""Picking one kernel's IR and assembly out of all that `iree-compile` dumps for a module."""

import re
import shutil
from pathlib import Path

from mlassay.backends.iree.kernels import exported_kernels

BENCHMARK_FILE = "benchmark.mlir"

# By the suffix of the dumped file, a function's first line and what follows its last.
_FUNCTION_IN = {
    ".rocmasm": r'^"?{name}"?:.*?(?=^\.Lfunc_end)',
    ".s": r'^"?{name}"?:.*?(?=^\.Lfunc_end)',
    ".ptx": r"^\.visible \.entry {name}\(.*?^}}\n",
}
_DEBUG_LINE = re.compile(r"^\s*(\.(loc|file|cfi_\w+)\b|(\.L|\$L__)(tmp|func_\w+?)\d+:).*\n", re.M)
_FUNCTION_NUMBER = re.compile(r"(\.LBB|\.LCPI|\$L__BB)\d+")


def dump_flag(folder: Path) -> str:
    return f"--iree-hal-dump-executable-files-to={folder}"


def copy_kernel(name: str, dumped: Path, folder: Path) -> None:
    """The assembly is cut from the whole module's, since a kernel compiled alone may differ."""
    for path in sorted(dumped.iterdir()):
        if path.suffix in _FUNCTION_IN:
            pattern = _FUNCTION_IN[path.suffix].format(name=re.escape(name))
            if code := re.search(pattern, path.read_text(errors="replace"), re.M | re.S):
                # Both of these shift with the other kernels, and would fill a diff.
                text = _FUNCTION_NUMBER.sub(r"\1", _DEBUG_LINE.sub("", code[0]))
                (folder / "assembly.s").write_text(text)
        elif name in (kernel.name for kernel in exported_kernels(path)):
            shutil.copyfile(path, folder / _role_of(path))


def _role_of(dump: Path) -> str:
    if dump.name.endswith("_benchmark.mlir"):
        return BENCHMARK_FILE
    return "configured.mlir" if dump.name.startswith("configured_") else "source.mlir"
