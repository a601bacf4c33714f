"""A stack's published releases, installed side by side in the cache from pip's own index."""

import platform
import re
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from packaging.version import Version

from mlassay.backends.faults import excerpt
from mlassay.errors import UnfitError
from mlassay.process.running import Command, run_tool
from mlassay.storage.cache import Cache


def published_releases(packages: Sequence[str], *, nightly: bool = False) -> list[Version]:
    """List them from the oldest on."""
    listing = _pip("index", "versions", packages[0], *(["--pre"] if nightly else []))
    found = re.search(r"^Available versions: (.+)$", listing, re.MULTILINE)
    return sorted(map(Version, found[1].split(", "))) if found else []


def releases_between(packages: Sequence[str], first: Version, last: Version) -> list[Version]:
    """List them from `first` to `last`, with pre-releases only if either of those is one."""
    known = published_releases(packages, nightly=first.is_prerelease or last.is_prerelease)
    for end in (end for end in (first, last) if end not in known):
        newest = ", ".join(map(str, known[-12:]))
        raise UnfitError(f"pip finds no release {end} of {packages[0]}; the newest are {newest}")
    low, high = sorted((first, last))
    return sorted((version for version in known if low <= version <= high), reverse=first > last)


def install_release(packages: Sequence[str], version: Version, cache: Cache) -> Path:
    """Return a folder that serves as a local build."""

    def build(folder: Path) -> None:
        wanted = [f"{package}=={version}" for package in packages]
        options = ["--no-deps", "--no-compile", "--only-binary=:all:", f"--target={folder}"]
        _pip("install", *options, *wanted)

    python = [sysconfig.get_config_var("SOABI"), platform.machine()]
    return cache.entry("releases", [packages, str(version), python], build).folder


def _pip(*arguments: str) -> str:
    argv = [sys.executable, "-m", "pip", "--disable-pip-version-check", *arguments]
    done = run_tool(Command(argv))
    if done.exit_code:
        raise UnfitError(f"pip {arguments[0]} failed:\n{excerpt(done.stderr)}")
    return done.stdout
