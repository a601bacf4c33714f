"""Refusing a bad config or an unfit machine once, before any test runs."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from mlassay.cases.walk import cases_under
from mlassay.pipeline.target import Target
from mlassay.spec.cases import Case
from mlassay.spec.staleness import stale_entries
from mlassay.spec.suite import SuiteFinder
from mlassay.system.errors import UnfitError
from mlassay.system.machine import bundle_root


def probe_all(targets: Sequence[Target], cases: Sequence[Case]) -> None:
    """Try every config, and note in each target that fails why it is unfit."""
    for target in targets:
        try:
            target.probe(cases)
        except UnfitError as error:
            target.unfit = str(error)
        except OSError as error:
            target.unfit = f"{target.config.path} cannot be tried on this machine: {error}"


def refuse_unfit(targets: Sequence[Target]) -> None:
    if problems := [target.unfit for target in targets if target.unfit]:
        raise UnfitError("\n\n".join(problems))


def check_lists(
    targets: Sequence[Target], cases: Sequence[Case], given: Sequence[Path]
) -> list[str]:
    """Return a warning for each file with stale entries. With strict checks, refuse the run."""
    workspace, finder = targets[0].workspace, SuiteFinder(given, Path.cwd())
    suites = {case.suite.root: case.suite for case in cases}
    names = {suite.name for suite in suites.values() if suite.name}
    strict = any(map(workspace.options.is_strict, suites.values()))

    def whole_suites(with_bundled: bool) -> Iterator[Case]:
        yield from cases
        for root in [*suites, *([bundle_root() / "suites"] if with_bundled else [])]:
            yield from cases_under(root, finder, workspace.cache, unrequested=True)

    warnings = []
    for target in targets:
        ours = target.config.path.parent == bundle_root() / "configs" or strict
        warnings += stale_entries(target.config, whole_suites(ours), names)
    if strict and warnings:
        raise UnfitError(
            "\n".join([*warnings, "Remove them, or allow them with --no-strict-checks."])
        )
    return warnings
