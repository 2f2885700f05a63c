"""What users hand to other processes survives the trip, before and after its first use."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sparsekit as sk
from sparsekit.solvers.preconditioners import BY_NAME
from tests.helpers import laplacian, relative_residual

S, B = laplacian(30, 30), np.arange(900.0)


@pytest.fixture(params=["pickle", "deepcopy"])
def clone(request):
    if request.param == "deepcopy":
        return copy.deepcopy
    return lambda value: pickle.loads(pickle.dumps(value))


def test_an_operator(clone):
    op = clone(sk.from_scipy(S).to("cpu"))
    assert_array_equal(op @ B, S @ B)
    assert sk.solve(op, B).method == "direct"


@pytest.mark.parametrize("name", BY_NAME)
def test_a_preconditioner(name, clone):
    M = BY_NAME[name](S)
    fresh, expected, adjoint = clone(M), M @ B, M.H @ B
    for other in fresh, clone(M):
        assert_array_equal(other @ B, expected)
        assert_array_equal(other.H @ B, adjoint)


@pytest.mark.parametrize("preconditioner", ["auto", "jacobi", "ic", "ilu", "amg"])
def test_a_solver(preconditioner, clone):
    solver = sk.Solver(S, preconditioner=preconditioner)
    fresh, expected = clone(solver), solver.solve(B)
    for other in fresh, clone(solver):
        result = other.solve(B)
        assert result.attempts == expected.attempts
        assert_array_equal(result.x, expected.x)
        other.update(2 * S.data)
        assert relative_residual(2 * S, other.solve(B).x, B) <= 1e-8
