"""Choosing the inputs of each test: the user's own, or seeded ones that the model can take.

An input that the user does not give is the model's example, if it has one of that shape. Otherwise:

- A matrix with "mask" in its name is ones, with the last eighth of each row zero. Other integers
  with that name are ones.
- A matrix of integers with "position" in its name is 0, 1, 2, ... in each row.
- Integers that index a constant table, such as token ids, are seeded over the table's rows.
- Other integers are seeded over their whole range if they have 8 bits or fewer, or else are 0 or 1.
- fp8 and fp4 are seeded over all their finite values, and other floats from -1 to 1.
"""

import math
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace

import ml_dtypes
import numpy as np

from mlassay.adding.model import InputSet, Signature, UserModel, dynamic_axes
from mlassay.adding.request import AddRequest, UserData, read_given, refuse_unknown
from mlassay.cases.builder import seeded_input
from mlassay.cases.case_file import InputSpec
from mlassay.cases.values import can_stand_for
from mlassay.errors import BadFileError, UnfitError
from mlassay.machine.facts import require_memory
from mlassay.numerics.compare import masks_in
from mlassay.numerics.element_types import DTYPES, Shape, Tensor, bit_width, is_integer
from mlassay.numerics.seeded import seeded_tensor
from mlassay.numerics.tensor_type import TensorType

_PADDED_SHARE = 8
_BYTES_PER_ELEMENT = 16
"""At the least: deriving a check holds each tensor twice, as float64."""

Sizes = dict[str, int]
"""By the name of a dynamic dimension."""


def choose_inputs(model: UserModel, request: AddRequest) -> list[InputSet]:
    """Return one test for each set of the user's data, or for each size that was asked for."""
    refuse_unknown("input", request.ranges, list(model.inputs))
    asked = _asked_sizes(model.inputs, request)
    if len(asked) > len(request.data) and request.data[0].expected:
        raise UnfitError("expected outputs hold for one size, but --dim lists several")
    tests, all_sizes = [], []
    for index, asked_sizes in enumerate(asked):
        data = request.data[index % len(request.data)]  # One set may serve all the sizes.
        given = read_given(data.inputs, model.inputs, "input", asked_sizes)
        if both := given.keys() & request.ranges.keys():
            raise UnfitError(f"'{min(both)}' has both --input and --range")
        sizes = _all_sizes(model, asked_sizes, given)
        _refuse_too_large(model, sizes)
        inputs = {name: _input(model, name, given, sizes, request) for name in model.inputs}
        batch_size = _batch_size(model.inputs, sizes)
        own = {*given, *model.examples}
        tests.append(InputSet(data.name, batch_size, inputs, _expected(model, data), own))
        all_sizes.append(sizes)
    # The dimension that varies may be another than the batch, such as a sequence's length.
    batch_sizes = tuple(test.batch_size for test in tests)
    if fixes_shapes(model, request) and _size_lists(request) == {batch_sizes}:
        return [replace(test, name=f"batch_{test.batch_size}") for test in tests]
    named = zip(tests, _names(all_sizes), strict=True)
    return [replace(test, name=test.name or name) for test, name in named]


def fixes_shapes(model: UserModel, request: AddRequest) -> bool:
    """Tell whether each test gets a static program, as when they differ in one list of sizes."""
    if not (model.can_be_fixed and model.has_dynamic_inputs) or request.dynamic:
        return False
    varying = {sizes for sizes in request.sizes.values() if len(sizes) > 1}
    if any(0 in sizes for sizes in varying):
        return False
    return len(request.data) == 1 and len(varying) <= 1


def _size_lists(request: AddRequest) -> set[tuple[int, ...]]:
    """Return each --dim list of several sizes, with any repeated size left out."""
    return {tuple(dict.fromkeys(sizes)) for sizes in request.sizes.values() if len(sizes) > 1}


