"""Working out the edits that would make configs' lists true of a run."""

import difflib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mlassay.cases.walk import cases_at
from mlassay.documents.list_editor import add_entries, remove_entries
from mlassay.documents.reading import parse_json5
from mlassay.pipeline.outcomes import Decision, Observation, decide, in_force, list_for
from mlassay.records import Outcome, Record
from mlassay.spec.config import Config, find_config, load_config
from mlassay.spec.lists import ListEntry, Listing, ListName, is_glob, parts_of
from mlassay.system.errors import BadFileError, UnfitError
from mlassay.system.files import portable, read_bytes


@dataclass(frozen=True)
class FileEdit:
    path: Path
    before: str
    after: str

    def diff(self) -> str:
        name = portable(self.path)
        before, after = self.before.splitlines(), self.after.splitlines()
        lines = difflib.unified_diff(before, after, str(name), str(name), n=2, lineterm="")
        return "".join(f"{line}\n" for line in lines)


@dataclass
class Update:
    edits: list[FileEdit] = field(default_factory=list)
    left_alone: list[str] = field(default_factory=list)
    """What is still red afterwards, and why no edit helps."""


def plan_update(records: Iterable[Record], given: Sequence[Config] = ()) -> Update:
    """Judge the records by the lists as they now stand, so that updating again changes nothing.

    With `given`, those configs are edited in place of the files that the records name.
    """
    by_config: dict[tuple[str, str], list[Record]] = defaultdict(list)
    for record in _latest(records):
        by_config[record.config, record.config_file].append(record)
    by_path: dict[Path, tuple[Config, list[Record]]] = {}
    for (name, file), own in by_config.items():
        if file and (config := _config_for(name, file, given)):
            by_path.setdefault(config.path, (config, []))[1].extend(own)
    for config in given:
        if config.path not in by_path:
            ran = ", ".join(sorted({name for name, _ in by_config})) or "no config"
            raise UnfitError(f"the results are for {ran}, not for '{config.name}' ({config.path})")
    plan = _Plan()
    for config, own in by_path.values():
        plan.consider(config, own)
    return plan.update()


def _latest(records: Iterable[Record]) -> list[Record]:
    """Keep each test's last record. A compile-only one does not replace one that ran."""
    ordered = sorted(records, key=lambda record: record.started)
    last = {(r.config, r.config_file, r.name): r for r in ordered}
    ran = {(r.config, r.config_file, r.name): r for r in ordered if r.run_requested}
    return [
        ran[key] if key in ran and not record.failure and ran[key].binary_sha256 else record
        for key, record in last.items()
    ]


def _config_for(name: str, file: str, given: Sequence[Config]) -> Config | None:
    if given:
        for same in (
            lambda config: config.path == Path(file).absolute(),
            lambda config: name in (config.name, config.path.stem),
            lambda config: name == config.settings.config_name,
        ):
            if matching := list(filter(same, given)):
                return matching[0]
        return None
    try:
        return load_config(find_config(file))
    except BadFileError as error:
        raise BadFileError(f"{error}\nName the config to edit with --config-files.") from error


def _listings(config: Config, record: Record) -> list[Listing]:
    folder = Path(record.case_folder or record.case).parts
    return in_force(config.lists.naming(folder, record.variant, record.suite), record.stack)


class _Plan:
    def __init__(self) -> None:
        self._removals: set[Listing] = set()
        self._additions: dict[tuple[Path, ListName], dict[str, ListEntry]] = defaultdict(dict)
        self._left_alone: list[str] = []

    def consider(self, config: Config, records: list[Record]) -> None:
        tested = [record for record in records if record.outcome is not Outcome.SKIPPED]
        names = {record.name for record in tested}
        for record in tested:
            for listing in self._judge(config, record).disproved:
                if is_glob(listing.entry.case):
                    glob = f"'{listing.entry.case}' in {listing.list_name}"
                    self._leave(record, f"the glob {glob} is wrong for it; narrow it by hand")
                else:
                    self._removals.add(listing)
                    self._keep_for_other_weights(listing, record, names)
        for record in tested:
            if record.failure and not self._judge(config, record).outcome.green:
                self._list_failure(config, record)

    def update(self) -> Update:
        files = {listing.file for listing in self._removals} | {file for file, _ in self._additions}
        return Update([self._edit(file) for file in sorted(files)], self._left_alone)

    def _judge(self, config: Config, record: Record) -> Decision:
        standing = [item for item in _listings(config, record) if item not in self._removals]
        return decide(Observation(record.extent, record.failure, record.variant), standing)

    def _keep_for_other_weights(self, listing: Listing, record: Record, tested: set[str]) -> None:
        """An entry for a whole case goes on holding for those of its tests that did not run."""
        folder, entry = Path(record.case_folder), listing.entry
        for_one_test = parts_of(entry.case)[-1] == record.variant
        if listing.list_name is ListName.COMPILE_FAILURES or for_one_test or not folder.is_dir():
            return
        for case in cases_at(folder):
            if case.variant not in ("", "splats") and f"{record.case}/{case.variant}" not in tested:
                narrower = entry.model_copy(update={"case": f"{entry.case}/{case.variant}"})
                self._additions[listing.file, listing.list_name][narrower.case] = narrower

    def _list_failure(self, config: Config, record: Record) -> None:
        failure = record.failure
        assert failure is not None
        if (list_name := list_for(failure)) is None:
            self._leave(record, f"an error is never listed: {failure.cause}")
            return
        if self._judge(config, record).disproved:
            return  # By a glob, which has been reported.
        named = [item for item in _listings(config, record) if not is_glob(item.entry.case)]
        if list_name is ListName.COMPILE_FAILURES:
            self._removals.update(x for x in named if x.list_name is ListName.RUN_FAILURES)
        # All kinds of weights share one compile, but each has its own run.
        name = record.name if record.binary_sha256 else record.case
        errors = [out.relative_l2 for out in record.outputs if out.relative_l2 and not out.matches]
        reason = failure.cause + (f" (relative L2 error {max(errors):.2g})" if errors else "")
        entry = ListEntry(case=name, reason=reason)
        if moved := next((item.entry for item in named if item in self._removals), None):
            before = f"; listed before as: {moved.reason}" if moved.reason else ""
            entry = moved.model_copy(
                update={"case": name, "reason": reason + before, "match": None}
            )
        self._additions[config.lists_file(record.suite), list_name][name] = entry

    def _leave(self, record: Record, why: str) -> None:
        self._left_alone.append(f"{record.label}: {why}")

    def _edit(self, file: Path) -> FileEdit:
        before = text = read_bytes(file).decode()  # Keeps a byte-order mark and the line ends.
        # A file of plain names may still be read by another harness, which knows nothing else.
        data = parse_json5(text.removeprefix("\ufeff"), file)
        has_objects = any(isinstance(x, dict) for name in ListName for x in data.get(name, ()))
        with_reasons = has_objects or "file_format" in data
        for name in ListName:
            gone = {x.index for x in self._removals if (x.file, x.list_name) == (file, name)}
            if gone:
                text = remove_entries(text, name, gone)
            new = [
                entry.model_dump(exclude_defaults=True) if with_reasons else entry.case
                for entry in self._additions.get((file, name), {}).values()
            ]
            if new:
                text = add_entries(text, name, new)
        parse_json5(text.removeprefix("\ufeff"), file)
        return FileEdit(file, before, text)
