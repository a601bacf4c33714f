"""No secret leaves, by any writer. All of these secrets are made up."""

import json
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlassay.ci.jobs import PROPOSALS_FOLDER, WorkflowVerdict
from mlassay.ci.judging import CheckResult, propose_lists
from mlassay.ci.posts import body_of
from mlassay.report.verdicts import Status
from mlassay.storage.redaction import hide_variables, redact, redact_environment
from support import UNCOMPILABLE, WRONG, write_case, write_config, write_faulty_tools
from triage.faults import write_linears, write_ort_config

MARK = "MadeUp"
TOKEN = f"a_{MARK}_value"
ENVIRONMENT = {
    "STORE_TOKEN": TOKEN,
    "DB_PASSWORD": MARK,
    "STORE_PROXY": f"http://ci:{MARK}@proxy.invalid",
    "AMD_LOG_LEVEL": "1",
}


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("sftp://ci:p@ss@host/x", "sftp://***@host/x"),
        ("(https://host/w.bin?sv=1&sig=a%2Fb) fails", "(https://host/w.bin?***) fails"),
        ("exceeded with url: /w.bin?sig=a (Caused", "exceeded with url: /w.bin?*** (Caused"),
        ("A=1 MY_API_KEY='a b' tool", "A=1 MY_API_KEY=${MY_API_KEY} tool"),
        ('"HF_TOKEN": "abc",', '"HF_TOKEN": "${HF_TOKEN}",'),
        (f"Bearer ghp_{'x' * 36}", "Bearer ***"),
        ("--device=hip://4?option=1 --input=@x.npy hf://a/b@main/c", None),
        ("https://huggingface.co/a/b/resolve/main/c?download=true", None),
        ("TOKENIZERS_PARALLELISM=no HF_TOKEN_PATH=/t MIGRAPHX_DISABLE_PASSES=fuse", None),
    ],
)
def test_only_credentials_are_hidden(text, shown):
    assert redact(text) == (shown or text)


@given(st.lists(st.sampled_from([*" '\"\n:=@?/", "https://", "A_TOKEN", "x", TOKEN])).map("".join))
def test_a_known_secret_is_hidden_in_any_text(text):
    hide_variables(ENVIRONMENT)
    assert MARK not in redact(text)


def test_an_environment_keeps_its_names_and_its_harmless_values():
    expected = {name: f"${{{name}}}" for name in ENVIRONMENT} | {"AMD_LOG_LEVEL": "1"}
    assert redact_environment(ENVIRONMENT) == expected


def leaks(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [str(path.relative_to(folder)) for path in files if MARK.encode() in path.read_bytes()]


def succeeding(mlassay, *arguments, code=0):
    done = mlassay(*arguments)
    assert (done.code, MARK in done.output) == (code, False), done.output
    return done


@pytest.mark.slow
def test_no_writer_of_a_red_run_shows_a_secret(mlassay, tmp_path, server):
    write_case(tmp_path / "suite/wrong", WRONG)
    write_case(tmp_path / "suite/broken", source=UNCOMPILABLE)
    remote = write_case(tmp_path / "suite/remote", "--input=4xf32=@x.bin")
    (remote / "run_module_io_flags.txt").rename(remote / "flags.txt")
    address = server.url(f"x.bin?sig={MARK}").replace("//", f"//ci:{MARK}@")
    entry = {"name": "real", "runtime_flagfile": "flags.txt", "remote_files": [address]}
    listed = {"file_format": "test_cases_v0", "test_cases": [entry]}
    (remote / "test_cases.json").write_text(json.dumps(listed))
    server.status_of_absent = 403
    write_config(tmp_path / "c.json", environment=ENVIRONMENT)
    write_faulty_tools(tmp_path / "bin", compiler='echo "error: with $STORE_TOKEN" >&2')
    tools, out = ["--iree-bin-dir", "bin"], tmp_path / "out"
    config = ["--config-files", "c.json", *tools]

    files = ["--summary-file=out/run.md", "--report-log=out/log.jsonl", "--junitxml=out/junit.xml"]
    done = succeeding(mlassay, "run", "suite", *config, *files, "--write-bundle=out/bundle", code=1)
    assert done.outcomes["remote/real"] == "error"
    assert "with ${STORE_TOKEN}" in done.records["broken"].failure.details
    assert done.records["wrong"].environment["AMD_LOG_LEVEL"] == "1"
    done.results_file.rename(out / "results.json")
    files = ["--summary-file=out/b.md", "--report-file=out/r.json", "--results-file=out/b.json"]
    succeeding(mlassay, "bench", "suite", *config, *files, "--skip-all-runs", code=1)
    succeeding(mlassay, "history", "add", "out/results.json", "--history=out/history")
    succeeding(mlassay, "history", "report", "--history=out/history")
    succeeding(mlassay, "triage", "out/results.json", *tools, "--releases=0", "--to=out/triage")
    assert len(list(out.glob("triage/*/repro/repro.sh"))) == 2
    assert "NOT" not in (out / "triage/report.md").read_text()
    assert leaks(out) == []


@pytest.mark.slow
def test_a_workers_reproducer_holds_no_secret_behind_a_launcher(mlassay, tmp_path):
    write_linears(tmp_path / "case", [16, 8], planted="w0")
    write_ort_config(path := tmp_path / "c.json", launcher=["env"], python=sys.executable)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"environment": ENVIRONMENT}))
    succeeding(mlassay, "repro", "case", "--config-files", "c.json", "--to=out")
    assert leaks(tmp_path / "out") == []


def test_a_post_holds_no_secret():
    verdict = WorkflowVerdict(file_format="mlassay_ci_verdict_v1", red=True, markdown="")
    verdict.markdown = f"https://host/w.bin?sig={MARK}"
    assert body_of("", "", verdict).endswith("w.bin?***")


def test_a_refusal_holds_no_secret(command, tmp_path):
    write_case(tmp_path / "case")
    done = command("bench", "case", f"--remote-cache=nodriver://ci:{MARK}@cache.invalid/x")
    assert (done.code, "nodriver://***@cache.invalid" in done.err) == (4, True)
    assert MARK not in done.err


@pytest.mark.slow
def test_a_model_from_a_signed_address_is_copied_into_its_case(command, tmp_path, server):
    model = write_linears(tmp_path / "origin", [4, 4], np.float32) / "model.onnx"
    server.files[f"m.onnx?sig={MARK}"] = model.read_bytes()
    done = command("add", server.url(f"m.onnx?sig={MARK}"), "--to=case")
    assert (done.code, MARK in done.out + done.err) == (0, False)
    assert (tmp_path / "case/m.onnx").read_bytes() == model.read_bytes()
    assert leaks(tmp_path / "case") == []


@pytest.mark.slow
def test_ci_copies_no_config_that_holds_a_secret(mlassay, tmp_path, monkeypatch):
    write_case(tmp_path / "broken", source=UNCOMPILABLE)
    write_config(tmp_path / "plain.json", config_name="plain")
    keys = json.loads(write_config(path := tmp_path / "c.json").read_text())
    # One line, so that the diff holds the secret, and cuts it short.
    path.write_text(json.dumps({"environment": {"PROXY": f"http://ci:{MARK * 40}@host"}} | keys))
    results = mlassay("run", "broken", "--config-files", "c.json", "plain.json").results
    monkeypatch.chdir(tmp_path)
    said = "\n".join(propose_lists([CheckResult("job", "check", Status.RED, "", results)]))
    assert (MARK in said, "No copy is made of c.json" in said) == (False, True)
    assert [copy.name for copy in PROPOSALS_FOLDER.iterdir()] == ["plain.json"]
