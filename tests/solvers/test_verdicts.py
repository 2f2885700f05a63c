"""Every outcome is true: no false convergence, and each failure has the right name."""

import pickle

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
import scipy.sparse.linalg as sl
from numpy.testing import assert_allclose

import sparsekit as sk
from tests.helpers import double, draw, laplacian, neumann, relative_residual

every_method = pytest.mark.parametrize("method", ["cg", "gmres", "bicgstab", "minres"])


def rounding_level(A, x, b):
    return 4 * np.finfo(x.dtype).eps * np.linalg.norm(abs(A) @ abs(double(x)) + abs(b))


@pytest.mark.parametrize("method", ["cg", "minres"])
@pytest.mark.parametrize("wrap", [sk.from_scipy, sl.aslinearoperator, sk.Operator])
def test_single_precision_ends_at_its_limit_and_says_so(method, wrap):
    A, b = laplacian(500, dtype=np.float32), np.cos(np.arange(500) / 300).astype(np.float32)
    result = sk.solve(wrap(A), b, method=method, preconditioner=None)
    assert (result.status, result.converged) == ("precision_limit", False)
    assert_allclose(result.residual, relative_residual(A, result.x, b))
    assert 1e-5 < result.residual <= rounding_level(A, result.x, b) / np.linalg.norm(b)
    with pytest.raises(sk.ConvergenceError, match=r"precision_limit.*Loosen rtol"):
        sk.solve(wrap(A), b, method=method, preconditioner=None, rtol=1e-5)


@pytest.mark.parametrize("method", ["gmres", "bicgstab"])
def test_the_general_methods_end_at_the_precision_limit_too(method):
    A, b = laplacian(60, 60, dtype=np.float32), np.ones(3600, np.float32)
    result = sk.solve(A, b, method=method, preconditioner=None)
    assert result.status == "precision_limit"
    assert_allclose(result.x, sl.spsolve(double(A), double(b)), rtol=1e-3)


def test_a_drifted_residual_is_replaced():
    A, b = laplacian(500, dtype=np.float32), np.cos(np.arange(500) / 300).astype(np.float32)
    assert relative_residual(A, sl.cg(A, b, rtol=3e-3)[0], b) > 3e-3
    result = sk.solve(A, b, method="cg", preconditioner=None, rtol=3e-3)
    assert relative_residual(A, result.x, b) <= 3e-3


def test_minres_measures_the_residual_against_b():
    A, b = sp.diags_array(np.logspace(-8, 0, 30)), np.ones(30)
    result = sk.solve(A, b, method="minres", preconditioner=None, rtol=1e-6)
    assert relative_residual(A, result.x, b) <= 1e-6


@every_method
def test_a_tolerance_of_zero_ends_soon(method, rng):
    A, b = laplacian(9, 9), draw(rng, 81)
    result = sk.solve(A, b, method=method, rtol=0, maxiter=10**9, check=False)
    assert result.status == "precision_limit"
    assert result.residual < 1e-14


