"""The trivial module on which a config's flags and device are tried."""

from pathlib import Path

import numpy as np

from mlassay.backends.faults import StageError
from mlassay.backends.iree.devices import device_uri
from mlassay.backends.iree.runtime import Runtime
from mlassay.backends.job import Job, Program
from mlassay.cases.case import Argument, Invocation
from mlassay.errors import NoDeviceError, UnfitError
from mlassay.numerics.compare import Reference, compare
from mlassay.numerics.tolerance import Tolerance
from mlassay.records import Stage

SOURCE = Path(__file__).with_name("probe.mlir")
_INPUT = np.array([1, -2, 3, -4], np.float32)
_SQUARES = Reference("squares", _INPUT.shape, _INPUT.dtype, _INPUT**2, Tolerance())


def run(job: Job, program: Program, runtime: Runtime) -> None:
    job.enter(Stage.RUN)
    uri = device_uri(runtime.flags)
    try:
        (result,) = runtime.run(
            job, program, Invocation("main", (Argument("x", _INPUT),), (_SQUARES,))
        )
    except StageError as error:
        failure = error.failure
        if "FLAGS ERROR" in failure.details:
            raise UnfitError(f"iree-run-module rejects a flag: {failure.cause}") from error
        raise NoDeviceError(
            f"a trivial module does not run on the device '{uri}': {failure.cause}\n"
            f"{failure.details}"
        ) from error
    assert result is not None
    if not (verdict := compare(result, _SQUARES)).matches:
        raise NoDeviceError(f"the device '{uri}' gets a trivial module wrong: {verdict.details}")
