"""Providers that are absent, nodes that fall back, and what the MIGraphX provider is given."""

import pytest

from backends.onnx_support import embedding_case, write_section
from mlassay.backends.onnxruntime import worker
from mlassay.backends.onnxruntime.int8 import read_table
from mlassay.backends.onnxruntime.providers import session_settings
from mlassay.backends.onnxruntime.sessions import provider_settings
from mlassay.cases.case import Invocation
from mlassay.config.configs import load_config
from mlassay.errors import BadFileError, UnfitError
from mlassay.graphs.onnx_outline import read_outline

MIGRAPHX = "MIGraphXExecutionProvider"
# In every build, and with no kernels, so that each node really does fall back to the CPU.
IDLE = ["AzureExecutionProvider"]


def migraphx(**options):
    return {"providers": [MIGRAPHX], "provider_options": {MIGRAPHX: options}}


def prepare_int8(target, case):
    """Do all that comes before the provider itself."""
    job = target.workspace.new_job("test", case, None)
    model = job.onnx_model()
    return target.backend._int8(job).prepare(job, model, read_outline(model.path))


@pytest.mark.slow
def test_an_absent_provider_stops_the_run_before_any_test(mlassay, tmp_path):
    config = write_section(tmp_path, "onnxruntime", {"providers": ["CpuExecutionProvider"]})
    done = mlassay("run", embedding_case(tmp_path / "case").folder, "--config-files", config)
    assert done.code == 4
    assert "the provider CpuExecutionProvider is missing" in done.output
    assert "did you mean 'CPUExecutionProvider'" in done.output


def test_a_provider_that_takes_not_even_a_matmul_is_unfit(ort):
    with pytest.raises(UnfitError, match="nodes fall back to the CPU: MatMul"):
        ort(providers=IDLE).probe()


def test_nodes_that_fall_back_fail_the_test_and_are_listed(ort, tmp_path):
    target = ort(providers=IDLE, allow_cpu_fallback=["MatMul"])
    failure = target.test(embedding_case(tmp_path / "case")).failure
    assert (failure.stage, failure.cause) == ("compile", "nodes fall back to the CPU: Add, Gather")
    assert "Gather 'lookup'" in failure.details


@pytest.mark.slow
def test_allowed_nodes_are_listed_too_and_the_cpu_is_named_as_the_device(ort, tmp_path):
    target = ort(providers=IDLE, allow_cpu_fallback=True)
    assert target.probe().driver == "CPUExecutionProvider"
    record = target.test(embedding_case(tmp_path / "case"))
    assert record.extent == "verified"
    (warning,) = record.warnings
    assert warning.startswith("3 of 3 nodes run on the CPU")
    assert "MatMul 'project'" in warning


def test_the_providers_options_are_passed_on_with_a_model_cache_of_ours(ort):
    target = ort(**migraphx(migraphx_fp16_enable=True, migraphx_mem_limit=1024))
    request = {"session": session_settings(target.config.settings.onnxruntime, None)}
    compiling = provider_settings(request | {"folder": "draft"})
    running = provider_settings(request | {"folder": "scratch", "entry": "entry"})
    passed = {"migraphx_fp16_enable": "1", "migraphx_mem_limit": "1024"}
    assert compiling == {MIGRAPHX: passed | {"migraphx_model_cache_dir": "draft"}}
    assert running == {MIGRAPHX: passed | {"migraphx_model_cache_dir": "entry"}}
    assert target.backend.precision == "f16"


@pytest.mark.slow
def test_the_provider_gets_a_table_since_without_one_it_does_not_quantize(ort, tmp_path):
    target, case = ort(**migraphx(migraphx_int8_enable=True)), embedding_case(tmp_path / "case")
    source = prepare_int8(target, case)
    assert source.model.path == case.folder / "model.onnx"
    assert read_table(source.table).limits["sum"] == pytest.approx(2, abs=0.3)
    given = session_settings(target.config.settings.onnxruntime, source.table)["providers"]
    assert given[MIGRAPHX]["migraphx_int8_calibration_table_name"] == str(source.table)


def test_what_the_provider_quantizes_by_itself_runs_unchecked(ort, tmp_path):
    target = ort(**migraphx(migraphx_int8_enable=True))
    with target.job(embedding_case(tmp_path / "case")) as job:
        (why,) = target.backend.fit_checks(job, Invocation()).unchecked
        assert "whether it lowered any operator" in why
        assert ort(**migraphx()).backend.fit_checks(job, Invocation()).unchecked == ()


def test_a_users_table_must_be_of_the_kind_that_the_provider_is_told(ort, tmp_path):
    (table := tmp_path / "trt.cache").write_text("TRT-8601-MinMaxCalibration\nsum: 3c800000\n")
    case = embedding_case(tmp_path / "case")
    options = {"migraphx_int8_enable": 1, "migraphx_int8_calibration_table_name": table.name}
    with pytest.raises(BadFileError, match=r"has TensorRT's format, but with \S+ off"):
        prepare_int8(ort(**migraphx(**options)), case)
    native = ort(**migraphx(**options, migraphx_int8_use_native_calibration_table=True))
    assert prepare_int8(native, case).table == table


@pytest.mark.parametrize("name", ["FP16_ENABLE", "MODEL_CACHE_PATH", "LOAD_COMPILED_MODEL"])
def test_variables_that_would_override_the_config_are_refused(ort, name):
    with pytest.raises(UnfitError, match=f"unset ORT_MIGRAPHX_{name}"):
        ort(environment={f"ORT_MIGRAPHX_{name}": "1"}, **migraphx()).probe()


@pytest.mark.parametrize(
    ("section", "message"),
    [
        (migraphx(migraphx_fp16_enable=1, migraphx_bf16_enable="1"), "only one of"),
        (migraphx(migraphx_model_cache_dir="/tmp"), "leave out migraphx_model_cache_dir"),
        (migraphx(migraphx_int8_enable=True) | {"int8": {}}, "not with both"),
        (migraphx(migraphx_int8_calibration_table_name="t"), "no effect without"),
        (migraphx() | {"providers": ["CPUExecutionProvider"]}, "which is not in 'providers'"),
        (migraphx() | {"calibration": {"samples": 2}}, "does not calibrate"),
    ],
)
def test_options_that_cannot_take_effect_are_refused(tmp_path, section, message):
    with pytest.raises(BadFileError, match=message):
        load_config(write_section(tmp_path, "onnxruntime", section))


def test_a_rebuilt_library_behind_migraphxs_c_wrapper_is_another_stack(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    monkeypatch.setattr(worker, "find_gpu", lambda *_: {})
    (library := tmp_path / "lib/migraphx/lib/libmigraphx_gpu.so.2").parent.mkdir(parents=True)
    checksums = []
    for content in (b"old", b"new"):
        library.write_bytes(content)
        checksums.append(worker._describe({"gpu_index": 0}, None)["checksums"])
    assert checksums[0] != checksums[1]
