"""The folders that one run works in, all inside the cache."""

import shutil
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress

from mlassay.backends.job import Job
from mlassay.cases.case import Case
from mlassay.errors import UnfitError
from mlassay.machine.residents import Residents
from mlassay.pipeline.options import RunOptions
from mlassay.process.progress import Progress
from mlassay.records import Record
from mlassay.storage.cache import Cache, RemoteCache

_KEPT_SECONDS = 7 * 24 * 3600


class Workspace:
    """What the tests of one run share: the options, the cache, a scratch folder and residents.

    Each process of a run makes one, and they meet in the folder that `run_id` names. The process
    that started the run calls `close` at its end.
    """

    def __init__(self, options: RunOptions, progress: Progress | None = None) -> None:
        self.options = options
        remote = RemoteCache(options.remote_cache) if options.remote_cache else None
        self.cache = Cache(options.cache_dir, remote)
        self.progress = progress or Progress()
        self.folder = self.cache.root / "work" / options.run_id
        # Even without the compile cache, tests of one run share a module that they all use.
        self._compile_cache = self.cache if options.compile_cache else Cache(self.folder)
        self.residents = Residents(options.run_id)
        self.reusable: Mapping[str, Record] = {}
        """A stored run's results, by their keys. A test that finds its key here does not run."""

    def check_writable(self) -> None:
        try:
            self.cache.announce_use()
            tempfile.TemporaryFile(dir=self.cache.root).close()
        except OSError as error:
            raise UnfitError(
                f"cannot write to the cache {self.options.cache_dir}: {error.strerror}; "
                "give another with --cache-dir"
            ) from error

    def new_job(self, label: str, case: Case, seconds: float | None) -> Job:
        return Job(
            label, case, self.cache, self._compile_cache, self.folder, self.progress, seconds
        )

    def close(self, *, keep: bool) -> None:
        """Remove this run's scratch files unless its failures refer to them, and old runs' too."""
        self.residents.close()
        if not keep:
            shutil.rmtree(self.folder, ignore_errors=True)
        with suppress(OSError):  # A machine that has given out must still get its results written.
            for folder in self.folder.parent.glob("*"):
                if time.time() - folder.stat().st_mtime > _KEPT_SECONDS:
                    shutil.rmtree(folder, ignore_errors=True)
