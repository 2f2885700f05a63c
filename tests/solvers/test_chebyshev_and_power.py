import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg as sl
from numpy.testing import assert_allclose
from scipy.sparse.linalg import LinearOperator

import sparsekit as sk
from sparsekit.solvers import power_iteration
from tests.helpers import DEVICES, draw, laplacian, relative_residual

every_device = pytest.mark.parametrize("device", DEVICES)


@pytest.mark.parametrize("preconditioner", [None, "jacobi", "ic"])
@pytest.mark.parametrize("factor", [1, -1, 1 + 0j])
def test_chebyshev_iteration_is_nearly_as_quick_as_cg(preconditioner, factor, rng):
    A, b = factor * laplacian(40, 40), draw(rng, (1600, 2))
    result = sk.solve(A, b, method="chebyshev", preconditioner=preconditioner)
    assert np.all(relative_residual(A, result.x, b) <= 1e-8)
    cg = sk.solve(A, b, method="cg", preconditioner=preconditioner)
    assert np.all(result.iterations < 2.5 * cg.iterations)


@every_device
def test_chebyshev_iteration_on_each_device(device, rng):
    A, b = laplacian(12, 11) + 2 * sp.eye_array(132), draw(rng, 132)
    result = sk.solve(A, b, method="chebyshev", device=device)
    assert relative_residual(A, result.x, b) <= 1e-8


def test_chebyshev_iteration_refuses_what_it_cannot_solve():
    with pytest.raises(ValueError, match="definite"):
        sk.solve(laplacian(30) - sp.eye_array(30), np.ones(30), method="chebyshev")
    with pytest.raises(ValueError, match="Hermitian"):
        sk.solve(sp.triu(laplacian(30)), np.ones(30), method="chebyshev")


@every_device
def test_power_iteration_on_each_device(device, rng):
    A = -sp.random_array((150, 150), density=0.1, rng=rng, dtype=np.float32)
    result = power_iteration(A, device=device)
    assert result.residual <= 1e-5
    assert_allclose(result.eigenvalue, np.linalg.eigvals(A.toarray()).real.min(), rtol=1e-5)


@pytest.mark.parametrize("wrap", [sk.from_scipy, sl.aslinearoperator, sk.Operator])
@pytest.mark.parametrize("factor", [1, 1e200, 2 - 1j])
def test_power_iteration_finds_the_dominant_pair(wrap, factor, rng):
    A = sp.random_array((80, 80), density=0.2, rng=rng)
    values, vectors = np.linalg.eig(A.toarray())
    result = power_iteration(wrap(factor * A))
    assert_allclose(result.eigenvalue / factor, values[values.real.argmax()], rtol=1e-7)
    assert_allclose(abs(np.vdot(vectors[:, values.real.argmax()], result.eigenvector)), 1)


def test_power_iteration_says_when_no_eigenvalue_dominates():
    with pytest.raises(sk.ConvergenceError, match="equal in size") as caught:
        power_iteration(sp.diags_array([1.0, -1.0]), maxiter=50)
    assert (caught.value.result.converged, caught.value.result.iterations) == (False, 50)
    assert power_iteration(sp.csr_array((3, 3))).eigenvalue == 0
    with pytest.raises(ValueError, match="nonzero"):
        power_iteration(sp.eye_array(2), x0=[0, 0])


def test_power_iteration_does_not_blame_the_spectrum_for_other_faults():
    with pytest.raises(sk.ConvergenceError, match="NaN appeared"):
        sk.solvers.power_iteration(LinearOperator((3, 3), lambda v: v * np.nan, dtype=float))
    with pytest.raises(ValueError, match="no rows"):
        sk.solvers.power_iteration(np.empty((0, 0)))
