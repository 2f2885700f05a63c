"""Sparse times sparse, transposition and scaling, against dense NumPy."""

import numpy as np
import pytest
import scipy.sparse

from sparsekit.kernels import get_backend
from tests.helpers import DEVICES, HAS_GPU, draw


@pytest.fixture(params=[name for name in ("cpu", "cuda") if name in DEVICES])
def backend(request):
    return get_backend(request.param)


def random(shape, density, dtype, seed):
    return scipy.sparse.random_array(shape, density=density, dtype=dtype, rng=seed).tocsr()


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize(
    ("m", "k", "n", "density"),
    [(0, 3, 4, 1), (3, 0, 4, 1), (5, 7, 0, 1), (40, 30, 50, 0.03), (900, 700, 300, 0.12)],
)
def test_products_and_transposes(backend, dtype, m, k, n, density):
    if backend.name != "cpu" and not HAS_GPU:
        m, k, n = min(m, 90), min(k, 40), min(n, 300)
    algebra, A, B = (
        backend.algebra,
        random((m, k), density, dtype, 0),
        random((k, n), density, dtype, 1),
    )
    C = algebra.multiply(algebra.put(A), algebra.put(B))
    expected = A.toarray() @ B.toarray()
    np.testing.assert_allclose(algebra.get(C).toarray(), expected, rtol=1e-13, atol=1e-13)
    assert len(C.data) == np.count_nonzero(expected)
    again = algebra.multiply(algebra.put(A * 2), algebra.put(B), pattern=C)
    np.testing.assert_allclose(algebra.get(again).toarray(), 2 * expected, rtol=1e-13, atol=1e-13)
    transposed = algebra.get(algebra.transpose(algebra.put(A)))
    assert transposed.has_canonical_format
    np.testing.assert_array_equal(transposed.toarray(), A.toarray().T)


def test_the_diagonal_and_scaling(backend):
    algebra, A = backend.algebra, random((60, 60), 0.3, np.float64, 2)
    rows, columns = np.arange(1.0, 61), np.linspace(1, 2, 60)
    diagonal = backend.to_host(algebra.diagonal(algebra.put(A)))
    np.testing.assert_array_equal(diagonal, np.diag(A.toarray()))
    scaled = algebra.scale(algebra.put(A), *map(backend.to_device, (rows, columns)), np.dtype("f"))
    assert algebra.get(scaled).dtype == np.float32
    np.testing.assert_allclose(
        algebra.get(scaled).toarray(), rows[:, None] * A.toarray() * columns, rtol=1e-7
    )


def with_lengths(rng, lengths, n):
    rows = [np.sort(rng.choice(n, length, replace=False)) for length in lengths]
    indptr = np.cumsum([0, *lengths])
    arrays = draw(rng, indptr[-1]), np.concatenate([np.zeros(0, int), *rows]), indptr
    return scipy.sparse.csr_array(arrays, (len(lengths), n))


@pytest.mark.parametrize("n", [200, 70_000], ids=["offsets", "columns"])
@pytest.mark.parametrize(
    "lengths", [[], [0, 0], [3] * 130, [1, 9] * 130, [1, 9] * 130 + [150, 0, 70]], ids=len
)
def test_a_packed_matrix_multiplies_and_comes_back_whole(backend, rng, lengths, n):
    A, x = with_lengths(rng, lengths, n), draw(rng, n)
    packed = backend.algebra.pack(backend.algebra.put(A))
    y = backend.to_host(packed.multiply(backend.to_device(x)))
    np.testing.assert_allclose(y, A.toarray() @ x, rtol=1e-12, atol=1e-13)
    back = packed.unpack()
    for name in "data", "indices", "indptr":
        np.testing.assert_array_equal(getattr(back, name), getattr(A, name))


@pytest.mark.parametrize("wide", [1, 2])
def test_the_cpus_products_take_indices_of_mixed_widths(wide):
    algebra, A, P = get_backend("cpu").algebra, *(random((60, n), 0.1, float, n) for n in (60, 20))
    factors = [algebra.put(part) for part in (P.T.tocsr(), A, P)]
    M = factors[wide]
    factors[wide] = M._replace(indices=M.indices.astype(int), indptr=M.indptr.astype(int))
    found = algebra.galerkin(*factors, 400)
    np.testing.assert_allclose(algebra.get(found).toarray(), (P.T @ A @ P).toarray(), rtol=1e-13)


def test_sums_that_cancel_stay_in_the_pattern(backend):
    algebra = backend.algebra
    A, B = (algebra.put(scipy.sparse.csr_array(M)) for M in ([[1.0, -1.0]], [[2.0], [2.0]]))
    assert backend.to_host(algebra.multiply(A, B).data).tolist() == [0]


@pytest.mark.parametrize("backend", ["cuda"] * ("cuda" in DEVICES), indirect=True)
def test_a_product_in_bands_is_sorted_and_repeats(backend, rng, monkeypatch):
    monkeypatch.setattr("sparsekit.kernels.cuda.algebra.product._TERMS_AT_ONCE", 40)
    A, B = with_lengths(rng, [0, 2, 12, 0, 3, 3, 1, 0], 12), with_lengths(rng, [9, 0, 7] * 4, 30)
    algebra = backend.algebra
    first, second = (algebra.get(algebra.multiply(*map(algebra.put, (A, B)))) for _ in range(2))
    np.testing.assert_allclose(first.toarray(), A.toarray() @ B.toarray(), rtol=1e-12)
    assert first.has_canonical_format
    np.testing.assert_array_equal(first.data, second.data)


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_a_galerkin_product_and_its_limit(backend, dtype):
    algebra, A, P = (
        backend.algebra,
        random((900, 900), 0.01, dtype, 3),
        random((900, 500), 0.005, dtype, 4),
    )
    factors, expected = [algebra.put(part) for part in (P.T.tocsr(), A, P)], P.T @ A @ P
    found = algebra.get(algebra.galerkin(*factors, expected.nnz))
    np.testing.assert_allclose(found.toarray(), expected.toarray(), atol=1e-13)
    assert algebra.galerkin(*factors, expected.nnz - 1) is None
