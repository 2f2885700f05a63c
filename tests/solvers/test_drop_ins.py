"""`spsolve`, transposed solves, `Solver.inverse` and a result as an array."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg as sl
import torch
from numpy.testing import assert_allclose

import sparsekit as sk
from sparsekit.solvers._direct import superlu
from tests.helpers import draw, laplacian, neumann, relative_residual

S = laplacian(8, 8)
REAL = (S + sp.eye_array(64, k=1) / 2).tocsr()
COMPLEX = (REAL + 0.3j * sp.eye_array(64, k=-2)).tocsr()


def flipped(A, trans):
    return {"N": A, "T": A.T, "H": A.T.conj()}[trans]


@pytest.mark.filterwarnings("ignore:splu converted")
@pytest.mark.parametrize("kind", [sp.csr_array, sp.csc_array, sp.csr_matrix])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("shape", [(64, 1), (64, 3)])
def test_spsolve_returns_what_scipy_does(kind, sparse, shape, rng):
    b = draw(rng, shape)
    b = sp.csc_array(b) if sparse else b
    ours, theirs = sk.spsolve(kind(REAL), b), sl.spsolve(kind(REAL), b)
    assert (type(ours), ours.shape, ours.dtype) == (type(theirs), theirs.shape, theirs.dtype)
    assert abs(ours - theirs).max() < 1e-13


def test_spsolve_is_as_accurate_when_it_iterates(rng):
    A, x = laplacian(25, 25, 25) + sp.eye_array(15_625), draw(rng, 15_625)
    assert sk.solve(A, A @ x).method == "cg"
    assert_allclose(sk.spsolve(A, A @ x), x, atol=1e-10, rtol=0)


def test_spsolve_keeps_single_precision_and_accepts_its_limit():
    x = sk.spsolve(S.astype("f"), np.ones(64, "f"))
    assert x.dtype == np.float32
    assert_allclose(x, sl.spsolve(S, np.ones(64)), rtol=2e-7)


def test_spsolve_refuses_what_has_no_solution():
    with pytest.raises(sk.ConvergenceError):
        sk.spsolve(neumann(8, 8), np.ones(64))
    with pytest.raises(ValueError, match="permc_spec is 'AMD'"):
        sk.spsolve(S, np.ones(64), "AMD")


def test_scikit_fem_takes_spsolve():
    skfem = pytest.importorskip("skfem")
    held = skfem.condense(sp.csr_matrix(S), np.ones(64), D=np.arange(8))
    assert_allclose(skfem.solve(*held, solver=sk.spsolve), skfem.solve(*held), rtol=1e-12)


def test_a_result_is_an_array():
    result = sk.solve(S, np.ones(64))
    assert np.asarray(result) is result.x
    assert not np.shares_memory(np.array(result), result.x)
    assert_allclose(np.asarray(sk.solve(S, torch.ones(64).double()), "f"), result.x, rtol=1e-6)
    field = np.zeros(65)
    field[np.arange(1, 65)] = result
    assert_allclose(S @ field[1:], S @ result)
    with pytest.raises(TypeError, match=r"use its \.x"):
        _x, _info = result


@pytest.mark.parametrize("A", [REAL, COMPLEX], ids=["real", "complex"])
@pytest.mark.parametrize("trans", ["T", "H"])
@pytest.mark.parametrize(
    "kind", [sp.coo_array, sk.Operator, sl.aslinearoperator, sp.csr_array.toarray]
)
def test_a_transposed_solve(A, trans, kind, rng):
    b, seen = draw(rng, (64, 2), np.complex128), []
    x = sk.Solver(kind(A)).solve(b, trans=trans, x0=b, callback=seen.append).x
    assert_allclose(x, np.linalg.solve(flipped(A, trans).toarray(), b), atol=1e-6)
    assert_allclose(seen[-1], x)


@pytest.mark.parametrize("method", ["auto", "direct"])
def test_one_factorisation_serves_every_trans(method, monkeypatch, rng):
    solver, b = sk.Solver(COMPLEX, method=method), draw(rng, 64, np.complex128)
    solver.solve(b)
    with monkeypatch.context() as patch:
        patch.setattr(superlu, "splu", None)
        for trans in "THN":
            result = solver.solve(b, trans=trans)
            assert result.iterations == 1
            assert relative_residual(flipped(COMPLEX, trans), result.x, b) < 1e-13
    x = pickle.loads(pickle.dumps(solver)).solve(b, trans="T").x
    assert relative_residual(COMPLEX.T, x, b) < 1e-13


def test_a_transposed_solve_follows_edits_and_updates(rng):
    A, b = REAL.copy(), draw(rng, 64)
    solver = sk.Solver(A)
    for trans in "NT":
        solver.solve(b, trans=trans)
    A.data[3] += 1
    assert relative_residual(A.T, solver.solve(b, trans="T").x, b) <= 1e-8
    solver.update(sk.Operator(2 * A))
    assert relative_residual(2 * A.T, solver.solve(b, trans="T").x, b) <= 1e-8


@pytest.mark.parametrize("trans", ["T", "H"])
@pytest.mark.parametrize("dense", [False, True])
def test_a_transposed_solve_follows_columns_that_are_reordered_in_place(trans, dense, rng):
    A, b = COMPLEX.toarray() if dense else COMPLEX.copy(), draw(rng, 64, np.complex128)
    solver = sk.Solver(A)
    solver.solve(b, trans=trans)
    if dense:
        A[:] = A[:, ::-1]
    else:
        A.indices[:] = 63 - A.indices
    assert relative_residual(flipped(A, trans), solver.solve(b, trans=trans).x, b) <= 1e-8


def test_a_callers_preconditioner_is_transposed_too(rng):
    b, exact = draw(rng, 64), np.linalg.inv(COMPLEX.toarray())
    for M in exact, sk.solvers.ThresholdILU(COMPLEX, drop_tol=0):
        assert sk.Solver(COMPLEX, preconditioner=M).solve(b, trans="H").iterations == 1


def test_a_transposed_solve_has_gradients(rng):
    values, b = (torch.tensor(a, requires_grad=True) for a in (COMPLEX.data, draw(rng, 64, "D")))
    solver = sk.Solver(sk.Operator(COMPLEX).with_values(values))
    ours = torch.autograd.grad(solver.solve(b, trans="H").x.imag.sum(), (values, b))
    places = tuple(map(torch.tensor, COMPLEX.tocoo().coords))
    full = torch.zeros(64, 64, dtype=b.dtype).index_put(places, values)
    expected = torch.autograd.grad(torch.linalg.solve(full.mH, b).imag.sum(), (values, b))
    torch.testing.assert_close(ours, expected)


def test_bad_transposed_solves_are_refused():
    with pytest.raises(ValueError, match="trans is 'C'"):
        sk.Solver(S).solve(np.ones(64), trans="C")
    with pytest.raises(TypeError, match="A has no rmatvec"):
        sk.Solver(sl.LinearOperator(S.shape, S.dot)).solve(np.ones(64), trans="T")
    with pytest.raises(sk.ConvergenceError) as caught:
        sk.Solver(COMPLEX, method="gmres", maxiter=3).solve(np.ones(64), trans="H")
    result = caught.value.result
    assert_allclose(relative_residual(COMPLEX.T.conj(), result.x, np.ones(64)), result.residual)


def test_a_tolerance_holds_for_one_solve(rng):
    solver, b = sk.Solver(S, method="cg", preconditioner=None), draw(rng, 64)
    assert 1e-4 < solver.solve(b, rtol=1e-2).residual <= 1e-2
    assert solver.solve(b).residual <= 1e-8
    with pytest.raises(sk.ConvergenceError, match="precision_limit"):
        solver.solve(b, rtol=1e-20)


def test_the_inverse_serves_scipy_and_as_a_preconditioner(rng):
    exact = np.linalg.eigvalsh(S.toarray())
    inverse = sk.Solver(S - 0.1 * sp.eye_array(64)).inverse
    values = sl.eigsh(S, 1, sigma=0.1, OPinv=inverse, return_eigenvectors=False)
    assert_allclose(values, exact[:1], rtol=1e-12)
    assert sk.solve(S, draw(rng, 64), preconditioner=inverse).iterations < 10
    inverse, full = sk.Solver(COMPLEX).inverse, np.linalg.inv(COMPLEX.toarray())
    assert_allclose(inverse @ np.eye(64, 3), full[:, :3], atol=1e-13)
    assert_allclose(inverse.H @ np.ones(64), full.T.conj().sum(1), atol=1e-13)
