"""Complete factors and threshold ILU, as preconditioners."""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from scipy.sparse.linalg import LinearOperator

from sparsekit.kernels.arrays import HostMatrix
from sparsekit.kernels.interface import Backend

from .. import _arguments
from .._direct import Analysis, Factors, analyse
from .._direct.interface import Transposed
from .._direct.superlu import incomplete_factors
from .._scaling import scale_by
from .._systems.base import System
from ._base import HostAction, Placed, Preconditioner


class _Factored(Preconditioner):
    """Solves with the `factors` of a multiple of `A`."""

    host_only = True
    keeps_symmetry = False

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        del state["factors"]  # SuperLU's cannot be pickled, and ours are quicker made than sent.
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start()

    @abstractmethod
    def _factor(self, matrix: HostMatrix) -> Factors: ...

    def _build(self) -> None:
        matrix, self._power = self._entries()
        self.factors = self._factor(matrix)

    def _place(self, backend: Backend, dtype: np.dtype) -> Placed:
        solve = self.factors.solve
        action = HostAction(lambda b, x: np.copyto(x, solve(b)))
        return Placed(lambda _: action, self._power)

    def _adjoint(self) -> Any:
        def solve(b: np.ndarray) -> np.ndarray:
            return scale_by(self.factors.solve(np.ravel(b), "H"), self._power)

        return LinearOperator(self.shape, solve, self.matvec, dtype=self.dtype)


class ThresholdILU(_Factored):
    """Incomplete LU that keeps the large entries, for hard general matrices. It runs on the host.

    Rows and columns are scaled, and rows are matched to columns so that the product of the diagonal
    is as large as can be. That lets it take matrices with zeros on the diagonal.

    Parameters
    ----------
    A : matrix
        Square.
    drop_tol : float
        Entries of the factors below this, relative to their row or column, are dropped.
    fill_factor : float
        About how many times the entries of `A` the factors may hold.

    Examples
    --------
    >>> import sparsekit as sk
    >>> sk.solvers.ThresholdILU(sk.from_dense([[0.0, 2.0], [4.0, 0.0]])) @ [1.0, 1.0]
    array([0.25, 0.5 ])
    """

    name = "ilu"

    def __init__(self, A: Any, *, drop_tol: float = 1e-4, fill_factor: float = 10) -> None:
        self._drop_tol = _arguments.tolerance("drop_tol", drop_tol)
        self._fill_factor = _arguments.tolerance("fill_factor", fill_factor)
        if self._drop_tol > 1 or not 1 <= self._fill_factor < np.inf:
            raise ValueError(
                f"drop_tol is {drop_tol} and fill_factor is {fill_factor}; expected a drop_tol of "
                "at most 1, and a finite fill_factor of at least 1"
            )
        super().__init__(A)

    def _factor(self, matrix: HostMatrix) -> Factors:
        return incomplete_factors(matrix, self._drop_tol, self._fill_factor)


class Factorisation(_Factored):
    """The factors behind `method="direct"`. For other values, `_for` reuses the `analysis`.

    `max_bytes` and `singular` are as in `Analysis.factor`.
    """

    name = "direct"

    def __init__(
        self,
        A: Any,
        *,
        analysis: Analysis | None = None,
        max_bytes: float | None = math.inf,
        singular: bool = False,
    ) -> None:
        self.analysis, self._max_bytes, self._singular = analysis, max_bytes, singular
        super().__init__(A)

    def exact_solver(self) -> Callable[[np.ndarray], np.ndarray]:
        """What solves `A x = b` for the rows of `b`. It does not refer to this object."""
        solve, power = self.factors.solve, self._power
        return lambda b: scale_by(solve(b), power)

    def for_transpose(self, system: System, conjugate: bool) -> Self:
        """The same factors, for the `system` that is the (conjugate) transpose of theirs."""
        other = self._twin(system)
        other.factors, other.analysis = Transposed(self.factors, conjugate), None
        return other

    def _factor(self, matrix: HostMatrix) -> Factors:
        analysis = self.analysis or analyse(matrix)
        factors = analysis.factor(matrix, self._max_bytes, self._singular)
        self.analysis = factors.analysis or analysis
        return factors
