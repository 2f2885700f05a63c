import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg as sl
import torch
from numpy.testing import assert_allclose

import sparsekit as sk
from sparsekit.solvers._least_squares.normal import SparseEquations
from tests.helpers import DEVICES, draw, laplacian, neumann


def design(rng, m, n, dtype=np.float64):
    A = sp.random_array((m, n), density=0.1, rng=rng, format="csr")
    return (A._with_data(draw(rng, A.nnz, dtype)) + sp.eye_array(m, n)).tocsr()


def lapack(A, b, damp=0):
    n = A.shape[1]
    padded = np.concatenate([b, np.zeros((n, *b.shape[1:]))])
    return np.linalg.lstsq(np.vstack([A.toarray(), damp * np.eye(n)]), padded)[0]


def assert_near(x, expected, rtol=1e-6):
    assert np.linalg.norm(x - expected) <= rtol * np.linalg.norm(expected)


@pytest.fixture(params=["lsmr", "factors"])
def method(request, monkeypatch):
    monkeypatch.setattr(SparseEquations, "costs_under", lambda *_: request.param == "factors")
    return request.param


@pytest.mark.parametrize("shape", [(150, 60), (70, 70), (60, 150)])
@pytest.mark.parametrize("damp", [0, 0.3])
@pytest.mark.parametrize("kinds", ["dd", "DD", "dD"])
def test_any_shape_matches_lapack(shape, damp, kinds, method, rng):
    A = design(rng, *shape, kinds[0]) @ sp.diags_array(10 ** rng.uniform(-1, 1, shape[1]))
    b = draw(rng, shape[0], kinds[1])
    result = sk.lstsq(A, b, damp)
    assert_near(result.x, lapack(A, b, damp))
    assert_allclose(
        result.residual, np.linalg.norm(b - A @ result.x) / np.linalg.norm(b), atol=1e-13
    )
    assert result.method == method


@pytest.mark.parametrize("shape", [(150, 60), (60, 150)])
@pytest.mark.parametrize("is_consistent", [False, True])
def test_a_deficient_rank(shape, is_consistent, method, rng):
    A = (design(rng, shape[0], 40) @ design(rng, 40, shape[1])).tolil()
    A[:, 3] = A[5] = 0
    b = A @ draw(rng, shape[1]) if is_consistent else draw(rng, shape[0])
    x, shortest = sk.lstsq(A, b).x, lapack(A, b)
    assert_near(A @ x, A @ shortest)
    assert x[3] == 0
    if shape[0] < shape[1]:
        assert_near(x, shortest, 1e-10)
    assert np.linalg.norm(x) < 3 * np.linalg.norm(shortest)


def test_an_inconsistent_system_is_sent_here(method, rng):
    A, b = neumann(12, 11), draw(rng, 132) + 1
    for matrix in A, A[:, :50]:
        with pytest.raises((sk.ConvergenceError, ValueError), match=r"sparsekit\.lstsq"):
            sk.solve(matrix, b)
    assert_near(A @ sk.lstsq(A, b).x, b - b.mean())


@pytest.mark.parametrize("wrap", [sp.csr_array, sl.aslinearoperator])
@pytest.mark.parametrize("factor", [1, 1e200, 1e-200])
def test_units_do_not_matter(wrap, factor, rng):
    A, b, units = design(rng, 150, 60), draw(rng, 150), 10 ** rng.uniform(-10, 10, 60)
    result = sk.lstsq(wrap(A @ sp.diags_array(factor * units)), factor * b)
    assert_near(result.x * units, lapack(A, b))


@pytest.mark.parametrize("condition", [1e4, 1e8, 1e12, 1e13])
@pytest.mark.parametrize("small", [1, 19])
def test_the_error_is_within_that_of_a_stable_method(condition, small, method, rng):
    U, V = (np.linalg.qr(draw(rng, (size, 20)))[0] for size in (50, 20))
    values = np.r_[np.linspace(1, 0.5, 19 - small), np.geomspace(1, 1 / condition, small + 1)]
    A, x = sp.csr_array(U * values @ V), draw(rng, 20)
    assert_near(sk.lstsq(A, A @ x).x, x, 1e-15 * condition)


def test_long_sums_do_not_hide_a_small_singular_value(method, rng):
    t, x = draw(rng, (2, 100_000)), np.array([1.0, 2, 3])
    A = sp.csr_array(np.c_[np.ones(100_000), t[0], t[0] + 1e-9 * t[1]])
    b = A @ x + 1e-5 * draw(rng, 100_000)
    assert_near(sk.lstsq(A, b).x, lapack(A, b), 1e-3)


@pytest.mark.parametrize("shape", [(50, 20), (20, 20), (20, 50)])
@pytest.mark.parametrize("is_consistent", [False, True])
def test_a_tiny_singular_value_does_not_hide_part_of_x(shape, is_consistent, method, rng):
    U, V = (np.linalg.qr(draw(rng, (size, 20)))[0] for size in shape)
    A = sp.csr_array(U * np.r_[np.linspace(1, 0.5, 19), 1e-8] @ V.T)
    b = A @ draw(rng, shape[1]) if is_consistent else draw(rng, shape[0])
    assert_near(sk.lstsq(A, b).x, lapack(A, b), 1e-5)


def test_heavy_rows_do_not_hide_the_others(method, rng):
    A = sp.diags_array(np.where(np.arange(90) < 5, 1e8, 1)) @ design(rng, 90, 30)
    x = draw(rng, 30)
    assert_near(sk.lstsq(A, A @ x).x, x, 1e-5)


