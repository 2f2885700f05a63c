"""The arguments and the result of `solve` and `Solver`."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg as sl
import torch
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import sparsekit as sk
from tests.helpers import draw, laplacian, relative_residual

S = laplacian(6, 5)
ONES = np.ones(30)


@pytest.mark.parametrize(
    "A",
    [
        *(S.asformat(format) for format in ("csc", "coo", "dia", "lil", "dok")),
        S.tobsr((3, 2)),
        sp.csr_matrix(S),
        S.astype(np.int8),
        S.astype(np.float32),
        S.toarray(),
        sk.from_scipy(S).to("cpu"),
        sk.from_scipy(S).to_torch,
        sl.aslinearoperator(S),
        SimpleNamespace(shape=S.shape, matvec=S.dot),
    ],
    ids=lambda A: type(A).__name__,
)
def test_anything_linear_can_be_the_matrix(A):
    A = A() if isinstance(A, type(S.dot)) else A
    assert_allclose(sk.solve(A, S @ ONES).x, 1, rtol=1e-7)


@pytest.mark.parametrize(
    ("stored", "given", "expected"), ["fff", "fdd", "dfd", "fld", "lld", "dDD", "FdD", "fFF"]
)
def test_the_solution_has_the_common_type(stored, given, expected):
    assert sk.solve(S.astype(stored), ONES.astype(given)).x.dtype == expected


def test_inputs_are_left_alone():
    A, b, x0 = sk.from_scipy(S, copy=True), ONES.copy(), ONES.copy()
    for array in A.data, A.indices, A.indptr, b, x0:
        array.flags.writeable = False
    assert sk.solve(A, b, x0=x0).converged


def test_a_tensor_b_gives_a_tensor_x():
    x = sk.solve(S, torch.from_numpy(S @ ONES)).x
    torch.testing.assert_close(x, torch.ones(30, dtype=torch.float64))


def test_no_right_hand_sides():
    result = sk.solve(S, np.ones((30, 0)))
    assert result.x.shape == (30, 0)
    assert "no right-hand sides" in result.message


def test_atol_can_end_a_solve(rng):
    b = draw(rng, 30)
    result = sk.solve(S, b, method="cg", preconditioner=None, atol=1e-2)
    assert 1e-4 < np.linalg.norm(b - S @ result.x) <= 1e-2


def test_an_operator_that_takes_single_precision_only():
    factors = sl.splu(S.astype(np.float32).tocsc())
    A = sl.LinearOperator(S.shape, factors.solve, dtype=np.float32)
    assert_allclose(sk.solve(A, ONES.astype(np.float32)).x, S @ ONES, atol=1e-3)


def test_a_solver_packs_once_and_serves_threads(rng, monkeypatch):
    A, vectors = laplacian(40, 40), draw(rng, (8, 1600))
    solver = sk.Solver(A, method="cg")
    expected = [solver.solve(b).x for b in vectors]
    monkeypatch.setattr(sk.kernels.get_backend("cpu"), "pack", None)
    with ThreadPoolExecutor(4) as executor:
        assert_array_equal([result.x for result in executor.map(solver.solve, vectors)], expected)
    assert np.all(relative_residual(A, np.transpose(expected), vectors.T) <= 1e-8)


def with_nan(array, value=np.nan):
    array = array.copy()
    (array.data if sp.issparse(array) else array.reshape(-1))[7] = value
    return array


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"b": with_nan(ONES)}, ValueError, r"b\[7\] is nan"),
        ({"b": with_nan(1j * ONES, complex(0, np.inf))}, ValueError, r"b\[7\] is inf"),
        ({"x0": with_nan(ONES, -np.inf)}, ValueError, r"x0\[7\] is -inf"),
        ({"A": with_nan(S)}, ValueError, r"A.data\[7\] is nan"),
        ({"A": with_nan(S.toarray())}, ValueError, r"A\[0, 7\] is nan"),
        ({"preconditioner": with_nan(S)}, ValueError, "preconditioner.data"),
        ({"b": 1e308 * ONES}, ValueError, "overflows"),
        ({"A": S[:5]}, ValueError, r"\(5, 30\).*square"),
        ({"A": S.dot}, TypeError, "LinearOperator"),
        ({"A": S.astype(np.longdouble)}, TypeError, "double precision"),
        ({"b": np.ones(29)}, ValueError, r"\(29,\).*\(30, 30\)"),
        ({"b": S[:, [0]]}, TypeError, "toarray"),
        ({"x0": np.ones((30, 2))}, ValueError, "that of b"),
        ({"x0": 1j * ONES}, TypeError, "complex"),
        ({"method": "CG"}, ValueError, "'cg'"),
        ({"preconditioner": "diagonal"}, ValueError, "'jacobi'"),
        ({"preconditioner": np.eye(3)}, ValueError, "that of A"),
        ({"A": sp.eye_array(30, k=1), "preconditioner": "jacobi"}, ValueError, "zero in row 0"),
        ({"A": sl.aslinearoperator(S), "preconditioner": "jacobi"}, ValueError, "diagonal"),
        ({"A": sl.LinearOperator(S.shape, lambda x: 1j * x, dtype=float)}, TypeError, "complex"),
        ({"A": SimpleNamespace(shape=S.shape, matvec=np.diff)}, ValueError, "length 29"),
        ({"rtol": -1}, ValueError, "rtol"),
        ({"rtol": np.nan}, ValueError, "rtol"),
        ({"maxiter": 2.5}, ValueError, "maxiter"),
        ({"restart": 0}, ValueError, "restart"),
        ({"device": "tpu"}, ValueError, "'cpu'"),
    ],
)
def test_bad_arguments_are_refused_before_any_step(options, error, message):
    with pytest.raises(error, match=message):
        sk.solve(**{"A": S, "b": ONES, "callback": pytest.fail, **options})


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "bsr"])
@pytest.mark.parametrize(
    "options", [{}, {"method": "cg"}, {"method": "cg", "preconditioner": None}]
)
def test_an_index_out_of_range_is_refused(format, options):
    A = S.asformat(format, copy=True)
    (A.col if format == "coo" else A.indices)[7] = 10**6
    for call in lambda: sk.solve(A, ONES, **options), lambda: sk.Solver(A, **options):
        with pytest.raises(ValueError, match=r"\[7\] is 1000000"):
            call()


def test_progress_and_plot(capsys):
    result = sk.solve(S, np.stack([ONES, np.arange(30)], 1), method="cg", progress=True)
    assert "100%" in capsys.readouterr().err
    axes = result.plot(Figure().add_subplot())
    assert axes.get_yscale() == "log"
    assert_array_equal(axes.lines[1].get_ydata(), result.history[1])
