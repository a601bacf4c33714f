"""`mlassay bisect layers`."""

import argparse
from pathlib import Path

from packaging.version import Version

from mlassay.backends.interface import backend_of
from mlassay.cli import triage_common
from mlassay.cli.triage_common import case_named, one_config, say, search
from mlassay.config.configs import Config, load_configs
from mlassay.errors import UnfitError
from mlassay.options import full_path
from mlassay.pipeline.next_step import command_for
from mlassay.text.wording import counted, failure_text
from mlassay.triage.layers.reference import ReferenceChoice
from mlassay.triage.layers.search import bisect_layers
from mlassay.triage.pip_releases import install_release
from mlassay.triage.trials import Trials


def add_arguments(parser: argparse.ArgumentParser) -> None:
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


def run(args: argparse.Namespace) -> int:
    case = case_named(args.case, args)
    config = one_config(args, case)
    original = case_named(args.reference, args) if args.reference else None
    trusted = load_configs([args.reference_config])[0] if args.reference_config else None
    folder = triage_common.destination(args, f"piece-of-{case.folder.name}")

    def body(trials: Trials) -> int:
        choice = ReferenceChoice(original, trusted, _build(args, trusted or config, trials))
        found = bisect_layers(trials, config, choice, folder.absolute())
        assert found.record.failure is not None
        found.record.failure.command = found.record.triage_command = ""  # Those files are gone.
        say(f"\n{failure_text(found.record)}\n")
        say(f"Found in {counted(found.compiles, 'compile')}:", *found.lines(), sep="\n  ")
        report = command_for("repro", str(folder), found.config, trials.options)
        say(*found.notes, f"{folder} is that piece as a case. For a bug report:", sep="\n")
        say(f"  {report}")
        return 0

    return search(args, case, "layers", body)


def _build(args: argparse.Namespace, config: Config, trials: Trials) -> Path | None:
    if not (version := args.reference_release):
        build: Path | None = args.reference_build
        return build
    if not (packages := backend_of(config).release_packages):
        name = config.settings.backend
        raise UnfitError(f"pip cannot install releases of {name}: give --reference-build")
    with trials.workspace.progress.doing(str(version), "installing"):
        return install_release(packages, version, trials.workspace.cache)
