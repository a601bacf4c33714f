"""Reading what migraphx-driver and the library print."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlassay.backends.migraphx.diagnostics import cause_of
from mlassay.backends.migraphx.timing import parse_report

LISTING = "@3 = gpu::convolution[padding={1, 1}](x,@1) -> float_type, {1, 4}, {4, 1}: 9ms, 80%\n\n"
OLD = (
    "Summary:\n{name}: {kernel}ms, 83%\n@param: 0.001ms, 1%\n\n"
    "Rate: 189.1/sec\nTotal time: {total}ms\nTotal instructions time: 6.1ms\n"
    "Overhead time: 0.03ms, -0.8ms\nOverhead: 1%, -15%\n"
)
NEW = (
    "Summary:\n{name}: {kernel}ms / 4 = 1.1ms, 83%\n@param: 0.001ms / 2 = 5e-04ms, 1%\n\n"
    "Batch size: 1\nRate: 189.1 inferences/sec\n"
    "Total time: 7ms (Min: 5ms, Max: 9ms, Mean: 7ms, Median: {total}ms)\n"
    "Percentiles (90%, 95%, 99%): (8ms, 8.5ms, 9ms)\nTotal instructions time: 6.1ms\n"
    "Overhead time: 0.03ms, -0.8ms\nOverhead: 1%, -15%\n"
)
times = st.floats(1e-7, 1e8).map(lambda number: f"{number:g}")
names = st.lists(st.text("abgpu_", min_size=1, max_size=9), min_size=1, max_size=3).map("::".join)


@given(st.sampled_from([OLD, NEW]), names, times, times)
def test_both_formats_give_the_time_and_the_kernels(form, name, kernel, total):
    timing = parse_report(LISTING + form.format(name=name, kernel=kernel, total=total))
    assert timing.latencies_ms == (float(total),)
    assert timing.kernels_ms == {name: float(kernel)}


@pytest.mark.slow
@given(st.integers(0, len(NEW)), st.text(max_size=20))
def test_a_damaged_report_gives_no_time_or_a_positive_one(cut, noise):
    timing = parse_report(NEW.format(name="gemm", kernel=1, total=2)[:cut] + noise)
    assert timing is None or timing.latencies_ms[0] > 0


@pytest.mark.parametrize("total", ["0", "-nan", "inf"])
def test_a_time_that_is_none_is_not_read(total):
    assert parse_report(OLD.format(name="gemm", kernel=1, total=total)) is None


@pytest.mark.parametrize("prefix", ["migraphx_parse_onnx: Error: ", "MIGraphX Error: "])
def test_both_bindings_give_the_same_cause(prefix):
    reason = "/src/op/dot.hpp:74: compute_shape: DOT: sizes {2, 3} and {4, 5} differ"
    printed = cause_of("migraphx_parse_onnx returned the status 4", f"{prefix}{reason}\n")
    assert printed == cause_of(reason, "") == "DOT: sizes {…} and {…} differ"


@pytest.mark.parametrize("prefix", ["", "2026-01-02 03:04:05.000007 [E] [main.cpp:9] "])
def test_the_drivers_banner_is_not_the_cause(prefix):
    log = (
        "2026-01-02 03:04:05.000006 [I] [main.cpp:7] Running [ MIGraphX Version: 2.16.0 ]: perf\n"
        "2026-01-02 03:04:05.000006 [WARN] [/src/driver/main.cpp:8] Unused variable\n"
    )
    assert cause_of(f"{log}{prefix}Unknown operator: a\n", "") == "Unknown operator: a"
    assert cause_of(log, "") == "MIGraphX gives no reason"
