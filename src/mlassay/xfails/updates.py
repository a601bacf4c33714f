"""Working out the edits that would make configs' lists match a run.

An entry can name several tests, of several configs. So each edit is tried on all the tests that it
reaches, and is left out if it would turn one red or change the verdict of one that did not run.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import chain
from pathlib import Path

from mlassay.cases.case import Case
from mlassay.cases.suite import MODEL_LIST_SUFFIXES, SuiteFinder, read_suite
from mlassay.cases.walk import walk_folders
from mlassay.config.configs import Config, find_config, load_config
from mlassay.config.lists import (
    ListEntry,
    Listing,
    ListName,
    PathParts,
    is_glob,
    names_path,
    parts_of,
    tails_of,
)
from mlassay.config.reading import parse_json5
from mlassay.errors import BadFileError, UnfitError
from mlassay.machine.facts import bundle_root
from mlassay.pipeline.outcomes import Decision, Observation, decide, in_force, list_for
from mlassay.records import Failure, FailureKind, Outcome, Record
from mlassay.storage.files import locked, portable, read_bytes
from mlassay.xfails.editing import add_entries, remove_entries, unified_diff

_Place = tuple[Path, ListName, int]
"""Where an entry is: its file with links resolved, its list and its index."""


@dataclass(frozen=True)
class FileEdit:
    path: Path
    before: str
    after: str

    def diff(self) -> str:
        return unified_diff(portable(self.path), self.before, self.after)


@dataclass
class Update:
    edits: list[FileEdit] = field(default_factory=list)
    left_alone: list[str] = field(default_factory=list)
    """What is still red afterwards, and why no edit helps."""


def plan_update(records: Iterable[Record], given: Sequence[Config] = ()) -> Update:
    """Judge the records by the lists as they now stand, so that updating again changes nothing.

    With `given`, those configs are edited in place of the files that the records name.
    """
    records = sorted(records, key=lambda record: record.started)
    own = {record.label: record for record in records if record.own_config}
    records = [record for record in records if not record.own_config]
    configs = _configs_of(records, given)
    tries: dict[tuple[Path, str], list[Record]] = defaultdict(list)
    for record in records:
        if config := configs.get((record.config, record.config_file)):
            tries[config.path, record.name].append(record)
        elif not record.config_file:  # A Python test that ended without a result.
            tries[Path(), record.label].append(record)
    latest = list(map(_latest, tries.values()))
    tests, by_hand = [], []
    for record in latest:
        if not (config := configs.get((record.config, record.config_file))):
            continue
        if config.settings.tests_and_expected_outcomes is None:
            tests.append(_listed_test(config, record))
        elif not record.outcome.green and record.outcome is not Outcome.ERROR:
            by_hand.append(f"{record.label}: edit tests_and_expected_outcomes in {config.path}")
    update = _ListPlanner(tests).update()
    update.left_alone += by_hand
    for record in latest:
        if record.failure and record.outcome is Outcome.ERROR:
            why = f"an error is never listed: {record.failure.cause}"
            update.left_alone.append(f"{record.label}: {why}")
    for label, record in own.items():
        if not record.outcome.green:
            why = f"it carries its own config, which has no lists; edit {record.config_file}"
            update.left_alone.append(f"{label}: {why}")
    return update


@contextmanager
def editing_alone(records: Iterable[Record], given: Sequence[Config]) -> Iterator[None]:
    """Keep other updates of the same lists waiting. Read the configs again within it.

    The locks are on folders, since an edit replaces its file, and a lock file would be litter.
    """
    configs = _configs_of([record for record in records if not record.own_config], given)
    folders = {file.parent for config in configs.values() for file in _files_of(config)}
    with ExitStack() as locks:
        for folder in sorted(folders):
            locks.enter_context(locked(folder))
        yield


def _configs_of(records: list[Record], given: Sequence[Config]) -> dict[tuple[str, str], Config]:
    """Return the config for each name and file that records hold. Links to one are one config."""
    ran = dict.fromkeys((r.config, r.config_file) for r in records if r.config_file)
    found = {key: config for key in ran if (config := _config_for(*key, given))}
    known = {_files_of(config): config for config in found.values()}
    for config in given:
        if _files_of(config) not in known:
            names = ", ".join(sorted({name for name, _ in ran})) or "no config"
            raise UnfitError(
                f"the results are for {names}, not for '{config.name}' ({config.path})"
            )
    return {key: known[_files_of(config)] for key, config in found.items()}


def _files_of(config: Config) -> tuple[Path, ...]:
    """Through a link in another folder, one config can have other files of lists."""
    suites = sorted(config.settings.suite_lists)
    return tuple(file.resolve() for file in [config.path, *map(config.lists_file, suites)])


def _latest(tries: list[Record]) -> Record:
    """Return a test's last record. A compile-only one does not replace one that ran."""
    ran = [record for record in tries if record.run_requested]
    if ran and ran[-1].binary_sha256 and not tries[-1].failure:
        return ran[-1]
    return tries[-1]


