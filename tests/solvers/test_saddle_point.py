"""The block preconditioner, against dense Schur complements and direct solves."""

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg as sl
from numpy.testing import assert_allclose
from scipy.linalg import block_diag

import sparsekit as sk
from sparsekit.solvers import SaddlePoint
from tests.helpers import DEVICES, draw, laplacian


def staggered(side, viscosity):
    """Stokes flow on a staggered grid, or with no viscosity Darcy flow, with one pressure fixed."""
    step, same = (
        sp.diags_array([-1.0, 1.0], offsets=[0, 1], shape=(side - 1, side)),
        sp.eye_array(side),
    )
    G = sp.vstack([sp.kron(step, same), sp.kron(same, step)]).tocsc()[:, 1:]
    K = sp.block_diag([laplacian(side, side - 1), laplacian(side - 1, side)])
    K = viscosity * K if viscosity else 1e9 * sp.eye_array(K.shape[0])
    return sp.block_array([[K, G], [G.T, None]], format="csr")


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("device", DEVICES)
def test_small_blocks_are_inverted_exactly_in_any_order(device, sign, rng):
    K, B, C = np.diag(rng.uniform(1, 9, 12)), draw(rng, (5, 12)), np.diag([0, 0, 1.0, 2, 0])
    order = rng.permutation(17)
    A = sign * np.block([[K, B.T], [B, -C]])[order][:, order]
    blocks = block_diag(K, C + B @ np.linalg.solve(K, B.T))[order][:, order]
    assert_allclose(SaddlePoint(A) @ blocks, np.eye(17), atol=1e-12)
    b = draw(rng, 17)
    result = sk.solve(sp.csr_array(A), b, preconditioner="saddle_point", device=device, rtol=1e-4)
    assert result.method == "minres"
    assert result.iterations <= 9
    assert_allclose(A @ result.x, b, atol=1e-3)


@pytest.mark.parametrize("viscosity", [1e-3, 0])
def test_steps_barely_grow_with_the_mesh(viscosity, rng):
    steps = []
    for side in 20, 80:
        A = staggered(side, viscosity)
        b = draw(rng, A.shape[0])
        result = sk.solve(A, b, preconditioner="saddle_point")
        exact = sl.spsolve(A.tocsc(), b)
        assert np.linalg.norm(result.x - exact) <= 1e-6 * np.linalg.norm(exact)
        steps.append(result.iterations)
    assert steps[1] <= 1.6 * steps[0] <= 250


def test_auto_takes_it_where_the_factors_do_not_fit(rng):
    A = staggered(150, 0)
    exact = draw(rng, A.shape[0]) * np.where(A.diagonal(), 1, 1e9)
    result = sk.solve(A, A @ exact, max_memory=1)
    assert result.preconditioner == "saddle_point"
    assert np.linalg.norm(result.x - exact) <= 1e-6 * np.linalg.norm(exact)


def test_the_adjoint_for_an_unsymmetric_matrix(rng):
    A = staggered(16, 1.0)
    M = SaddlePoint((1 + 0.1j) * A + 0.2 * sp.triu(A, 1))
    u, v = draw(rng, (2, A.shape[0]), np.complex128)
    assert_allclose(np.vdot(M.H @ u, v), np.vdot(u, M @ v), rtol=1e-10)


@pytest.mark.parametrize(
    ("A", "message"),
    [([[0.0, 1], [1, 0]], "no zero on its diagonal"), ([[1.0, 0], [0, 0]], "coupled")],
)
def test_other_matrices_are_refused(A, message):
    with pytest.raises(ValueError, match=message):
        SaddlePoint(np.array(A))
