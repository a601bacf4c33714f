"""Choosing inputs for a user's model: their own, or seeded ones that the model can take."""

import math
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mlassay.adding.model import Model, Port, Sample
from mlassay.adding.tensors import Given, read_given, refuse_unknown
from mlassay.cases.case_file import InputSpec, SeededInput
from mlassay.cases.stored_outputs import tensor_file
from mlassay.cases.values import can_stand_for, made_input
from mlassay.errors import BadFileError, UnfitError
from mlassay.numerics.compare import masks_in
from mlassay.numerics.element_types import Shape, Tensor, describe, is_integer, type_name

_PADDED_SHARE = 8

Sizes = dict[str, int]
"""By the name of a dynamic dimension."""


@dataclass(frozen=True)
class UserData:
    """The inputs that the user gives for one test, and the outputs expected of them."""

    inputs: Given = field(default_factory=dict)
    expected: Given = field(default_factory=dict)
    name: str = ""


@dataclass(frozen=True)
class InputChoices:
    data: Sequence[UserData] = (UserData(),)
    sizes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """By a dimension's name, or by INPUT:AXIS. The n-th test takes the n-th size of each."""
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    seed: int = 0

    @property
    def batch_sizes(self) -> tuple[int, ...] | None:
        """Return the one list of sizes in which the tests differ, or None if there is more to them.

        The list is empty if no dimension has several sizes.
        """
        several = {sizes for sizes in self.sizes.values() if len(sizes) > 1}
        if len(self.data) > 1 or len(several) > 1 or any(0 in sizes for sizes in several):
            return None
        return tuple(dict.fromkeys(next(iter(several), ())))


