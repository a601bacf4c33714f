import hashlib

import numpy as np
import pytest

from mlassay.numerics.seeded import seeded_chunks, seeded_tensor

F32 = np.dtype("f4")


def test_the_values_never_change():
    # Stored references depend on these bytes. The tensor spans two chunks.
    tensor = seeded_tensor(0, "conv_in.weight", (3, 1 << 19), np.dtype("f2"), 0.0, 0.5)
    pinned = "56515179ca21e5868eba43569c3fd3c6bebf5250da29464b8cef44f4717e37af"
    assert hashlib.sha256(tensor.tobytes()).hexdigest() == pinned


def test_the_seed_and_the_name_each_change_the_values():
    keys = [(0, "a"), (1, "a"), (0, "b")]
    assert len({seeded_tensor(*key, (8,), F32, 0, 1).tobytes() for key in keys}) == 3


def test_floats_are_uniform_around_the_center():
    values = seeded_tensor(0, "w", (100_000,), F32, 1.0, 0.25)
    assert 0.75 < values.min() < values.max() < 1.25
    assert values.std() == pytest.approx(0.25 / 3**0.5, rel=0.01)


def test_integers_cover_their_range_and_no_more():
    assert set(seeded_tensor(0, "ids", (1000,), np.dtype("i8"), 5, 5)) == set(range(10))


def test_a_huge_tensor_comes_in_small_pieces():
    assert next(seeded_chunks(0, "w", 10**12, F32, 0, 1)).nbytes <= 4 << 20
