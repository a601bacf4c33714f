"""Refusing a bad config or an unfit machine once, before any test runs."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from mlassay.backends.interface import COMPILE_FLAG
from mlassay.cases.case import Case
from mlassay.cases.suite import SuiteFinder
from mlassay.cases.walk import cases_under
from mlassay.config.checks import stale_entries
from mlassay.config.configs import Config, own_config_of
from mlassay.config.lists import ListName
from mlassay.config.python_tests import PythonTests
from mlassay.errors import UnfitError
from mlassay.machine.facts import bundle_root
from mlassay.pipeline.target import Target
from mlassay.pipeline.workspace import Workspace
from mlassay.records import Stack, Stored, read_stored, write_stored
from mlassay.storage.cache import Cache

_PROBE_FILE = "probe.json"


class _Probed(Stored):
    stack: Stack | None
    unfit: str | None


def targets_for(
    configs: Sequence[Config], cases: Sequence[Case], workspace: Workspace
) -> list[Target]:
    """Return a target for each config that some case needs, and for each case's own config."""
    own = list(filter(None, map(own_config_of, cases)))
    if cases and len(own) == len(cases):
        configs = []
    return [Target(config, workspace) for config in (*configs, *own)]


def refuse_unused_flags(targets: Sequence[Target]) -> None:
    given = [target for target in targets if target.backend.toolchains.value_of(COMPILE_FLAG)]
    if given and not any(COMPILE_FLAG in target.backend.options for target in given):
        raise UnfitError(f"the compiler of {given[0].config.name} takes no {COMPILE_FLAG.flag}")


def probe_all(targets: Sequence[Target], cases: Sequence[Case]) -> None:
    """Try every config, and note in each target that fails why it is unfit."""
    refuse_unused_flags(targets)
    for target in targets:
        served = [case for case in cases if target.config.is_for(case)]
        if target.config.own is None:
            _probe(target, served)
        elif tested := [case for case in served if not _is_skipped(case, target.config)]:
            _probe_once(target, tested)


def _probe(target: Target, cases: Sequence[Case]) -> None:
    try:
        target.probe(cases)
    except UnfitError as error:
        target.unfit = str(error)
    except OSError as error:
        target.unfit = f"{target.config.path} cannot be tried on this machine: {error}"


def _probe_once(target: Target, cases: Sequence[Case]) -> None:
    """Tests with the same flags and device share one probe, across the processes of a run."""

    def probe(folder: Path) -> None:
        _probe(target, cases)
        write_stored(folder / _PROBE_FILE, _Probed(stack=target.stack, unfit=target.unfit))

    workspace, section = target.workspace, target.config.settings.section
    key = [section.model_dump(), target.needs_device(cases), repr(workspace.options.toolchains)]
    entry = Cache(workspace.folder).entry("probes", key, probe)
    probed = read_stored(entry.folder / _PROBE_FILE, _Probed)
    target.stack, target.unfit, target.probed_cases = probed.stack, probed.unfit, cases


def _is_skipped(case: Case, config: Config) -> bool:
    lists = {listing.list_name for listing in config.listings_for(case)}
    return bool(case.skip) or ListName.SKIP_COMPILE in lists


def refuse_unfit(targets: Sequence[Target]) -> None:
    if problems := [target.unfit for target in targets if target.unfit]:
        raise UnfitError("\n\n".join(dict.fromkeys(problems)))


def check_lists(
    targets: Sequence[Target],
    cases: Sequence[Case],
    given: Sequence[Path],
    python_tests: PythonTests | None = None,
) -> list[str]:
    """Return a warning for each file with stale entries. With strict checks, refuse the run."""
    workspace, finder = targets[0].workspace, SuiteFinder(given, Path.cwd())
    suites = {case.suite.root: case.suite for case in cases}
    names = {suite.name for suite in suites.values() if suite.name}
    strict = any(map(workspace.options.is_strict, suites.values()))

    def whole_suites(with_bundled: bool) -> Iterator[Case]:
        yield from cases
        roots = list(suites)
        if with_bundled:  # First: a lone case's suite is its parent folder, which may be huge.
            roots.insert(0, bundle_root() / "suites")
        for root in roots:
            yield from cases_under(root, finder, workspace.cache, unrequested=True)

    warnings = []
    for target in targets:
        if target.config.own is None:
            is_bundled = target.config.path.parent == bundle_root() / "configs"
            searched = whole_suites(is_bundled or strict)
            warnings += stale_entries(target.config, searched, names, python_tests)
    if strict and warnings:
        raise UnfitError(
            "\n".join([*warnings, "Remove them, or allow them with --no-strict-checks."])
        )
    return warnings
