"""An MLIR file that is named on its own."""

import pytest

import mlassay as package
from support import ABS, UNCOMPILABLE, WRONG, write_case, write_config


@pytest.mark.slow
def test_only_the_named_files_are_compiled(mlassay, tmp_path):
    config = write_config(tmp_path / "cpu.json")
    for name, source in (("a_other", UNCOMPILABLE), ("bad", UNCOMPILABLE), ("good", ABS)):
        (tmp_path / f"{name}.mlir").write_text(source)
    write_case(tmp_path / "unrelated", WRONG)
    done = mlassay("run", "bad.mlir", "good.mlir", "--skip-all-runs", "--config-files", config)
    found = {r.variant: (r.outcome, r.extent) for r in done.results.records}
    assert found == {"bad.mlir": ("failed", "nothing"), "good.mlir": ("passed", "compiled")}
    assert done.code == 1

    (record,) = package.run(tmp_path / "good.mlir", configs=config).records
    assert record.outcome == "skipped"
    assert "--skip-all-runs compiles it" in record.reason
