"""What a search has found out so far, so that an interrupted one goes on where it stopped.

The compile cache alone would not do: it keeps neither runs, nor crashes, nor timeouts.
"""

import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from mlassay.storage.cache import digest_of
from mlassay.storage.files import write_atomically

_FORMAT = "mlassay_journal_v1"

Note = TypeVar("Note", bound=BaseModel)


class Journal:
    def __init__(self, work_root: Path, search: Any) -> None:
        """`search` is anything that JSON can hold and that tells this search from others."""
        self._folder = work_root / f"journal-{digest_of([_FORMAT, search])[:32]}"

    @property
    def resumed(self) -> bool:
        return self._folder.exists()

    def once(
        self,
        step: Any,
        kind: type[Note],
        find_out: Callable[[], Note],
        lasts: Callable[[Note], bool] = bool,
    ) -> Note:
        path = self._folder / f"{digest_of(step)[:32]}.json"
        with suppress(OSError, ValidationError):
            return kind.model_validate_json(path.read_bytes())
        if lasts(note := find_out()):
            write_atomically(path, note.model_dump_json())
        return note

    def discard(self) -> None:
        """Call it when the search has its answer: the next one must look for itself."""
        shutil.rmtree(self._folder, ignore_errors=True)
