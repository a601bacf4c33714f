"""What `mlassay sensitivity` found, for a terminal."""

from collections.abc import Iterator, Sequence

from mlassay.sensitivity.findings import NodeHarm, OutputCost, Remedy, Sensitivity
from mlassay.text.markdown import Table
from mlassay.text.wording import counted

_COLUMNS = ("Error", "Operator", "Tensor", "Range", "Peak/RMS", "Outliers", "Node")


def describe_costs(found: Sensitivity, shown: int) -> Iterator[str]:
    """`shown` is the number of nodes to list."""
    yield from (f"warning: {warning}" for warning in found.warnings)
    source = "a table"
    if found.calibration_samples:
        source = counted(found.calibration_samples, "sample")
    simulated = "" if found.measured else " (simulated)"
    yield f"{found.case} under {found.config}{simulated}, calibrated on {source}:"
    yield from map(_output_line, found.outputs)
    yield ""
    yield f"Simulated, all {len(found.nodes)} nodes give {found.simulated_error:.3g}. Each alone:"
    yield Table(_COLUMNS, list(map(_node_cells, found.nodes[:shown]))).aligned(indent="  ")
    if rest := found.nodes[shown:]:
        yield f"  and {len(rest)} more, of at most {rest[0].error:.3g}"
    if (error := found.per_channel_error) is not None:
        yield f"With a scale for each channel of a weight, all nodes give {error:.3g}."


def describe_remedy(remedy: Remedy, found: Sensitivity) -> Iterator[str]:
    yield ""
    goal = f"For an error of {remedy.target:g},"
    if remedy.float_nodes:
        count = f"{len(remedy.float_nodes)} of {len(found.nodes)}"
        scales = " use per-channel scales and" if remedy.per_channel else ""
        yield f"{goal}{scales} leave {count} nodes in float:"
        yield from (f"  {name}" for name in remedy.float_nodes)
    elif remedy.per_channel and not remedy.obstacle:
        yield f"{goal} use per-channel scales."
    elif not remedy.obstacle:
        yield f"The error is within {remedy.target:g} as it is."
    if remedy.outputs != found.outputs:
        yield "That gives:" if found.measured else "Simulated, and not yet run, that gives:"
        yield from map(_output_line, remedy.outputs)
    if remedy.obstacle:
        yield f"No config was written: {remedy.obstacle}."
    elif any(output.share_different for output in remedy.outputs):
        yield "warning: integers must match exactly, so the test will fail on those that differ"


def _output_line(cost: OutputCost) -> str:
    if cost.share_different is not None:
        return f"  {cost.name}: {cost.share_different:.2%} of the integers differ"
    return f"  {cost.name}: relative L2 error {cost.relative_l2:.3g}, cosine {cost.cosine:.4f}"


def _node_cells(node: NodeHarm) -> Sequence[str]:
    tensor = node.tensors[0]
    return (
        f"{node.error:.3g}",
        node.operator,
        tensor.role,
        f"{tensor.low:.4g} to {tensor.high:.4g}",
        f"{tensor.peak_to_rms:.0f}",
        f"{tensor.outlier_share:.2%}",
        node.name,
    )
