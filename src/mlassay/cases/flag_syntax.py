"""Reading `iree-run-module` flags, from a flag file or a config, into an invocation."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from mlassay.cases.case import Argument, Flag, Invocation, Weights
from mlassay.cases.flag_values import Value, ValueReader, parse_float, refuse_unread_files
from mlassay.config.reading import did_you_mean
from mlassay.errors import BadFileError
from mlassay.numerics.compare import Reference
from mlassay.numerics.element_types import Tensor, type_name
from mlassay.numerics.tolerance import DEFAULT_ATOL, DEFAULT_RTOL, Tolerance
from mlassay.storage.files import read_text

_THRESHOLDS = {f"expected_{name}_threshold": name for name in DEFAULT_ATOL}
INVOCATION_FLAGS = (
    *("function", "input", "expected_output", "output", "parameters", "module", "flagfile"),
    *("expected_rtol", "equality_mode", *_THRESHOLDS),
)
"""The flags that say what to run and how to judge it, as opposed to where to run it."""
_NESTING_LIMIT = 8

Locate = Callable[[str], Path]


def parse_flag(text: str, origin: str) -> Flag:
    match = re.fullmatch(r"--([\w-]+)\s*(?:=\s*(.*))?", text.strip(), re.DOTALL)
    if not match:
        raise BadFileError(f"{origin}: '{text.strip()[:80]}' is not of the form --name=value")
    value = match[2] or ""
    if len(value) > 1 and value[0] == value[-1] and value[0] in "\"'":
        value = value[1:-1]
    return Flag(match[1], value, f"--{match[1]}={value}" if match[2] else text.strip(), origin)


def read_flag_file(path: Path) -> list[Flag]:
    lines = enumerate(map(str.strip, read_text(path).splitlines()), start=1)
    return [
        parse_flag(line, f"{path}:{number}")
        for number, line in lines
        if line and not line.startswith(("#", "//"))
    ]


def read_invocation(flags: Iterable[Flag], locate: Locate) -> Invocation:
    """Apply the flags in order: lists grow, and a later setting replaces an earlier one."""
    reader = _InvocationReader(locate, ValueReader(locate, for_tool=True), ValueReader(locate))
    for flag in _expand(flags, locate, depth=0):
        try:
            reader.apply(flag)
        except (ValueError, BadFileError) as error:
            raise BadFileError(f"{flag.origin}: --{flag.name}: {error}") from error
    return reader.finish()


def _expand(flags: Iterable[Flag], locate: Locate, depth: int) -> Iterator[Flag]:
    for flag in flags:
        if flag.name != "flagfile":
            yield flag
        elif depth == _NESTING_LIMIT:
            raise BadFileError(f"{flag.origin}: flag files nest more than {depth} deep")
        else:
            yield from _expand(read_flag_file(locate(flag.value)), locate, depth + 1)


@dataclass
class _InvocationReader:
    """Collects an invocation: `apply` takes each flag in turn, and `finish` returns the result."""

    locate: Locate
    input_reader: ValueReader
    output_reader: ValueReader
    function: str | None = None
    arguments: list[Argument] = field(default_factory=list)
    expected: list[Value] = field(default_factory=list)
    weights: list[Weights] = field(default_factory=list)
    modules: list[Path] = field(default_factory=list)
    other_flags: list[str] = field(default_factory=list)
    atol: dict[str, float] = field(default_factory=DEFAULT_ATOL.copy)
    rtol: float = DEFAULT_RTOL
    exact: bool = False

    def apply(self, flag: Flag) -> None:
        match flag.name:
            case "function":
                self.function = flag.value or None
            case "input":
                self._add_input(self.input_reader.read(flag.value))
            case "expected_output":
                self.expected.append(self.output_reader.read(flag.value))
            case "output":
                pass  # It would write into the suite's folder.
            case "parameters":
                scope, _, name = flag.value.rpartition("=")
                self.weights.append(Weights(scope, self.locate(name)))
            case "module":
                self.modules.append(_module(self.locate(flag.value)))
            case "device":  # Named here, it would be neither tried beforehand nor leased.
                raise ValueError("name the device in the config's iree_run_module_flags instead")
            case "expected_rtol":
                self.rtol = _threshold(flag.value)
            case "equality_mode":
                if flag.value not in ("approximate", "exact"):
                    raise ValueError("must be 'approximate' or 'exact'")
                self.exact = flag.value == "exact"
            case name if name in _THRESHOLDS:
                self.atol[_THRESHOLDS[name]] = _threshold(flag.value)
            case name if hint := did_you_mean(name, INVOCATION_FLAGS, cutoff=0.8):
                raise ValueError(f"unknown flag{hint}")
            case _:
                self.other_flags.append(flag.text)

    def finish(self) -> Invocation:
        refuse_unread_files(self.input_reader, self.output_reader)
        references: list[Reference | None] = []
        for value in self.expected:
            for tensor in value.tensors:
                name = f"result {len(references)}"
                references.append(None if tensor is None else self._reference(name, value, tensor))
        return Invocation(
            self.function,
            tuple(self.arguments),
            tuple(references) if any(references) else (),
            tuple(self.weights),
            tuple(self.modules),
            tuple(self.other_flags),
        )

    def _add_input(self, value: Value) -> None:
        given = value.tensors[0] if value.text is None else value.text
        assert given is not None  # Only `(ignored)` has no tensor, and it has text.
        self.arguments.append(Argument(f"input_{len(self.arguments)}", given))

    def _reference(self, name: str, value: Value, tensor: Tensor) -> Reference:
        atol = self.atol.get("f32" if value.bare else type_name(tensor.dtype))
        exact = self.exact or atol is None
        tolerance = Tolerance() if exact else Tolerance(atol=atol, rtol=self.rtol)
        return Reference(
            name,
            tensor.shape,
            tensor.dtype,
            tensor,
            tolerance,
            signless=value.signless,
            untyped=value.bare,
        )


def _module(path: Path) -> Path:
    with path.open("rb") as file:
        if path.suffix == ".vmfb" and b"IREE" not in file.read(4096):
            raise ValueError(f"{path} is not a compiled IREE module")
    return path


def _threshold(text: str) -> float:
    if not 0 <= (number := parse_float(text)) < math.inf:
        raise ValueError(f"'{text}' is not a finite threshold of 0 or more")
    return number
