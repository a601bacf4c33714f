"""What releases 0.1 and 0.2 stored. The files under released/ are never edited."""

import json
import re
import shutil
from pathlib import Path

import pytest
from pydantic_core import to_jsonable_python

import mlassay
from mlassay.backends.bundle import BundleIndex
from mlassay.bench.baselines import BaselineFile
from mlassay.bench.results import BenchmarkRun
from mlassay.cases.case_file import CaseFile, ParameterManifest
from mlassay.cases.suite import SuiteFile
from mlassay.ci.jobs import Receipt, WorkflowVerdict
from mlassay.ci.plan import WorkflowPlan
from mlassay.cli.kernels import KernelListing
from mlassay.cli.main import main
from mlassay.config.configs import config_model
from mlassay.config.lists import ListsFile
from mlassay.config.reading import read_document
from mlassay.history.store import read_file, read_kernels, stored_files
from mlassay.records import Results, read_stored
from mlassay.report.verdicts import ReportFile
from mlassay.sensitivity.findings import Sensitivity

RELEASED = Path(__file__).with_name("released")
MODELS = {
    "0.1/config.json": config_model(),
    "0.1/lists.json": ListsFile,
    "0.1/kept/suite.json": SuiteFile,
    "0.1/parameters.json": ParameterManifest,
    "0.1/plan.json": WorkflowPlan,
    "0.1/results.json": Results,
    "0.1/benchmarks.json": BenchmarkRun,
    "0.1/baselines/cpu/compile-only.json": BaselineFile,
    "0.1/baselines/cpu/amd-epyc-2-cores.json": BaselineFile,
    "0.1/bundle/bundle.json": BundleIndex,
    "0.1/receipt.json": Receipt,
    "0.1/verdict.json": WorkflowVerdict,
    "0.2/kept/module/case.json": CaseFile,
    "0.2/benchmarks.json": BenchmarkRun,
    "0.2/baselines/cpu/compile-only.json": BaselineFile,
    "0.2/baselines/cpu/amd-epyc-2-cores.json": BaselineFile,
    "0.2/baselines/gfx90a/compile-only.json": BaselineFile,
    "0.2/listing.json": KernelListing,
    "0.2/report.json": ReportFile,
    "0.2/sensitivity.json": Sensitivity,
}


def assert_holds(read, stored):
    """Every stored value must come back, though the model may have gained fields."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(read[key], value)
    elif isinstance(stored, list):
        for one, other in zip(read, stored, strict=True):
            assert_holds(one, other)
    else:
        assert read == (pytest.approx(stored) if isinstance(stored, float) else stored)


@pytest.mark.parametrize(("name", "model"), MODELS.items())
def test_a_stored_file_opens_whole(name, model):
    path = RELEASED / name
    read = read_document(path, model) if "extra" in model.model_config else read_stored(path, model)
    assert_holds(read.model_dump(mode="json", by_alias=True), json.loads(path.read_text()))


@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_a_stored_case_opens_whole_with_its_batches_as_data_sets(release):
    path = RELEASED / release / "kept/added/case.json"
    stored = json.loads(path.read_text())
    first = {"batch_size": 1, "inputs": stored.pop("inputs"), "outputs": stored.pop("outputs")}
    stored["data_sets"] = [first, *stored.pop("batches")]
    assert_holds(read_document(path, CaseFile).model_dump(mode="json", by_alias=True), stored)


def test_a_history_opens_whole():
    kinds = set()
    for path in stored_files(RELEASED / "0.1/history") + stored_files(RELEASED / "0.2/history"):
        header, rows = read_file(path)
        lines = list(map(json.loads, path.read_text().splitlines()))
        assert_holds(to_jsonable_python([header, *rows]), lines)
        kinds.add(header.kind)
    assert kinds == {"tests", "benchmarks", "import", "acceptance"}


def test_a_historys_kernels_open_whole():
    paths = list(RELEASED.glob("0.2/history/kernels/*.json"))
    assert paths
    for path in paths:
        kernels = read_kernels(path.parents[1], path.stem)
        assert_holds(to_jsonable_python(kernels), json.loads(path.read_text())["kernels"])


def test_every_released_format_has_a_frozen_file():
    texts = (path.read_text() for path in RELEASED.rglob("*.json*"))
    assert {name for text in texts for name in re.findall(r'"mlassay_(\w+)_v1"', text)} == {
        *("config", "lists", "case", "parameters", "suite", "results", "record", "bundle"),
        *("benchmarks", "baseline", "history", "ci_plan", "ci_receipt", "ci_verdict"),
        *("kernels", "history_kernels", "report", "sensitivity"),
    }


@pytest.mark.slow
def test_stored_cases_bundles_and_baselines_still_work(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(RELEASED / "0.1", tmp_path / "release"))
    outcomes = [record.outcome for record in mlassay.run("kept", configs="config.json").records]
    assert sorted(outcomes) == ["expected failure", "passed", "passed", "passed"]
    assert mlassay.run("kept/right", configs="config.json", bundle="bundle").green
    gate = ["--config-files", "config.json", "--skip-all-runs", "--baselines", "baselines"]
    assert main(["bench", "kept/right", "kept/added", *gate]) == 0
    assert "3 within baseline" in capsys.readouterr().out
