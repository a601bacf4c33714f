"""What `torch_models` and `sharktank_models` share: a test of modules that bring their own flags.

Each lists flags for IREE's tools in one list. Here they are sorted by who needs them: how to
compile and where to run become the test's own config, what to run and how to judge it become its
invocation, and the rest goes to the timer.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mlassay.cases.case import Case, FileFinder, Flag, Invocation, OwnConfig, Weights
from mlassay.cases.case_file import CASE_FILE
from mlassay.cases.flag_syntax import INVOCATION_FLAGS, parse_flag, read_invocation
from mlassay.cases.iree_ci.artifacts import artifact_directory, has_content, random_weights_copy
from mlassay.cases.iree_ci.made_weights import random_weights, splat_weights
from mlassay.cases.suite import Suite
from mlassay.config.lists import ListName
from mlassay.config.reading import did_you_mean, parse_json5, rough_text
from mlassay.errors import BadFileError
from mlassay.storage.cache import digest_of
from mlassay.storage.files import read_text

_EXTERNAL_FOLDER = "test_suite_files"
_TIMER_FLAG = re.compile(r"benchmark_\w+|batch_(size|concurrency)|enable_output_processing")
# These say where and how a tool reports, and mlassay asks for the reports that it reads.
_REPORT_FLAG = re.compile(
    r"--(iree-scheduling-dump-statistics-\w+|benchmark_(format|out|\w+_only)\w*|time_unit)(=|$)"
)
_FILE_NAME = re.compile(r"(?<=[=,])[^\s=,@{}()]+\.[A-Za-z]\w*")
_NAMES_A_FILE = re.compile(r"[@*]|\+[^\d.]")
_KEY = re.compile(r"""(\w+)["']?\s*:""")
_FEWEST_KEYS = 2


@dataclass(frozen=True)
class Module:
    name: str
    """As tests refer to it."""
    source: str
    """Its MLIR file, by the name that the case locates."""
    flags: tuple[str, ...]


@dataclass(frozen=True)
class ArchiveWeights:
    scope: str
    file: str

    def load(self, files: FileFinder) -> Weights:
        return Weights(self.scope, files.locate(self.file))


@dataclass(frozen=True)
class RandomWeights:
    scope: str
    module: Module
    seed: int

    def load(self, files: FileFinder) -> Weights:
        source = files.locate(self.module.source)
        copy = random_weights_copy(files.case.suite, self.module.name, self.seed, source)
        return Weights(self.scope, copy or random_weights(source, self.seed, files))


@dataclass(frozen=True)
class SplatWeights:
    scope: str
    module: Module

    def load(self, files: FileFinder) -> Weights:
        return Weights(self.scope, splat_weights(files.locate(self.module.source)))


ModelWeights = ArchiveWeights | RandomWeights | SplatWeights


@dataclass(frozen=True, kw_only=True)
class ModelCase(Case):
    invocation_flags: tuple[Flag, ...] = ()
    weights: tuple[ModelWeights, ...] = ()
    warnings: tuple[str, ...] = ()

    def load_invocation(
        self, files: FileFinder, config_flags: Sequence[Flag] = (), precision: str | None = None
    ) -> Invocation:
        def locate(name: str) -> Path:
            places = [external_directory(self.suite, self.folder), artifact_directory(self.suite)]
            for place in places:
                if (place / name).is_file():
                    return files.locate(str(place / name))
            return files.locate(name)

        invocation = read_invocation([*config_flags, *self.invocation_flags], locate)
        weights = [source.load(files) for source in self.weights]
        # A module that names no parameter gets no archive of splats.
        needed = [w for w in weights if isinstance(w.source, Path) or w.source.parameters]
        return replace(invocation, weights=(*needed, *invocation.weights), warnings=self.warnings)


@dataclass
class RunFlags:
    invocation: list[Flag] = field(default_factory=list)
    device: list[str] = field(default_factory=list)
    timer: list[str] = field(default_factory=list)


def sort_run_flags(texts: Iterable[str], file: Path) -> RunFlags:
    """Also refuse whatever can be found wrong without the files that the flags name."""
    flags = RunFlags()
    for text in texts:
        if _REPORT_FLAG.match(text):
            continue
        flag = parse_flag(text, str(file))
        if flag.name in INVOCATION_FLAGS:
            _check_value(flag)
            flags.invocation.append(flag)
        elif hint := did_you_mean(flag.name, INVOCATION_FLAGS, cutoff=0.8):
            raise BadFileError(f"{file}: unknown flag --{flag.name}{hint}")
        elif _TIMER_FLAG.fullmatch(flag.name):
            flags.timer.append(flag.text)
        else:
            flags.device.append(flag.text)
    return flags


