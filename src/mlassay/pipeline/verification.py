"""The one definition of "verified".

A test whose outputs matched is verified if all of these hold. Otherwise it "ran unchecked".

- Every output has a reference that holds values.
- No reference comes from the stack under test alone. Another release or target of that stack may
  share its error, as may a stack that it is built on. Agreeing with any other's recording counts.
- Every check catches the gross faults, and covers every part of its output.
- The call changes no state that goes unchecked.

The outputs of an unchecked test are still compared, so it can still be red.
"""

import mmap
import re
from collections.abc import Iterator, Sequence

from mlassay.backends.interface import Backend
from mlassay.backends.job import Job
from mlassay.cases.case import Invocation
from mlassay.numerics.compare import Reference
from mlassay.pipeline.next_step import form_compiled
from mlassay.records import NO_REFERENCE
from mlassay.references.proof import accepted_faults

UNCHECKED_STATE = "a second call gives other results: the model keeps state, which is not checked"
UNRETURNED_STATE = "the model keeps state in a global or an input, and no output checks it"
# The names of operations lie in MLIR's bytecode and in ONNX as they do in text.
_CHANGES_STATE = re.compile(
    rb"global[._]store|iree\.abi\.output|overwrite\.tensor|!torch\.tensor<"
    rb"|Random(Uniform|Normal)|Bernoulli|Multinomial|aten\.(rand|bernoulli|multinomial)"
)
_STORES_GLOBAL = re.compile(rb"global[._]store")
_WRITES_ARGUMENT = re.compile(rb"overwrite\.tensor"), re.compile(rb": !torch\.tensor<")


def why_unchecked(invocation: Invocation, stacks: tuple[str, ...], precision: str) -> list[str]:
    """Return what a match would leave open. With no reasons, a match is verified.

    `stacks` are the back end under test, and those that it is built on.
    """
    if not any(invocation.references):
        return [NO_REFERENCE]
    # What only the case's format can know, such as state that the call changes, comes first.
    reasons = list(invocation.unchecked)
    for index, reference in enumerate(invocation.references):
        if reference is None:
            reasons.append(f"output {index} has no reference")
            continue
        for gap in _gaps(reference, stacks, precision):
            reasons.append(f"'{reference.name}': {gap}")
    return reasons


def may_keep_state(job: Job, backend: Backend, invocation: Invocation) -> bool:
    """Tell whether the model itself may write to a global or an input, or draw random numbers.

    The source decides, and not the program: state that only the compiler added is its fault.
    """
    if invocation.extra_modules:  # They come compiled.
        return True
    case = job.case
    names = case.modules if form_compiled(case, backend) == "MLIR" else case.onnx_files
    return any(_CHANGES_STATE.search(source) for source in _sources(job, names))


def unreturned_state(job: Job, backend: Backend, invocation: Invocation) -> list[str]:
    """Return a reason if the MLIR writes what no output holds, whether or not results show it."""
    if invocation.returns_state or form_compiled(job.case, backend) != "MLIR":
        return []
    for source in _sources(job, job.case.modules):
        # A global that is not mutable is stored only once, by an initializer.
        has_global = source.find(b"mutable") >= 0 and _STORES_GLOBAL.search(source)
        if has_global or any(pattern.search(source) for pattern in _WRITES_ARGUMENT):
            return [UNRETURNED_STATE]
    return []


def _sources(job: Job, names: Sequence[str]) -> Iterator[mmap.mmap]:
    for name in names:
        with (
            job.files.locate(name).open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as source,
        ):
            yield source


def _gaps(reference: Reference, stacks: tuple[str, ...], precision: str) -> list[str]:
    if reference.values.size == 0:
        return ["it is empty, so no values are compared"]
    gaps = list(reference.unchecked)
    if (stack := reference.recorded_by) in stacks:
        gaps.append(f"its reference comes from {stack} alone, so a match shows only no change")
    # A tolerance may have been written or edited by hand, so a stored proof is not enough.
    gaps += [f"{fault} would pass" for fault in accepted_faults(reference, precision)]
    return list(dict.fromkeys(gaps))
