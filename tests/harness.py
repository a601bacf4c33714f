"""The pipeline without pytest around it, for tests that need no command line."""

from pathlib import Path

from mlassay.cases.suite import SuiteFinder
from mlassay.cases.walk import cases_under
from mlassay.config.configs import find_config, load_config
from mlassay.pipeline.options import RunOptions
from mlassay.pipeline.target import Target
from mlassay.pipeline.workspace import Workspace


def run_cases(folder, config, **options):
    """Probe the config, then return the record of each case under the folder."""
    workspace = Workspace(RunOptions(**options))
    target = Target(load_config(find_config(str(config))), workspace)
    cases = list(cases_under(folder, SuiteFinder([folder], Path.cwd()), workspace.cache))
    target.probe(cases)
    return [target.test(case) for case in cases]


def was_cached(record):
    return all(step.cached for step in record.steps if step.stage == "compile")
