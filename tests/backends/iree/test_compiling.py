"""Flags, tuning specs, importing ONNX and the compile cache, on the real compiler."""

import json
import shutil
from pathlib import Path

import onnx
import psutil
import pytest
from onnx import TensorProto

from harness import run_cases, was_cached
from mlassay import api
from mlassay.backends.interface import Toolchains
from mlassay.backends.iree import compile_flags
from mlassay.backends.iree.diagnostics import compiler_errors
from mlassay.backends.iree.tools import compiler_build, find_tool
from mlassay.errors import BadFileError, UnfitError
from mlassay.storage.cache import Cache
from onnx_samples import save_model
from support import (
    ABS,
    CPU_FLAGS,
    RIGHT,
    UNCOMPILABLE,
    write_case,
    write_config,
    write_faulty_tools,
)

GFX90A = ["--iree-hal-target-device=hip", "--iree-rocm-target=gfx90a"]
SPEC = Path(__file__).with_name("matmul_spec.mlir").read_text()
MATMUL = """
func.func @main(%a: tensor<128x128xf32>, %b: tensor<128x128xf32>) -> tensor<128x128xf32> {
  %zero = arith.constant dense<0.0> : tensor<128x128xf32>
  %c = linalg.matmul ins(%a, %b : tensor<128x128xf32>, tensor<128x128xf32>)
      outs(%zero : tensor<128x128xf32>) -> tensor<128x128xf32>
  return %c : tensor<128x128xf32>
}
"""

KEEP_F64 = "--iree-input-demote-f64-to-f32=false"


@pytest.fixture
def compile_case(tmp_path):
    def compile_case(options=None, folder="case", **keys):
        config = write_config(tmp_path / "configs/c.json", **keys)
        (record,) = run_cases(tmp_path / folder, config, skip_all_runs=True, **options or {})
        return record

    return compile_case


@pytest.fixture
def own_case(tmp_path):
    """A case that no other test has put in the cache."""
    return write_case(tmp_path / "case", source=f"{ABS}// {tmp_path}")


@pytest.mark.slow
def test_a_tuning_spec_changes_the_module_exactly_when_it_matches(compile_case, tmp_path):
    write_case(tmp_path / "case", "", MATMUL)
    untuned = compile_case(iree_compile_flags=GFX90A)
    (spec := tmp_path / "configs/my spec.mlir").write_text(SPEC)
    tuned = compile_case(iree_compile_flags=GFX90A, tuning_spec=spec.name)
    assert (tuned.outcome, tuned.warnings) == ("passed", [])
    assert f"--iree-codegen-tuning-spec-path={spec}" in tuned.compile_flags
    assert tuned.binary_sha256 != untuned.binary_sha256

    # The same path and flags: only the file's content tells the cache that this is another module.
    spec.write_text(SPEC.replace("tensor<128x128xf32>", "tensor<7x7xf32>"))
    unmatched = compile_case(iree_compile_flags=GFX90A, tuning_spec=spec.name)
    assert unmatched.binary_sha256 == untuned.binary_sha256


def test_a_file_that_an_old_config_names_is_found_beside_the_case(compile_case, tmp_path):
    (write_case(tmp_path / "case", "", MATMUL) / "my_spec.mlir").write_text(SPEC)
    flag = "--iree-codegen-tuning-spec-path=${IREE_TEST_PATH_EXTENSION}/my_spec.mlir"
    record = compile_case(iree_compile_flags=[*GFX90A, flag])
    assert record.outcome == "passed"
    assert record.compile_flags[-1].endswith(f"={tmp_path}/case/my_spec.mlir")


@pytest.mark.slow
def test_flags_for_some_cases_are_probed_and_reach_only_those(compile_case, own_case):
    def extra(pattern, flag):
        return [{"cases": [pattern], "iree_compile_flags": [flag]}]

    flag = "--iree-opt-level=O2"
    assert compile_case(case_flags=extra("case", flag)).compile_flags == [*CPU_FLAGS, flag]
    assert compile_case(case_flags=extra("other", flag)).compile_flags == CPU_FLAGS
    with pytest.raises(UnfitError, match="--no-such-flag"):
        compile_case(case_flags=extra("other", "--no-such-flag"))


def test_a_threshold_among_the_flags_for_some_cases_is_refused(compile_case, own_case):
    with pytest.raises(BadFileError, match="belong to the case"):
        compile_case(case_flags=[{"iree_run_module_flags": ["--expected_f32_threshold=0"]}])


@pytest.mark.slow
def test_a_module_is_reused_wherever_its_source_lies(compile_case, own_case, tmp_path):
    first = compile_case()
    shutil.copytree(own_case, tmp_path / "copy")
    again = compile_case(folder="copy")
    assert (was_cached(first), was_cached(again)) == (False, True)
    assert (again.binary_sha256, again.dispatch_count) == (first.binary_sha256, 1)
    fresh = compile_case({"compile_cache": False}, folder="copy")
    assert (was_cached(fresh), fresh.binary_sha256) == (False, first.binary_sha256)


@pytest.mark.slow
def test_whatever_can_change_the_module_misses_the_cache(
    compile_case, own_case, tmp_path, monkeypatch
):
    on_host = [*CPU_FLAGS[:2], "--iree-llvmcpu-target-cpu=host"]
    compile_case()
    compile_case(iree_compile_flags=on_host)
    monkeypatch.setattr(compile_flags, "cpu_identity", lambda: ("another", "processor"))
    assert was_cached(compile_case())
    assert not was_cached(compile_case(iree_compile_flags=on_host))
    assert not was_cached(compile_case(environment={"ANY": "1"}))
    assert not was_cached(
        compile_case(
            {"toolchains": Toolchains({"--iree-bin-dir": write_faulty_tools(tmp_path / "b")})}
        )
    )
    monkeypatch.setenv("IREE_LLVM_SOMETHING", "1")
    assert not was_cached(compile_case())


