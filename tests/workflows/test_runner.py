"""Records name the GitHub job that made them, however mlassay was started."""

import pytest

from mlassay import api
from mlassay.bench.results import read_run
from mlassay.cli.main import main
from mlassay.machine import facts
from support import write_case, write_config

JOB = {
    "RUNNER_NAME": "rack-3",
    "GITHUB_SHA": "c0ffee",
    "GITHUB_SERVER_URL": "https://github.example",
    "GITHUB_REPOSITORY": "team/models",
    "GITHUB_RUN_ID": "7",
}


@pytest.mark.parametrize("way_in", ["plugin", "command", "python"])
def test_a_record_names_the_runner_the_commit_and_the_job(way_in, mlassay, tmp_path, monkeypatch):
    monkeypatch.setattr(facts, "_ci_job", {})
    monkeypatch.chdir(tmp_path)
    for name, value in JOB.items():
        monkeypatch.setenv(name, value)
    case, config = write_case(tmp_path / "case"), write_config(tmp_path / "c.json")
    if way_in == "plugin":
        (record,) = mlassay("run", "case", "--config-files=c.json").results.records
    elif way_in == "command":
        main(["bench", "case", "--config-files=c.json", "--budget=0.01", "--results-file=b.json"])
        record = read_run(tmp_path / "b.json").benchmarks[0].record
    else:
        (record,) = api.run(case, configs=config).records
    assert (record.runner.name, record.runner.tested_commit) == ("rack-3", "c0ffee")
    assert record.runner.job_url == "https://github.example/team/models/actions/runs/7"
