"""f64 is kept where a case declares it, and its demotion is announced elsewhere."""

import mlassay
from support import ABS, CPU_FLAGS, RIGHT, write_case, write_config

KEEP = "--iree-input-demote-f64-to-f32=false"


def test_a_flag_file_case_is_demoted_as_before_but_with_a_warning(tmp_path):
    case = write_case(tmp_path / "case", RIGHT.replace("f32", "f64"), ABS.replace("f32", "f64"))
    (demoted,) = mlassay.run(case, configs=write_config(tmp_path / "default.json")).records
    assert demoted.warnings == [
        f"IREE computes the f64 tensors of model.mlir in f32; {KEEP} keeps them"
    ]
    config = write_config(tmp_path / "f64.json", iree_compile_flags=[*CPU_FLAGS, KEEP])
    (kept,) = mlassay.run(case, configs=config).records
    assert (kept.extent, kept.warnings) == ("verified", [])
