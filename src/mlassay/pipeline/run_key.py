"""All that a run's results depend on, as a key for what the cache remembers of a run."""

import os
import re
import zlib
from pathlib import Path

import numpy as np

from mlassay.backends.job import Job, Program
from mlassay.cases.case import Invocation
from mlassay.config.configs import Config
from mlassay.machine.facts import stack_variables
from mlassay.numerics.element_types import to_bytes
from mlassay.records import Stack

_NAMED_FILE = re.compile(r"(?:^[@+*]|=[@+*]?)([^=]+)$")


def run_key(
    job: Job, config: Config, stack: Stack | None, program: Program, invocation: Invocation
) -> list[object]:
    """The stack stands for the runtime, the device's model and its driver."""
    settings = config.settings
    given = [
        *(argument.value for argument in invocation.arguments),
        *(weights.source for weights in invocation.weights),
        *invocation.extra_modules,
        *invocation.run_flags,
    ]
    return [
        program.sha256,
        job.label,
        job.cache.file_digest(job.case.file),
        repr((settings.section, stack)),
        stack_variables() | settings.environment,
        invocation.function,
        [_content(job, item) for item in given],
    ]


def _content(job: Job, item: object) -> object:
    if isinstance(item, Path):
        return job.cache.file_digest(item)
    if isinstance(item, np.ndarray):  # A checksum is quick, and nobody forges an input.
        return [item.shape, item.dtype.name, zlib.crc32(to_bytes(item))]
    if isinstance(item, str) and (named := _NAMED_FILE.search(item)):
        path = job.case.folder / named[1]
        if os.path.isfile(path):  # noqa: PTH113 (`Path` raises for a long inline value)
            return [item, job.cache.file_digest(path)]
    return repr(item)
