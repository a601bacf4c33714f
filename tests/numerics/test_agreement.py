import numpy as np
import pytest

from mlassay.numerics import agreement

LOGITS = np.array([[6, 5, 4, 3, 2, 1, 0]] * 4, np.float32)


def test_top_k_asks_for_the_float_models_best_class():
    actual = LOGITS.copy()
    actual[1:, 0] = 1.5, 0.5, np.nan
    actual[1, 4] = 0
    assert agreement.top_k(actual, LOGITS, 1).tolist() == [100, 0, 0, 0]
    assert agreement.top_k(actual, LOGITS, 5).tolist() == [100, 100, 0, 0]


def test_next_token_leaves_out_padding():
    actual = LOGITS[None].copy()
    actual[0, 2:, 0] = 0
    assert agreement.next_token(actual, LOGITS[None]).tolist() == [50]
    assert agreement.next_token(actual, LOGITS[None], np.array([[1, 0, 1, 1]])) == 100 / 3


def test_cosine_is_zero_for_zeros_and_nan_and_ignores_shared_masks():
    expected = np.array([[1, 0, -np.inf]] * 4)
    actual = np.array([[1, 1, -np.inf], [0, 0, -np.inf], [np.nan, 0, -np.inf], [1, 0, 0]])
    assert agreement.cosine(actual, expected) == pytest.approx([0.5**0.5, 0, 0, 0])
    assert agreement.cosine(np.array([[1, 0, np.inf]]), expected[:1]) == 0


def test_psnr_has_the_float_outputs_range_as_its_peak():
    expected = np.array([[-1.0, 1.0]] * 3)
    actual = expected + np.array([[0.02], [0], [np.nan]])
    assert agreement.psnr(actual, expected) == pytest.approx([40, 100, 0])