def value_flag(name: str, value: str | None, file: str | None) -> str:
    """Spell an input or an expected output that has a literal or a type, a file, or both."""
    flag = f"--{name}"
    if value:
        flag += f"={value}"
    if file:
        flag += f"=@{file}"
    return flag


def external_directory(suite: Suite, folder: Path) -> Path:
    """Return the folder of tuning specs and other files that flags name by a relative path."""
    nearby = (above / _EXTERNAL_FOLDER for above in (folder, *folder.parents))
    return suite.directories.external or next(filter(Path.is_dir, nearby), folder)


def compile_flags(texts: Iterable[str], external: Path) -> tuple[str, ...]:
    """The old harnesses ran the compiler in the external directory, so name its files in full."""

    def in_full(name: re.Match[str]) -> str:
        path = os.path.normpath(external / name[0])
        return path if Path(path).is_file() or path.endswith(".mlir") else name[0]

    return tuple(_FILE_NAME.sub(in_full, text) for text in texts if not _REPORT_FLAG.match(text))


def own_config(
    name: str,
    modules: Sequence[Module],
    device_flags: Sequence[str],
    reasons: Mapping[ListName, str],
    variables: Mapping[str, str] | None = None,
) -> OwnConfig:
    """Return the config for these modules on this device, which `name` is extended by.

    The name does not depend on the compiler's flags, so that a test's history goes on when they
    are edited. `reasons` puts the test on the config's lists.
    """
    devices = [flag for flag in device_flags if flag.startswith("--device=")]
    others = [flag for flag in device_flags if flag not in devices]
    parts = [name, *(flag.removeprefix("--device=") for flag in devices)]
    if others:
        parts.append(digest_of(sorted(others))[:4])
    first = modules[0].flags
    settings: dict[str, Any] = {
        "config_name": re.sub(r"[^\w+-]+", ".", ".".join(parts)),
        "iree_compile_flags": first,
        "iree_run_module_flags": tuple(device_flags),
        "module_compile_flags": {m.source: m.flags for m in modules if m.flags != first},
    }
    for list_name, reason in reasons.items():
        # Intermittent, since an unexpected pass was not a failure in the old harnesses.
        settings[list_name.value] = [{"case": "*", "reason": reason, "intermittent": True}]
    return OwnConfig(settings, variables or {})


def _check_value(flag: Flag) -> None:
    def no_file(name: str) -> Path:
        raise ValueError(f"'{name}' is not understood")

    if flag.name in ("parameters", "module", "flagfile", "output"):
        return
    if _NAMES_A_FILE.search(flag.value):
        flag = replace(flag, value=_NAMES_A_FILE.split(flag.value)[0].rstrip("="))
    if flag.value:
        read_invocation([flag], no_file)


def files_with_keys(folder: Path, names: Sequence[str], keys: Sequence[str]) -> list[Path]:
    """Return the JSON files that have two or more of a format's keys at their top level.

    These formats have no marker of their own. Going by any two keys means that one misspelt key, or
    a slip in the syntax, makes a test an error and does not make it vanish.
    """
    found = []
    for name in sorted(names):
        if not name.endswith(".json") or name == CASE_FILE or name.startswith("."):
            continue
        path = folder / name
        if path.is_file() and _has_keys(path, set(keys)):
            found.append(path)
    return found


def read_each(
    files: Sequence[Path],
    suite: Suite,
    read: Callable[[Path], Sequence[Case]],
    marks_of: Callable[[Path], tuple[str, ...]],
) -> list[Case]:
    """A file that cannot be read is one test that ends in an error. Its neighbours still run.

    `marks_of` gives such a test its marks, so that the `-m` which was to select it still does.
    """
    if not files:
        return []
    # An empty file has no keys to be known by, but among tests it is one that lost its text.
    neighbours = sorted(files[0].parent.glob("[!.]*.json"))
    empty = [path for path in neighbours if path.is_file() and not has_content(path)]
    cases: list[Case] = []
    for file in [*files, *empty]:
        try:
            cases += read(file)
        except BadFileError as error:
            marks = marks_of(file)
            cases.append(Case(suite, file.parent, file, file.stem, marks=marks, problem=str(error)))
    return cases


def _has_keys(path: Path, wanted: set[str]) -> bool:
    letters = rough_text(path)
    if sum(key in letters for key in wanted) < _FEWEST_KEYS:
        return False
    try:
        data = parse_json5(read_text(path), path)
    except BadFileError:
        data = dict.fromkeys(_KEY.findall(letters))
    is_object = isinstance(data, dict) and "file_format" not in data
    return is_object and len(wanted & data.keys()) >= _FEWEST_KEYS
