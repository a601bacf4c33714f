"""A config's compiler flags: the files that they name, retired flags, and keeping f64.

IREE computes f64 as f32 unless it is told not to, so a case gets either the flag or a warning.
"""

import mmap
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from mlassay.cases.case import Case
from mlassay.machine.facts import cpu_identity
from mlassay.storage.cache import Cache
from mlassay.storage.files import read_text

RETIRED = {
    "--iree-rocm-target-chip": "use --iree-rocm-target={value} with --iree-hal-target-device=hip",
    "--iree-hip-target": "use --iree-rocm-target={value}",
    "--iree-llvmgpu-enable-prefetch": "the nearest is --iree-llvmgpu-prefetch-num-stages=2",
    "--iree-codegen-gpu-native-math-precision": "it has no successor; remove it",
}

# IREE's harness ran flags through a shell that had this variable, by default the case's folder.
_PATH_VARIABLE = "IREE_TEST_PATH_EXTENSION"
_NAMES_AN_OUTPUT = re.compile(r"-(dump|export|output|log|print|reproducer|splat-param\w*)\b|^-o$")
_INPUT_FILE = re.compile(r"[^\s=,@{}()]+\.(?:mlirbc|mlir|bc|irpa|safetensors|gguf)(?![\w.])")
# Of a `#hal.executable.object`. Bytecode holds that attribute as text too.
_OBJECT_PATH = re.compile(rb'path"?\s*=\s*"([^"\n\0]+)"')
_OBJECT_SEARCH_FLAG = "-iree-hal-executable-object-search-path"

_DEMOTION = "--iree-input-demote-f64-to-f32"
_F64_TENSOR = re.compile(rb"f64>(?<=[x<,]f64>)")


@dataclass(frozen=True)
class ResolvedFlags:
    flags: list[str]
    """With each file by its full path."""
    files: list[Path]
    missing: dict[str, str]
    """By flag, the file that was not found. Such a flag is left out of `flags`."""
    folder: Path | None = None
    """The case's, in which the compiler looks for a name that was not recognised as a file's."""

    @property
    def host_cpu(self) -> tuple[str, str] | None:
        """The processor that the flags stand for, if they target this machine's."""
        on_host = any(re.search(r"=(.*,)?(host|native)\b", flag) for flag in self.flags)
        return cpu_identity() if on_host else None

    @property
    def has_tuning_spec(self) -> bool:
        return any(_name_of(flag).endswith("-tuning-spec-path") for flag in self.flags)

    def key(self, cache: Cache) -> list[str]:
        """Return the flags with each file's content in place of its path."""
        flags = self.flags
        for path in self.files:
            inside = sorted(file for file in path.rglob("*") if file.is_file())
            digests = [f"{file.relative_to(path)}:{cache.file_digest(file)}" for file in inside]
            content = " ".join(digests) if path.is_dir() else cache.file_digest(path)
            flags = [flag.replace(str(path), f"<{content}>") for flag in flags]
        return flags + [cache.file_digest(path) for path in self._other_inputs()]

    def objects_of(self, source: Path) -> list[tuple[str, Path]]:
        """Return the object files that the source or a spec names, each after its name there."""
        folders = [source.parent]
        for previous, flag in pairwise(["", *self.flags]):
            if (_name_of(flag) or previous).endswith(_OBJECT_SEARCH_FLAG):
                folders += [source.parent / word for word in _words_of(flag)]
        found = []
        for module in (source, *(path for path in self.files if ".mlir" in path.suffix)):
            for name in _object_names(module):
                places = (folder / name for folder in folders)
                found += [(name, path) for path in places if os.path.isfile(path)]  # noqa: PTH113
        return found

    def _other_inputs(self) -> list[Path]:
        """Return the files that any word names, in any syntax, also within a response file."""
        found: list[Path] = []
        unread = [flag for flag in self.flags if not _NAMES_AN_OUTPUT.search(_name_of(flag))]
        for flag in unread:  # It grows by the content of response files.
            for word in _words_of(flag):
                path = (self.folder or Path()) / word
                if os.path.isfile(path) and path not in found:  # noqa: PTH113
                    found.append(path)
                    if flag == f"@{word}":
                        unread += read_text(path).split()
        return [path for path in found if path not in self.files]

    @contextmanager
    def working_folder(self, source: Path, folder: Path) -> Iterator[None]:
        """Fill `folder` with links to the source's folder, so that dumps stay out of the case.

        Afterwards it holds only what was written, or is gone if that was nothing.
        """
        outputs: set[str] = set()
        for flag in self.flags:
            if _NAMES_AN_OUTPUT.search(_name_of(flag)):
                for word in _words_of(flag):
                    outputs.update(Path(word).parts[:1])
        neighbours = [p for p in source.parent.iterdir() if p == source or p.name not in outputs]
        folder.mkdir(parents=True, exist_ok=True)
        for path in neighbours:
            (folder / path.name).symlink_to(path)
        try:
            yield
        finally:
            for path in neighbours:
                (folder / path.name).unlink(missing_ok=True)
            with suppress(OSError):
                folder.rmdir()