def _config_for(name: str, file: str, given: Sequence[Config]) -> Config | None:
    if given:
        for same in (
            lambda config: config.path.resolve() == Path(file).resolve(),
            lambda config: name in (config.name, config.path.stem),
            lambda config: name == config.settings.config_name,
        ):
            if matching := list(filter(same, given)):
                return matching[0]
        return None
    try:
        return replace(load_config(find_config(file)), name=name)
    except BadFileError as error:
        raise BadFileError(f"{error}\nName the config to edit with --config-files.") from error


@dataclass(frozen=True, eq=False)
class ListedTest:
    """A case under a config, as lists see it."""

    config: Config
    folder: PathParts
    variant: str
    suite: str | None
    case: str
    """Its name in records, which is the shortest that a new entry takes."""
    shares_program: bool
    """With its case's other variants. A layer, or a row of a model list, is compiled alone."""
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
        if self.case.lower().endswith(MODEL_LIST_SUFFIXES):
            return self.folder[-3:-2] == ("suites",) and suites.joinpath(*self.folder[-2:]).exists()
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

    def is_named_by(self, glob: str) -> bool:
        return any(names_path(glob, path) for path in self.paths)

    def names(self, *, whole_case: bool) -> Iterator[str]:
        """Yield the names that an entry could give it, each narrower than the last."""
        shortest = len(parts_of(self.case))
        folders = [tail for tail in tails_of(self.folder)[shortest - 1 :] if tail[0] != "/"]
        for folder in folders:
            if (whole_case and self.shares_program) or not self.variant:
                yield "/".join(folder)
            if self.variant:
                yield "/".join((*folder, self.variant))


def _listed_test(config: Config, record: Record) -> ListedTest:
    is_uninformative = record.outcome in (Outcome.SKIPPED, Outcome.ERROR) or record.marked_xfail
    folder = Path(record.case_folder or record.case).parts
    evidence = None if is_uninformative else record
    shares = record.program_name == record.case
    return ListedTest(config, folder, record.variant, record.suite, record.case, shares, evidence)


@dataclass
class _TestsByName:
    """Finds the tests that a name reaches, also among the cases on disk that did not run."""

    of_the_run: Sequence[ListedTest]
    _walked: dict[Path, list[Case]] = field(default_factory=dict)

    def named(self, name: str) -> list[ListedTest]:
        if is_glob(name):  # A case's own name can hold a bracket.
            return [test for test in self._all if test.is_named_by(name)]
        return self._by_name.get(parts_of(name), [])

    @cached_property
    def _by_name(self) -> dict[PathParts, list[ListedTest]]:
        by_name = defaultdict(list)
        for test in self._all:
            for name in set().union(*map(tails_of, test.paths)):
                by_name[name].append(test)
        return by_name

    @cached_property
    def _all(self) -> list[ListedTest]:
        tests = {(t.config.path, t.folder, t.variant): t for t in self.of_the_run}
        one_per_suite = {(t.config.path, _root_of(t)): t for t in self.of_the_run}
        for (_, root), like in one_per_suite.items():
            above_names = len(like.folder) - len(parts_of(like.case))
            for case in self._cases_under(root):
                folder, variant = case.folder.parts, case.variant
                name = "/".join(folder[above_names:] or folder[-1:])
                shares = case.program_name == case.name
                other = ListedTest(like.config, folder, variant, like.suite, name, shares)
                tests.setdefault((like.config.path, folder, variant), other)
        return list(tests.values())

    def _cases_under(self, root: Path) -> list[Case]:
        if root not in self._walked:
            # Results from another machine name folders that are not here.
            self._walked[root] = []
            if root.is_absolute() and root.is_dir():
                for *_, cases in walk_folders(root, SuiteFinder([root], Path.cwd())):
                    self._walked[root] += cases
        return self._walked[root]


def _root_of(test: ListedTest) -> Path:
    """A name starts below its suite's root, or with the root if that has a suite.json."""
    depth = len(test.folder) - len(parts_of(test.case))
    return Path(*test.folder[: depth + bool(test.suite)])


class _ConflictError(Exception):
    """Says why a test's lists cannot be made true."""


