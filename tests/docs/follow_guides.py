"""Follow the README and each guide from top to bottom, as written. `make test-guides` runs this.

Every command in a `console` block is run. It must exit with 0, or as its comment says, and print
the lines that the guide shows, in that order. Figures may differ, except in a count of tests,
and `…` stands for any text.
Commands that need a GPU, GitHub or a build of a compiler are in other kinds of block.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
GUIDES = [ROOT / "README.md", *sorted((ROOT / "docs/guides").glob("*.md"))]
FIGURE = re.compile(r"[-+]?\d[\d,]*(?:\.\d+)?(?:e[-+]\d+)?")
FIGURES_THAT_MATTER = {"quantize-a-model": r"leave ([1-9]|10) of 48 nodes in float"}


def steps(guide):
    """Yield each command, and the lines that are shown as its output."""
    for block in re.findall(r"^```console\n(.*?)^```", guide.read_text(), flags=re.S | re.M):
        for step in re.split(r"^\$ ", block, flags=re.M)[1:]:
            command, *shown = re.split(r"(?<!\\)\n", step)
            yield command, [line for line in shown if line.strip(" …")]


def plain(line):
    if not re.match(r"\d+ (passed|failed|unexpected)", line):
        line = FIGURE.sub("N", line)
    return " ".join(line.split())


def first_missing(shown, printed):
    remaining = map(plain, printed.splitlines())
    for line in shown:
        pattern = ".*".join(re.escape(part.strip()) for part in plain(line).split("…"))
        if not any(re.search(pattern, candidate) for candidate in remaining):
            return line
    return None


def follow(guide, root):
    """Run the guide's commands in a stand-in for the checkout, and return all that they print."""
    for name in ("configs", "examples"):
        shutil.copytree(ROOT / name, root / name)
    (root / "suites").symlink_to(ROOT / "suites")
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "COLUMNS": "200",
        # What a guide installs must not stay in the environment of the other tests.
        "PIP_PREFIX": str(root / "site"),
        "PIP_IGNORE_INSTALLED": "1",
        "PYTHONPATH": sysconfig.get_path("purelib", vars={"base": str(root / "site")}),
    }
    folder, transcript = root, ""
    for command, shown in steps(guide):
        done = subprocess.run(
            ["bash", "-c", command],
            cwd=folder,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        print(f"$ {command}\n{done.stdout}")
        stated = re.search(r"# exits with (\d+)", command)
        assert done.returncode == (int(stated[1]) if stated else 0), command
        assert first_missing(shown, done.stdout) is None, command
        if moved := re.search(r"\bcd (\S+)$", command):
            folder /= moved[1]
        transcript += done.stdout
    return transcript


@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
def test_the_guide_works_as_written(guide, tmp_path):
    transcript = follow(guide, tmp_path)
    assert transcript
    assert re.search(FIGURES_THAT_MATTER.get(guide.stem, ""), transcript)
