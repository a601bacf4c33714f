"""Every command that the docs give for an MI250 has something to test."""

import argparse
import re
import shlex

import pytest
from _pytest.mark.expression import Expression

from mlassay.cases.suite import SuiteFinder
from mlassay.cases.walk import cases_under
from mlassay.config.configs import load_configs
from mlassay.config.lists import ListName
from mlassay.pipeline.options import RunOptions
from mlassay.pipeline.target import Target
from mlassay.pipeline.workspace import Workspace
from support import CHECKOUT

COMMAND = re.compile(r"^(?:\$ )?(?:pytest|mlassay run) (suites.*gfx90a.*)", re.MULTILINE)
COMMANDS = sorted(
    {
        shlex.join(shlex.split(command, comments=True))
        for page in [CHECKOUT / "README.md", *CHECKOUT.glob("docs/**/*.md")]
        for command in COMMAND.findall(page.read_text().replace("\\\n", " "))
    }
)


def selected(case, marks, keywords):
    def is_marked(name):
        return name in case.marks

    def is_in_name(word):
        return word in f"{case.name}/{case.variant}"

    if "full" in case.marks and "full" not in marks:
        return False
    conditions = [(marks, is_marked), (keywords, is_in_name)]
    return all(not text or Expression.compile(text).evaluate(test) for text, test in conditions)


def test_the_commands_are_found():
    for config in ("iree_gfx90a_default", "migraphx_gfx90a_int8-fp16", "onnxruntime_gfx90a_int8"):
        assert any(config in command for command in COMMANDS)


@pytest.mark.parametrize("command", COMMANDS)
def test_each_config_of_the_command_has_a_test_that_is_not_skipped(command):
    parser = argparse.ArgumentParser()
    parser.add_argument("paths", nargs="+")
    parser.add_argument("-m", default="")
    parser.add_argument("-k", default="")
    parser.add_argument("--config-files", nargs="+")
    args, _ = parser.parse_known_args(shlex.split(command))
    workspace, paths = Workspace(RunOptions()), [CHECKOUT / path for path in args.paths]
    finder = SuiteFinder(paths, CHECKOUT)
    cases = [
        case
        for path in paths
        for case in cases_under(path, finder, workspace.cache)
        if selected(case, args.m, args.k) and not (case.skip or case.problem)
    ]
    if "real_weights" not in args.k:  # Only that command follows one that pins them.
        cases = [case for case in cases if case.weights_kind != "real_weights"]
    for config in load_configs(args.config_files):
        target = Target(config, workspace)
        assert any(
            target.takes(case)
            and all(item.list_name != ListName.SKIP_COMPILE for item in config.listings_for(case))
            for case in cases
        ), config.name
