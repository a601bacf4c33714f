"""A reproducer's folder while a back end fills it: files, and the commands that use them."""

import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mlassay.records import Stage
from mlassay.storage.files import MIB

LARGEST_COPIED = 20 * MIB
"""GitHub takes no attachment over 25 MB."""
OUTPUT_FOLDER = "out"
IR_FOLDER = "ir"


@dataclass
class Reproducer:
    """All names are relative to the folder, so that it can be moved."""

    folder: Path
    dump_ir: bool = False
    failed_stage: Stage | None = None
    preamble: list[str] = field(default_factory=list)
    commands: list[tuple[Stage, str]] = field(default_factory=list)
    results: list[str | None] = field(default_factory=list)
    """For each reference, the .npy file or raw buffer to which the commands write its result."""
    large_weights: dict[str, Path] = field(default_factory=dict)
    """By the name under which the commands expect it, each file that is too large to copy."""
    requirements: list[str] = field(default_factory=list)
    """For pip."""
    tool_folders: list[Path] = field(default_factory=list)
    """Where this machine has the programs that the commands name."""
    _names: dict[Path, str] = field(default_factory=dict)

    def add(self, origin: Path, name: str, *, weights: bool = False) -> str:
        """Copy a file or a folder in, once, and return its name here."""
        if origin in self._names:
            return self._names[origin]
        place = Path(name)
        while str(place) in self._names.values():
            place = place.with_stem(f"{place.stem}_")
        self._names[origin] = str(place)
        (self.folder / place).parent.mkdir(parents=True, exist_ok=True)
        if origin.is_dir():
            shutil.copytree(origin, self.folder / place, ignore=shutil.ignore_patterns(".*"))
        elif weights and origin.stat().st_size > LARGEST_COPIED:
            self.large_weights[str(place)] = origin
        else:
            shutil.copyfile(origin, self.folder / place)
        return str(place)

    def command(self, stage: Stage, argv: Sequence[str]) -> None:
        words = (("\\\n  " if word.startswith("-") else "") + shlex.quote(word) for word in argv)
        self.commands.append((stage, " ".join(words)))
