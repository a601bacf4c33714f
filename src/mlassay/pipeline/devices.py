"""Lending a config's devices to its tests, and retiring one that a fault has left dead."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from mlassay.backends.faults import StageError
from mlassay.backends.job import Job
from mlassay.errors import MlassayError, UnfitError
from mlassay.machine.facts import this_runner
from mlassay.machine.gpus import Gpu
from mlassay.machine.leases import Leases, file_name
from mlassay.records import FailureKind
from mlassay.storage.files import write_atomically

# A memory fault can be what killed the device. Most other failures may only be its effect.
_CAUSED_BY_THE_TEST = (FailureKind.MEMORY_FAULT, FailureKind.WRONG_OUTPUT)


class DevicePool:
    """The devices that one config may use.

    A job takes `host` and then `lease`. After a failure under a lease, or wrong numbers that no
    list expects, the device is probed. If it is dead, no worker of the run leases it again, and
    once none is left the tests are errors.
    """

    def __init__(
        self, gpus: Sequence[Gpu], run_folder: Path, check: Callable[[Gpu], object]
    ) -> None:
        """With no `gpus`, tests share the CPU. `check` raises UnfitError if a device is dead."""
        self._gpus, self._check = gpus, check
        self._leases = Leases()
        # In the run's folder, so that what one worker finds out holds for all.
        self._lost = run_folder / "lost"

    @property
    def has_gpus(self) -> bool:
        return bool(self._gpus)

    @contextmanager
    def host(self, job: Job, *, alone: bool = False) -> Iterator[None]:
        job.progress.update("waiting for the host")
        with self._leases.host(alone=alone):
            yield

    @contextmanager
    def lease(self, job: Job) -> Iterator[None]:
        """Hold a device, and have the job's tools see that one alone."""
        with self._lease_gpu(job) if self._gpus else nullcontext():
            yield
        self._leases.confirm_alone()

    @contextmanager
    def _lease_gpu(self, job: Job) -> Iterator[None]:
        job.progress.update("waiting for a device")
        holder = " in ".join(filter(None, [job.label, this_runner().job_url]))
        with self._leases.device(self.working, holder, job.progress.update) as gpu:
            job.device = gpu
            try:
                yield
            except StageError as error:
                failure = error.failure
                if failure.kind is not FailureKind.CASE:
                    self._retire_if_dead(gpu)
                if not self.is_lost(gpu) or failure.kind in _CAUSED_BY_THE_TEST:
                    raise
                # Here, so that a compile that failed on a dead device is not cached.
                cause = f"the device {gpu.name} is gone: {failure.cause}"
                update = {"kind": FailureKind.MACHINE, "cause": cause}
                raise StageError(failure.model_copy(update=update)) from error

    def probe_again(self, gpu: Gpu) -> None:
        """Retire the device if it is dead. Wrong numbers are found only after its lease ends."""
        with (
            suppress(MlassayError, OSError),
            self._leases.host(),
            self._leases.device(lambda: [gpu]),
        ):
            self._retire_if_dead(gpu)

    def working(self) -> list[Gpu]:
        working = [gpu for gpu in self._gpus if not self.is_lost(gpu)]
        if self._gpus and not working:
            raise UnfitError((self._lost / file_name(self._gpus[0])).read_text())
        return working

    def is_lost(self, gpu: Gpu | None) -> bool:
        return gpu is not None and (self._lost / file_name(gpu)).exists()

    def _retire_if_dead(self, gpu: Gpu) -> None:
        """Runs under the lease, so that no other test meets the dead device first."""
        try:
            self._check(gpu)
        except UnfitError as error:
            why = str(error).splitlines()[0]
            write_atomically(self._lost / file_name(gpu), f"the device {gpu.name} is gone: {why}")
