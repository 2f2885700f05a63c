"""The kernels that part and join a rank's rows, against SciPy and NumPy."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal

from sparsekit.kernels.algebra import CsrArrays
from sparsekit.kernels.host import halo


def arrays(S):
    return CsrArrays(S.data, S.indices, S.indptr, S.shape)


def scipys(A):
    return sp.csr_array(A[:3], A.shape)


@pytest.mark.parametrize(("n", "density"), [(9, 0), (30, 0.2), (60_000, 2e-4)])
def test_a_matrix_is_cut_and_joined_again(rng, n, density):
    S, own = sp.random_array((n, n), density=density, format="csr", rng=rng), range(n // 3, n - 2)
    inside, outside = halo.cut(arrays(S), own)
    assert (scipys(inside) != S[:, own.start : own.stop]).nnz == 0
    order = rng.permutation(n)
    moved = inside._replace(indices=inside.indices + own.start, shape=S.shape)
    assert (scipys(halo.appended(moved, order, arrays(scipys(outside)[order]))) != S).nnz == 0


def test_several_rows_may_be_appended_to_one():
    A, B = (arrays(sp.csr_array(np.array(M, float))) for M in ([[1, 0], [0, 0]], [[2, 3], [0, 4]]))
    joined = halo.appended(A, np.array([0, 0]), B)
    assert [part.tolist() for part in joined[:3]] == [[1, 2, 3, 4], [0, 0, 1, 1], [0, 4, 4]]


@pytest.mark.parametrize("count", [0, 1, 5000])
def test_unique_is_numpys_though_the_keys_collide(rng, count):
    keys = rng.integers(40, size=count) + (rng.integers(50, size=count) << 35)
    for found, wanted in zip(halo.unique(keys), np.unique(keys, return_inverse=True), strict=True):
        assert_array_equal(found, wanted)