def _asked_sizes(inputs: Signature, request: AddRequest) -> list[Sizes]:
    """Return the sizes that --dim gives each test."""
    axes = dynamic_axes(inputs)
    lists: dict[str, tuple[int, ...]] = {}
    for name, sizes in request.sizes.items():
        if lists.setdefault(axes.get(name, name), sizes) != sizes:
            raise UnfitError(f"'{name}' is the dimension '{axes[name]}', which has other sizes")
    refuse_unknown("dynamic dimension", lists, list(dict.fromkeys(axes.values())))
    counts = {len(sizes) for sizes in [*lists.values(), request.data]} - {1}
    if len(counts) > 1 or 0 in counts:
        raise UnfitError("each --dim must list one size, or one for each test")
    tests: list[Sizes] = []
    for index in range(max(counts, default=1)):
        test = {name: sizes[index % len(sizes)] for name, sizes in lists.items()}
        if len(request.data) > 1 or test not in tests:
            tests.append(test)
    return tests


def _all_sizes(model: UserModel, asked: Sizes, given: Mapping[str, Tensor]) -> Sizes:
    """Add the sizes that the given inputs have, and then those of the model's examples."""
    sizes = dict(asked)
    for name, declared in model.inputs.items():
        if name in given:
            declared.require(TensorType.of(given[name]), name, model.origin)
            for dimension, size in zip(declared.dimensions, given[name].shape, strict=False):
                if isinstance(dimension, str) and sizes.setdefault(dimension, size) != size:
                    other = sizes[dimension]
                    raise UnfitError(f"'{dimension}' is {size} in the input '{name}', not {other}")
        elif declared.shape is None:
            option = shlex.quote(f"{name}=FILE")
            raise UnfitError(f"the model gives '{name}' no shape; use --input {option}")
    for name, example in model.examples.items():
        for dimension, size in zip(model.inputs[name].dimensions, example.shape, strict=True):
            sizes.setdefault(str(dimension), size)
    dynamic = list(dict.fromkeys(dynamic_axes(model.inputs).values()))
    if unset := [name for name in dynamic if name not in sizes]:
        options = " ".join(f"--dim {shlex.quote(f'{name}=SIZE')}" for name in unset)
        raise UnfitError(f"no size is set for {', '.join(map(repr, unset))}; add {options}")
    return {name: sizes[name] for name in dynamic}


def _refuse_too_large(model: UserModel, sizes: Sizes) -> None:
    elements = 0
    for declared in [*model.inputs.values(), *model.outputs.values()]:
        shape = [sizes.get(n, 1) if isinstance(n, str) else n for n in declared.dimensions]
        elements += math.prod(shape)
    what = f"inputs and outputs of {elements:,} elements"
    require_memory(elements * _BYTES_PER_ELEMENT, f"{model.origin}: {what}")


def _input(
    model: UserModel, name: str, given: Mapping[str, Tensor], sizes: Sizes, request: AddRequest
) -> InputSpec | Tensor:
    """Prefer the user's values, then the model's example, then values that suit the input."""
    if name in given:
        return given[name]
    declared = model.inputs[name]
    shape = tuple(size if isinstance(size, int) else sizes[size] for size in declared.dimensions)
    if name in request.ranges:
        return _seeded(name, shape, declared.dtype, request.ranges[name], request.seed)
    if name in model.examples and model.examples[name].shape == shape:
        return model.examples[name]
    if len(shape) == 2 and (row := _sequence_row(name, declared.dtype, shape[1])):
        return InputSpec(name=name, shape=shape, dtype=declared.dtype, values=row * shape[0])
    if declared.dtype.startswith(("f8", "f4")) and name not in model.examples:
        return _seeded_codes(name, shape, declared.dtype, request.seed)
    return _seeded(name, shape, declared.dtype, _usual_range(model, name), request.seed)