class _ListPlanner:
    """Collects entries to remove and to add, and judges each test by the lists as so edited.

    `update` works in rounds: it removes the entries that the run disproved, then lists the failures
    that are still red. A test whose edit would be wrong for another is noted as a conflict. The
    files' text is edited only at the end.
    """

    def __init__(self, tests: list[ListedTest]) -> None:
        self._ran = [test for test in tests if test.record]
        self._tests = _TestsByName(tests)
        self._real = cache(Path.resolve)
        self._takes_objects = cache(_takes_objects)
        self._removed: set[_Place] = set()
        self._added: dict[tuple[Path, ListName], list[ListEntry]] = defaultdict(list)
        self._added_for: dict[ListedTest, list[Listing]] = defaultdict(list)
        self._conflicts: dict[ListedTest, str] = {}
        self._paths: dict[Path, Path] = {}
        """By an edited file's real path, the one that the user knows it by."""

    def update(self) -> Update:
        red = [test for test in self._ran if not self._is_green(test)]
        edits_before = None
        # An edit for one test can clear another's conflict, so go on while a round makes any.
        while (edits := len(self._removed) + sum(map(len, self._added.values()))) != edits_before:
            edits_before = edits
            for test in red:
                for listing in test.judge(self._listings(test)).disproved:
                    self._try(test, partial(self._remove, listing))
            for test in red:
                verdict = test.judge(self._listings(test))
                if not verdict.outcome.green and not verdict.disproved:
                    self._try(test, self._list_failure)
            red = [test for test in red if not self._is_green(test)]
        left_alone = [
            f"{test.label}: {self._conflicts.get(test, 'no entry can name it')}"
            for test in self._ran
            if not self._is_green(test)
        ]
        return Update([self._edit(file) for file in sorted(self._paths)], left_alone)

    def _try(self, test: ListedTest, edit: Callable[[ListedTest], None]) -> None:
        try:
            _refuse_bundled_config(test)
            edit(test)
        except _ConflictError as conflict:
            self._conflicts[test] = str(conflict)

    def _remove(self, listing: Listing, test: ListedTest) -> None:
        """The other tests that the entry names get entries of their own, where they need one."""
        name, place = listing.entry.case, self._place(listing)
        where = f"'{name}' in {listing.list_name}"
        if is_glob(name) and not any(parts_of(name) in tails_of(path) for path in test.paths):
            raise _ConflictError(f"the glob {where} is wrong for it; narrow it by hand")
        dependents = [x for x in self._reached(name, place[0]) if _needs(x, listing, test)]
        for dependent in dependents:
            if dependent.paths == test.paths:  # The same case, under a config that shares the file.
                raise _ConflictError(f"{where} is wrong for it, but {dependent.label} needs it")
        folders = {dependent.folder for dependent in dependents}
        narrower: list[Listing] = []
        served: set[ListedTest] = set()
        for dependent in dependents:
            if dependent not in served:
                narrower.append(self._narrowest(listing, dependent, folders))
                served.update(self._reached(narrower[-1].entry.case, place[0]))
        self._removed.add(place)
        self._paths.setdefault(place[0], listing.file)
        for copy in narrower:
            self._add(copy)

    def _list_failure(self, test: ListedTest) -> None:
        record = test.record
        assert record is not None
        if record.failure and record.failure.kind is FailureKind.GOLDEN:
            raise _ConflictError("no list excuses a figure beyond its limit; edit the limit")
        if not record.failure or not (list_name := list_for(record.failure)):
            return
        earlier = in_force(self._original_listings(test), record.stack)
        if list_name is ListName.COMPILE_FAILURES:  # An entry for the run moves, with its notes.
            for listing in earlier:
                if listing.list_name is ListName.RUN_FAILURES and self._is_only_for(listing, test):
                    self._removed.add(self._place(listing))
                    self._paths.setdefault(self._real(listing.file), listing.file)
        moved = next((x.entry for x in earlier if self._place(x) in self._removed), None)
        file = test.config.lists_file(test.suite)
        entry = _entry_for(record, record.failure, moved)
        if not self._takes_objects(self._real(file)):
            entry = ListEntry(case=entry.case)
        if not entry.covers(record.failure):
            raise _ConflictError(
                f"only an entry with the kind '{record.failure.kind}' excuses it, "
                f"and {file.name} holds plain names"
            )
        draft = Listing(entry, list_name, -1, file)
        self._add(self._narrowest(draft, test, {test.folder}))

    def _narrowest(self, draft: Listing, test: ListedTest, folders: set[PathParts]) -> Listing:
        """Give the entry the shortest of the test's names that is wrong for no other test.

        It may also name tests that did not run, if their cases are in `folders`.
        """
        why = "no entry can name it"
        # All kinds of weights share one compile, but each has its own run.
        compiled = test.record and test.record.binary_sha256
        of_compile = draft.list_name is ListName.COMPILE_FAILURES or (test.record and not compiled)
        for name in test.names(whole_case=bool(of_compile)):
            listing = replace(draft, entry=draft.entry.model_copy(update={"case": name}), index=-1)
            reached = self._reached(name, self._real(draft.file))
            if harmed := next((x for x in reached if _harms(listing, x, test, folders)), None):
                why = f"any entry for {test.label} in {draft.file.name} is wrong for {harmed.label}"
            elif test in reached:
                return listing
        raise _ConflictError(why)

    def _add(self, listing: Listing) -> None:
        file = self._real(listing.file)
        self._paths.setdefault(file, listing.file)
        self._added[file, listing.list_name].append(listing.entry)
        for test in self._reached(listing.entry.case, file):
            self._added_for[test].append(listing)

    def _is_only_for(self, listing: Listing, test: ListedTest) -> bool:
        name, file = listing.entry.case, self._real(listing.file)
        return not is_glob(name) and all(
            other.config is test.config
            and other.folder == test.folder
            and not (other.record and other.record.binary_sha256)
            for other in self._reached(name, file)
        )

    def _reached(self, name: str, file: Path) -> list[ListedTest]:
        """Return the tests to which an entry of this name, in this file, applies."""
        return [
            test
            for test in self._tests.named(name)
            if file in map(self._real, (test.config.path, test.config.lists_file(test.suite)))
        ]

    def _is_green(self, test: ListedTest) -> bool:
        return test.judge(self._listings(test)).outcome.green

    def _listings(self, test: ListedTest) -> list[Listing]:
        kept = [x for x in self._original_listings(test) if self._place(x) not in self._removed]
        return kept + self._added_for.get(test, [])

    def _original_listings(self, test: ListedTest) -> list[Listing]:
        return test.config.lists.naming(test.folder, test.variant, test.suite)

    def _place(self, listing: Listing) -> _Place:
        return self._real(listing.file), listing.list_name, listing.index

    def _edit(self, file: Path) -> FileEdit:
        before = text = _text_of(file)
        for name in ListName:
            if gone := {index for *where, index in self._removed if where == [file, name]}:
                text = remove_entries(text, name, gone)
            if new := self._added.get((file, name)):
                if self._takes_objects(file):
                    text = add_entries(
                        text, name, [x.model_dump(exclude_defaults=True) for x in new]
                    )
                else:
                    text = add_entries(text, name, [x.case for x in new])
        parse_json5(text.removeprefix("\ufeff"), file)
        return FileEdit(self._paths[file], before, text)