def choose_samples(model: Model, choices: InputChoices) -> list[Sample]:
    """Return one sample for each set of the user's data, or for each size that was asked for."""
    refuse_unknown("input", choices.ranges, [port.name for port in model.inputs])
    asked = _asked_sizes(model.inputs, choices)
    data = list(choices.data) * (len(asked) // len(choices.data))
    if len(data) > len(choices.data) and data[0].expected:
        raise UnfitError("expected outputs hold for one size, but --dim lists several")
    chosen = [_sample(model, *pair, choices) for pair in zip(data, asked, strict=True)]
    names = _names([sizes for _, sizes in chosen])
    return [
        replace(sample, name=sample.name or name)
        for (sample, _), name in zip(chosen, names, strict=True)
    ]


def stored_inputs(sample: Sample, prefix: str) -> tuple[list[InputSpec], dict[str, bytes]]:
    """Give each input that is not seeded a file. Return the inputs and those files."""
    specs, files = [], {}
    for index, (spec, values) in enumerate(zip(sample.specs, sample.values, strict=True)):
        if spec.file:
            file, files[file] = tensor_file(f"{prefix}input_{index}", values)
            spec = spec.model_copy(update={"file": file})
        specs.append(spec)
    return specs, files


def dynamic_places(ports: Sequence[Port]) -> dict[str, str]:
    """Name the dimension at each INPUT:AXIS that is dynamic."""
    return {
        f"{port.name}:{axis}": side
        for port in ports
        for axis, side in enumerate(port.sides or ())
        if isinstance(side, str)
    }


def _asked_sizes(ports: Sequence[Port], choices: InputChoices) -> list[Sizes]:
    places = dynamic_places(ports)
    lists: dict[str, tuple[int, ...]] = {}
    for name, sizes in choices.sizes.items():
        if lists.setdefault(places.get(name, name), sizes) != sizes:
            raise UnfitError(f"'{name}' is the dimension '{places[name]}', which has other sizes")
    refuse_unknown("dynamic dimension", lists, list(dict.fromkeys(places.values())))
    counts = {len(sizes) for sizes in [*lists.values(), choices.data]} - {1}
    if len(counts) > 1 or 0 in counts:
        raise UnfitError("each --dim must list one size, or one for each test")
    tests = [
        {name: sizes[index % len(sizes)] for name, sizes in lists.items()}
        for index in range(max(counts, default=1))
    ]
    if len(choices.data) > 1:
        return tests
    return [sizes for index, sizes in enumerate(tests) if sizes not in tests[:index]]


def _sample(
    model: Model, data: UserData, asked: Sizes, choices: InputChoices
) -> tuple[Sample, Sizes]:
    given = read_given(data.inputs, model.inputs, "input", asked)
    if both := given.keys() & choices.ranges.keys():
        raise UnfitError(f"'{min(both)}' has both --input and --range")
    sizes = _all_sizes(model, asked, given)
    specs, values = [], []
    for port in model.inputs:
        shape = tuple(side if isinstance(side, int) else sizes[side] for side in port.sides or ())
        own = given.get(port.name)
        fits = port.example is not None and port.example.shape == shape
        if own is None and fits and port.name not in choices.ranges:
            own = port.example
        if own is None:
            specs.append(_made_up(port, shape, choices))
            values.append(made_input(specs[-1]))
        else:
            dtype = type_name(own.dtype)
            specs.append(InputSpec(name=port.name, shape=own.shape, dtype=dtype, file="given"))
            values.append(own)
    expected = read_given(data.expected, model.outputs, "output")
    for port in model.outputs:
        if port.name in expected and not can_stand_for(expected[port.name].dtype, port.dtype):
            held = describe(expected[port.name].shape, expected[port.name].dtype)
            raise BadFileError(f"'{port.name}' is {type_name(port.dtype)}, but {held} is expected")
    batch_size = _batch_size(model.inputs, sizes)
    return Sample(data.name, batch_size, tuple(specs), tuple(values), expected), sizes


def _all_sizes(model: Model, asked: Sizes, given: Mapping[str, Tensor]) -> Sizes:
    """Add the sizes that the given inputs have, and then those of the model's examples."""
    sizes = dict(asked)
    for port in model.inputs:
        if port.name in given:
            _refuse_misfit(port, given[port.name], model.origin)
            for side, size in zip(port.sides or (), given[port.name].shape, strict=False):
                if isinstance(side, str) and sizes.setdefault(side, size) != size:
                    other = sizes[side]
                    raise UnfitError(f"'{side}' is {size} in the input '{port.name}', not {other}")
        elif port.sides is None:
            option = shlex.quote(f"{port.name}=FILE")
            raise UnfitError(f"the model gives '{port.name}' no shape; use --input {option}")
    for port in model.inputs:
        if port.example is not None:
            for side, size in zip(port.sides or (), port.example.shape, strict=True):
                sizes.setdefault(str(side), size)
    dynamic = list(dict.fromkeys(dynamic_places(model.inputs).values()))
    if unset := [name for name in dynamic if name not in sizes]:
        options = " ".join(f"--dim {shlex.quote(f'{name}=SIZE')}" for name in unset)
        raise UnfitError(f"no size is set for {', '.join(map(repr, unset))}; add {options}")
    return {name: sizes[name] for name in dynamic}


def _refuse_misfit(port: Port, values: Tensor, origin: str) -> None:
    sides = values.shape if port.sides is None else port.sides
    fits = len(sides) == values.ndim and all(
        isinstance(side, str) or side == size
        for side, size in zip(sides, values.shape, strict=True)
    )
    if not fits or values.dtype != port.dtype:
        raise BadFileError(
            f"{origin} takes '{port.name}' as {type_name(port.dtype)} {list(sides)}, "
            f"but is given {type_name(values.dtype)} {list(values.shape)}"
        )


def _batch_size(ports: Sequence[Port], sizes: Sizes) -> int:
    """It is the dynamic dimension that is named so, or else the first input's first."""
    if named := [size for name, size in sizes.items() if "batch" in name.lower()]:
        return named[0] or 1
    first = next((side for port in ports for side in (port.sides or ())[:1]), 1)
    return sizes.get(str(first), 1) or 1


def _names(tests: Sequence[Sizes]) -> list[str]:
    """Name each test by the sizes in which the tests differ, as in `batch_1-tokens_16`."""
    varying = [name for name in tests[0] if len({sizes[name] for sizes in tests}) > 1]
    words = {name: re.sub(r"\W+", "", name) for name in varying or tests[0]}
    names = ["-".join(f"{words[name]}_{sizes[name]}" for name in words) for sizes in tests]
    if all(names) and len(set(names)) == len(names):
        return names
    return [f"data_set_{index}" for index in range(len(tests))]


def _made_up(port: Port, shape: Shape, choices: InputChoices) -> InputSpec:
    name, dtype = port.name, port.dtype
    kind = {"name": name, "shape": shape, "dtype": type_name(dtype)}
    bounds = choices.ranges.get(name)
    if bounds is None and len(shape) == 2 and (row := _sequence_row(port, shape[1])):
        return InputSpec.model_validate(kind | {"values": row * shape[0]})
    low, high = bounds or _usual_range(port)
    if is_integer(dtype):
        low, high = math.ceil(low), math.floor(high) + 1  # Seeded integers are rounded down.
        held = np.array([low, high - 1], np.float64)
        if low >= high or (held.astype(dtype) != held).any():
            raise UnfitError(f"the range of '{name}' does not fit its type, {type_name(dtype)}")
    values = SeededInput(seed=choices.seed, center=(low + high) / 2, spread=(high - low) / 2)
    return InputSpec.model_validate(kind | {"seeded": values})


def _sequence_row(port: Port, length: int) -> list[int]:
    if "mask" in port.name.lower():
        padding = length // _PADDED_SHARE  # With no padding, a mask that is ignored would pass.
        return [1] * (length - padding) + [0] * padding
    if "position" in port.name.lower() and is_integer(port.dtype):
        return list(range(length))
    return []


def _usual_range(port: Port) -> tuple[float, float]:
    if port.example is not None and port.example.size:
        values = port.example.astype(np.float64)
        live = np.where(masks_in(values), 0.0, values)
        return float(live.min()), float(live.max())
    if not is_integer(port.dtype):
        return -1.0, 1.0
    if "mask" in port.name.lower():
        return 1, 1
    if port.table_rows:
        return 0, port.table_rows - 1
    return {"ui8": (0, 255), "i8": (-128, 127)}.get(type_name(port.dtype), (0, 1))