def test_a_polynomial_of_high_degree(method, rng):
    t = np.linspace(0, 1, 200)
    A, b = sp.csr_array(np.vander(t, 13)), np.sin(5 * t) + 1e-3 * draw(rng, 200)
    assert_near(sk.lstsq(A, b).x, lapack(A, b), 1e-4)


def test_long_sums_of_equal_terms_do_not_blow_x_up(method, rng):
    m = 100_000
    groups = np.sort(rng.integers(20, size=m))
    A = sp.hstack([np.ones((m, 1)), sp.csr_array((np.ones(m), (np.arange(m), groups)))])
    b = 0.1 * (rng.random(m) < 0.3)
    x = sk.lstsq(A, b, maxiter=100).x
    assert_allclose(x[0] + x[1:], np.bincount(groups, b) / np.bincount(groups), rtol=1e-8)
    assert abs(x).max() < 1


def test_an_x_that_single_precision_cannot_hold_is_refused(rng):
    shares = rng.dirichlet(np.ones(5), 500)
    A, b = sp.csr_array(np.c_[np.ones(500), shares], dtype="f"), draw(rng, 500, np.float32)
    with pytest.raises(sk.ConvergenceError, match=r"precision_limit.*damp"):
        sk.lstsq(A, b)
    assert_near(sk.lstsq(A, b, 0.1).x, lapack(A, b, 0.1))


def test_a_looser_tolerance_takes_fewer_steps(rng):
    A, b = sl.aslinearoperator(design(rng, 300, 60)), draw(rng, 300)
    tight, loose = sk.lstsq(A, b), sk.lstsq(A, b, rtol=1e-4)
    assert tight.optimality < 1e-12 < loose.optimality <= 1e-4
    assert loose.iterations < tight.iterations / 2


def test_the_rows_of_a_wide_system_may_have_any_units(rng):
    A, b, units = design(rng, 60, 150), draw(rng, 60), 10 ** rng.uniform(-6, 6, 60)
    assert_near(sk.lstsq(sp.diags_array(units) @ A, units * b).x, lapack(A, b))


def test_factors_are_taken_only_where_they_pay(rng):
    A = sp.vstack([laplacian(40, 40), sp.eye_array(1, 1600)])
    x = draw(rng, 1600)
    result = sk.lstsq(A, A @ x)
    assert_near(result.x, x)
    assert (result.method, result.iterations < 100) == ("factors", True)
    easy = sp.random_array((20_000, 2000), density=0.005, rng=rng)
    assert sk.lstsq(easy, draw(rng, 20_000)).method == "lsmr"


def test_every_kind_of_matrix_and_vector(tmp_path, rng):
    A, b = design(rng, 90, 30), draw(rng, (90, 3)) * [1, 0, 1e-9]
    expected = lapack(A, b)
    sk.save(tmp_path / "A.h5", A)
    bare = sl.LinearOperator(A.shape, lambda x: A @ x, lambda y: y @ A, dtype=float)
    with sk.open(tmp_path / "A.h5") as streamed:
        for given in A.tocsc(), A.toarray(), sk.Operator(A), sk.Operator(A.T).T, bare, streamed:
            result = sk.lstsq(given, b)
            assert np.all(abs(result.x - expected) <= 1e-7 * abs(expected).max(0))
    assert result.converged.tolist() == [True] * 3
    assert "converged" in str(result)
    x = sk.lstsq(A.astype(np.float32), torch.tensor(b[:, 0], dtype=torch.float32)).x
    assert x.dtype == torch.float32
    assert_near(x.numpy(), expected[:, 0], 1e-5)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (3, 2)])
def test_a_matrix_with_no_entries(shape):
    assert sk.lstsq(sp.csr_array(shape), np.ones(shape[0])).x.tolist() == [0] * shape[1]


def test_failure_raises(rng, capsys):
    A, b = sl.aslinearoperator(laplacian(200)), draw(rng, 200)
    with pytest.raises(sk.ConvergenceError, match="Raise maxiter") as caught:
        sk.lstsq(A, b, maxiter=20, progress=True)
    assert (caught.value.result.iterations, bool(caught.value.result)) == (20, False)
    assert "iteration" in capsys.readouterr().err
    assert sk.lstsq([[1e-200]], [1e200], check=False).status == "non_finite"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"b": np.ones(2)}, r"expected \(3,\)"),
        ({"b": [1, np.nan, 1]}, r"b\[1\] is nan"),
        ({"b": torch.ones(3, requires_grad=True)}, "detach"),
        ({"A": np.inf * sp.eye_array(3, 2)}, "finite"),
        ({"A": "A"}, "expected a sparse"),
        ({"A": sl.LinearOperator((3, 3), np.cumsum, dtype=float)}, "no adjoint"),
        ({"A": sl.LinearOperator((3, 3), np.cumsum, np.cumsum, dtype=float)}, "not the conjugate"),
        ({"damp": -1}, "damp is -1"),
        ({"maxiter": 0}, "maxiter is 0"),
        ({"device": "neuron-emu"}, "lacks eigsh, svds and lstsq"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        sk.lstsq(**{"A": sp.eye_array(3, 2), "b": np.ones(3), **options})


@pytest.mark.skipif("cuda" not in DEVICES, reason="needs Triton")
@pytest.mark.parametrize(("shape", "damp", "kind"), [((21, 11), 0.5, "D"), ((11, 21), 0, "d")])
def test_on_cuda(shape, damp, kind, method, rng):
    A, b = design(rng, *shape, kind), draw(rng, shape[0], np.complex128)
    result = sk.lstsq(A if damp else sk.Operator(A, device="cuda"), b, damp, device="cuda")
    assert_near(result.x, lapack(A, b, damp))
    assert result.method == method
