"""Incomplete Cholesky and ILU(0): factors with no entries beyond those of the matrix."""

from typing import Final

import numpy as np
import scipy.sparse

from sparsekit.kernels.arrays import HostMatrix, with_data
from sparsekit.kernels.host import factors
from sparsekit.kernels.indexing import rows_of
from sparsekit.kernels.interface import Backend

from ._base import HostAction, Placed, Preconditioner

# A pivot that has lost this much of its diagonal entry would make the factors unstable.
_LEAST_PIVOT: Final = 1e-8
_FIRST_SHIFT: Final = 1e-3
_LARGEST_SHIFT: Final = 1e3


class _Incomplete(Preconditioner):
    """`(I + L) D (I + U)`, which equals `A + shift · diag(A)` on the pattern of `A`."""

    host_only = True
    shift: float

    def _factor(self, matrix: HostMatrix) -> tuple[HostMatrix, np.ndarray]:
        """Both factors in one matrix, and the pivots, with the first shift that works."""
        self._diagonal(matrix.diagonal())
        n = matrix.shape[0]
        pivots = np.flatnonzero(matrix.indices == rows_of(matrix.indptr))
        self.shift = 0.0
        while self.shift < _LARGEST_SHIFT:
            data, scratch = matrix.data.copy(), np.full(n, -1)
            data[pivots] *= 1 + self.shift
            arrays = data, matrix.indices, matrix.indptr, pivots, scratch
            if factors.factor_in_place(*arrays, _LEAST_PIVOT, self.keeps_symmetry):
                return with_data(matrix, data), data[pivots]
            self.shift = 2 * self.shift or _FIRST_SHIFT
        raise ValueError(f"{self.name!r} breaks down on A, however it is shifted; use 'ilu'")

    def _keep(self, lower: HostMatrix, pivots: np.ndarray, upper: HostMatrix, power: int) -> None:
        self._triangles, self._pivots, self._power = (lower, upper), pivots, power

    def _place(self, backend: Backend, dtype: np.dtype) -> Placed:
        lower, upper = (
            (part.data.astype(dtype, copy=False), part.indices, part.indptr)
            for part in self._triangles
        )
        inverse = (1 / self._pivots).astype(dtype)
        action = HostAction(lambda b, x: factors.substitute(lower, inverse, upper, b, x))
        return Placed(lambda _: action, self._power)


class IncompleteCholesky(_Incomplete):
    """IC(0), a Hermitian definite preconditioner for CG and MINRES. It runs on the host.

    Where the factorisation breaks down, it is repeated on ``A + shift · diag(A)`` with a shift that
    doubles from 0.001, as in T. A. Manteuffel, Math. Comp. 34 (1980), 473-497.

    Parameters
    ----------
    A : matrix
        Hermitian, with a diagonal of one sign.

    Attributes
    ----------
    shift : float
        The shift that was needed.

    Examples
    --------
    >>> import sparsekit as sk
    >>> M = sk.solvers.IncompleteCholesky(sk.from_dense([[4.0, 2.0], [2.0, 5.0]]))
    >>> M @ [6.0, 7.0], M.shift
    (array([1., 1.]), 0.0)
    """

    name = "ic"

    def _build(self) -> None:
        matrix, power = self._entries()
        self._system.require_hermitian(self.name)
        signs = np.sign(self._diagonal(matrix.diagonal()).real)
        if signs.min() != signs.max():
            raise ValueError("'ic' needs a definite matrix, and the diagonal of A has both signs")
        both, pivots = self._factor(matrix)
        lower = scipy.sparse.tril(both, -1, format="csr")
        self._keep(lower, pivots.real, lower.T.conj().tocsr(), power)


class ILU0(_Incomplete):
    """ILU(0), for a general matrix with no zero on its diagonal. It runs on the host.

    It shifts the diagonal as `IncompleteCholesky` does, if a pivot vanishes.

    Parameters
    ----------
    A : matrix
        With no zero on its diagonal.

    Attributes
    ----------
    shift : float
        The shift that was needed.

    Examples
    --------
    >>> import sparsekit as sk
    >>> sk.solvers.ILU0(sk.from_dense([[4.0, 1.0], [2.0, 5.0]])) @ [5.0, 7.0]
    array([1., 1.])
    """

    name = "ilu0"
    keeps_symmetry = False

    def _build(self) -> None:
        matrix, power = self._entries()
        both, pivots = self._factor(matrix)
        upper = scipy.sparse.triu(both, 1, format="csr")
        upper.data /= np.repeat(pivots, np.diff(upper.indptr))
        self._keep(scipy.sparse.tril(both, -1, format="csr"), pivots, upper, power)
