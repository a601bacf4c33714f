"""Finding MIGraphX: a build under test, ROCm, or the folder that `make migraphx` fills."""

import os
from dataclasses import dataclass
from pathlib import Path

from mlassay.backends.migraphx.config import MigraphxOptions
from mlassay.backends.rocm import rocm_folder
from mlassay.errors import UnfitError

HOW_TO_GET = "Install ROCm, or for the ref target run 'make migraphx'."
_DEBIAN_LIBRARIES = "usr/lib/x86_64-linux-gnu"
_LIBRARY_FOLDERS = ("lib", "lib64", _DEBIAN_LIBRARIES)
_LOADER = "ld-linux-x86-64.so.2"


@dataclass(frozen=True)
class Installation:
    root: Path
    pinned: bool
    """Nothing from elsewhere may be used in its place."""
    visible: bool = True
    """Under a launcher, the root is a path on the other side of it."""

    @property
    def library_folders(self) -> list[Path]:
        return [self.root / name for name in _LIBRARY_FOLDERS]

    @property
    def c_library(self) -> Path | None:
        if self.visible:
            for folder in self.library_folders:
                if found := sorted(folder.glob("libmigraphx_c.so*")):
                    return found[0]
        return None

    @property
    def loader(self) -> tuple[str, ...]:
        """A root that brings a newer C library than the machine's must run under its own loader."""
        folder = self.root / _DEBIAN_LIBRARIES
        if not self.visible or self.root == Path("/") or not (folder / _LOADER).exists():
            return ()
        return str(folder / _LOADER), "--library-path", f"{folder}:{folder}/migraphx/lib"


def unpacked_root() -> Path:
    """Return the folder of scripts/install_migraphx.sh. It is no cache: it is never cleaned."""
    data = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share")
    home = os.environ.get("MLASSAY_MIGRAPHX_HOME") or data / "mlassay/migraphx"
    return Path(home).expanduser().absolute()


def find_installation(options: MigraphxOptions, given: Path | None, base: Path) -> Installation:
    """`given` is --migraphx-root, and `base` the config's folder."""
    chosen = given
    if not chosen and options.root:
        chosen = base / Path(options.root).expanduser()
    rocm = rocm_folder()
    if options.launcher:
        return Installation(chosen or rocm, pinned=chosen is not None, visible=False)
    if chosen:
        installation = Installation(chosen.absolute(), pinned=True)
        if installation.c_library is None:
            raise UnfitError(f"{chosen} holds no MIGraphX: lib/libmigraphx_c.so is missing")
        return installation
    usual = Installation(rocm, False), Installation(Path("/"), False)
    candidates = (*usual, Installation(unpacked_root(), pinned=True))
    # With none of them, the worker may still find a module or a library by its own paths.
    return next((found for found in candidates if found.c_library), usual[0])
