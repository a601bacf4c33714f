import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from mlassay.records import read_results, write_results
from support import CPU_FLAGS, UNCOMPILABLE, WRONG, write_case, write_config

pytestmark = pytest.mark.slow

RUN = ("run", "suite", "--config-files", "c.json")
CONFIG = f"""\ufeff// Our CPU runner.
{{
\t"config_name": "cpu",
\t"iree_compile_flags": {json.dumps(CPU_FLAGS)},
\t"iree_run_module_flags": ["--device=local-sync"],
\t"expected_compile_failures": [
\t\t// Reported upstream.
\t\t"not_run",
\t\t"fixed",
\t\t"moved",
\t\t"long_gone", // Keep.
\t],
}}
""".replace("\n", "\r\n")


def test_the_lists_become_true_and_nothing_else_changes(mlassay, tmp_path):
    write_case(tmp_path / "suite/fixed")
    write_case(tmp_path / "suite/not_run")
    write_case(tmp_path / "suite/moved", WRONG)
    write_case(tmp_path / "suite/new", "", UNCOMPILABLE)
    write_case(tmp_path / "suite/broken", "--input=@absent.npy")
    (config := tmp_path / "c.json").write_bytes(CONFIG.encode())
    assert mlassay(*RUN, "-k", "not not_run").code == 1

    preview = mlassay("update-xfails", "results.json", "--dry-run")
    assert '-\t\t"fixed",' in preview.output
    assert config.read_bytes().decode() == CONFIG

    done = mlassay("update-xfails", "results.json")
    assert done.code == 1
    assert "broken [cpu]: an error is never listed" in done.output
    expected = CONFIG.replace('\t\t"fixed",\r\n\t\t"moved",\r\n', "").replace(
        "// Keep.\r\n\t],\r\n",
        '// Keep.\r\n\t\t"new",\r\n\t],\r\n\t"expected_run_failures": [\r\n\t\t"moved"\r\n\t],\r\n',
    )
    assert config.read_bytes().decode() == expected
    assert "changed no list" in mlassay("update-xfails", "results.json").output
    assert mlassay(*RUN, "-k", "not not_run and not broken").code == 0
    assert "no list needs a change" in mlassay("update-xfails", "results.json").output


def test_a_compile_only_run_leaves_run_entries_and_globs_alone(mlassay, tmp_path):
    write_case(tmp_path / "suite/a")
    write_case(tmp_path / "suite/b")
    lists = {"expected_run_failures": ["a"], "expected_compile_failures": ["b*"]}
    before = write_config(tmp_path / "c.json", **lists).read_text()
    mlassay(*RUN, "--skip-all-runs")
    assert "the glob 'b*'" in mlassay("update-xfails", "results.json").output
    assert (tmp_path / "c.json").read_text() == before


def test_a_suites_own_lists_get_reasons_and_a_copy_can_be_edited(mlassay, tmp_path):
    write_case(tmp_path / "suite/a", "", UNCOMPILABLE)
    (tmp_path / "suite/suite.json").write_text('{"file_format": "mlassay_suite_v1"}')
    empty = '{\n  "file_format": "mlassay_lists_v1"\n}\n'
    for folder in (tmp_path, tmp_path / "copy"):
        write_config(folder / "c.json", suite_lists={"suite": "lists.json"})
        (folder / "lists.json").write_text(empty)
    mlassay(*RUN)
    assert mlassay("update-xfails", "results.json", "--config-files", "copy/c.json").code == 0
    assert (tmp_path / "lists.json").read_text() == empty
    (entry,) = json.loads((tmp_path / "copy/lists.json").read_text())["expected_compile_failures"]
    assert entry["case"] == "suite/a"
    assert "nowhere" in entry["reason"]


def test_a_moved_entry_keeps_its_notes_and_other_weights_keep_their_entry(mlassay, tmp_path):
    write_case(tmp_path / "suite/moved", "", UNCOMPILABLE)
    folder = write_case(tmp_path / "suite/model")
    (folder / "run_module_io_flags.txt").rename(folder / "flags.txt")
    variants = [{"name": name, "runtime_flagfile": "flags.txt"} for name in ("small", "large")]
    listing = {"file_format": "test_cases_v0", "test_cases": variants}
    (folder / "test_cases.json").write_text(json.dumps(listing))
    notes = {"link": "https://example.com/1", "versions": ">=3"}
    entries = ["model", {"case": "moved", "reason": "My analysis.", **notes}]
    config = write_config(tmp_path / "c.json", expected_run_failures=entries)
    mlassay(*RUN, "-k", "not large")
    assert mlassay("update-xfails", "results.json").code == 0
    lists = json.loads(config.read_text())
    assert lists["expected_run_failures"] == [{"case": "model/large"}]
    (moved,) = lists["expected_compile_failures"]
    assert moved.pop("reason").endswith("listed before as: My analysis.")
    assert moved == {"case": "moved", "kind": "diagnostic", **notes}


def test_a_file_that_holds_no_results_is_refused(mlassay, tmp_path):
    done = mlassay("update-xfails", write_config(tmp_path / "c.json"))
    assert done.code == 4
    assert "c.json is not a file written by --results-file" in done.output


def test_updates_at_the_same_time_lose_no_edit(mlassay, tmp_path):
    names = ["a", "b", "c"]
    for name in names:
        write_case(tmp_path / "suite" / name, WRONG)
    write_config(tmp_path / "c.json")
    results = mlassay(*RUN).results
    for record in results.records:
        write_results(tmp_path / record.name, results.model_copy(update={"records": [record]}))
    # Long lists make an edit take long enough for the others to begin.
    config = write_config(tmp_path / "c.json", skip_run_tests=[f"x{n}" for n in range(3000)])
    with ThreadPoolExecutor() as pool:
        assert {done.code for done in pool.map(partial(mlassay, "update-xfails"), names)} == {0}
    assert sorted(json.loads(config.read_text())["expected_run_failures"]) == names


def test_the_reason_says_when_only_the_second_call_failed(mlassay, tmp_path):
    write_case(tmp_path / "suite/a", WRONG)
    config = write_config(tmp_path / "c.json", file_format="mlassay_config_v1")
    mlassay(*RUN)
    results = read_results(tmp_path / "results.json")
    (record,) = results.records
    record.failure = record.failure.model_copy(update={"second_call": True})
    write_results(tmp_path / "results.json", results)
    assert mlassay("update-xfails", "results.json").code == 0
    (entry,) = json.loads(config.read_text())["expected_run_failures"]
    assert entry["reason"].startswith("wrong numbers on the second call")


def test_a_layer_that_does_not_compile_is_listed_without_the_rest_of_its_list(mlassay, tmp_path):
    row = {"op": "matmul", "dtype": ["bf16", "f32"], "m": 2, "n": 3, "k": 4}  # No kernel for bf16.
    (tmp_path / "suite").mkdir()
    layers = {"file_format": "mlassay_layers_v1", "layers": [row]}
    (tmp_path / "suite/layers.json").write_text(json.dumps(layers))
    config = {"file_format": "mlassay_config_v1", "config_name": "c"}
    config["onnxruntime"] = {"providers": ["CPUExecutionProvider"]}
    (tmp_path / "c.json").write_text(json.dumps(config))
    mlassay(*RUN, "--skip-all-runs", "-k", "bf16")
    mlassay("update-xfails", "results.json")
    (entry,) = json.loads((tmp_path / "c.json").read_text())["expected_compile_failures"]
    assert entry["case"] == "suite/matmul_bf16_m2_n3_k4"
