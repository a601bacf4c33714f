"""All that a run's results depend on, as one digest.

Files count by their content and not by their place, so another checkout gives the same key. The
compiler is left out: the program stands for it.
"""

import os
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass, replace
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from mlassay.backends.interface import Backend
from mlassay.backends.job import Job, Program
from mlassay.cases.case import Invocation
from mlassay.cases.weights import recipe_of
from mlassay.machine.facts import cpu_identity, stack_variables
from mlassay.numerics.element_types import raw_view
from mlassay.records import Stack
from mlassay.storage.cache import Cache, code_digest, digest_of

_BEFORE_A_FILE_NAME = re.compile(r"(?:^|=)[@+*]?")
_JUDGING_PACKAGES = ("pipeline", "backends", "cases", "graphs", "numerics", "process", "references")


def run_key(
    job: Job, backend: Backend, stack: Stack | None, program: Program, invocation: Invocation
) -> str:
    case, config = job.case, backend.config
    options = dict(backend.toolchains.options)
    if backend.build_option:
        options.pop(backend.build_option.flag, None)
    parts = [
        program.sha256,
        job.label,
        case.file,
        case.row and [case.row.precision, case.row.flags, case.row.samples],
        [job.files.locate(name) for name in case.modules or case.onnx_files],
        # The invocation holds what the flag files say, and what they name.
        replace(invocation, warnings=()),
        code_digest(*_JUDGING_PACKAGES),
        config.settings.section,
        options,
        stack_variables() | config.settings.environment,
        stack and _without_compiler(stack),
        None if backend.gpu else cpu_identity(),
    ]
    return digest_of(_content(parts, job.cache, [case.folder, config.path.parent]))


def _without_compiler(stack: Stack) -> list[object]:
    details = {name: text for name, text in stack.details.items() if name != "compiler_sha256"}
    return [stack.backend, stack.device, stack.driver, details]


def _content(item: object, cache: Cache, folders: Sequence[Path]) -> object:
    """Return what JSON can hold, with each file and tensor as a checksum."""
    if isinstance(item, Path):
        return recipe_of(item, cache) or _text_content(str(item), cache, folders)
    if isinstance(item, str):
        return _text_content(item, cache, folders)
    if isinstance(item, np.ndarray):  # A checksum is quick, and nobody forges an input.
        return [item.shape, item.dtype.name, zlib.crc32(raw_view(item))]
    if isinstance(item, BaseModel) or is_dataclass(item):
        item = vars(item)
    if isinstance(item, Mapping):
        return {str(name): _content(value, cache, folders) for name, value in item.items()}
    if isinstance(item, list | tuple):
        return [_content(value, cache, folders) for value in item]
    return repr(item)


def _text_content(text: str, cache: Cache, folders: Sequence[Path]) -> object:
    """The text may end in a file's name, as `--flag=FILE` and `4xf32=@FILE` do."""
    for before in _BEFORE_A_FILE_NAME.finditer(text):
        name = text[before.end() :]
        # `Path` is slow for the thousands of names in a manifest, and raises for a long value.
        paths = [os.path.join(folder, name) for folder in folders]  # noqa: PTH118
        if files := list(map(Path, filter(os.path.isfile, dict.fromkeys(paths)))):
            return [text[: before.end()], files[0].name, *map(cache.file_digest, files)]
    return text
