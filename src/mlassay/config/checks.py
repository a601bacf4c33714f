"""The rules for a config that go beyond its schema."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from mlassay.cases.case import Case
from mlassay.config.configs import Config, bundled_configs, load_config
from mlassay.config.lists import ListName, parts_of
from mlassay.config.staleness import stale_entries
from mlassay.errors import BadFileError

_BUNDLED_NAME = re.compile(r"([a-z]+)_([a-z0-9]+)_([a-z0-9-]+)\.json")
# A case that does not compile cannot also fail to run.
_EXCLUSIVE = {ListName.COMPILE_FAILURES, ListName.RUN_FAILURES}


def check_config(path: Path, cases: Sequence[Case], *, suites_given: bool) -> list[str]:
    """Return the problems. A user's lists can be stale only against the user's suite."""
    try:
        config = load_config(path)
    except BadFileError as error:
        return [str(error)]
    problems = list(_list_problems(config))
    problems += [f"{path}: {text}" for text in config.settings.section.problems(path.parent)]
    bundled = path in bundled_configs()
    if bundled:
        problems += _bundled_problems(config)
    if bundled != suites_given:
        suites = {case.suite.name for case in cases if case.suite.name}
        problems += stale_entries(config, cases, suites)
        if bundled and (unknown := config.settings.suite_lists.keys() - suites):
            problems.append(f"{path}: suite_lists names no suite: {', '.join(sorted(unknown))}")
    return problems


def _list_problems(config: Config) -> Iterator[str]:
    places: dict[tuple[Path, str, str | None], Counter[ListName]] = {}
    for listing in config.lists.listings:
        key = listing.file, "/".join(parts_of(listing.entry.case)), listing.entry.versions
        places.setdefault(key, Counter())[listing.list_name] += 1
    for (file, name, _), lists in places.items():
        for list_name in (list_name for list_name, count in lists.items() if count > 1):
            yield f"{file}: '{name}' is in {list_name} more than once"
        if lists.keys() >= _EXCLUSIVE:
            yield f"{file}: '{name}' is in both {' and '.join(sorted(_EXCLUSIVE))}"


def _bundled_problems(config: Config) -> Iterator[str]:
    path, settings = config.path, config.settings
    if not (name := _BUNDLED_NAME.fullmatch(path.name)):
        yield f"{path}: a bundled config is named [framework]_[device]_[options].json"
    elif name[1] != settings.backend:
        yield f"{path}: its name says {name[1]}, but its settings are for {settings.backend}"
    if settings.config_name != path.stem:
        yield f"{path}: config_name must be '{path.stem}', not '{settings.config_name}'"
    for listing in config.lists.listings:
        if not listing.entry.reason:
            yield f"{listing.file}: '{listing.entry.case}' in {listing.list_name} has no reason"
