"""Finding the first of an ordered list of compilers that treats a case differently."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlassay.backends.interface import Toolchains, backend_of
from mlassay.config.configs import Config
from mlassay.errors import NoDeviceError, UnfitError
from mlassay.pipeline.target import Target
from mlassay.triage.measures import Measure, Sample, UnjudgedError
from mlassay.triage.trials import NothingFoundError, Trials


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
    causes: Sequence[str] = ()
    """The kernels or passes that are worse in it than in the first, where a metric is searched."""


@dataclass(frozen=True)
class Examiner:
    trials: Trials
    config: Config
    measure: Measure

    def target(self, folder: Path | None) -> Target:
        option = backend_of(self.config).build_option
        build = Toolchains().with_value(option, folder) if option and folder else None
        return self.trials.target(self.config, build)

    def sample(self, folder: Path | None) -> Sample:
        """Test the build in this folder, or with none the installed compiler."""
        try:
            target = self.target(folder)
        except UnfitError as error:
            raise UnjudgedError(error.gist(self.config.path)) from error
        return self.measure.take(self.trials, target)


def bisect_releases(examiner: Examiner, candidates: Sequence[Candidate]) -> Boundary:
    say = examiner.trials.say
    _allow_for_no_device(examiner, candidates)
    start, base = _first_usable(examiner, candidates)
    samples: dict[int, Sample] = {}

    def differs(index: int) -> bool | None:
        name = candidates[index].name
        try:
            samples[index] = examiner.sample(_installed(candidates[index]))
            reading = examiner.measure.compare(examiner.trials, base, samples[index])
        except UnjudgedError as why:
            say(f"{name}: skipped: {why}")
            return None
        say(f"{name}: {reading.text}")
        return reading.differs

    same, different = find_boundary(start, len(candidates), differs)
    names = [candidate.name for candidate in candidates]
    if different is not None:
        causes = examiner.measure.causes(base.record, samples[different].record)
        return Boundary(names[same], names[same + 1 : different], names[different], causes)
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
            same, different = (same, index) if verdict else (index, different)
            untried = [other for other in untried if (other < index) == verdict]
    return same, different


def _installed(candidate: Candidate) -> Path:
    try:
        return candidate.folder()
    except UnfitError as error:
        raise UnjudgedError(str(error).splitlines()[-1]) from error


def _allow_for_no_device(examiner: Examiner, candidates: Sequence[Candidate]) -> None:
    """One build that cannot reach the device is broken. If neither end can, there is none."""
    refusals: list[Exception] = []
    for end in (candidates[0], candidates[-1]):
        try:
            examiner.target(_installed(end))
        except (UnfitError, UnjudgedError) as error:
            refusals.append(error)
        else:
            return
    if any(isinstance(error, NoDeviceError) for error in refusals):
        examiner.trials.do_without_device(examiner.config)


def _first_usable(examiner: Examiner, candidates: Sequence[Candidate]) -> tuple[int, Sample]:
    for index, candidate in enumerate(candidates[:-1]):
        try:
            base = examiner.sample(_installed(candidate))
        except UnjudgedError as why:
            examiner.trials.say(f"{candidate.name}: skipped: {why}")
        else:
            examiner.trials.say(f"{candidate.name}: {examiner.measure.text(base.record)}")
            return index, base
    raise UnfitError("fewer than two of these can be judged; the reasons are above")