@pytest.mark.parametrize(
    "flags",
    [
        ["--spec=table"],
        ["--spec", "table"],
        ["--plugin=id=table"],
        ["--p=a{x=table y=1}"],
        ["@more"],
    ],
)
def test_a_file_is_in_the_key_however_a_flag_spells_it(tmp_path, flags):
    (tmp_path / "more").write_text("--other --spec=table\n")
    keys = []
    for content in ("old", "new"):
        (tmp_path / "table").write_text(content)
        keys.append(compile_flags.resolve_flags(flags, [tmp_path]).key(Cache(tmp_path / "cache")))
    assert keys[0] != keys[1]


def test_a_library_that_the_compiler_loads_is_part_of_its_build(tmp_path, shared_cache):
    any_library = next(m.path for m in psutil.Process().memory_maps() if "/libm." in m.path)
    library = shutil.copyfile(any_library, tmp_path / "libpass.so")
    compiler, environment = find_tool("iree-compile", None), {"LD_PRELOAD": str(library)}
    before = compiler_build(compiler, Cache(shared_cache), environment)
    with library.open("ab") as file:
        file.write(b"rebuilt")
    after = compiler_build(compiler, Cache(shared_cache), environment)
    assert before.version == after.version
    assert before.digests != after.digests


@pytest.mark.slow
def test_what_a_flag_dumps_stays_out_of_the_case(compile_case, own_case):
    before = sorted(own_case.iterdir())
    flags = [*CPU_FLAGS, "--iree-hal-dump-executable-sources-to=sources"]
    (warning,) = compile_case(iree_compile_flags=flags).warnings
    dumps = Path(warning.rpartition(" are in ")[2])
    assert [path.name for path in dumps.iterdir()] == ["sources"]
    assert sorted(own_case.iterdir()) == before


def test_a_diagnostic_is_cached(compile_case, tmp_path):
    write_case(tmp_path / "case", source=f"{UNCOMPILABLE}// {tmp_path}")
    first, again = compile_case(), compile_case()
    assert (was_cached(first), was_cached(again)) == (False, True)
    assert again.failure == first.failure
    assert again.failure.kind == "diagnostic"


def test_a_build_folder_without_the_compiler_is_refused(compile_case, own_case, tmp_path):
    with pytest.raises(UnfitError, match="has no iree-compile"):
        compile_case({"toolchains": Toolchains({"--iree-bin-dir": tmp_path})})


def test_one_fault_has_one_cause_in_every_case_and_no_ir_dump():
    def stderr(line, shape):
        return (
            f"m.mlir:{line}:3: error: 'linalg.fill' op cannot take 'tensor<{shape}xf32>'\n"
            f"  %0 = linalg.fill\n  ^\nm.mlir:{line}:3: note: see current operation:\n  IR DUMP\n"
        )

    (cause, details), (other_cause, _) = (
        compiler_errors(stderr(4, 2)),
        compiler_errors(stderr(9, 64)),
    )
    assert cause == other_cause == "'linalg.fill' op cannot take 'tensor<…>'"
    assert "tensor<2xf32>" in details
    assert "IR DUMP" not in details


@pytest.mark.parametrize("given", [".", "bin"])
def test_an_unpacked_wheels_binary_is_used_and_not_its_wrapper(tmp_path, given):
    (tmp_path / "iree_base_compiler-3.11.0.dist-info").mkdir()
    for folder in ("bin", "iree/compiler/_mlir_libs"):
        (tmp_path / folder).mkdir(parents=True)
        (tool := tmp_path / folder / "iree-compile").touch(mode=0o755)
    assert find_tool("iree-compile", tmp_path / given) == tool


@pytest.mark.slow
def test_a_small_source_gives_the_same_module_without_threads(compile_case, own_case):
    threaded = compile_case(iree_compile_flags=[*CPU_FLAGS, "--mlir-disable-threading=false"])
    assert compile_case().binary_sha256 == threaded.binary_sha256


@pytest.mark.slow
def test_a_flag_file_case_is_demoted_as_before_but_with_a_warning(tmp_path):
    case = write_case(tmp_path / "case", RIGHT.replace("f32", "f64"), ABS.replace("f32", "f64"))
    (demoted,) = api.run(case, configs=write_config(tmp_path / "default.json")).records
    assert demoted.warnings == [
        f"IREE computes the f64 tensors of model.mlir in f32; {KEEP_F64} keeps them"
    ]
    config = write_config(tmp_path / "f64.json", iree_compile_flags=[*CPU_FLAGS, KEEP_F64])
    (kept,) = api.run(case, configs=config).records
    assert (kept.extent, kept.warnings) == ("verified", [])


@pytest.mark.slow
def test_a_model_of_another_domain_reaches_the_compiler(mlassay, tmp_path):
    kind, node = (TensorProto.FLOAT, [4]), ("Binarizer", ["x"], "y", {"domain": "ai.onnx.ml"})
    path = save_model(tmp_path / "case" / "m.onnx", [node], {"x": kind}, {"y": kind})
    model = onnx.load(path)
    model.opset_import[0].CopyFrom(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    onnx.save(model, path)
    document = {"file_format": "mlassay_case_v1", "onnx": path.name}
    path.with_name("case.json").write_text(json.dumps(document))
    record = mlassay("run", "case", "--skip-all-runs").record
    assert "iree-compile" in [step.name for step in record.steps]