def resolve_flags(flags: Iterable[str], folders: Sequence[Path]) -> ResolvedFlags:
    """Look each named file up in `folders`, in order."""
    resolved = ResolvedFlags([], [], {}, folders[-1] if folders else None)
    for previous, flag in pairwise(["", *flags]):
        try:
            resolved.flags.append(_resolve(flag, previous, folders, resolved.files))
        except FileNotFoundError as absent:
            resolved.missing[flag] = str(absent)
    return resolved


def retirement_notes(flags: Iterable[str], diagnostics: str) -> list[str]:
    """Name the successor of each flag that the compiler rejected."""
    notes = []
    for flag in flags:
        name, _, value = flag.partition("=")
        if name in RETIRED and f"argument '{name}" in diagnostics:
            notes.append(f"{name} is retired: {RETIRED[name].format(value=value)}")
    return notes


def _object_names(module: Path) -> list[str]:
    if not (module.is_file() and module.stat().st_size):
        return []
    with module.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        return sorted({os.fsdecode(name) for name in _OBJECT_PATH.findall(content)})


def _name_of(flag: str) -> str:
    return flag.partition("=")[0] if flag.startswith("-") else ""


def _words_of(flag: str) -> list[str]:
    """Split a flag's value at each level of syntax, since a path may hold a space or a comma."""
    value = flag.removeprefix(_name_of(flag)).lstrip("=@")
    words = [value, *re.split("[=,]", value), *re.split(r"""[\s=,@:;{}()"']""", value)]
    return list(dict.fromkeys(filter(None, (word.strip("\"'") for word in words))))


def _resolve(flag: str, previous: str, folders: Sequence[Path], files: list[Path]) -> str:
    flag = flag.replace(f"${{{_PATH_VARIABLE}}}", os.environ.get(_PATH_VARIABLE, "."))
    name, equals, value = flag.partition("@" if flag.startswith("@") else "=")
    if not flag.startswith(("-", "@")):  # The value of the flag before it.
        name, equals, value = "", "", flag
    option = name
    if not equals:
        option = _name_of(flag) or previous
    if _NAMES_AN_OUTPUT.search(option):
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


def keeping_f64(flags: ResolvedFlags, case: Case) -> ResolvedFlags:
    """Keep f64 for a case that declares it, unless the config has made its own choice."""
    if _sets_demotion(flags) or "f64" not in {case.precision, *case.element_types}:
        return flags
    return replace(flags, flags=[*flags.flags, f"{_DEMOTION}=false"])


def demotion_warnings(sources: Iterable[Path], flags: ResolvedFlags) -> list[str]:
    """Name each source, if it is text, whose f64 tensors IREE demotes by default."""
    if _sets_demotion(flags):
        return []
    return [
        f"IREE computes the f64 tensors of {source.name} in f32; {_DEMOTION}=false keeps them"
        for source in sources
        if source.suffix == ".mlir" and _F64_TENSOR.search(source.read_bytes())
    ]


def _sets_demotion(flags: ResolvedFlags) -> bool:
    return any(flag.partition("=")[0] == _DEMOTION for flag in flags.flags)
