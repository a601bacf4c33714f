"""What is checked before any test runs."""

from mlassay.cases.walk import cases_at
from mlassay.config.configs import load_configs
from mlassay.pipeline import preflight
from mlassay.pipeline.options import RunOptions
from mlassay.pipeline.target import Target
from mlassay.pipeline.workspace import Workspace
from support import CHECKOUT, write_case


def test_a_bundled_configs_lists_are_checked_without_reading_a_cases_neighbours(
    tmp_path, monkeypatch
):
    cases, walked, real_walk = cases_at(write_case(tmp_path / "case")), [], preflight.cases_under

    def walk(root, *arguments, **keywords):
        walked.append(root)
        return real_walk(root, *arguments, **keywords)

    monkeypatch.setattr(preflight, "cases_under", walk)
    target = Target(*load_configs(["iree_cpu_default"]), Workspace(RunOptions()))
    assert preflight.check_lists([target], cases, [tmp_path / "case"]) == []
    assert walked == [CHECKOUT / "suites"]
