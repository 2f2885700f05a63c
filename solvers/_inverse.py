"""A Solver's inverse as a linear operator, and what its transposed solves need."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from sparsekit._core.arguments import host_matrix
from sparsekit._core.dense import as_array
from sparsekit._core.extras import is_sparse_tensor, is_tensor
from sparsekit._core.operator import Operator

from . import _arguments
from ._result import ConvergenceError, SolveResult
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


def transpose(name: str, A: Any) -> Any:
    """That of a matrix or a linear operator."""
    if isinstance(A, Operator):
        return A.T
    if scipy.sparse.issparse(A) or is_sparse_tensor(A):
        return host_matrix(A).T.tocsr()
    if not hasattr(A, "matvec"):
        return as_array(name, A).T
    transposed = aslinearoperator(A).T
    try:
        transposed.matvec(np.zeros(A.shape[0], transposed.dtype))
    except NotImplementedError:
        raise TypeError(f"{name} has no rmatvec, which a transposed solve needs") from None
    return transposed


def conjugated(
    solve: Callable[..., SolveResult], b: Any, x0: Any, callback: Callable[[Any], object] | None
) -> SolveResult:
    """The solve with the conjugate of the matrix that `solve(b, x0, callback)` has."""
    show = _arguments.callback(callback)
    guess = None if x0 is None else _conjugate(x0)
    try:
        result = solve(_conjugate(b), guess, show and (lambda x: show(_conjugate(x))))
    except ConvergenceError as error:
        raise ConvergenceError(replace(error.result, x=_conjugate(error.result.x))) from None
    return replace(result, x=_conjugate(result.x))


def _conjugate(vectors: Any) -> Any:
    if is_tensor(vectors):
        return vectors.conj().resolve_conj()
    return (vectors if hasattr(vectors, "conj") else np.asarray(vectors)).conj()
