"""Reading convolutions from MIOpenDriver commands, in a log, a script or a bare list."""

import re
from collections.abc import Iterator
from pathlib import Path

from mlassay.adding.layer_matching import FoundLayers, UnlistableError
from mlassay.cases.layers.operations import Conv
from mlassay.cases.suite import MLIR_SUFFIXES
from mlassay.errors import BadFileError
from mlassay.storage.files import MIB, read_text

_LARGEST_LOG = 256 * MIB
_MODEL_SUFFIXES = (".onnx", ".pt", ".pt2", ".pth", *MLIR_SUFFIXES)
_TYPES = {"conv": "f32", "convfp16": "f16", "convbfp16": "bf16", "convint8": "i8"}
_TYPES["convfp8"] = "f8E4M3FNUZ"

# The driver's letter for each option that describes the layer, with its name and its default.
_OPTIONS: dict[str, tuple[str, int | str]] = {
    "n": ("batchsize", 100),
    "c": ("in_channels", 3),
    "H": ("in_h", 32),
    "W": ("in_w", 32),
    "k": ("out_channels", 32),
    "y": ("fil_h", 3),
    "x": ("fil_w", 3),
    "p": ("pad_h", 0),
    "q": ("pad_w", 0),
    "u": ("conv_stride_h", 1),
    "v": ("conv_stride_w", 1),
    "l": ("dilation_h", 1),
    "j": ("dilation_w", 1),
    "g": ("group_count", 1),
    "b": ("bias", 0),
    "F": ("forw", 0),
    "_": ("spatial_dim", 2),
    "m": ("mode", "conv"),
    "z": ("pad_mode", "default"),
    "I": ("in_layout", "nchw"),
    "f": ("fil_layout", "nchw"),
    "O": ("out_layout", "nchw"),
}
_LETTERS = {name: letter for letter, (name, _) in _OPTIONS.items()}
# These say how the driver runs, times and checks a layer, and with which data.
_OF_THE_DRIVER = frozenset(
    re.findall(
        r"\w+",
        """i iter V verify C verification_cache t time w wall s search P printconv o dump_output
        d in_data e weights a in_bias D dout_data S solution G gpualloc""",
    )
)
_FORWARD_ONLY = 1

_COMMAND = re.compile(
    r"""(?: (?:^|[\s"',;:\]]) (?=conv\w*\s+-(?:\w\s|-\w))  # A bare list leaves the program out.
          | MIOpenDriver(?:\.exe)?["']?\s+ (?=\w+\s+-) )
        (?P<kind>\w+) \s+ (?P<options> (?:(?!\s\#|\s\d>)[^|;&>"',`])* )""",
    re.VERBOSE,
)
_TALLY = re.compile(r"\s*([0-9]+)\s+(?:\S*MIOpen|conv)")
"""As `uniq -c` writes it."""
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def is_text_file(source: str) -> bool:
    """An ONNX model may have any name, and its first byte is the tag of its version."""
    path = Path(source).expanduser()
    if path.suffix in _MODEL_SUFFIXES or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(1) != b"\x08"


def read_commands(path: Path) -> FoundLayers:
    """A command that the driver itself would refuse is an error, which names its line."""
    found = FoundLayers()
    skipped: set[tuple[str, ...]] = set()
    for number, line in _lines(read_text(path, _LARGEST_LOG)):
        tally = _TALLY.match(line)
        for command in _COMMAND.finditer(line):
            words = command["options"].split()
            try:
                layer, untested = _read_command(command["kind"], words)
            except UnlistableError as error:
                layer, untested = None, str(error)
            except ValueError as error:
                raise BadFileError(f"{path}:{number}: {error}") from error
            if layer:
                found.counts[layer] += max(int(tally[1]), 1) if tally else 1
            if untested and (command["kind"], *words) not in skipped:
                skipped.add((command["kind"], *words))
                found.skips[f"line_{number}_{command['kind']}"] = untested
    if not (found.counts or found.skips):
        raise BadFileError(f"{path} is neither a model nor a file of MIOpenDriver commands")
    return found


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each line that is no comment, with its number, joined to those that continue it."""
    begun, first = "", 0
    for number, line in enumerate([*re.split(r"\r\n|[\r\n]", text), ""], 1):
        line, first = _COLOUR.sub("", line).rstrip(), first or number
        if line.endswith("\\") and not line.lstrip().startswith("#"):
            begun += line[:-1] + " "
            continue
        yield first, re.split(r"(?:^|\s)(?:#|//)", begun + line, maxsplit=1)[0]
        begun, first = "", 0


def _read_command(kind: str, words: list[str]) -> tuple[Conv | None, str]:
    """Return the forward pass if the command asks for it, and why the rest is not tested."""
    if kind not in _TYPES:
        raise UnlistableError(f"of MIOpenDriver's commands, only {', '.join(_TYPES)} are read")
    size, word = _read_options(words)
    if size["_"] != 2:
        raise UnlistableError("a layer list has no 3-D convolutions")
    if word["m"] != "conv":
        raise UnlistableError("a layer list has no transposed convolutions")
    if word["z"] != "default":
        raise UnlistableError("the padding must be given by -p and -q, and not by --pad_mode")
    if not (word["I"] == word["f"] == word["O"] and word["I"] in Conv.layouts):
        raise UnlistableError("the input, the filter and the output must all be NCHW or all NHWC")
    untested = "" if size["F"] == _FORWARD_ONLY else "a backward pass is not tested"
    if size["F"] and not size["F"] & _FORWARD_ONLY:
        return None, untested
    conv = Conv(
        dtype=_TYPES[kind],
        layout=word["I"],
        bias=bool(size["b"]),
        batch=size["n"],
        channels=size["c"],
        height=size["H"],
        width=size["W"],
        filters=size["k"],
        kernel=(size["y"], size["x"]),
        stride=(size["u"], size["v"]),
        padding=(size["p"], size["q"]),
        dilation=(size["l"], size["j"]),
        groups=max(size["g"], 1),
    )
    return conv, untested


def _read_options(words: list[str]) -> tuple[dict[str, int], dict[str, str]]:
    """Return the options that are numbers and those that are words, both by their letters."""
    size = {key: value for key, (_, value) in _OPTIONS.items() if isinstance(value, int)}
    word = {key: value for key, (_, value) in _OPTIONS.items() if isinstance(value, str)}
    unknown = []
    for place in range(0, len(words), 2):
        flag, value = words[place], "".join(words[place + 1 : place + 2])
        if not flag.startswith("-") or not value or re.match(r"-\D", value):
            raise ValueError(f"'{flag}' is not an option with a value")
        letter = _LETTERS.get(flag.lstrip("-"), flag.lstrip("-"))
        if letter in word:
            word[letter] = value.lower()
        elif letter in size:
            least = 0 if letter in "pqgbF" else 1
            if not (re.fullmatch(r"[0-9]{1,9}", value) and int(value) >= least):
                raise ValueError(f"{flag} takes a whole number from {least}, and not '{value}'")
            size[letter] = int(value)
        elif letter not in _OF_THE_DRIVER:
            unknown.append(flag)
    if unknown and size["_"] == 2 and word["m"] == "conv":  # Those have options of their own.
        raise UnlistableError(f"the option {unknown[0]} is not read")
    return size, word
