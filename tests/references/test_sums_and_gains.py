"""Block sums and gains: what they catch, that right runs pass, and that reproducers agree."""

import json
import runpy
from dataclasses import replace

import numpy as np
import pytest

from mlassay.backends.interface import Reproducer
from mlassay.cases.builder import CaseBuilder
from mlassay.cases.case import FileFinder
from mlassay.cases.values import load_reference
from mlassay.errors import BadFileError
from mlassay.numerics.block_sums import signs_at
from mlassay.numerics.compare import Reference, compare
from mlassay.numerics.tolerance import Tolerance
from mlassay.references.proof import proven
from mlassay.references.sampling import sampled
from mlassay.references.tolerances import derive_check
from mlassay.storage.cache import Cache
from mlassay.triage.repro import _add_checks

F32 = np.dtype("f4")
IMAGE = np.random.default_rng(0).normal(size=(3, 40, 50)).astype(F32)


def noisy(values, noise, seed):
    return (values + np.random.default_rng([1, seed]).normal(0, noise, values.shape)).astype(F32)


def check_of(values, noise, precision="f32", runs=8, **options):
    made = [noisy(values, noise, seed) for seed in range(runs)]
    return derive_check("y", F32, values, made, precision, "a test", **options)


@pytest.fixture
def stored(tmp_path):
    """Write a check into a case, and read it back."""

    def store(check, most_kept=None, spoil=lambda folder: None):
        case = CaseBuilder(onnx="model.onnx")
        (output,) = case.set_outputs({"f32": {"y": check}}, most_kept)
        case.write(tmp_path / "case")
        spoil(tmp_path / "case")
        files = FileFinder(case.case(tmp_path / "case"), Cache(tmp_path / "cache"))
        return load_reference(output, "f32", files)

    return store


@pytest.fixture
def verdict(tmp_path, monkeypatch):
    """Compare, and hold a reproducer's script to the same verdict."""
    monkeypatch.chdir(tmp_path)

    def judge(answer, check):
        answer = answer.astype(F32)
        np.save("result.npy", answer)
        _add_checks(Reproducer(tmp_path, results=["result.npy"]), [check])
        (entry,) = json.loads((tmp_path / "checks.json").read_text())
        with np.errstate(all="ignore"):
            said = runpy.run_path("compare.py")["mismatch"](entry) or ""
        found = compare(answer, check)
        assert said.partition(":")[0] == found.problem
        return found

    return judge


def changed(values, index, value):
    copy = values.copy()
    copy[index] = value
    return copy


def test_the_signs_of_stored_sums_never_change():
    assert (
        "".join("+-"[sign < 0] for sign in signs_at(np.arange(16)).tolist()) == "+---++-++--+---+"
    )


def test_one_wrong_element_between_samples_is_red_and_is_located(stored, verdict):
    check = stored(check_of(IMAGE, 1e-3), most_kept=1000)
    assert (check.sample_step, check.unchecked) == (7, [])
    assert verdict(noisy(IMAGE, 1e-3, 99), check).matches
    details = verdict(changed(IMAGE, (1, 20, 5), 9), check).details
    assert "1 of 858 blocks of 7 elements" in details
    assert "[1, 20, 3] to [1, 20, 9]: got" in details


def test_errors_within_the_bound_of_each_element_pass_the_sums(verdict):
    check = sampled(Reference("y", IMAGE.shape, F32, IMAGE, Tolerance(atol=0.01)), 31)
    worst = 0.0099 * signs_at(np.arange(IMAGE.size)).reshape(IMAGE.shape)
    assert verdict(IMAGE + worst, check).matches


@pytest.mark.parametrize("mask", [np.nan, np.inf, -np.inf, -1e9])
def test_a_sampled_reference_may_hold_masks(stored, verdict, mask):
    values = np.where(np.tri(40, 50, dtype=bool), IMAGE, np.float32(mask))
    check = stored(Reference("y", values.shape, F32, values, Tolerance(atol=1e-3)), 1000)
    assert verdict(values, check).matches
    for index, value in [((0, 0, 1), 0), ((0, 1, 1), mask), ((0, 1, 1), 9), ((0, 0, 1), -mask)]:
        answer = changed(values, index, value)  # None of these elements is sampled.
        if not np.array_equal(answer, values, equal_nan=True):
            assert not verdict(answer, check).matches

    sample_alone = replace(check, blocks=None)
    assert verdict(values, sample_alone).matches
    assert "only 1 element in 7 is compared" in sample_alone.unchecked


def test_the_proof_notes_sums_that_are_too_loose():
    values = IMAGE * np.array([1, 1e-4, 1], F32)[:, None, None]
    check = sampled(Reference("y", values.shape, F32, values, Tolerance(atol=0.01)), 7)
    assert any("stretches of elements" in note for note in proven(check, "f32").unchecked)
    loose = replace(check, blocks=replace(check.blocks, bounds=check.blocks.bounds + 100))
    assert any("between the samples" in note for note in proven(loose, "f32").unchecked)


def test_sums_of_another_output_are_refused(stored):
    def spoil(folder):
        np.savez(folder / "output_0.sums.npz", sums=np.zeros(3))

    with pytest.raises(BadFileError, match="does not hold sums"):
        stored(check_of(IMAGE, 1e-3), 1000, spoil)


def test_a_gain_sees_small_values_under_int8_noise_and_no_right_run_is_red(stored, verdict):
    check = stored(check_of(IMAGE, 0.05, "int8", runs=1, by_element=False))
    assert (check.tolerance.gains, check.unchecked) == ({"whole": 0.025, "smallest": 0.5}, [])
    assert all(compare(noisy(IMAGE, 0.09, seed), check).matches for seed in range(100, 300))
    assert verdict(noisy(IMAGE, 0.05, 99), check).matches

    flushed = np.where(np.abs(IMAGE) <= np.quantile(np.abs(IMAGE), 0.1), 0, IMAGE)
    assert "the smallest 10% of the values: 0.000 times" in verdict(flushed, check).details
    assert "the whole output: 1.05" in verdict(noisy(IMAGE * 1.05, 0.05, 99), check).details


def test_a_gain_names_a_lost_slice(verdict):
    values = np.random.default_rng(0).uniform(-1, 1, (64, 200)).astype(F32)
    check = check_of(values, 0.08, "quantized", by_element=False)
    assert "axis 1" in check.tolerance.gains
    assert verdict(noisy(values, 0.08, 99), check).matches
    lost = changed(values, (slice(None), 17), 0)
    assert "slice 17 along axis 1: 0.000 times" in verdict(lost, check).details


def test_no_gain_is_bounded_where_a_right_kernel_may_return_zero():
    tail = np.exp(np.linspace(-20, 0, 2000)).astype(F32)  # As of a sigmoid.
    for precision in ("f32", "int8", "quantized"):
        check = check_of(tail, 1e-7, precision)
        assert "smallest" not in check.tolerance.gains
        assert compare(np.where(tail < 1e-7, 0, tail), check).matches
