"""The --against-* options, which name an old config or compiler to compare the new one with."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import replace

from mlassay.backends.interface import (
    COMPILE_FLAG,
    Toolchains,
    installed_backends,
    old_build_option,
)
from mlassay.config.configs import find_config, load_config
from mlassay.errors import UnfitError
from mlassay.options import Option
from mlassay.pipeline.target import Target
from mlassay.pipeline.workspace import Workspace


def add_arguments(add: Callable[..., object]) -> None:
    add(
        "--against-config",
        metavar="CONFIG",
        help="compare with this config, which gets no --compile-flag",
    )
    for old_build in _old_builds().values():
        old_build.add_to(add)


def targets(args: argparse.Namespace, new: Sequence[Target]) -> list[Target]:
    """Return the old twin of each new target, or none if no old side was asked for."""
    builds = {option: old.value_in(args) for option, old in _old_builds().items()}
    if not (args.against_config or any(builds.values())):
        return []
    if args.against_config and len(new) > 1:
        raise UnfitError(
            "--against-config compares with one config, but --config-files has several"
        )
    given = [option for option, folder in builds.items() if folder]
    if not (args.against_config or any(target.backend.build_option in given for target in new)):
        # Each program would be held against itself, and pass.
        flags = " or ".join(old_build_option(option).flag for option in given)
        raise UnfitError(f"no config in --config-files uses the stack of {flags}")
    options = new[0].workspace.options
    toolchains = Toolchains(options.toolchains.options)
    if args.against_config:
        toolchains = toolchains.with_value(COMPILE_FLAG, None)
    for option, folder in builds.items():
        if folder:
            toolchains = toolchains.with_value(option, folder)
    workspace = Workspace(replace(options, toolchains=toolchains), new[0].workspace.progress)
    if args.against_config:
        return [Target(load_config(find_config(args.against_config)), workspace)]
    return [Target(target.config, workspace) for target in new]


def _old_builds() -> dict[Option, Option]:
    """For each option that names a build, return its twin for the old side."""
    options = filter(None, (backend.build_option for backend in installed_backends().values()))
    return {option: old_build_option(option) for option in options}
