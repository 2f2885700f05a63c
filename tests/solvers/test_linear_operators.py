"""Linear operators as people write them: for vectors only, in place, or into one buffer."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.ndimage import convolve1d
from scipy.sparse import eye_array
from scipy.sparse.linalg import LinearOperator

import sparsekit as sk
from tests.helpers import draw, laplacian, relative_residual

N = 50
S, BUFFER = laplacian(N) + eye_array(N), np.empty(N)


def along_the_last_axis(v):
    return convolve1d(v, [-1.0, 3.0, -1.0], mode="constant")


def in_place(v):
    v[...] = S @ v
    return v


def into_one_buffer(v):
    BUFFER[:] = S @ v.ravel()
    return BUFFER


class Subclass(LinearOperator):
    def __init__(self, function):
        super().__init__(float, S.shape)
        self.function = function

    def _matvec(self, v):
        return self.function(v)


WRAPPERS = {
    "function": lambda f: LinearOperator(S.shape, f, dtype=float),
    "subclass": Subclass,
    "sum": lambda f: 0.5 * Subclass(f) + 0.5 * LinearOperator(S.shape, lambda v: S @ v),
    "duck": lambda f: SimpleNamespace(shape=S.shape, matvec=f),
}


@pytest.mark.parametrize("columns", [1, 3])
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("function", [along_the_last_axis, in_place, into_one_buffer])
def test_as_the_matrix_and_as_the_preconditioner(function, wrapper, columns, rng):
    if (function, wrapper) == (in_place, "sum"):
        pytest.skip("SciPy hands both terms the same vector")
    op, B = WRAPPERS[wrapper](function), draw(rng, (N, columns))
    assert relative_residual(S, sk.solve(op, B).x, B).max() <= 1e-8
    steps = (sk.solve(S, B, preconditioner=M, rtol=1e-3).iterations.tolist() for M in (op, S))
    assert next(steps) == next(steps)


def test_a_product_for_blocks_is_used(rng):
    widths = []
    op = LinearOperator(S.shape, S.dot, matmat=lambda X: widths.append(X.shape[1]) or S @ X)
    assert sk.solve(2 * op, draw(rng, (N, 3))).converged.all()
    assert 3 in widths
