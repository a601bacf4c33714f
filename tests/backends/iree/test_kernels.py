"""Kernel facts, held against the assembly that the real compiler writes for the same code."""

import re
import struct
import subprocess
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernel_samples import SQUARES, matmuls
from mlassay.backends.amdgpu import kernel_facts, matrix_instructions, occupancy
from mlassay.backends.iree.diagnostics import PASS_TIME_FLAGS, split_pass_times
from mlassay.backends.iree.kernels import (
    choice_flags,
    kernel_named,
    read_statistics,
    statistics_flags,
    with_choices,
)
from mlassay.backends.iree.tools import find_tool

HALF, BRAIN, BYTE, SINGLE = ("f16", "f32"), ("bf16", "f32"), ("i8", "i32"), ("f32", "f32")


def compile_for(chip, folder, *flags):
    target = ["--iree-hal-target-device=hip", f"--iree-rocm-target={chip}"]
    argv = [find_tool("iree-compile", None), "model.mlir", *target, *flags, "-o", "module.vmfb"]
    done = subprocess.run(argv, cwd=folder, check=True, capture_output=True, text=True)
    return (folder / "module.vmfb").read_bytes(), done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chip", "types"),
    [
        ("gfx90a", [HALF, BRAIN, BYTE, SINGLE]),
        ("gfx1100", [HALF, BYTE]),
    ],
)
def test_the_facts_are_those_of_the_compilers_own_assembly(tmp_path, chip, types):
    (tmp_path / "model.mlir").write_text(matmuls(*types))
    module, _ = compile_for(chip, tmp_path, "--iree-hal-dump-executable-intermediates-to=.")
    (assembly,) = (path.read_text() for path in tmp_path.glob("*.rocmasm"))
    facts = kernel_facts(module)
    assert len(facts) == len(types)
    for name, found in facts.items():
        code = assembly.partition(f"\n{name}:")[2]
        mnemonics = re.findall(r"v_(?:mfma|wmma)_\w+", code.partition(".Lfunc_end")[0])
        written = Counter(
            re.findall(r"bf16|f16|f32|iu?8", m)[-1].replace("u", "") for m in mnemonics
        )
        assert found["matrix_instructions"] == written
        assert list(written) == [kernel_named(name).types.partition("x")[0]]
        assert found["lds_bytes"] == int(re.search(r"group_segment_fixed_size (\d+)", code)[1])
        assert found["code_bytes"] > 8 * len(mnemonics)
    with pytest.raises(ValueError, match="Error"):
        kernel_facts(module[: module.index(b"\x7fELF") + 100])


@pytest.mark.slow
def test_collecting_facts_changes_neither_the_module_nor_the_messages(tmp_path):
    (tmp_path / "model.mlir").write_text(matmuls(HALF))
    plain, messages = compile_for("gfx90a", tmp_path)
    flags = [*statistics_flags("s.csv"), *choice_flags("ir", has_spec=True), *PASS_TIME_FLAGS]
    module, stderr = compile_for("gfx90a", tmp_path, *flags)
    rest, passes = split_pass_times(stderr, 100)
    assert (module, rest) == (plain, messages)
    assert not [name for name in passes if "Pipeline" in name or name == "Total"]
    facts = read_statistics((tmp_path / "s.csv").read_text())
    assert (facts.dispatch_count, [k.name for k in facts.kernels]) == (1, [*kernel_facts(module)])
    assert facts.planned_bytes == 64 * 64 * 4
    (kernel,) = with_choices(facts.kernels, tmp_path / "ir")
    assert (kernel.pipeline, kernel.tuned) == ("TileAndFuse", False)
    assert list(kernel.tile_sizes) == ["reduction", "subgroup", "workgroup"]
    assert kernel.workgroup_size[0] % 64 == 0
    assert re.fullmatch(r"MFMA_F32_\w+_F16", *kernel.intrinsics)


@pytest.mark.slow
def test_a_hash_depends_on_neither_a_kernels_name_nor_its_place(tmp_path):
    hashes = []
    alone, other = SQUARES, matmuls(BYTE).replace("@main", "@first")
    for source in (alone, f"{other}\n{alone.replace('@main', '@second')}"):
        (tmp_path / "model.mlir").write_text(source)
        facts = kernel_facts(compile_for("gfx90a", tmp_path)[0])
        hashes.append([facts[name]["code_hash"] for name in sorted(facts)])
    assert hashes[0][0] == hashes[1][1] != hashes[1][0]