@pytest.mark.parametrize("method", ["cg", "gmres", "bicgstab", "minres", "auto"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("inconsistency", [1, 1e-3])
@pytest.mark.parametrize("sizes", [(2,), (40,), (15, 14)], ids=str)
def test_an_inconsistent_singular_system_fails(method, dtype, inconsistency, sizes, rng):
    # With a factor of 0.1 the rows sum to zero only to within rounding.
    for A in neumann(*sizes).astype(dtype), neumann(*sizes).astype(dtype) * 0.1:
        b = draw(rng, A.shape[0])
        b += inconsistency - b.mean()
        with pytest.raises(sk.ConvergenceError) as caught:
            sk.solve(A, b.astype(dtype), method=method)
        assert caught.value.result.status != "precision_limit"
        assert np.isfinite(caught.value.result.x).all()


@every_method
def test_a_consistent_singular_system_is_solved(method, rng):
    A = neumann(15, 14)
    b = A @ draw(rng, 210)
    assert relative_residual(A, sk.solve(A, b, method=method).x, b) <= 1e-8


@pytest.mark.parametrize(
    ("A", "b", "options", "status"),
    [
        (np.diag([1.0, -2, 3, -4]), np.arange(1.0, 5), {"method": "cg"}, "indefinite"),
        (np.eye(2), [1, 2], {"method": "minres", "preconditioner": np.diag([1, -1])}, "indefinite"),
        ([[0, 1], [1, 0]], [1, 0], {"method": "cg"}, "breakdown"),
        ([[0, 1], [-1, 0]], [1, 0], {"method": "bicgstab"}, "breakdown"),
        (np.zeros((2, 2)), [1, 0], {"method": "gmres"}, "breakdown"),
        (np.roll(np.eye(50), 1, 0), np.eye(50)[0], {"method": "gmres", "restart": 5}, "stagnated"),
        (laplacian(50), np.ones(50), {"method": "cg", "maxiter": 3}, "iteration_limit"),
        (laplacian(50), np.ones(50), {"method": "cg", "maxiter": 0}, "iteration_limit"),
        (1e-300 * np.eye(2), [1e300, 1], {"method": "cg"}, "non_finite"),
    ],
)
def test_failures_are_named_and_leave_a_usable_x(A, b, options, status):
    A = sp.csr_array(A)
    with pytest.raises(sk.ConvergenceError, match=status) as caught:
        sk.solve(A, b, **{"preconditioner": None, **options})
    result = pickle.loads(pickle.dumps(caught.value)).result
    assert result.status is sk.Status(status)
    assert any(
        words in str(caught.value)
        for words in (result.status.advice, "is inconsistent", "not Herm")
    )
    assert np.isfinite(result.x).all()
    assert status == "iteration_limit" or result.residual <= 1


@every_method
def test_an_operator_that_turns_to_nan_is_reported(method):
    S, calls = laplacian(50), []

    def matvec(x):
        calls.append(1)
        return S @ x * (np.nan if len(calls) > 4 else 1)

    A = sl.LinearOperator(S.shape, matvec, dtype=float)
    result = sk.solve(A, np.ones(50), method=method, check=False)
    assert result.status == "non_finite"
    assert np.isfinite(result.x).all()
    assert len(calls) < 14  # Four of them look for rows to scale.


@every_method
def test_success_on_the_last_allowed_step_is_success(method):
    A, b = laplacian(9, 9), np.ones(81)
    needed = sk.solve(A, b, method=method).iterations
    assert sk.solve(A, b, method=method, maxiter=needed).converged
    assert not sk.solve(A, b, method=method, maxiter=needed - 1, check=False).converged


def test_the_verdict_is_on_the_callers_matrix_as_it_stands():
    A, b = sk.from_scipy(laplacian(30)), np.ones(30)
    solver = sk.Solver(A, method="cg", preconditioner=None, check=False)
    assert solver.solve(b).converged
    A.data *= -1
    result = solver.solve(b)
    assert not result.converged
    assert_allclose(result.residual, relative_residual(A, result.x, b))


def test_an_operator_is_judged_by_its_stored_values(rng):
    S, b = laplacian(30) / 3, draw(rng, 30)
    op = sk.from_scipy(S).to("cpu", dtype=np.float32)
    result = sk.solve(op, b, rtol=1e-12)
    assert (
        relative_residual(op.to_scipy(), result.x, b) <= 1e-12 < relative_residual(S, result.x, b)
    )


@pytest.mark.parametrize("preconditioner", [None, "jacobi"])
@pytest.mark.parametrize("rtol", [None, 1e-8])
def test_nos7_is_never_passed_falsely(data_dir, preconditioner, rtol):
    S = scipy.io.mmread(data_dir / "matrices" / "nos7.mtx.gz", spmatrix=False).tocsr()
    b = S @ np.ones(729)
    result = sk.solve(S, b, method="cg", preconditioner=preconditioner, rtol=rtol, check=False)
    residual = relative_residual(S, result.x, b)
    assert result.status == ("converged" if residual <= 1e-8 else "precision_limit")
    assert residual < 5e-8


@every_method
def test_no_nearly_consistent_singular_system_passes_for_the_precision_limit(method, rng):
    """Variable coefficients leave the matrix singular only to within rounding."""
    for trial in range(40):
        dtype, gap = [(np.float32, 1e-2), (np.float32, 1e-4), (np.float64, 1e-7)][trial % 3]
        upper = sp.triu(laplacian(*[(5,), (9, 8)][trial % 2]), 1, format="csr")
        upper.data *= rng.uniform(0.5, 2, upper.nnz)
        A = (upper + upper.T - sp.diags_array((upper + upper.T).sum(1))).astype(dtype)
        b = draw(rng, A.shape[0])
        with pytest.raises(sk.ConvergenceError):
            sk.solve(A, (b - b.mean() + gap).astype(dtype), method=method)


def test_a_consistent_singular_system_can_end_at_the_precision_limit():
    A, b = neumann(400).astype(np.float32), np.linspace(-1, 1, 400, dtype=np.float32)
    result = sk.solve(A, b, method="cg")
    assert result.status == "precision_limit"
    assert_allclose(np.diff(result.x), -double(b).cumsum()[:-1], atol=1e-2)


SINGULAR = np.arange(1.0, 10).reshape(3, 3)


@pytest.mark.parametrize("wrap", [sp.csr_array, np.asarray, sl.aslinearoperator])
@pytest.mark.parametrize("rtol", [None, 1e-10])
@pytest.mark.parametrize("guess", [None, "far along the null vector"])
def test_a_residual_that_rounds_to_zero_by_chance_is_not_believed(wrap, rtol, guess):
    b, x0 = np.array([1.0, 0, 0]), None
    if guess:
        far = (np.array([1, -2, 1]) * (2.0**52 + k) for k in range(1, 99))
        x0 = next(x for x in far if wrap(SINGULAR) @ x @ [1, -2, 1] != 0)
        b = wrap(SINGULAR) @ x0
    result = sk.solve(wrap(SINGULAR), b, x0=x0, rtol=rtol, check=False)
    assert result.status in ("stagnated", "breakdown")
    assert result.residual > 0.01
    assert not result


@every_method
def test_scipys_signatures_believe_no_such_residual_either(method):
    A = sp.csr_array(np.add.outer([1.0, 2, 3], [0, 1, 2]))
    far = (np.array([1, -2, 1]) * (2.0**52 + k) for k in range(1, 99))
    x0 = next(x for x in far if A @ x @ [1, -2, 1] != 0)
    assert getattr(sk.solvers, method)(A, A @ x0, x0)[1] != 0


@pytest.mark.parametrize("rtol", [None, 1e-2])
def test_no_small_inconsistent_system_of_integers_passes(rtol, rng):
    for n in [2, 3, 4, 5] * 150:
        A, b = rng.integers(-3, 4, (n, n - 1)) @ rng.integers(-3, 4, (n - 1, n)), rng.random(n)
        b = np.round(6 * b - 3)
        if np.linalg.norm(b - A @ np.linalg.lstsq(A, b)[0]) > 0.05 * np.linalg.norm(b):
            result = sk.solve(sp.csr_array(A.astype(float)), b, rtol=rtol, check=False)
            assert result.status not in ("converged", "precision_limit"), (A, b)


def test_every_small_consistent_system_of_integers_is_solved(rng):
    for n in [2, 3, 4, 5] * 15:
        A = rng.integers(-3, 4, (n, n - 1)) @ rng.integers(-3, 4, (n - 1, n)) * 1.0
        b = A @ rng.integers(-3, 4, n)
        x = sk.solve(sp.csr_array(A), b).x
        assert np.linalg.norm(b - A @ x) <= 1e-8 * np.linalg.norm(b), (A, b)


def test_a_term_that_a_huge_one_absorbs_still_counts():
    A = sp.csr_array([[-6.0, 0, 2], [0, -9, 0], [3, -6, -1]])
    b, x0 = np.array([0.0, 2, 0]), np.array([2.0**53, -2 / 9, 3 * 2.0**53])
    assert not (b - A @ x0).any()
    assert not sk.solve(A, b, x0=x0, check=False)


def test_a_huge_answer_that_is_exact_stands():
    result = sk.solve(sp.csr_array([[1.0, -1e17], [0, 1]]), [0.0, 1])
    assert result
    assert result.x.tolist() == [1e17, 1]
    if np.finfo(np.longdouble).eps < np.finfo(float).eps:
        doubling = sp.diags_array([-2.0, 1], offsets=[-1, 0], shape=(40, 40))
        x = 2.0 ** np.arange(1, 41) - 1
        assert sk.solve(doubling, np.ones(40), x0=x).residual == 0


def test_a_beam_whose_condition_nears_the_limit_is_not_called_singular():
    line, b = laplacian(4000), np.ones(4000)
    result = sk.solve(line @ line, b)
    assert result.status == "precision_limit"
    assert_allclose(result.x, sl.spsolve(line, sl.spsolve(line, b)), rtol=1e-3)


def test_huge_rows_do_not_pass_for_a_singular_matrix(rng):
    scales, A = np.where(np.arange(400) % 7, 1, 1e13), laplacian(20, 20)
    b = rng.random(400) * (scales == 1)
    result = sk.solve(sp.diags_array(scales) @ A, b)
    assert result.status == "precision_limit"
    assert_allclose(result.x, sl.spsolve(A, b), rtol=1e-8)


def test_a_result_is_true_only_if_every_column_converged():
    B = np.column_stack([np.zeros(100), np.ones(100)])
    assert sk.solve(laplacian(100), B)
    assert not sk.solve(laplacian(100), B, method="cg", maxiter=1, check=False)
    assert not sk.solvers.power_iteration(laplacian(100), maxiter=1, check=False)


def test_a_class_is_not_taken_for_a_preconditioner():
    with pytest.raises(TypeError, match=r"such as Jacobi\(A\)"):
        sk.solve(laplacian(5), np.ones(5), preconditioner=sk.solvers.Jacobi)


def enclosed_flow(side):
    """Stokes flow with no pressure fixed, and its null vector, which is zero in the velocities."""
    step, same = sp.eye_array(side - 1, side, k=1) - sp.eye_array(side - 1, side), np.eye(side)
    G = sp.vstack([sp.kron(step, same, "csr"), sp.kron(same, step, "csr")]) / side
    K = sp.block_diag([laplacian(side - 1, side), laplacian(side, side - 1)])
    return sp.block_array([[K, G], [G.T, None]], format="csr"), np.repeat([0.0, 1], G.shape)


@pytest.mark.parametrize("method", ["auto", "direct", "minres", "gmres"])
@pytest.mark.parametrize("offset", [1e12, 6e16])
def test_a_guess_far_along_a_null_vector_is_not_the_precision_limit(method, offset, rng):
    A, null = enclosed_flow(12)
    b = A @ draw(rng, len(null))
    result = sk.solve(A, b, x0=offset * null, method=method, check=False)
    if method == "minres":  # The others have a further stage, which starts afresh.
        assert result.status == "stagnated"
    else:
        assert result.converged
        assert relative_residual(A, result.x, b) <= 1e-8


@pytest.mark.parametrize(("offset", "status"), [(1, "converged"), (1e12, "stagnated")])
def test_nor_is_what_a_preconditioner_adds_along_one(offset, status, rng):
    A, null = enclosed_flow(12)
    b = A @ draw(rng, len(null))
    M = np.linalg.pinv(A.toarray()) + offset * np.outer(null, b / np.linalg.norm(b))
    result = sk.solve(A, b, preconditioner=M, check=False)
    assert result.status == status
    assert (relative_residual(A, result.x, b) <= 1e-8) == result.converged
