"""What every command does alike."""

import os
import subprocess

import pytest

from mlassay.ci.jobs import VERDICT_FILE
from mlassay.cli.main import parser_for
from mlassay.records import write_results
from mlassay.storage.files import write_atomically
from perf_samples import benchmark, run_of
from support import mlassay_command, run_module, run_pytest


@pytest.mark.slow
def test_a_closed_pipe_gets_one_message_and_keeps_the_exit_code(tmp_path):
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = mlassay_command("cache", "--cache-dir", tmp_path)
    done = subprocess.run(command, stdout=write_end, stderr=subprocess.PIPE, text=True)
    os.close(write_end)
    assert done.returncode == 0
    assert done.stderr == "mlassay: the output's pipe was closed; the rest is dropped\n"


@pytest.mark.parametrize(
    ("words", "flags"),
    [
        ("run", "results-file summary-file junitxml report-log"),
        ("bench case", "results-file against-results-file summary-file report-file"),
        ("compare old new", "summary report-file"),
        ("summary one", "results-file summary-file"),
        ("history check --history=h", "summary-file report-file"),
        ("github summary --jobs=cpu", "summary-file"),
    ],
)
def test_a_bad_flag_leaves_no_earlier_verdict_and_loses_no_file(tmp_path, words, flags):
    names = flags.split()
    files = [tmp_path / name for name in names]
    if words.startswith("github"):
        files.append(tmp_path / VERDICT_FILE)
    for file in files:
        write_atomically(file, "All green.")
    arguments = ["mlassay", *words.split(), "--no-such-flag", *(f"--{n}={n}" for n in names)]
    for _ in range(2):
        assert run_module(tmp_path, arguments)[0] == 4
    for file in files:
        assert not file.exists() or "has not finished" in file.read_text()
        assert file.with_name(f".{file.name}.earlier").read_text() == "All green."


def test_a_bad_flag_of_plain_pytest_leaves_no_earlier_verdict(tmp_path):
    (summary := tmp_path / "s.md").write_text("All green.")
    done = run_pytest(tmp_path, "-p", "mlassay.plugin", "--summary-file=s.md", "--no-such-flag")
    assert done.code == 4
    assert "has not finished" in summary.read_text()


def test_an_input_is_never_set_aside_and_a_verdict_leaves_no_copy(command, tmp_path):
    write_results(results := tmp_path / "r.json", run_of(benchmark()).as_test_results())
    before = results.read_text()
    assert command("summary", "r.json", "--results-file", results, "--no-such-flag").code == 4
    assert command("triage", "--results-file", results).code == 4
    assert results.read_text() == before
    (tmp_path / "s.md").write_text("Of an earlier run.")
    assert command("summary", "r.json", "--results-file=r.json", "--summary-file=s.md").code == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["r.json", "s.md"]


def test_a_config_behind_a_flag_that_is_cut_too_short_is_not_set_aside(tmp_path):
    (old := tmp_path / "old.json").write_text("{}")
    assert run_module(tmp_path, ["mlassay", "bench", "case", "--against", "old.json"])[0] == 4
    assert old.read_text() == "{}"


@pytest.mark.parametrize(
    ("words", "flag"),
    [
        ("doctor", "--module-directory=x"),
        ("bench suites", "--ignore-goldens"),
        ("kernels case", "--skip-all-runs"),
        ("sensitivity case", "--iree-bin-dir=x"),
    ],
)
def test_a_flag_without_effect_is_accepted_and_named_apart_from_the_options(capsys, words, flag):
    name, *_ = arguments = words.split()
    parser_for(name).parse_args([*arguments, flag])
    with pytest.raises(SystemExit):
        parser_for(name).parse_args([name, "--help"])
    listed = capsys.readouterr().out.partition("options:")[2]
    options, _, without_effect = listed.partition("without effect here:")
    assert "--cache-dir" in options
    assert f"  {flag.partition('=')[0]}" not in options
    assert flag.partition("=")[0] in without_effect
