"""Finding the first of an ordered list of compilers that treats a case differently.

They are local builds, or published releases that pip installs side by side in the cache.
"""

import platform
import re
import sys
import sysconfig
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from mlassay.backends.faults import excerpt
from mlassay.backends.interface import Toolchains, backend_of
from mlassay.bench.programs import ProgramComparison
from mlassay.config.configs import Config
from mlassay.errors import NoDeviceError, UnfitError
from mlassay.pipeline.target import Target
from mlassay.process.running import Command, run_tool
from mlassay.storage.cache import Cache
from mlassay.triage.measures import InconclusiveError, Measure, Trial
from mlassay.triage.trials import NothingFoundError, Trials, end_alike


@dataclass(frozen=True)
class Candidate:
    name: str
    folder: Callable[[], Path]
    """Installs it, if need be."""


@dataclass(frozen=True)
class Boundary:
    last_same: str
    skipped: list[str]
    """Between the two. The change may be in any of them."""
    first_different: str
    regressions: ProgramComparison
    """The kernels or passes that are worse in it than in the first, where a metric is searched."""


@dataclass(frozen=True)
class BuildTester:
    """Tests the case under one config with one build after another."""

    trials: Trials
    config: Config
    measure: Measure

    def target(self, folder: Path | None) -> Target:
        option = backend_of(self.config).build_option
        build = Toolchains().with_value(option, folder) if option and folder else None
        return self.trials.target(self.config, build)

    def test(self, folder: Path | None) -> Trial:
        """Test the build in this folder, or with none the installed compiler."""
        try:
            target = self.target(folder)
        except UnfitError as error:
            raise InconclusiveError(error.gist(self.config.path)) from error
        return self.measure.take(self.trials, target)


def bisect_releases(tester: BuildTester, candidates: Sequence[Candidate]) -> Boundary:
    say = tester.trials.say
    _allow_for_no_device(tester, candidates)
    start, base = _first_usable(tester, candidates)
    tested: dict[int, Trial] = {}

    def differs(index: int) -> bool | None:
        name = candidates[index].name
        try:
            tested[index] = tester.test(_installed(candidates[index]))
            difference = tester.measure.compare(tester.trials, base, tested[index])
        except InconclusiveError as why:
            say(f"{name}: skipped: {why}")
            return None
        record, last = tested[index].record, tested[max(tested)].record
        if difference.differs and record.failure and not end_alike(record, last):
            say(f"{name}: skipped: it fails unlike either end: {difference.text}")
            return None
        say(f"{name}: {difference.text}")
        return difference.differs

    same, different = find_boundary(start, len(candidates), differs)
    names = [candidate.name for candidate in candidates]
    if different is not None:
        worse = tester.measure.regressions(base.record, tested[different].record)
        return Boundary(names[same], names[same + 1 : different], names[different], worse)
    if same == start:
        raise UnfitError(f"nothing but {names[start]} could be judged; the reasons are above")
    raise NothingFoundError(f"{names[start]} and {names[same]} do not differ.")


def find_boundary(
    start: int, count: int, differs: Callable[[int], bool | None]
) -> tuple[int, int | None]:
    """Return the last index that is like `start`, and the first that is not, if the end differs.

    `differs` gives None for one to skip. Like any bisection, it finds one change of several.
    """
    same, different = start, None
    untried = list(range(start + 1, count))
    while untried:
        index = untried.pop(-1 if different is None else len(untried) // 2)
        if (verdict := differs(index)) is not None:
            if verdict:
                different, untried = index, [other for other in untried if other < index]
            else:
                same, untried = index, [other for other in untried if other > index]
    return same, different


def _installed(candidate: Candidate) -> Path:
    try:
        return candidate.folder()
    except UnfitError as error:
        raise InconclusiveError(str(error).splitlines()[-1]) from error


def _allow_for_no_device(tester: BuildTester, candidates: Sequence[Candidate]) -> None:
    """One build that cannot reach the device is broken. If neither end can, there is none."""
    refusals: list[Exception] = []
    for end in (candidates[0], candidates[-1]):
        try:
            tester.target(_installed(end))
        except (UnfitError, InconclusiveError) as error:
            refusals.append(error)
        else:
            return
    if any(isinstance(error, NoDeviceError) for error in refusals):
        tester.trials.do_without_device(tester.config)


def _first_usable(tester: BuildTester, candidates: Sequence[Candidate]) -> tuple[int, Trial]:
    for index, candidate in enumerate(candidates[:-1]):
        try:
            base = tester.test(_installed(candidate))
        except InconclusiveError as why:
            tester.trials.say(f"{candidate.name}: skipped: {why}")
        else:
            tester.trials.say(f"{candidate.name}: {tester.measure.text(base.record)}")
            return index, base
    raise UnfitError("fewer than two of these can be judged; the reasons are above")


def published_releases(packages: Sequence[str], *, nightly: bool = False) -> list[Version]:
    """List them from the oldest on."""
    options = ["--pre"] if nightly else []
    listing = _pip("index", "versions", packages[0], *options)
    found = re.search(r"^Available versions: (.+)$", listing, re.MULTILINE)
    return sorted(map(Version, found[1].split(", "))) if found else []


def releases_between(packages: Sequence[str], first: Version, last: Version) -> list[Version]:
    """List them from `first` to `last`, with pre-releases only if either of those is one."""
    known = published_releases(packages, nightly=first.is_prerelease or last.is_prerelease)
    newest = ", ".join(map(str, known[-12:]))
    for end in (first, last):
        if end not in known:
            raise UnfitError(
                f"pip finds no release {end} of {packages[0]}; the newest are {newest}"
            )
    low, high = sorted((first, last))
    return sorted((version for version in known if low <= version <= high), reverse=first > last)


def install_release(packages: Sequence[str], version: Version, cache: Cache) -> Path:
    """Return a folder that serves as a local build."""

    def build(folder: Path) -> None:
        wanted = [f"{package}=={version}" for package in packages]
        options = ["--no-deps", "--no-compile", "--only-binary=:all:", f"--target={folder}"]
        options += ["--no-user", "--prefix="]  # A user's pip settings would clash with --target.
        _pip("install", *options, *wanted)

    python = [sysconfig.get_config_var("SOABI"), platform.machine()]
    return cache.entry("releases", [packages, str(version), python], build).folder


def _pip(*arguments: str) -> str:
    argv = [sys.executable, "-m", "pip", "--disable-pip-version-check", *arguments]
    done = run_tool(Command(argv))
    if done.exit_code:
        raise UnfitError(f"pip {arguments[0]} failed:\n{excerpt(done.stderr)}")
    return done.stdout
