"""Random and splat weights for the parameters that a module's source names."""

import math
import mmap
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mlassay.cases.case import FileFinder
from mlassay.cases.case_file import Parameter, ParameterManifest, TensorEntry
from mlassay.cases.weights import cached_weights, write_weights
from mlassay.errors import BadFileError
from mlassay.numerics.element_types import DTYPES, Tensor, bit_width, is_integer

_PARAMETER = re.compile(
    rb'#(?:flow|stream)\.parameter\.named<(?:"[^"]*"::)?"(?P<name>[^"]+)"[^>]*>'
    rb"\s*:\s*tensor<(?P<shape>(?:\d+x)*)(?P<type>\w+)"
)
_BYTECODE = b"ML\xefR"
_STANDARD_DEVIATION = 0.01
_CHUNK_ELEMENTS = 1 << 22
_UNCHECKED = "0" * 64  # Only seeded weights are held against a manifest's checksum.


def parameters_of(source: Path) -> list[TensorEntry]:
    """Return each parameter once, in the order of the source, which can be gigabytes of text."""
    found: dict[str, TensorEntry] = {}
    with source.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as text:
        if text[: len(_BYTECODE)] == _BYTECODE:
            raise BadFileError(f"{source} is bytecode, and weights are made only for MLIR text")
        mentions = _PARAMETER.findall(text)
    for mention in mentions:
        name, sizes, dtype = (part.decode() for part in mention)
        if dtype not in DTYPES or dtype == "i1" or bit_width(DTYPES[dtype]) < 8:
            raise BadFileError(f"{source}: cannot make values of the type {dtype} for '{name}'")
        shape = tuple(map(int, sizes.split("x")[:-1]))
        found.setdefault(name, TensorEntry(name=name, shape=shape, dtype=dtype))
    return list(found.values())


def splat_weights(source: Path) -> ParameterManifest:
    """Every element is 0, as in the archive that the compiler writes for the old harness."""
    zeros = [Parameter(**p.model_dump(), spread=0) for p in parameters_of(source)]
    return ParameterManifest(sha256=_UNCHECKED, parameters=tuple(zeros))


def random_weights(source: Path, seed: int, files: FileFinder) -> Path:
    """Draw the values that `torch_models` draws for this seed, so that its references hold."""

    def build(folder: Path) -> None:
        if not (parameters := parameters_of(source)):
            raise BadFileError(f"{source} names no parameter for which to make random weights")
        generator = np.random.default_rng(seed)
        write_weights(folder, parameters, lambda p: _random_values(p, generator), files)

    key = ["random", files.cache.file_digest(source), seed]
    return cached_weights(key, build, files)


def _random_values(parameter: TensorEntry, generator: np.random.Generator) -> Iterator[Tensor]:
    dtype, count = DTYPES[parameter.dtype], math.prod(parameter.shape)
    if is_integer(dtype):  # In one draw: for narrow types, the values depend on the draws' sizes.
        limits = np.iinfo(dtype)
        yield generator.integers(limits.min, limits.max, count, dtype)
        return
    for start in range(0, count, _CHUNK_ELEMENTS):
        size = min(_CHUNK_ELEMENTS, count - start)
        yield generator.normal(0, _STANDARD_DEVIATION, size).astype(dtype)