@pytest.mark.slow
@pytest.mark.parametrize(("chip", "suffix"), [("gfx942", "FNUZ"), ("gfx950", ""), ("gfx1201", "")])
def test_the_two_kinds_of_8_bit_floats_are_told_apart(tmp_path, chip, suffix):
    types = (f"f8E4M3{suffix or 'FN'}", "f32"), (f"f8E5M2{suffix}", "f32")
    (tmp_path / "model.mlir").write_text(matmuls(*types, depth=256))
    facts = kernel_facts(compile_for(chip, tmp_path)[0])
    assert [list(facts[name]["matrix_instructions"]) for name in sorted(facts)] == [["f8"], ["bf8"]]


@pytest.mark.parametrize(("first", "second", "name"), [(4, 4, "f4"), (0, 4, "f8xf4"), (2, 2, "f6")])
def test_an_instruction_for_several_formats_is_named_by_its_fields(first, second, name):
    code = struct.pack("<2I", 0xD3AD8000 | first << 8, second << 29)  # v_mfma_f32_16x16x128_f8f6f4
    assert matrix_instructions("gfx950", code) == {name: 1}


def test_passes_that_a_busy_host_stretched_are_scaled_to_the_cpu_time():
    rows = [(8, "root"), (6, "SlowPass"), (7, "'func.func' Pipeline"), (2, "CSE"), (8, "Total")]
    report = "".join(f"   {s:.4f} ( 1.0%)    1.0000 ( 1.0%)  {name}\n" for s, name in rows)
    stderr = f"warning\n===--===\n   ... Execution time report ...\n===--===\n{report}"
    assert split_pass_times(stderr, 4) == ("warning\n", {"SlowPass": 3, "CSE": 1})


def test_what_runs_only_at_loading_is_not_launched_per_call():
    def commands(place, *names):
        rows = "".join(f'0,"dispatch","@e::@{name}",,1,"",0,2\n' for name in names)
        return f'; builtin.module > {place} > stream.cmd.execute\n"Depth","Command"\n{rows}\n'

    text = ';\n\n"Copies","Dispatches"\n0,4\n\n' + commands("util.initializer", "a", "b")
    facts = read_statistics(text + commands("util.func @main", "b", "b"))
    assert (facts.dispatch_count, [k.launches for k in facts.kernels]) == (4, [0, 2])


@pytest.mark.parametrize(
    ("name", "operation", "kind", "flops"),
    [
        ("matmul_like_2x77x8x4_f16xf16xf32", "matmul_like", "matmul", 2 * 2 * 77 * 8 * 4),
        ("conv_2d_nhwc_hwcf_1x4x4x8x3x3x2_i8xi8xi32", "conv_2d_nhwc_hwcf", "convolution", 4608),
        ("attention_2x10x64x64x77", "attention", "attention", 4 * 2 * 10 * 64 * 77),
        ("batch_matmul_Dx4x4x4_bf16xbf16xf32", "batch_matmul", "matmul", None),
        ("depthwise_conv_2d_nhwc_hwc_1x4x4x8x3x3_f32", "depthwise_conv_2d_nhwc_hwc", None, None),
        ("softmax_4x4xf32_dispatch_tensor_store", "softmax", None, None),
        ("slow_memcpy", "slow_memcpy", None, None),
    ],
)
def test_a_name_tells_the_operation_and_its_work(name, operation, kind, flops):
    kernel = kernel_named(f"run_matmul$async_dispatch_12_{name}")
    assert (kernel.operation, kernel.matrix_operation, kernel.flops) == (operation, kind, flops)


@pytest.mark.slow
@given(st.text("_xD019fi$ \n", max_size=30))
def test_any_name_can_be_read(text):
    assert kernel_named(f"main_dispatch_0_{text}").name.endswith(text)


@pytest.mark.parametrize(
    ("chip", "registers", "lds", "threads", "waves"),
    [
        ("gfx90a", 64, 0, 256, 8),
        ("gfx90a", 65, 0, 256, 7),
        ("gfx90a", 512, 0, 256, 1),
        ("gfx90a", 65, 0, 1024, 4),  # Room for seven waves on each SIMD holds one such workgroup.
        ("gfx90a", 32, 33_000, 256, 1),
        ("gfx90a", 32, 21_504, 256, 3),
        ("gfx90a", 32, 21_505, 256, 2),  # One byte more takes a block more.
        ("gfx950", 32, 32_768, 256, 4),
        ("gfx1100", 32, 43_009, 128, 2),
        ("gfx1100", 97, 0, 128, 12),
        ("gfx803", 32, 0, 64, None),
    ],
)
def test_occupancy_is_set_by_the_scarcest_resource(chip, registers, lds, threads, waves):
    found = occupancy(
        chip,
        vector_registers=registers,
        scalar_registers=30,
        lds_bytes=lds,
        workgroup_size=threads,
        wave_size=32 if chip == "gfx1100" else 64,
    )
    assert found == waves
