"""A row's last chunk reads on into the next rows, and nothing that it finds there may matter."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sparsekit as sk
from sparsekit.kernels import host
from tests.helpers import assert_product, draw, with_row_lengths


@pytest.fixture(params=[np.int32, np.int64])
def ragged(request, rng):
    """Large and uneven enough for rows of every length to go in chunks."""
    S = with_row_lengths(rng, rng.integers(20, size=9000), 5000)
    S.indices, S.indptr = S.indices.astype(request.param), S.indptr.astype(request.param)
    return S


def test_a_row_has_the_same_bits_in_chunks_as_in_a_small_matrix(ragged, rng):
    x = draw(rng, 5000)
    whole = sk.spmv(ragged, x)
    assert_product(whole, ragged, x)
    assert_array_equal(whole[:500], sk.spmv(ragged[:500], x))


def test_a_nan_stays_out_of_the_row_before(ragged, rng):
    x = draw(rng, 5000)
    ragged.data[::101], x[::97] = np.nan, np.nan
    assert_array_equal(np.isnan(sk.spmv(ragged, x)), np.isnan(ragged @ x))


@pytest.mark.parametrize("bad", [-1, 5000])
def test_an_index_just_outside_is_caught_at_every_place(ragged, bad):
    for S in ragged, ragged[:500]:
        for entry in *range(100), *range(-40, 0):
            good, S.indices[entry] = S.indices[entry], bad
            with pytest.raises(IndexError):
                host.multiply(S, np.ones(5000))
            S.indices[entry] = good


def test_unused_room_after_the_last_row_may_hold_any_indices(ragged, rng):
    x = draw(rng, 5000)
    expected = host.multiply(ragged, x)
    ragged.indices = np.pad(ragged.indices, (0, 20), constant_values=-1)
    ragged.data = np.pad(ragged.data, (0, 20))
    assert_array_equal(host.multiply(ragged, x), expected)
