"""Holds each result against its reference, as checks.json says. Exits with 1 on a mismatch."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np


def read_result(check: dict[str, Any]) -> Any:
    path = Path(check["result"])
    if path.suffix == ".npy":
        return np.load(path)
    if not hasattr(np, check["dtype"]):
        import ml_dtypes  # noqa: F401  # Gives numpy the type.
    dtype, raw = np.dtype(check["dtype"]), np.fromfile(path, np.uint8)
    if check["bits"] < 8:  # Packed, lowest bits first.
        shifts = np.arange(0, 8, check["bits"], dtype=np.uint8)
        raw = ((raw[:, None] >> shifts) & np.uint8((1 << check["bits"]) - 1)).ravel()
    if (note := path.with_suffix(".json")).exists():
        layout = json.loads(note.read_bytes())
        strides = [stride * dtype.itemsize for stride in layout["strides"]]
        return np.ndarray(layout["lens"], dtype, raw, strides=strides)
    return raw.view(dtype)[: int(np.prod(check["shape"]))].reshape(check["shape"])


def in_order_of(expected: Any, result: Any, check: dict[str, Any]) -> Any:
    """Move each element along the unordered axis to its like. Ties fill the places left over."""
    axis = check["unordered_axis"]
    ranks = np.argsort(np.argsort(expected, axis), axis)
    ordered = np.take_along_axis(np.sort(result, axis), ranks, axis)
    if check["integer"] and check["by_element"]:
        lines, wanted = np.moveaxis(ordered, axis, -1), np.moveaxis(expected, axis, -1)
        for index in np.ndindex(lines.shape[:-1]):
            found, others = np.isin(wanted[index], lines[index]), list(lines[index])
            if len(set(others)) == len(others):
                lines[index][~found] = [one for one in others if one not in wanted[index]]
                lines[index][found] = wanted[index][found]
    return ordered


def widened(values: Any, check: dict[str, Any]) -> Any:
    wide, limit = values.astype(np.result_type(values.dtype, float)), check["saturates_at"]
    return wide.clip(-limit, limit) if limit else wide


def masks_of(check: dict[str, Any]) -> Any:
    """The infinities, NaN and huge fills of a sampled output, with zeros elsewhere."""
    return np.load(check["block_sums"]).get("masks", np.zeros(1))


def has_strays(result: Any, expected: Any, check: dict[str, Any]) -> bool:
    result = widened(result, check)
    if not check["block_sums"]:
        return bool(np.isfinite(expected).all() and not np.isfinite(result).all())
    masks = widened(masks_of(check), check)
    alike = np.isclose(result, masks, check["rtol"], check["atol"], True)
    return not np.where(masks == 0, np.isfinite(result), alike).all()


def wrong_sums(result: Any, check: dict[str, Any]) -> str | None:
    """Sum the block from each sampled element to the next, with signs hashed from positions."""
    if not check["block_sums"]:
        return None
    factor = np.uint64(0x9E3779B97F4A7C15)
    mixed = np.arange(result.size, dtype=np.uint64) * factor
    signs = 1.0 - 2.0 * ((mixed ^ (mixed >> np.uint64(32))) * factor >> np.uint64(63))
    signed = np.where(masks_of(check) == 0, widened(result, check), 0) * signs
    starts = np.arange(0, result.size, check["sample_step"])
    errors = np.abs(np.add.reduceat(signed, starts) - np.load(check["block_sums"])["sums"])
    off = starts[~(errors <= np.load(check["by_element"])["sum_bounds"])]
    if not off.size:
        return None
    first = [int(index) for index in np.unravel_index(off[0], check["shape"])]
    return f"wrong numbers: {off.size} blocks have the wrong sum, the first from {first}"


def wrong_gains(actual: Any, expected: Any, check: dict[str, Any]) -> str | None:
    """Fit the result as a gain times the reference, within each part that has a bound."""
    if not check["gains"]:
        return None
    live = np.isfinite(expected) & (expected != 0)
    if (least := expected[live].min(initial=0)) <= -1e4:  # A mask.
        live &= expected > 0.99 * least
    if not live.any():
        return None
    indices = np.unravel_index(np.flatnonzero(live) * check["sample_step"], check["shape"])
    got, wanted = actual[live].astype(float), expected[live].astype(float)
    small = np.abs(wanted) <= np.quantile(np.abs(wanted), 0.1)
    parts = {"whole": np.zeros(wanted.size, int), "smallest": np.where(small, 0, 1)}
    parts |= {f"axis {axis}": index for axis, index in enumerate(indices)}
    for name, bound in check["gains"].items():
        part = parts[name]
        counts, power = np.bincount(part), np.bincount(part, wanted**2)
        gain = np.bincount(part, got * wanted) / power
        scatter = np.bincount(part, (got - gain[part] * wanted) ** 2) / (counts - 1)
        scatter *= check["copies"]  # A layer's values repeat, and a copy is no further evidence.
        off = (counts >= 16) & (np.abs(gain - 1) > bound + 8 * np.sqrt(scatter / power))
        if name == "smallest":
            off = off[:1]
        if off.any():
            return f"wrong numbers: a gain of {gain[off.argmax()]:.3f} ({name}, {off.argmax()})"
    return None


def mismatch(check: dict[str, Any]) -> str | None:
    result, expected = read_result(check), np.load(check["reference"]).ravel()
    if (list(result.shape) or [1]) != (check["shape"] or [1]):
        return f"wrong shape: got {list(result.shape)}, expected {check['shape']}"
    if check["untyped"]:  # A bare number stands for a scalar of any type.
        check["integer"] = result.dtype.kind in "iub"
        expected = expected if check["integer"] else expected.astype(float)
    elif check["integer"] and result.dtype.kind in "iu" and result.itemsize * 8 == check["bits"]:
        result = result.view(check["dtype"])  # Some tools write every integer as signed.
    if result.dtype.name != check["dtype"] and not check["untyped"]:
        return f"wrong element type: got {result.dtype.name}, expected {check['dtype']}"
    if check["sample_step"] > 1 and has_strays(result.ravel(), expected, check):
        return "NaN or infinity"
    if check["unordered_axis"] is not None:
        result = in_order_of(expected.reshape(result.shape), result, check)
    actual = result.ravel()[:: check["sample_step"]].astype(expected.dtype)
    by_element = np.load(check["by_element"]) if check["by_element"] else {}
    atol = check["atol"] * np.exp2(by_element.get("tightening", 0) / -2)
    if check["integer"]:
        off = actual != expected
        if "tightening" in by_element:
            off &= np.abs(actual.astype(float) - expected).clip(1) > atol
        for position, index in by_element.get("ties", ()):
            off[position] &= actual[position] != index
        return f"wrong integers: {off.sum()} of {actual.size} differ" if off.any() else None
    limit = check["saturates_at"] or np.inf
    if check["saturates_at"]:
        actual, expected = actual.clip(-limit, limit), expected.clip(-limit, limit)
    wrong = int((~np.isclose(actual, expected, check["rtol"], atol, True)).sum())
    finite = np.isfinite(expected)
    strays = [np.where(np.isfinite(values), 0, values) for values in (actual, expected)]
    if not np.array_equal(strays[0], strays[1], equal_nan=True):
        return f"NaN or infinity: {wrong} of {actual.size} are off"
    whole = np.linalg.norm(np.abs(expected[np.abs(expected) < limit]).astype(float))
    error = np.linalg.norm(np.abs(actual - expected)[finite].astype(float)) / whole
    if wrong or (check["relative_l2"] is not None and error > check["relative_l2"]):
        return f"wrong numbers: {wrong} of {actual.size} are off; relative L2 error {error:.3g}"
    return wrong_sums(result.ravel(), check) or wrong_gains(actual, expected, check)


if __name__ == "__main__":
    np.seterr(all="ignore")
    problems = {c["name"]: mismatch(c) for c in json.loads(Path("checks.json").read_bytes())}
    for name, problem in problems.items():
        print(f"{name}: {problem or 'matches'}")
    sys.exit(any(problems.values()))
