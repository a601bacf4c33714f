"""Find the release, the flags or the layer that makes a case fail.

The config's lists are ignored. An interrupted search goes on when the same command is given again.
The exit code is 0 with an answer, and 1 if there is no failure or difference to explain.
"""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from packaging.version import Version

from mlassay.backends.interface import backend_of, installed_backends
from mlassay.bench.sampling import SamplingBudget
from mlassay.cli import timing_common, triage_common
from mlassay.cli.triage_common import case_named, one_config, say, search
from mlassay.config.configs import Config, load_configs, own_config_of
from mlassay.config.row_settings import for_row
from mlassay.errors import NoDeviceError, UnfitError
from mlassay.metrics import METRICS
from mlassay.options import full_path
from mlassay.pipeline.next_step import command_for
from mlassay.records import Extent
from mlassay.report.programs import regressions_text
from mlassay.report.triage import piece_lines
from mlassay.text.wording import counted, failure_text, unchecked_text
from mlassay.triage.flags import bisect_flags, bisect_flags_by
from mlassay.triage.layers.pieces import ReferenceChoice
from mlassay.triage.layers.search import bisect_layers
from mlassay.triage.measures import InconclusiveError, Measure
from mlassay.triage.releases import (
    BuildTester,
    Candidate,
    bisect_releases,
    install_release,
    releases_between,
)
from mlassay.triage.trials import Trials, describe

_GOOD, _BAD, _SKIP = 0, 1, 125
_OUTCOME = "outcome"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_subparsers(title="searches", metavar="SEARCH", required=True)

    def add_search(name: str, search: object, summary: str) -> argparse.ArgumentParser:
        command = kinds.add_parser(name, help=summary, description=summary)
        command.set_defaults(search=search)
        triage_common.add_arguments(command)
        return command

    releases = add_search("releases", _releases, "Find the first release or build that differs.")
    add = releases.add_argument
    add("--from", dest="first", type=Version, metavar="VERSION", help="a published release")
    add("--to", dest="last", type=Version, metavar="VERSION", help="the last release")
    add("--builds", nargs="+", type=Path, metavar="DIR", help="local builds instead, in order")
    _add_measure(releases)

    codes = "0 good, 1 bad, 125 skip, 255 stop"
    step = add_search("step", _step, f"Judge one build for 'git bisect run': {codes}.")
    step.add_argument(
        "--against",
        type=full_path,
        metavar="DIR",
        help="the old build: bad then means unlike it, instead of failing",
    )
    step.add_argument(
        "--allow-unchecked",
        action="store_true",
        help="call a build good though the test ran unchecked",
    )
    _add_measure(step)

    summary = "Of two configs, find the differences that make one fail, or make a metric worse."
    _add_measure(add_search("flags", _flags, summary))

    summary = "Cut the failing operations out of a model, in MLIR or ONNX."
    _add_layer_options(add_search("layers", _layers, summary))


def run(args: argparse.Namespace) -> int:
    return int(args.search(args))


def _add_measure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    choices = [_OUTCOME, *(metric.label for metric in METRICS)]
    add("--by", choices=choices, default=_OUTCOME, help="default: %(default)s")
    slacks = ", ".join(f"{100 * metric.slack:g} for {metric.label}" for metric in METRICS)
    add(
        "--threshold",
        type=timing_common.percentage,
        metavar="PERCENT",
        help=f"the least change that counts (default: {slacks})",
    )
    timing_common.add_budget(add, "for timing each side")


def _measure(args: argparse.Namespace, trials: Trials) -> Measure:
    metric = next((metric for metric in METRICS if metric.label == args.by), None)
    measure = Measure(metric, args.threshold, SamplingBudget(args.budget))
    measure.prepare(trials)
    return measure


def _build_tester(args: argparse.Namespace, trials: Trials, config: Config) -> BuildTester:
    return BuildTester(trials, config, _measure(args, trials))


def _releases(args: argparse.Namespace) -> int:
    case = case_named(args.case, args)
    config = one_config(args, case)

    def body(trials: Trials) -> int:
        found = bisect_releases(
            _build_tester(args, trials, config), _candidates(args, config, trials)
        )
        noun = "build" if args.builds else "release"
        for cause in regressions_text(found.regressions):
            say(f"\n{cause}\n")
        say(f"Last {noun} like the first: {found.last_same}")
        if found.skipped:
            say(f"The change may also be in what was skipped: {', '.join(found.skipped)}")
        say(f"First {noun} that differs: {found.first_different}")
        return 0

    return search(args, case, "releases", body)


def _candidates(args: argparse.Namespace, config: Config, trials: Trials) -> list[Candidate]:
    ends = [end for end in (args.first, args.last) if end]
    if len(set(args.builds or ends)) < 2 or (args.builds and ends):
        raise UnfitError("give two releases with --from and --to, or two or more --builds")
    backend, name = backend_of(config), config.settings.backend
    if backend.build_option is None:
        raise UnfitError(f"the back end {name} takes no local build, so there is nothing to vary")
    if ends and not backend.release_packages:
        raise UnfitError(
            f"pip cannot install releases of {name}: give --builds, not --from and --to"
        )
    if args.builds:
        for folder in args.builds:
            if not folder.is_dir():
                raise UnfitError(f"{folder}: no such folder")
        return [Candidate(str(folder), folder.absolute) for folder in args.builds]
    install = partial(_install, trials, backend.release_packages)
    versions = releases_between(backend.release_packages, *ends)
    return [Candidate(str(version), partial(install, version)) for version in versions]


