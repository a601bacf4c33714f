"""The tests that an edit to a list can affect: those of a run, and the rest of their suites."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from mlassay.cases.suite import SuiteFinder, read_suite
from mlassay.cases.walk import walk_folders
from mlassay.config.configs import Config
from mlassay.config.lists import Listing, PathParts, is_glob, names_path, parts_of, tails_of
from mlassay.machine.facts import bundle_root
from mlassay.pipeline.outcomes import Decision, Observation, decide, in_force
from mlassay.records import Outcome, Record


@dataclass(frozen=True, eq=False)
class ListedTest:
    """A case under a config, as lists see it."""

    config: Config
    folder: PathParts
    variant: str
    suite: str | None
    case: str
    """Its name in records, which is the shortest that a new entry takes."""
    record: Record | None = None
    """None if it did not run, or ended in an error, and so says nothing of the stack."""

    @property
    def paths(self) -> list[PathParts]:
        return [self.folder, (*self.folder, self.variant)] if self.variant else [self.folder]

    @property
    def label(self) -> str:
        return f"{'/'.join(filter(None, [self.case, self.variant]))} [{self.config.name}]"

    @property
    def is_bundled(self) -> bool:
        suites = bundle_root() / "suites"
        if not self.suite:
            return False
        return (suites / self.case).is_dir() or bool(
            read_suite(suites / self.suite).settings.generator
        )

    def judge(self, listings: Iterable[Listing]) -> Decision:
        record = self.record
        assert record is not None
        seen = Observation(record.extent, record.failure, record.variant)
        return decide(seen, in_force(listings, record.stack))

    def names(self, *, whole_case: bool) -> Iterator[str]:
        """Yield the names that an entry could give it, each narrower than the last."""
        shortest = len(parts_of(self.case))
        folders = [tail for tail in tails_of(self.folder)[shortest - 1 :] if tail[0] != "/"]
        for folder in folders:
            if whole_case or not self.variant:
                yield "/".join(folder)
            if self.variant:
                yield "/".join((*folder, self.variant))


def tested(config: Config, record: Record) -> ListedTest:
    says_nothing = record.outcome in (Outcome.SKIPPED, Outcome.ERROR)
    folder = Path(record.case_folder or record.case).parts
    evidence = None if says_nothing else record
    return ListedTest(config, folder, record.variant, record.suite, record.case, evidence)


@dataclass
class Neighbourhood:
    """Finds the tests that a name reaches, also among the cases on disk that did not run."""

    of_the_run: Sequence[ListedTest]
    _walked: dict[Path, list[tuple[PathParts, str]]] = field(default_factory=dict)

    def named(self, name: str) -> list[ListedTest]:
        if is_glob(name):  # A case's own name can hold a bracket.
            tests = self._all
            return [test for test in tests if any(names_path(name, path) for path in test.paths)]
        return self._by_name.get(parts_of(name), [])

    @cached_property
    def _by_name(self) -> dict[PathParts, list[ListedTest]]:
        by_name = defaultdict(list)
        for test in self._all:
            for name in {tail for path in test.paths for tail in tails_of(path)}:
                by_name[name].append(test)
        return by_name

    @cached_property
    def _all(self) -> list[ListedTest]:
        tests = {(t.config.path, t.folder, t.variant): t for t in self.of_the_run}
        for (_, root), like in {(t.config.path, _root_of(t)): t for t in self.of_the_run}.items():
            above_names = len(like.folder) - len(parts_of(like.case))
            for folder, variant in self._cases_under(root):
                name = "/".join(folder[above_names:] or folder[-1:])
                other = ListedTest(like.config, folder, variant, like.suite, name)
                tests.setdefault((like.config.path, folder, variant), other)
        return list(tests.values())

    def _cases_under(self, root: Path) -> list[tuple[PathParts, str]]:
        if root not in self._walked:
            # Results from another machine name folders that are not here.
            here = root.is_absolute() and root.is_dir()
            folders = walk_folders(root, SuiteFinder([root], Path.cwd())) if here else ()
            cases = (case for *_, cases in folders for case in cases)
            self._walked[root] = [(case.folder.parts, case.variant) for case in cases]
        return self._walked[root]


def _root_of(test: ListedTest) -> Path:
    """A name starts below its suite's root, or with the root if that has a suite.json."""
    depth = len(test.folder) - len(parts_of(test.case))
    return Path(*test.folder[: depth + bool(test.suite)])