def _refuse_bundled_config(test: ListedTest) -> None:
    if test.config.path.parent == bundle_root() / "configs" and not test.is_bundled:
        raise _ConflictError(
            "a bundled config lists only bundled cases; copy it without its lists, "
            "and give the copy with --config-files"
        )


def _needs(other: ListedTest, listing: Listing, test: ListedTest) -> bool:
    """Tell whether `other` must keep an entry that `test` has disproved."""
    if other.record and not in_force([listing], other.record.stack):
        return False
    if other.record:
        alone = other.judge([listing])
        if alone.disproved or alone.outcome is Outcome.EXPECTED_FAILURE:
            return not alone.disproved
    if other.folder != test.folder or (not other.shares_program and other.variant != test.variant):
        return True
    # A case's tests share their compile, and splats compare nothing.
    shares_evidence = listing.list_name is ListName.COMPILE_FAILURES or other.variant == "splats"
    return not shares_evidence and other.variant != test.variant


def _harms(listing: Listing, other: ListedTest, test: ListedTest, folders: set[PathParts]) -> bool:
    """Tell whether an entry that is made for `test` would be wrong for `other`."""
    if other.record:
        alone = other.judge([listing])
        if alone.disproved or alone.outcome is Outcome.EXPECTED_FAILURE:
            return bool(alone.disproved)
    # The run says nothing of the entry for it. Configs that share a file share its entries.
    return not (other.paths == test.paths or other.folder in folders)


def _entry_for(record: Record, failure: Failure, moved: ListEntry | None) -> ListEntry:
    errors = [out.relative_l2 for out in record.outputs if out.relative_l2 and not out.matches]
    reason = failure.cause
    if failure.second_call:
        reason += " on the second call"
    if errors:
        reason += f" (relative L2 error {max(errors):.2g})"
    if moved and moved.reason:
        reason += f"; listed before as: {moved.reason}"
    notes = {"kind": failure.kind.value, "reason": reason, "match": None}
    return (moved or ListEntry(case=record.case)).model_copy(update=notes)


def _text_of(file: Path) -> str:
    return read_bytes(file).decode()  # Keeps a byte-order mark and the line ends.


def _takes_objects(file: Path) -> bool:
    """A file of plain names may still be read by another harness, which knows nothing else."""
    data = parse_json5(_text_of(file).removeprefix("\ufeff"), file)
    entries = chain.from_iterable(data.get(name, ()) for name in ListName)
    return "file_format" in data or any(isinstance(entry, dict) for entry in entries)
