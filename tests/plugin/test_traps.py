"""Inputs on which a harness can give the wrong verdict. Each expect.json has the right one."""

import json
import re
import shutil

import pytest

from support import CHECKOUT, processes_marked, run_mlassay

TRAPS = sorted(path.parent for path in (CHECKOUT / "tests/traps").glob("*/expect.json"))


@pytest.mark.slow
@pytest.mark.parametrize("trap", TRAPS, ids=lambda trap: trap.name)
def test_the_verdict_is_right(trap, tmp_path_factory):
    expect = json.loads((trap / "expect.json").read_text())
    # A neutral name, so that no pattern matches a printed path.
    folder = tmp_path_factory.mktemp("t") / "suite"
    shutil.copytree(trap, folder, ignore=shutil.ignore_patterns("expect.json"))
    arguments = ["run", ".", *expect["args"], "--config-files", "config.json"]
    done = run_mlassay(folder, *arguments, env={"TEST_MARK": str(folder)})
    output = re.sub(r"(?m)^(plugins:|timeout).*", "", done.output)
    assert done.code == expect["exit"], output
    assert [p for p in expect["says"] if not re.search(p, output, re.IGNORECASE)] == []
    assert processes_marked(folder) == []
    assert done.results.green == (done.code == 0)
