import re

import pytest

from mlassay.bench.baselines import Baselines, check_all
from mlassay.bench.comparison import Rules, compare_runs
from mlassay.bench.layers import find_cliffs, layer_results
from mlassay.kernels import Kernel
from mlassay.records import Extent, LayerFacts
from mlassay.report.benchmarks import render_benchmarks, what_was_measured
from mlassay.report.comparison import render_comparison
from mlassay.report.summary import render_summary
from mlassay.text.markdown import SUMMARY_LIMIT
from perf_samples import WRONG_OUTPUT, benchmark, run_of


def layer(family, size, ms, *, count=1, model="unet", mfma=None, **record):
    """Its arithmetic is a GFLOP for each unit of its size."""
    facts = LayerFacts(
        kind="attention",
        dtype="f16",
        sizes={},
        flops=size * 10**9,
        family=family,
        size=f"q{size}",
        model=model,
        count=count,
    )
    times = [ms] * 3 if ms else []
    made = benchmark(model or "shapes", times, variant=f"{family}_q{size}", layer=facts, **record)
    if mfma is not None:
        used = {"f16": 8} if mfma else {}
        kernel = Kernel(name="main", matrix_operation="attention", matrix_instructions=used)
        made.record.kernels = [kernel]
    return made


def on_pytorch(*layers):
    for one in layers:
        one.record.config = one.record.stack.backend = one.record.binary_sha256 = "pytorch"
    return run_of(*layers)


def unfolded_lines(markdown):
    """A fold counts as one line. Folds may lie within folds."""
    depth, lines = 0, []
    for line in markdown.splitlines():
        if depth == 0 and line and not re.match(r"\| -", line):
            lines.append(line)
        depth += line.count("<details>") - line.count("</details>")
    return lines


@pytest.mark.parametrize(
    ("sizes", "cliff"),
    [
        ({1024: 0.3, 988: 24}, ("q988", "q1024", 80)),
        ({100: 1, 400: 16, 500: 15}, ("q400", "q100", 4)),
        ({100: 1, 400: 8}, None),
        ({1: 0.02, 1000: 0.05}, None),  # The small one only pays for its launch.
        ({100: 1, 101: None}, None),
    ],
)
def test_a_cliff_is_slower_for_its_arithmetic_and_outright(sizes, cliff):
    layers = [layer("attention", size, ms) for size, ms in sizes.items()]
    layers += [layer("conv", 100, 1e-3), layer("attention", 100, 1e-3, config="other")]
    found = find_cliffs(layer_results((one, None) for one in layers))
    named = [(c.bad.layer.size, c.good.layer.size, round(c.factor)) for c in found]
    assert named == ([cliff] if cliff else [])


def test_a_test_run_names_the_layer_that_loses_its_matrix_cores():
    layers = [layer("self", size, None, mfma=size != 988) for size in (4096, 1024, 988)]
    layers += [layer("cross", size, None, mfma=False) for size in (1024, 988)]
    layers += [layer("matmul", size, None, mfma=size > 2) for size in (154, 2)]
    summary = render_summary(run_of(*layers).as_test_results())
    assert unfolded_lines(summary)[1:5] == [
        "### Cliffs",
        "| Layer | Size | Cliff | Against | Bad sizes |",
        "| self | q988 | loses its matrix cores | q1024 | 1 |",
        "| Case | cpu |",
    ]


def test_a_comparison_gives_ratios_shares_and_the_geometric_mean():
    new = run_of(
        layer("conv", 10, 2, count=3), layer("norm", 1, 2), layer("bad", 1, None, **WRONG_OUTPUT)
    )
    old = on_pytorch(
        layer("conv", 10, 0.25, count=3, extent=Extent.RAN_UNCHECKED),
        layer("norm", 1, 1, extent=Extent.RAN_UNCHECKED),
        layer("bad", 1, 9),
    )
    lines = unfolded_lines("\n".join(render_comparison(compare_runs(old, new, Rules()))))
    assert lines[:2] == [
        "## ❌ Slower than the other stack: 1 failed, 2 slower",
        "cpu takes 4.000 times as long as pytorch (95% interval 4.000 to 4.000), as the geometric "
        "mean of 2 benchmarks that ran unchecked on one side or both.",
    ]
    assert "| unet | 2 of 3 (unchecked) | 8.000 ms | 3.875 | 1.750 ms | 4.6x |" in lines
    assert (
        "| conv_q10 (unchecked) | 2.000 ms | 5.000 | 0.2500 ms | 8.0x | unet | 3 | 75.0% |" in lines
    )


def test_a_run_is_held_against_its_baselines_as_a_whole(tmp_path):
    baselines = Baselines(tmp_path)
    baselines.update([benchmark("a", [1] * 3), benchmark("b", [1] * 3)])
    run = run_of(benchmark("a", [1] * 3), benchmark("b", [4] * 3))
    sections = list(render_benchmarks(run, check_all(run.benchmarks, baselines, Rules())))
    assert sections[1].startswith("This run takes 2.000 times as long as its baselines")


def test_thousands_of_layers_read_in_one_screen_and_fit_a_summary():
    def side(slow):
        layers = []
        for number in range(1200):
            family, size = divmod(number, 12)
            ms = 50 if slow and size == 0 else 1
            failure = WRONG_OUTPUT if slow and size == 1 else {}
            name, model = f"family{family}", f"model{size}"
            layers.append(layer(name, 100 + size, None if failure else ms, model=model, **failure))
        return layers

    new, old = run_of(*side(slow=True)), on_pytorch(*side(slow=False))
    sections = list(render_comparison(compare_runs(old, new, Rules())))
    assert len(unfolded_lines("\n".join(sections))) < 45
    some = run_of(*new.benchmarks[:150]).as_test_results()
    assert len(unfolded_lines(render_summary(some))) < 25
    sections += [*what_was_measured(new), *what_was_measured(old)]
    assert len("\n\n".join(sections).encode()) < SUMMARY_LIMIT
