"""Where `sk.solvers` must do better than SciPy. `test_scipy_suites` checks where it must agree."""

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg as sl
from numpy.testing import assert_allclose

import sparsekit as sk
from tests.helpers import draw, laplacian, relative_residual

every_method = pytest.mark.parametrize("method", ["cg", "gmres", "bicgstab", "minres"])


@every_method
def test_info_is_not_zero_when_the_true_residual_misses(method):
    A, b = laplacian(500, dtype=np.float32), np.cos(np.arange(500) / 300).astype(np.float32)
    x, info = getattr(sk.solvers, method)(A, b, rtol=1e-5, maxiter=1500)
    assert info > 0
    assert 1e-5 < relative_residual(A, x, b) < 1
    assert x.dtype == np.float32


def test_minres_does_not_pass_a_large_x_with_a_large_residual():
    A, b = sp.diags_array(np.logspace(-8, 0, 30)), np.ones(30)
    for maxiter, passes in (150, False), (3000, True):
        x, info = sk.solvers.minres(A, b, rtol=1e-6, maxiter=maxiter)
        assert (info == 0) == (relative_residual(A, x, b) <= 1e-6) == passes


@every_method
def test_a_column_b_gives_a_flat_x_and_several_are_refused(method):
    A, solver = laplacian(3), getattr(sk.solvers, method)
    x, info = solver(A, np.array([[1.0], [0], [1]]))
    assert info == 0
    assert_allclose(x, np.ones(3), strict=True)
    with pytest.raises(ValueError, match=r"sparsekit\.solve"):
        solver(A, np.ones((3, 2)))
    with pytest.raises(ValueError, match="nan"):
        solver(A, np.full(3, np.nan))


def test_gmres_preconditions_on_the_left_as_scipy_does(rng):
    A = laplacian(9, 9) + sp.random_array((81, 81), density=0.05, rng=rng)
    b, M, ours, theirs = draw(rng, 81), sp.diags_array(rng.uniform(0.1, 9, 81)), [], []
    options = {"M": M, "restart": 7, "maxiter": 3, "callback_type": "pr_norm"}
    x, info = sk.solvers.gmres(A, b, callback=ours.append, **options)
    expected, expected_info = sl.gmres(A, b, callback=theirs.append, **options)
    assert info == expected_info == 3
    assert_allclose(ours, theirs)
    assert_allclose(x, expected)


@pytest.mark.parametrize("wrap", [sk.from_scipy, sl.aslinearoperator])
def test_minres_shift_and_show(wrap, capsys, rng):
    A, b = laplacian(20), draw(rng, 20)
    x, info = sk.solvers.minres(wrap(A), b, shift=1.1, rtol=1e-10, show=True)
    assert info == 0
    assert_allclose(x, np.linalg.solve(A.toarray() - 1.1 * np.eye(20), b), rtol=1e-7)
    assert "shift = 1.1" in capsys.readouterr().out


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gmres_stops_at_the_rounding_level(dtype, rng):
    A, b, cycles = laplacian(30, 30, dtype=dtype), rng.random(900, dtype), []
    x, info = sk.solvers.gmres(A, b, rtol=0, callback=cycles.append, callback_type="x")
    assert info == 9000
    assert len(cycles) < 300
    assert relative_residual(A, x, b) < 200 * np.finfo(dtype).eps


@pytest.mark.parametrize("shift", [1j, np.nan, "1"])
def test_a_shift_must_keep_the_matrix_hermitian(shift):
    with pytest.raises(ValueError, match="shift is"):
        sk.solvers.minres(laplacian(5), np.ones(5), shift=shift)


@pytest.mark.filterwarnings("ignore:gmres called without")
@pytest.mark.parametrize("solve", [sk.solve, sk.solvers.cg, sk.solvers.gmres])
def test_a_callback_is_whatever_can_be_called(solve):
    class Recorder(list):
        __call__ = list.append

    solve(laplacian(5), np.ones(5), callback=(seen := Recorder()))
    assert seen
    with pytest.raises(TypeError, match="callback is a list"):
        solve(laplacian(5), np.ones(5), callback=[])
