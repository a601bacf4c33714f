"""Keeping the history on a git branch of its own, which several writers may push to at once."""

import base64
import os
import random
import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from mlassay.errors import UnfitError
from mlassay.history.store import HistoryEntry, add_entry
from mlassay.process.running import Command, run_tool

_TRIES = 5
_TIMEOUT_SECONDS = 600
_AUTHOR = ("-c", "user.name=mlassay", "-c", "user.email=mlassay@invalid")


def append_to_branch(
    entries: Sequence[HistoryEntry], remote: str, branch: str, copy_to: Path
) -> int:
    """Push the entries, copy the whole history to the folder, and return how many were new.

    After losing a race it starts over from the new tip. Nothing is ever forced.
    """
    url = _git(Path.cwd(), "ls-remote", "--get-url", "--", remote)
    url = str(Path(url).absolute()) if Path(url).exists() else url
    ref = f"refs/heads/{branch}"
    tries_left = _TRIES
    while True:
        with tempfile.TemporaryDirectory(prefix="mlassay-history-") as name:
            clone = Path(name)
            _check_out(clone, url, ref)
            added = sum(add_entry(clone, entry) for entry in entries)
            try:
                if added:
                    _push(clone, url, ref, max(entry.header.time for entry in entries).isoformat())
            except UnfitError:
                if not (tries_left := tries_left - 1):
                    raise
                time.sleep(random.uniform(0, 0.2 * (_TRIES - tries_left) ** 2))
                continue
            ignore = shutil.ignore_patterns(".git")
            shutil.copytree(clone, copy_to, ignore=ignore, dirs_exist_ok=True)
            return added


def _check_out(clone: Path, url: str, ref: str) -> None:
    _git(clone, "init", "--quiet")
    if _git(clone, "ls-remote", "--", url, ref):  # Otherwise the first push makes the branch.
        _git(clone, "fetch", "--quiet", "--depth=1", "--", url, ref)
        _git(clone, "reset", "--quiet", "--hard", "FETCH_HEAD")


def _push(clone: Path, url: str, ref: str, when: str) -> None:
    _git(clone, "add", "--all", "--force")
    _git(clone, "commit", "--quiet", "--message", f"Add the results of {when}")
    _git(clone, "push", "--quiet", "--", url, f"HEAD:{ref}")


def _git(folder: Path, *arguments: str) -> str:
    command = Command(["git", *_AUTHOR, *arguments], folder, _credentials())
    done = run_tool(command, _TIMEOUT_SECONDS)
    if done.exit_code:
        why = "it took too long" if done.timed_out else done.stderr.strip()
        raise UnfitError(f"git {arguments[0]} failed: {why}")
    return done.stdout.strip()


def _credentials() -> dict[str, str]:
    """Give the job's token to its own server only, and keep it out of files and command lines."""
    server, token = os.environ.get("GITHUB_SERVER_URL"), os.environ.get("GITHUB_TOKEN")
    if not (server and token):
        return {}
    secret = base64.b64encode(f"x-access-token:{token}".encode()).decode()
    index = int(os.environ.get("GIT_CONFIG_COUNT") or 0)
    return {
        "GIT_CONFIG_COUNT": str(index + 1),
        f"GIT_CONFIG_KEY_{index}": f"http.{server}/.extraheader",
        f"GIT_CONFIG_VALUE_{index}": f"Authorization: Basic {secret}",
    }
