import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from mlassay.cases.flag_syntax import parse_flag, read_flag_file, read_invocation
from mlassay.cases.flag_values import ValueReader
from mlassay.errors import BadFileError
from mlassay.numerics.compare import compare
from mlassay.numerics.element_types import DTYPES, describe


@pytest.fixture
def read(tmp_path):
    def read(text, config_flags=()):
        (tmp_path / "flags.txt").write_bytes(text.encode())
        flags = [parse_flag(flag, "config.json") for flag in config_flags]
        return read_invocation(flags + read_flag_file(tmp_path / "flags.txt"), tmp_path.joinpath)

    return read


@pytest.mark.parametrize(
    ("text", "dtype", "values"),
    [
        ("2x2xf32=[[1 2][3 4]]", "f32", [[1, 2], [3, 4]]),
        ("3xi32=1, -2,3", "i32", [1, -2, 3]),
        ("2xf16=1.5f", "f16", [1.5, 1.5]),
        ("2xbf16", "bf16", [0, 0]),
        ("2xf8E4M3FN=", "f8E4M3FN", [0, 0]),
        ("f64=+1e-3", "f64", 0.001),
        ("2xf32=+1 -inf", "f32", [1, -np.inf]),
        ("2xi8=255 -1", "i8", [-1, -1]),
        ("3xui16=010 0x10 65535", "ui16", [8, 16, 65535]),
        ("2xi1=01 00", "i1", [True, False]),
        ("2xsi4=-8 7", "i4", [-8, 7]),
        ("0xf32", "f32", []),
        ("&1xui64=18446744073709551615", "ui64", [2**64 - 1]),
    ],
)
def test_inline_values(text, dtype, values):
    (tensor,) = ValueReader(None).read(text).tensors
    assert tensor.dtype == DTYPES[dtype]
    assert tensor.tolist() == values


@given(arrays(st.sampled_from(["f2", "f4", "f8", "i1", "u2", "i8"]), array_shapes(min_dims=0)))
def test_any_printed_tensor_reads_back(tensor):
    text = f"{describe(tensor.shape, tensor.dtype)}={' '.join(map(repr, tensor.ravel().tolist()))}"
    np.testing.assert_array_equal(ValueReader(None).read(text).tensors[0], tensor, strict=True)


@given(st.text("0123456789xfi=[] ,.-+&*ebu8(", max_size=14))
def test_any_text_gives_a_value_or_a_reason(text):
    try:
        outcome = ValueReader(None).read(text).tensors
    except ValueError as error:
        outcome = str(error)
    assert outcome


def test_files_are_read_from_the_start_or_onwards(read, tmp_path):
    (tmp_path / "y.bin").write_bytes(np.arange(4, dtype="i4").tobytes())
    with (tmp_path / "y.npy").open("wb") as file:
        for number in (7, 8, 9):
            np.save(file, np.array([number]))
    values = ["2xi32=@y.bin", "2xi32=+y.bin", "1xi32=@y.bin", "(ignored)", "@y.npy", "*y.npy"]
    references = read("".join(f"--expected_output={value}\n" for value in values)).references
    assert [r and r.values.tolist() for r in references] == [
        [0, 1],
        [2, 3],
        [0],
        None,
        [7],
        [8],
        [9],
    ]


def test_a_file_as_people_save_it_reads_like_a_clean_one(read):
    clean = read("--input=2xf32=1 2\n--function=f\n")
    assert read('\ufeff# x\r\n\r\n  --input="2xf32=1 2" \r\n// y\r\n--function = f') == clean


def test_a_configs_inputs_come_first_and_the_files_threshold_wins(read):
    config = ["--input=1", "--expected_f16_threshold=0.8f", "--expected_f32_threshold=0.5"]
    lines = ["--input=2", "--expected_output=f16=1", "--expected_output=f32=1"]
    invocation = read("\n".join([*lines, "--expected_f32_threshold=0.25"]), config)
    assert [argument.value for argument in invocation.arguments] == ["1", "2"]
    tolerances = [reference.tolerance for reference in invocation.references]
    assert [(t.atol, t.relative_l2) for t in tolerances] == [(0.8, None), (0.25, None)]