def _seeded(
    name: str, shape: Shape, dtype: str, bounds: tuple[float, float], seed: int
) -> InputSpec:
    low, high = bounds
    if is_integer(DTYPES[dtype]):
        low, high = math.ceil(low), math.floor(high) + 1  # Seeded integers are rounded down.
        ends = np.array([low, high - 1], np.float64)
        if low >= high or (ends.astype(DTYPES[dtype]) != ends).any():
            raise UnfitError(f"the range of '{name}' does not fit its type, {dtype}")
    return seeded_input(name, shape, dtype, (low + high) / 2, (high - low) / 2, seed)


def _seeded_codes(name: str, shape: Shape, dtype: str, seed: int) -> Tensor:
    """Draw from all finite values of a narrow float. An even spread would miss the small ones."""
    codes = np.arange(1 << bit_width(DTYPES[dtype]), dtype=np.uint8).view(DTYPES[dtype])
    finite, count = codes[np.isfinite(codes)], math.prod(shape)
    order = np.argsort(seeded_tensor(seed, name, finite.shape, DTYPES["f32"], 0, 1), kind="stable")
    half = finite.size / 2
    picks = seeded_tensor(seed, name, (count,), DTYPES["i64"], half, half)
    picks[: finite.size] = order[:count]  # Each value once, where there is room.
    return np.asarray(finite[picks]).reshape(shape)


def _sequence_row(name: str, dtype: str, length: int) -> tuple[int, ...]:
    """Return a row of an attention mask or of token positions, or nothing for another input."""
    if "mask" in name.lower():
        padding = length // _PADDED_SHARE  # With no padding, a mask that is ignored would pass.
        return (1,) * (length - padding) + (0,) * padding
    if "position" in name.lower() and is_integer(DTYPES[dtype]):
        return tuple(range(length))
    return ()


def _usual_range(model: UserModel, name: str) -> tuple[float, float]:
    dtype, example = model.inputs[name].dtype, model.examples.get(name)
    if example is not None and example.size:
        values = example.astype(np.float64)
        unmasked = np.where(masks_in(values), 0.0, values)
        return float(unmasked.min()), float(unmasked.max())
    if not is_integer(DTYPES[dtype]):
        return -1.0, 1.0
    if "mask" in name.lower():
        return 1, 1
    if rows := model.table_rows.get(name):
        return 0, rows - 1
    if dtype != "i1" and DTYPES[dtype].itemsize == 1:
        limits = ml_dtypes.iinfo(DTYPES[dtype])  # type: ignore[no-untyped-call,unused-ignore]
        return limits.min, limits.max
    return 0, 1


def _expected(model: UserModel, data: UserData) -> dict[str, Tensor]:
    expected = read_given(data.expected, model.outputs, "output")
    for name, values in expected.items():
        dtype = model.outputs[name].dtype
        if not can_stand_for(values.dtype, DTYPES[dtype]):
            raise BadFileError(f"'{name}' is {dtype}, but {TensorType.of(values)} is expected")
    return expected


def _batch_size(inputs: Signature, sizes: Sizes) -> int:
    """It is the dynamic dimension that is named so, or else the first input's first."""
    for name, size in sizes.items():
        if "batch" in name.lower():
            return size or 1
    for declared in inputs.values():
        if declared.dimensions:
            return sizes.get(str(declared.dimensions[0])) or 1
    return 1


def _names(tests: Sequence[Sizes]) -> list[str]:
    """Name each test by the sizes in which the tests differ, as in `batch_1-tokens_16`."""
    varying = []
    for name, first_size in tests[0].items():
        if any(sizes[name] != first_size for sizes in tests):
            varying.append(name)
    words = {name: re.sub(r"\W+", "", name) for name in varying or tests[0]}
    names = []
    for sizes in tests:
        names.append("-".join(f"{word}_{sizes[name]}" for name, word in words.items()))
    if all(names) and len(set(names)) == len(names):
        return names
    return [f"data_set_{index}" for index in range(len(tests))]
