"""A Solver's inverse as a linear operator, and the transposes that it solves with."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from sparsekit._core.arguments import host_matrix
from sparsekit._core.dense import as_array
from sparsekit._core.extras import is_sparse_tensor
from sparsekit._core.operator import Operator

from ._result import SolveResult
from ._systems.base import System


class Inverse(LinearOperator):  # type: ignore[misc]
    """The inverse of `system`, by a Solver's `solve`."""

    def __init__(self, solve: Callable[..., SolveResult], system: System) -> None:
        super().__init__(system.inverse_dtype, (system.n, system.n))
        self._solve = solve

    def _matmat(self, b: Any) -> np.ndarray:
        return np.asarray(self._solve(b))

    def _rmatmat(self, b: Any) -> np.ndarray:
        return np.asarray(self._solve(b, trans="H"))

    _matvec, _rmatvec = _matmat, _rmatmat


def transpose(name: str, A: Any, conjugate: bool) -> Any:
    """That of a matrix or a linear operator. The name of a preconditioner, or None, stays."""
    if isinstance(A, str | None):
        return A
    if isinstance(A, Operator):
        return A.H if conjugate else A.T
    if scipy.sparse.issparse(A) or is_sparse_tensor(A):
        rows = host_matrix(A).T.tocsr(copy=True)
        return rows.conj(copy=False) if conjugate else rows
    if not hasattr(A, "matvec"):
        return (np.conj(as_array(name, A)) if conjugate else as_array(name, A)).T
    transposed = aslinearoperator(A).H if conjugate else aslinearoperator(A).T
    try:
        transposed.matvec(np.zeros(A.shape[0], transposed.dtype))
    except NotImplementedError:
        raise TypeError(f"{name} has no rmatvec, which a transposed solve needs") from None
    return transposed
