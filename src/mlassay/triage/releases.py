"""Finding the first of an ordered list of compilers that treats a case differently."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlassay.backends.protocol import Toolchains
from mlassay.spec.config import Config
from mlassay.system.errors import UnfitError
from mlassay.triage.measures import Measure, Reading, Sample, UnjudgedError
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


@dataclass(frozen=True)
class Examiner:
    trials: Trials
    config: Config
    measure: Measure

    def sample(self, folder: Path | None, *, may_only_compile: bool = False) -> Sample:
        """Test the build in this folder, or with none the installed compiler."""
        probe = self.trials.first_target if may_only_compile else self.trials.target
        try:
            target = probe(self.config, Toolchains(folder, folder) if folder else None)
        except UnfitError as error:
            refusal = str(error).removeprefix(f"{self.config.path}: ").splitlines()[0]
            raise UnjudgedError(refusal) from error
        return self.measure.take(self.trials, target)

    def against(self, old: Sample, folder: Path | None) -> Reading:
        return self.measure.compare(self.trials, old, self.sample(folder))


def bisect_releases(examiner: Examiner, candidates: Sequence[Candidate]) -> Boundary:
    say = examiner.trials.say
    start, base = _first_usable(examiner, candidates)

    def differs(index: int) -> bool | None:
        name = candidates[index].name
        try:
            reading = examiner.against(base, candidates[index].folder())
        except UnjudgedError as why:
            say(f"{name}: skipped: {why}")
            return None
        say(f"{name}: {reading.text}")
        return reading.differs

    same, different = find_boundary(start, len(candidates), differs)
    names = [candidate.name for candidate in candidates]
    if different is not None:
        return Boundary(names[same], names[same + 1 : different], names[different])
    if same == start:
        raise UnfitError(f"nothing after {names[start]} could be judged; the reasons are above")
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


def _first_usable(examiner: Examiner, candidates: Sequence[Candidate]) -> tuple[int, Sample]:
    for index, candidate in enumerate(candidates[:-1]):
        try:
            base = examiner.sample(candidate.folder(), may_only_compile=True)
        except UnjudgedError as why:
            examiner.trials.say(f"{candidate.name}: skipped: {why}")
        else:
            examiner.trials.say(f"{candidate.name}: {examiner.measure.text(base.record)}")
            return index, base
    raise UnfitError("fewer than two of these can be judged; the reasons are above")
