import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg as sl
from numpy.testing import assert_allclose

import sparsekit as sk
from tests.helpers import DEVICES, draw, laplacian


def data(rng, m, n, dtype=np.float64):
    A = sp.random_array((m, n), density=0.1, rng=rng, format="csr")
    return A._with_data(draw(rng, A.nnz, dtype) + 1)


def assert_triplets(result, dense, noise=1e-12):
    U, s, Vh = result
    exact = np.linalg.svd(dense, compute_uv=False)[: len(s)]
    assert_allclose(s, exact, rtol=1e-10, atol=noise * exact[0])
    for vectors in U, Vh.T:
        assert_allclose(vectors.conj().T @ vectors, np.eye(len(s)), atol=1e-12)
    for miss in dense @ Vh.conj().T - U * s, dense.conj().T @ U - Vh.conj().T * s:
        assert np.all(np.linalg.norm(miss, axis=0) <= 1e-8 * s + noise * s[0])


@pytest.mark.parametrize("shape", [(300, 130), (130, 300), (40, 9), (5, 60)])
@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_any_shape_matches_lapack(shape, center, dtype, rng):
    A = data(rng, *shape, dtype)
    result = sk.svds(A, 5, center=center)
    assert_triplets(result, A.toarray() - center * A.mean(0))
    assert result.method == ("lanczos" if min(shape) > 100 else "dense")
    assert np.allclose(result.mean, A.mean(0)) if center else result.mean is None


@pytest.mark.parametrize("n", [30, 200])
def test_small_values_are_not_lost_to_squaring(n, rng):
    U, V = (np.linalg.qr(draw(rng, (size, n)))[0] for size in (n + 9, n))
    A = U * 10.0 ** -np.arange(n) @ V
    assert_triplets(sk.svds(sp.csr_array(A), 12), A)


@pytest.mark.parametrize("rank", [0, 3])
@pytest.mark.parametrize("shape", [(200, 150), (12, 20)])
def test_more_values_than_the_rank(rank, shape, rng):
    A = draw(rng, (shape[0], rank)) @ draw(rng, (rank, shape[1]))
    result = sk.svds(sp.csr_array(A), 6)
    assert_triplets(result, A)
    assert result.residuals.max() <= 1e-8


@pytest.mark.parametrize("k", [1, 2, 7, 22])
def test_a_value_that_is_repeated_more_often_than_a_block_is_wide(k):
    A = sp.block_diag([laplacian(12)[:, :11]] * (19 if k > 7 else 6))
    result = sk.svds(A, k)
    assert_triplets(result, A.toarray())
    assert result.method == "lanczos"


def test_a_huge_value_does_not_hide_the_copies_of_a_small_one():
    A = sp.diags_array(np.r_[1e7, [2.0] * 20, np.linspace(1.9, 0, 280)])
    assert_allclose(sk.svds(A, 25).s, A.diagonal()[:25], rtol=1e-8)


def test_means_far_larger_than_the_spread(rng):
    A = draw(rng, (300, 120)) + 1e6
    assert_triplets(sk.svds(sp.csr_array(A), 3, center=True), A - A.mean(0), noise=1e-7)


def test_every_kind_of_matrix(tmp_path, rng):
    A = data(rng, 200, 110)
    expected = sk.svds(A, 3, center=True)
    assert_triplets(expected, A.toarray() - A.mean(0))
    sk.save(tmp_path / "A.h5", A)
    bare = sl.LinearOperator(A.shape, lambda x: A @ x, lambda y: y @ A, dtype=float)
    with sk.open(tmp_path / "A.h5") as streamed:
        for given in A.tocoo(), A.toarray(), sk.Operator(A), bare, streamed:
            assert_allclose(sk.svds(given, 3, center=True).Vh, expected.Vh, atol=1e-7)
    for factor in 1e200, 1e-200:
        assert_allclose(sk.svds(factor * A, 3, center=True).s, factor * expected.s)
    single = sk.svds(A.astype(np.float32), 3, center=True)
    assert {part.dtype for part in single} == {np.dtype(np.float32)}
    assert_allclose(single.s, expected.s, rtol=1e-6)


def test_failure_and_bad_input(rng):
    with pytest.raises(sk.ConvergenceError, match="Raise maxiter") as caught:
        sk.svds(laplacian(400), 3, maxiter=2)
    assert caught.value.result.residuals.min() > 1e-4
    with pytest.raises(ValueError, match="at most 2"):
        sk.svds(sp.eye_array(3, 2), 3)
    with pytest.raises(NotImplementedError, match="svds"):
        sk.svds(sp.eye_array(3, 2), 1, device="neuron-emu")


def test_a_complex_operator_that_turns_to_nan_leaves_no_triplets(rng):
    A, factors = data(rng, 300, 130, np.complex128), iter([1])
    failing = sl.LinearOperator(
        A.shape, lambda x: A @ x * next(factors, np.nan), A.conj().T.dot, dtype=A.dtype
    )
    result = sk.svds(failing, 3, check=False)
    assert result.status == "non_finite"
    assert [part.shape for part in result] == [(300, 0), (0,), (0, 130)]


@pytest.mark.skipif("cuda" not in DEVICES, reason="needs Triton")
@pytest.mark.parametrize(
    ("shape", "dtype", "k"), [((101, 91), "d", 2), ((50, 45), "d", 1), ((7, 30), "D", 2)]
)
def test_on_cuda(shape, dtype, k, rng):
    A = sp.diags_array(0.5 ** np.arange(shape[0])) @ data(rng, *shape, dtype)
    assert_triplets(sk.svds(A, k, center=True, device="cuda"), A.toarray() - A.mean(0))