def _install(trials: Trials, packages: Sequence[str], version: Version) -> Path:
    with trials.workspace.progress.doing(str(version), "installing"):
        return install_release(packages, version, trials.workspace.cache)


def _step(args: argparse.Namespace) -> int:
    if args.by != _OUTCOME and not args.against:
        raise UnfitError(f"--by {args.by} needs the old build to compare with: give --against")
    case = case_named(args.case, args)
    config = one_config(args, case)
    _refuse_fixed_build(args, config)

    def body(trials: Trials) -> int:
        tester = _build_tester(args, trials, config)
        try:
            old = tester.test(args.against) if args.against else None
        except InconclusiveError as why:
            raise UnfitError(f"--against {args.against} cannot be judged: {why}") from why
        try:
            new = tester.test(None)
            bad, text = new.record.failure is not None, describe(new.record)
            if old:
                difference = tester.measure.compare(trials, old, new)
                bad, text = difference.differs, difference.text
        except InconclusiveError as why:
            if isinstance(why.__cause__, NoDeviceError):
                raise why.__cause__ from None
            say(f"skip: {why}")
            return _SKIP
        unchecked = new.record.extent is Extent.RAN_UNCHECKED and args.by == _OUTCOME
        if unchecked and not bad and not args.allow_unchecked:
            raise UnfitError(
                f"{new.record.name} ran unchecked: {unchecked_text(new.record)}. "
                "If that is enough, add --allow-unchecked"
            )
        say(f"{'bad' if bad else 'good'}: {text}")
        return _BAD if bad else _GOOD

    return search(args, case, "step", body)


def _refuse_fixed_build(args: argparse.Namespace, config: Config) -> None:
    """Every commit would be judged by the same build, and git would blame an innocent one."""
    name, own = config.settings.backend, backend_of(config).build_option
    if own is None:
        raise UnfitError(f"the back end {name} takes no local build, so there is nothing to vary")
    if args.bundle:
        raise UnfitError("a bundle is compiled already, so there is nothing to vary")
    for backend in installed_backends().values():
        if (other := backend.build_option) and other.value_in(args) and not own.value_in(args):
            raise UnfitError(
                f"{other.flag} has no effect on {name}: name its build with {own.flag}"
            )


def _flags(args: argparse.Namespace) -> int:
    case, configs = case_named(args.case, args), load_configs(args.config_files)
    if len(args.config_files or ()) == 1 and (own := own_config_of(case)):
        configs.append(own)
    configs = [for_row(config, case) for config in configs]

    def by_outcome(trials: Trials) -> int:
        found = bisect_flags(trials, configs)
        say(f"\n{found.failure.stage} failed: {found.failure.cause}")
        _say_changes(found.changes, found.differences, f"{found.passing.name} fail")
        return 0

    def by_metric(trials: Trials) -> int:
        found = bisect_flags_by(trials, configs, _measure(args, trials))
        say("", *regressions_text(found.regressions), sep="\n")
        _say_changes(found.changes, found.differences, f"{found.better.name} worse in {args.by}")
        return 0

    return search(args, case, "flags", by_outcome if args.by == _OUTCOME else by_metric)


def _say_changes(changes: list[str], differences: int, effect: str) -> None:
    verb = "decides" if len(changes) == 1 else "together decide"
    say(f"{len(changes)} of {differences} differences {verb} it.", end=" ")
    say(f"To make {effect}:", *changes, sep="\n  ")


def _add_layer_options(parser: argparse.ArgumentParser) -> None:
    triage_common.add_destination(parser, "piece-of-CASE")
    group = parser.add_argument_group(
        "what wrong numbers are held against",
        "By default, the CPU. With any of these, all else is as in the failing test.",
    )
    group.add_argument("--reference", metavar="CASE", help="the original of an edited case")
    group.add_argument("--reference-config", metavar="CONFIG", help="a config that passes")
    add = group.add_mutually_exclusive_group().add_argument
    add("--reference-build", type=full_path, metavar="DIR", help="a local build that passes")
    add("--reference-release", type=Version, metavar="VERSION", help="a release that passes")


def _layers(args: argparse.Namespace) -> int:
    case = case_named(args.case, args)
    config = one_config(args, case)
    original = case_named(args.reference, args) if args.reference else None
    trusted = load_configs([args.reference_config])[0] if args.reference_config else None
    folder = triage_common.destination(args, f"piece-of-{case.folder.name}")

    def body(trials: Trials) -> int:
        choice = ReferenceChoice(
            original, trusted, _reference_build(args, trusted or config, trials)
        )
        found = bisect_layers(trials, config, choice, folder.absolute())
        assert found.record.failure is not None
        found.record.failure.command = found.record.triage_command = ""  # Those files are gone.
        say(f"\n{failure_text(found.record)}\n")
        say(f"Found in {counted(found.compiles, 'compile')}:", *piece_lines(found), sep="\n  ")
        report = command_for("repro", str(folder), found.config, trials.options)
        say(*found.notes, f"{folder} is that piece as a case. For a bug report:", sep="\n")
        say(f"  {report}")
        return 0

    return search(args, case, "layers", body)


def _reference_build(args: argparse.Namespace, config: Config, trials: Trials) -> Path | None:
    if not (version := args.reference_release):
        build: Path | None = args.reference_build
        return build
    if not (packages := backend_of(config).release_packages):
        name = config.settings.backend
        raise UnfitError(f"pip cannot install releases of {name}: give --reference-build")
    return _install(trials, packages, version)