def test_exact_mode_allows_nothing(read):
    (reference,) = read("--expected_output=f32=1\n--equality_mode=exact").references
    assert not compare(np.array(1.00001, "f4"), reference).matches


def test_a_bare_number_takes_the_scalars_type(read):
    (reference,) = read("--expected_output=3").references
    assert compare(np.array(3, "i4"), reference).matches
    assert compare(np.array(3.00001, "f4"), reference).matches
    assert not compare(np.array(4, "i4"), reference).matches


def test_ignoring_every_result_checks_nothing(read):
    assert read("--expected_output=(ignored)").references == ()


def test_other_flags(read, tmp_path):
    (tmp_path / "more.txt").write_text("--parameters=model=w.irpa\n--module=b.vmfb")
    (tmp_path / "b.vmfb").write_bytes(b"IREE")
    invocation = read("--flagfile=more.txt\n--output=@out.npy\n--parameter_mode=preload")
    assert [(w.scope, w.source.name) for w in invocation.weights] == [("model", "w.irpa")]
    assert invocation.extra_modules == (tmp_path / "b.vmfb",)
    assert invocation.run_flags == ("--parameter_mode=preload",)


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("--expected_ouput=f32=1", "did you mean 'expected_output'"),
        ("--input=2xfp32=1", "did you mean 'f32'"),
        ("--input=3xf32=1 2", "takes 3 values or 1, not 2"),
        ("--input=2xf32=1 two", "'two' is not a number"),
        ("--input=i8=300", "does not fit"),
        ("--input=@x.bin", "needs its shape and type"),
        ("--input=3xf32=@x.bin", "x.bin is too short"),
        ("--input=@x.npy", "x.npy is not a whole .npy array"),
        ("--input=99999999x99999999xf32", "limit"),
        ("--expected_f32_threshold=nan", "not a finite threshold"),
        ("--flagfile=flags.txt", "nest more than"),
        ("input=1", "--name=value"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(read, tmp_path, line, says):
    for name in ("x.bin", "x.npy"):
        (tmp_path / name).write_bytes(bytes(8))
    with pytest.raises(BadFileError, match=r"flags\.txt:2: ") as raised:
        read(f"# comment\n{line}\n")
    assert says in str(raised.value)


def test_no_part_of_a_reference_is_dropped(read, tmp_path):
    with (tmp_path / "two.npy").open("wb") as file:
        np.save(file, np.ones(2, "f4"))
        np.save(file, np.zeros(2, "f4"))
    with pytest.raises(BadFileError, match=r"two\.npy is too long"):
        read("--expected_output=@two.npy")
    assert len(read("--expected_output=*two.npy").references) == 2
    assert len(read("--input=*two.npy\n--expected_output=@two.npy").references) == 1
    with pytest.raises(BadFileError, match="70000 does not fit in f16"):
        read("--expected_output=2xf16=inf 70000")
    assert read("--input=f16=-1e9").arguments[0].value == "f16=-1e9"


def test_bf16_as_numpy_saves_it_is_an_input_and_a_reference(read, tmp_path):
    np.save(tmp_path / "x.npy", x := np.array([1.5, -2], DTYPES["bf16"]))
    call = read("--input=@x.npy\n--expected_output=@x.npy")
    assert compare(x, call.references[0]).matches
    assert compare(call.arguments[0].value, call.references[0]).matches


def test_a_raw_file_of_a_wider_type_is_refused(read, tmp_path):
    (tmp_path / "x.bin").write_bytes(np.ones(2, "f8").tobytes())
    with pytest.raises(BadFileError, match=r"x\.bin is too long"):
        read("--input=2xf32=@x.bin")


@pytest.mark.parametrize("flag", ["--input", "--expected_output"])
def test_all_of_an_empty_file_is_not_nothing(read, tmp_path, flag):
    (tmp_path / "empty.npy").touch()
    with pytest.raises(BadFileError, match=r"empty\.npy is not a whole \.npy array"):
        read(f"{flag}=*empty.npy")


@pytest.mark.parametrize("values", ["1\N{NO-BREAK SPACE}2", "+1 2"])
def test_the_tool_gets_values_in_a_form_that_it_reads_alike(read, values):
    (argument,) = read(f"--input=2xf32={values}").arguments
    assert argument.value == "2xf32=1 2"
