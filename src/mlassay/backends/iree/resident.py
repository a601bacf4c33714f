"""Running a test in its device's resident runtime, in place of `iree-run-module`.

A resident must give the verdict that the tool would. So it gets only the plain tests, and whatever
is unusual in a test's flags, files or results sends that test to the tool.
"""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from mlassay.backends.iree.diagnostics import has_status, runtime_error
from mlassay.backends.iree.resident_messages import ELEMENT_TYPES, NO_POOLS, Buffer, Call
from mlassay.backends.iree.tools import BINDINGS, device_uri, driver_of
from mlassay.backends.job import Job, Program
from mlassay.cases.case import Invocation
from mlassay.cases.flag_values import ValueReader
from mlassay.errors import UnfitError
from mlassay.machine.facts import kills_for_memory
from mlassay.numerics.element_types import DTYPES, Tensor, from_bytes, type_name
from mlassay.numerics.tensor_files import write_raw
from mlassay.options import Option
from mlassay.storage.files import MIB

OPTION = Option(
    "--resident-runtime",
    choices=["auto", "on", "off"],
    help="run layers and IREE's other small programs in a process that keeps the device open "
    "(default: auto, which is on for HIP and CUDA)",
)
NAME = "resident IREE runtime"
SIZE_LIMIT = 128 * MIB
"""For a test's modules. A larger program holds weights, and dwarfs the opening of a device."""

_DEVICE_MODULE = "mlassay.backends.iree.resident_device"
# The bindings have the drivers' flags. Those for allocation would undo the poisoning.
_DRIVER_FLAG = re.compile(r"--(cuda|hip|vulkan|task)_(?!async_)")


def is_plain(flags: Sequence[str], invocation: Invocation) -> bool:
    """Tell whether a test does without weights, and without flags that only the tool has."""
    others = driver_flags(flags)
    if len(flags) - len(others) > 1 or not all(map(_DRIVER_FLAG.match, others)):
        return False
    return not (invocation.weights or invocation.extra_modules or invocation.run_flags)


def has_bindings(tool: Path) -> bool:
    """Only bindings that lie beside the tool, as in a wheel, are known to be of the same build."""
    return any(tool.parent.glob(BINDINGS))


def poison_flags(flags: Sequence[str]) -> list[str]:
    """Return the flags with which the tool fills new buffers as a resident does."""
    return ["--device_allocator=debug", *NO_POOLS.get(driver_of(device_uri(flags)), [])]


def run(
    job: Job,
    program: Program,
    invocation: Invocation,
    tool: Path,
    flags: Sequence[str],
    environment: Mapping[str, str],
    *,
    twice: bool = False,
) -> list[Tensor] | None:
    """Return all of the function's results, or None if the test needs the tool."""
    if job.residents is None or not has_bindings(tool):
        return None
    if (call := call_of(job, program, invocation)) is None:
        return None
    with job.lease_gpu():
        results = _ask(job, call._replace(twice=twice), invocation, tool, flags, environment)
    if results is None:
        return None
    return [
        from_bytes(Path(file).read_bytes(), shape, DTYPES[name]) for name, shape, file in results
    ]


def _ask(
    job: Job,
    call: Call,
    invocation: Invocation,
    tool: Path,
    flags: Sequence[str],
    environment: Mapping[str, str],
) -> list[Buffer] | None:
    assert job.residents is not None
    argv = [_DEVICE_MODULE, str(tool.parent), device_uri(flags), *driver_flags(flags)]
    resident = job.residents.of(
        # The CPU is not leased, so there each worker has a resident to itself.
        job.device.name if job.device else f"cpu-{os.getpid()}",
        argv,
        python_environment(tool, job.on_device(environment)),
    )
    job.progress.update(f"{job.stage} ({NAME})")
    earlier_kills = kills_for_memory()
    try:
        answer = resident.ask(call, job.seconds_left)
    except UnfitError as error:
        job.warnings.append(f"the {NAME} is not used: {error}")
        return None
    done = answer.done
    if done.exit_code == 1 and not has_status(done.stderr):  # An error of Python's, not of IREE's.
        job.warnings.append(f"the {NAME} is not used: {done.stderr.strip()}")
        return None
    if done.exit_code == 0 and not _fits(answer.reply, invocation):
        return None
    job.resident = resident
    if job.note_step(NAME, done, earlier_kills).exit_code:
        raise job.fail(*runtime_error(done), done.stderr)
    results: list[Buffer] = answer.reply
    return results


def driver_flags(flags: Sequence[str]) -> list[str]:
    return [flag for flag in flags if not flag.startswith("--device=")]


def python_environment(tool: Path, environment: Mapping[str, str]) -> dict[str, str]:
    inherited = {**os.environ, **environment}.get("PYTHONPATH")
    path = os.pathsep.join(filter(None, [inherited, str(tool.parents[2])]))
    # Importing numpy would otherwise start a thread for each core.
    return {**environment, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"}


def input_file(job: Job, index: int) -> Path:
    return job.folder / f"input_{index}.bin"


def call_of(job: Job, program: Program, invocation: Invocation) -> Call | None:
    """Return None if the test needs the tool. Call `runtime.write_inputs` first."""
    inputs = _input_buffers(job, invocation)
    if inputs is None or program.size > SIZE_LIMIT:
        return None
    types = [buffer.element_type for buffer in inputs]
    types += [type_name(reference.dtype) for reference in invocation.references if reference]
    if set(types) - ELEMENT_TYPES.keys() or any(0 in buffer.shape for buffer in inputs):
        return None
    return Call(list(map(str, program.files)), invocation.function, inputs, str(job.folder))


def _input_buffers(job: Job, invocation: Invocation) -> list[Buffer] | None:
    """Return None if an input is no plain tensor: a scalar, a null, or a buffer without a type."""
    reader, tensors = ValueReader(Path), {}
    for index, argument in enumerate(invocation.arguments):
        if not isinstance(argument.value, str):
            tensors[input_file(job, index)] = argument.value
            continue
        value = reader.read(argument.value)
        given = [tensor for tensor in value.tensors if tensor is not None]
        if value.bare or re.match(r"&|(\d+x)*\*\d", argument.value) or not given:
            return None
        for tensor in given:
            write_raw(file := job.folder / f"flag_value_{len(tensors)}.raw", tensor)
            tensors[file] = tensor
    return [Buffer(type_name(x.dtype), x.shape, str(file)) for file, x in tensors.items()]


def _fits(results: list[Buffer] | None, invocation: Invocation) -> bool:
    """It is for the tool to say what is wrong with a case that expects other results."""
    return results is not None and len(invocation.references) in (0, len(results))
