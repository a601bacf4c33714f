"""Sharing a host's devices, and the host itself, among workers and among separate jobs.

The host is always leased before a device, so that no two holders can wait for each other.
"""

import os
import platform
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path

from mlassay.errors import UnfitError
from mlassay.machine.gpus import Gpu
from mlassay.storage.files import is_held, locked, printable

LEASE_DIR_VARIABLE = "MLASSAY_LEASE_DIR"
# Not $TMPDIR, which differs from job to job. A service with a private /tmp shares only the second
# with the host, and a container only what is mounted. So each lease is taken in both.
_DEFAULT_FOLDERS = ("/tmp/mlassay-leases", "/dev/shm/mlassay-leases")
_HOLDER_BYTES = 400
_FIRST_POLL_SECONDS = 0.001  # A test in a resident holds its lease for a few of these.
_POLL_SECONDS = 0.02
_Files = set[tuple[int, int]]
"""A lease's files, by device and inode, which no other file can get while it is held."""


class Leases:
    """File locks in folders that all jobs on the host share, so a dead holder frees its own.

    - `host` is held shared by each compile and run, and alone by a benchmark.
    - `gate` is held while waiting for `host`.
    - `open-devices` is held shared by each resident that has a device open.
    - `device-NAME` is held by the one test that uses that device, which `device-NAME.holder` names.
    """

    _whole_host: _Files | None = None
    """The lease, if this process has the host alone. Its own shared leases must not wait for it."""

    @cached_property
    def folders(self) -> list[Path]:
        given = os.environ.get(LEASE_DIR_VARIABLE)
        first, *others = [Path(given).expanduser()] if given else map(Path, _DEFAULT_FOLDERS)
        try:
            _try_folder(first)
        except OSError as error:
            raise UnfitError(
                f"cannot use the lease folder {first}: {error.strerror}; set {LEASE_DIR_VARIABLE}"
            ) from error
        usable = [first]
        for folder in others:
            with suppress(OSError):  # Not every sandbox has it.
                _try_folder(folder)
                usable.append(folder)
        return usable

    @contextmanager
    def _locked(self, name: str, *, shared: bool = False, wait: bool = True) -> Iterator[None]:
        with ExitStack() as held:
            for folder in self.folders:
                _make_folder(folder)  # A clean-up job may have removed it.
                held.enter_context(locked(folder / name, shared=shared, wait=wait))
            yield

    def _files_of(self, name: str) -> _Files:
        files = set()
        for folder in self.folders:
            with suppress(OSError):
                status = (folder / name).stat()
                files.add((status.st_dev, status.st_ino))
        return files

    def _refuse_if_wiped(self, name: str, held: _Files) -> None:
        """With all of a lease's files gone, others could take it while its holder was at work."""
        if not held & self._files_of(name):
            raise UnfitError(
                f"the lease folder {self.folders[0]} was wiped, so other jobs were not kept away"
            )

    @contextmanager
    def host(self, *, alone: bool = False) -> Iterator[None]:
        """Compiles and runs share the host. A benchmark waits until it is alone on it."""
        if Leases._whole_host is not None:
            yield
            return
        with ExitStack() as held:
            # Whoever waits keeps the gate shut, so that tests cannot starve a benchmark.
            with self._locked("gate"):
                held.enter_context(self._locked("host", shared=not alone))
            if alone:  # Residents see that the host is taken, and close their devices.
                with self._locked("open-devices"):
                    pass
                Leases._whole_host = self._files_of("host")
            try:
                yield
            finally:
                Leases._whole_host = None

    def confirm_alone(self) -> None:
        """Raise if this process took the whole host for a benchmark, and has lost that lease."""
        if Leases._whole_host is not None:
            self._refuse_if_wiped("host", Leases._whole_host)

    def is_taken_for_benchmark(self) -> bool:
        try:
            with self._locked("host", shared=True, wait=False):
                return False
        except BlockingIOError:
            return True

    @contextmanager
    def keeping_device_open(self) -> Iterator[None]:
        """For a process that has a device open between leases. A benchmark waits for it to end."""
        with self._locked("open-devices", shared=True):
            yield

    @contextmanager
    def device(
        self,
        candidates: Callable[[], Sequence[Gpu]],
        holder: str = "",
        report: Callable[[str], None] = lambda _activity: None,
    ) -> Iterator[Gpu]:
        """Wait for any one of the devices. They are asked for anew, since one may be lost.

        `holder` tells those who wait what the device is used for, as `report` is told here.
        """
        with ExitStack() as held:
            pause = _FIRST_POLL_SECONDS
            while (gpu := self._take_free(gpus := candidates(), held)) is None:
                if pause == _POLL_SECONDS:
                    report(f"waiting for a device: {'; '.join(map(self._holder_of, gpus))}")
                time.sleep(pause)
                pause = min(1.5 * pause, _POLL_SECONDS)
            for folder in self.folders:
                _write_holder(folder / f"{file_name(gpu)}.holder", holder)
            files = self._files_of(file_name(gpu))
            try:
                yield gpu
            except Exception:  # A second user of the device may be the cause.
                self._refuse_if_wiped(file_name(gpu), files)
                raise

    def _holder_of(self, gpu: Gpu) -> str:
        for folder in self.folders:
            with suppress(OSError):
                lock = folder / file_name(gpu)
                if is_held(lock):
                    with Path(f"{lock}.holder").open(errors="replace") as note:
                        return f"{gpu.name} is held by {note.readline(_HOLDER_BYTES)}"
        return f"{gpu.name} is held"

    def _take_free(self, gpus: Sequence[Gpu], held: ExitStack) -> Gpu | None:
        for gpu in gpus:
            with suppress(BlockingIOError):
                held.enter_context(self._locked(file_name(gpu), wait=False))
                return gpu
        return None


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            folder.chmod(0o1777)  # Runners on one host are often different users.


def _try_folder(folder: Path) -> None:
    _make_folder(folder)
    with suppress(BlockingIOError), locked(folder / "host", shared=True, wait=False):
        pass


def _write_holder(path: Path, holder: str) -> None:
    """In a sticky folder, another user's file can be written to, but not replaced or created."""
    text = f"{holder} (process {os.getpid()} of user {os.getuid()} on {platform.node()})"
    with suppress(OSError):
        creating = 0 if path.exists() else os.O_CREAT | os.O_EXCL
        with open(os.open(path, os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW | creating), "wb") as file:  # noqa: PTH123
            file.write(printable(text.strip()).encode())
            os.fchmod(file.fileno(), 0o666)


def file_name(gpu: Gpu) -> str:
    return "device-" + re.sub(r"[^\w.-]", "_", gpu.name)
