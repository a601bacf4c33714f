"""Sharing a host's devices, and the host itself, among workers and among separate jobs.

The host is always leased before a device, so that no two holders can wait for each other.
"""

import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path

from mlassay.errors import UnfitError
from mlassay.machine.gpus import Gpu
from mlassay.storage.files import locked

LEASE_DIR_VARIABLE = "MLASSAY_LEASE_DIR"
# Not $TMPDIR, which differs from job to job: all jobs on the host must meet here.
_DEFAULT_FOLDER = "/tmp/mlassay-leases"
_FIRST_POLL_SECONDS = 0.001  # A test in a resident holds its lease for a few of these.
_POLL_SECONDS = 0.02


class Leases:
    """File locks in a folder that all jobs on the host share, so a dead holder frees its own.

    - `host` is held shared by each compile and run, and alone by a benchmark.
    - `gate` is held while waiting for `host`.
    - `open-devices` is held shared by each resident that has a device open.
    - `device-NAME` is held by the one test that uses that device.
    """

    _has_whole_host = False
    """Kept for the process, whose own shared leases would otherwise wait for it."""

    @cached_property
    def folder(self) -> Path:
        folder = Path(os.environ.get(LEASE_DIR_VARIABLE) or _DEFAULT_FOLDER).expanduser()
        try:
            with suppress(FileExistsError):
                folder.mkdir(parents=True)
                folder.chmod(0o1777)  # Runners on one host are often different users.
            with locked(folder / "host", shared=True, wait=False):
                pass
        except BlockingIOError:
            pass
        except OSError as error:
            raise UnfitError(
                f"cannot use the lease folder {folder}: {error.strerror}; set {LEASE_DIR_VARIABLE}"
            ) from error
        return folder

    @contextmanager
    def host(self, *, alone: bool = False) -> Iterator[None]:
        """Compiles and runs share the host. A benchmark waits until it is alone on it."""
        if Leases._has_whole_host:
            yield
            return
        with ExitStack() as held:
            # Whoever waits keeps the gate shut, so that tests cannot starve a benchmark.
            with locked(self.folder / "gate"):
                held.enter_context(locked(self.folder / "host", shared=not alone))
            if alone:  # Residents see that the host is taken, and close their devices.
                with locked(self.folder / "open-devices"):
                    pass
            Leases._has_whole_host = alone
            try:
                yield
            finally:
                Leases._has_whole_host = False

    def is_taken_for_benchmark(self) -> bool:
        try:
            with locked(self.folder / "host", shared=True, wait=False):
                return False
        except BlockingIOError:
            return True

    @contextmanager
    def keeping_device_open(self) -> Iterator[None]:
        """For a process that has a device open between leases. A benchmark waits for it to end."""
        with locked(self.folder / "open-devices", shared=True):
            yield

    @contextmanager
    def device(self, candidates: Callable[[], Sequence[Gpu]]) -> Iterator[Gpu]:
        """Wait for any one of the devices. They are asked for anew, since one may be lost."""
        with ExitStack() as held:
            pause = _FIRST_POLL_SECONDS
            while (gpu := self._take_free(candidates(), held)) is None:
                time.sleep(pause)
                pause = min(1.5 * pause, _POLL_SECONDS)
            yield gpu

    def _take_free(self, gpus: Sequence[Gpu], held: ExitStack) -> Gpu | None:
        for gpu in gpus:
            with suppress(BlockingIOError):
                held.enter_context(locked(self.folder / file_name(gpu), wait=False))
                return gpu
        return None


def file_name(gpu: Gpu) -> str:
    return "device-" + re.sub(r"[^\w.-]", "_", gpu.name)
