"""`spsolve`, with SciPy's signature."""

from typing import Any, Final

import numpy as np
import scipy.sparse

from ._api import FixedSolver
from ._result import ConvergenceError, Status

# Its callers expect the accuracy of a direct solve, whichever method gives it.
_RTOL: Final = 1e-12
_ORDERINGS: Final = "NATURAL", "MMD_ATA", "MMD_AT_PLUS_A", "COLAMD"
# The most elements of a sparse `b` that are made dense at once.
_MOST_DENSE: Final = 1 << 22


def spsolve(A: Any, b: Any, permc_spec: str | None = None, use_umfpack: bool = True) -> Any:
    """Solve ``A x = b`` as `scipy.sparse.linalg.spsolve` does, by the quickest method.

    The relative residual is at most 1e-12, or as small as rounding allows.

    Parameters
    ----------
    A : sparse matrix, Operator, array or linear operator
        Square.
    b : array_like or sparse matrix
        Of shape (n,), (n, 1) or (n, k).
    permc_spec, use_umfpack
        SciPy's choices of an ordering and a library. They have no effect.

    Returns
    -------
    ndarray or sparse matrix
        Of shape (n,) for a single right-hand side. For several, it is sparse if `b` is.

    Raises
    ------
    ConvergenceError
        If there is no solution, where SciPy warns and returns NaN.

    Examples
    --------
    >>> import sparsekit as sk
    >>> sk.spsolve(sk.from_dense([[2.0, 0.0], [1.0, 4.0]]), [2.0, 3.0])
    array([1. , 0.5])
    """
    if permc_spec is not None and permc_spec.upper() not in _ORDERINGS:
        raise ValueError(f"permc_spec is {permc_spec!r}; expected None or one of {_ORDERINGS}")
    solver = FixedSolver(A, rtol=_RTOL, check=False)

    def solve(columns: Any) -> Any:
        result = solver._solve(columns)
        if not np.isin(result.status, (Status.CONVERGED, Status.PRECISION_LIMIT)).all():
            raise ConvergenceError(result)
        return result.x

    if not scipy.sparse.issparse(b):
        x = solve(b)
        return x[:, 0] if x.shape[1:] == (1,) else x
    if b.shape[1:] in ((), (1,)):
        return solve(b.toarray().ravel())
    b, step = b.tocsc(), 1 + _MOST_DENSE // (1 + b.shape[0])
    is_matrix = isinstance(A, scipy.sparse.spmatrix)
    kind = scipy.sparse.csc_matrix if is_matrix else scipy.sparse.csc_array
    blocks = [kind(solve(b[:, j : j + step].toarray())) for j in range(0, b.shape[1] or 1, step)]
    return scipy.sparse.hstack(blocks, "csr" if getattr(A, "format", None) == "csr" else "csc")
