"""The kernels that part and join a rank's rows, against SciPy and NumPy."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal

from sparsekit.kernels.algebra import MUTUAL, STRONG, WEAK, CsrArrays
from sparsekit.kernels.host import halo


def arrays(S):
    return CsrArrays(S.data, S.indices, S.indptr, S.shape)


def scipys(A):
    return sp.csr_array(A[:3], A.shape)


@pytest.mark.parametrize(("n", "density"), [(9, 0), (30, 0.2), (60_000, 2e-4)])
def test_a_matrix_is_cut_and_joined_again(rng, n, density):
    S, own = sp.random_array((n, n), density=density, format="csr", rng=rng), range(n // 3, n - 2)
    entries = np.flatnonzero((S.indices < own.start) | (S.indices >= own.stop))
    inside, gone = halo.cut(arrays(S), entries, own)
    outside = CsrArrays(S.data[entries], S.indices[entries], gone, S.shape)
    assert (scipys(inside) != S[:, own.start : own.stop]).nnz == 0
    order = rng.permutation(n)
    moved = inside._replace(indices=inside.indices + own.start, shape=S.shape)
    assert (scipys(halo.appended(moved, order, arrays(scipys(outside)[order]))) != S).nnz == 0


def test_several_rows_may_be_appended_to_one():
    A, B = (arrays(sp.csr_array(np.array(M, float))) for M in ([[1, 0], [0, 0]], [[2, 3], [0, 4]]))
    joined = halo.appended(A, np.array([0, 0]), B)
    assert [part.tolist() for part in joined[:3]] == [[1, 2, 3, 4], [0, 0, 1, 1], [0, 4, 4]]


def test_a_row_waits_if_most_of_its_mutual_neighbours_are_elsewhere():
    M, S, W = MUTUAL, STRONG, WEAK
    A, grades = arrays(sp.csr_array(np.ones((4, 4)))), np.int8([S, M, M, M] * 3 + [S, M, S, S])
    wanted = [[S, M, M, W], [S, M, M, M], [W, W, W, W], [S, M, W, W]]
    assert halo.within(A, np.array([3, 10, 11, 14, 15]), grades).reshape(4, 4).tolist() == wanted


@pytest.mark.parametrize("count", [0, 1, 5000])
def test_unique_is_numpys_though_the_keys_collide(rng, count):
    keys = rng.integers(40, size=count) + (rng.integers(50, size=count) << 35)
    for found, wanted in zip(halo.unique(keys), np.unique(keys, return_inverse=True), strict=True):
        assert_array_equal(found, wanted)
