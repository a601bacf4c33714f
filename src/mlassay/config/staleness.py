"""Finding the entries of a config that name no case."""

from collections.abc import Collection, Iterable

from mlassay.cases.case import Case
from mlassay.config.configs import Config
from mlassay.config.lists import ListIndex, Listing, is_glob, names_path, parts_of

_NAMED_IN_FULL = 10


def stale_entries(config: Config, cases: Iterable[Case], suites: Collection[str]) -> list[str]:
    """Return one message for each file with such entries.

    `cases` is read only as far as needed. A suite's own lists are judged only if it is in `suites`.
    """
    judged = [item for item in config.lists.listings if item.suite is None or item.suite in suites]
    index, unseen = ListIndex(judged), set(judged)
    patterns = config.settings.section.case_patterns(suites) | set(config.settings.golden_times_ms)
    parents = set()
    for case in cases if unseen or patterns else ():
        unseen.difference_update(index.naming(case.folder.parts, case.variant, case.suite.name))
        patterns -= {p for p in patterns for path in case.paths if names_path(p, path)}
        parents.add(case.folder.parent)
        if not unseen and not patterns:
            break

    # The user may have named a part of a tree whose root nothing marks.
    ancestors = {folder for parent in parents for folder in (parent, *parent.parents)}

    def lies_nearby(listing: Listing) -> bool:
        name = listing.entry.case
        folders = (ancestor.joinpath(*parts_of(name)) for ancestor in ancestors)
        return not is_glob(name) and any(any(f.glob("*.mlir*")) for f in folders if f.is_dir())

    by_file = {config.path: sorted(patterns)}
    for listing in judged:
        if listing in unseen and not lies_nearby(listing):
            by_file.setdefault(listing.file, []).append(listing.entry.case)
    return [f"{file}: {_describe(names)}" for file, names in by_file.items() if names]


def _describe(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    more = len(names) - _NAMED_IN_FULL
    shown = ", ".join(names[:_NAMED_IN_FULL]) + (f" and {more} more" if more > 0 else "")
    count = "1 stale entry names" if len(names) == 1 else f"{len(names)} stale entries name"
    return f"{count} no case: {shown}"
