import io

import numpy as np
import pytest

from mlassay.errors import UnfitError
from mlassay.recipes.sdxl.references import Evaluation, derive_output, sample_step

WIDE = np.linspace(-2, 2, 1001, dtype=np.float32)


def derive(narrow, wide=WIDE):
    return derive_output("tiny/case", "seeded", "f16", Evaluation("image", narrow, wide))


def test_the_tolerance_is_a_multiple_of_the_measured_error():
    output = derive(WIDE * np.float32(1.001))
    tolerance = output.spec.tolerances["f16"]
    assert (tolerance.atol, tolerance.relative_l2) == (0.008, 0.004)
    assert "largest error, 0.002, and 4 times the relative L2 error, 0.001" in tolerance.basis
    np.testing.assert_array_equal(np.load(io.BytesIO(output.files[output.spec.file])), WIDE)


def test_an_outlier_channel_does_not_set_the_bound_of_the_others():
    wide = np.random.default_rng(0).normal(0, 0.1, (77, 64)).astype(np.float32)
    wide[:, 5] *= 8000
    output = derive(wide.astype(np.float16), wide)
    tolerance = output.spec.tolerances["f16"]
    tightening = np.load(io.BytesIO(output.files[tolerance.by_element]))["tightening"]
    bounds = (tolerance.atol * np.exp2(tightening / -2)).reshape(wide.shape)
    assert np.delete(bounds, 5, 1).max() < 0.01 < np.median(bounds[:, 5])
    assert not tolerance.unchecked


def test_a_check_that_would_accept_a_5_percent_scale_is_refused():
    with pytest.raises(UnfitError, match="would accept a 5% scale"):
        derive(WIDE * 1.02)


@pytest.mark.parametrize(("narrow", "wide"), [(WIDE * 1.5, WIDE), (WIDE * 0, WIDE * 0)])
def test_a_check_that_would_accept_zeros_is_refused(narrow, wide):
    with pytest.raises(UnfitError, match="would accept all zeros"):
        derive(narrow, wide)


@pytest.mark.parametrize("precision", ["f16", "f32"])
def test_a_run_that_is_not_finite_is_refused(precision):
    broken = np.where(WIDE > 1, np.inf, WIDE)
    with pytest.raises(UnfitError, match=f"'image' is not finite in {precision}"):
        derive(broken) if precision == "f16" else derive(WIDE, broken)


def test_only_large_outputs_are_sampled_and_by_an_odd_prime():
    assert [sample_step(n) for n in (2 * 77 * 2048, 400_001, 3 * 1024 * 1024)] == [1, 3, 23]
    wide = np.sin(np.arange(3 * 512 * 512, dtype=np.float32)).reshape(3, 512, 512)
    output = derive(wide.astype(np.float16), wide)
    assert (output.spec.shape, output.spec.sample_step) == (wide.shape, 7)
    np.testing.assert_array_equal(
        np.load(io.BytesIO(output.files[output.spec.file])), wide.ravel()[::7]
    )
