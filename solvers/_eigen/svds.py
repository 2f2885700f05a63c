"""`svds`: its arguments and its result."""

from contextlib import nullcontext
from typing import Any

import numpy as np

from sparsekit.kernels import get_backend
from sparsekit.kernels.optional import BlockBackend
from sparsekit.kernels.runtime.blas import serial_blas

from .. import _arguments
from .._monitor import monitored
from .._result import Status
from .._scaling import scale_by
from .._systems.rectangular import StreamedRectangular, as_rectangular
from .driver import search
from .eigsh import phases
from .result import SvdResult
from .triplets import SquaredTriplets, Triplets


def svds(
    A: Any,
    k: int = 6,
    *,
    center: bool = False,
    rtol: float | None = None,
    maxiter: int | None = None,
    device: object = None,
    check: bool = True,
    progress: bool = False,
) -> SvdResult:
    """Find the `k` largest singular values of `A` and their vectors, and check each of them.

    Parameters
    ----------
    A : sparse matrix, Operator, streamed matrix, array, or linear operator with ``rmatvec``
        Of any shape (m, n).
    k : int
        How many, up to the shorter side.
    center : bool
        Whether to subtract the mean of each column, which leaves `A` sparse. The rows of `Vh` are
        then the principal axes, ``U * s`` the scores, and ``s**2 / (m - 1)`` the variances. New
        rows `X` have the scores ``X @ Vh.T - result.mean @ Vh.T``.
    rtol : float, optional
        The bound on each of the result's ``residuals``, as far as rounding allows. By default 1e-8,
        or 1e-5 for single precision.
    maxiter, device, check, progress
        As for `eigsh`.

    Returns
    -------
    SvdResult
        It unpacks as ``U, s, Vh``, which are NumPy arrays. Unlike SciPy's, `s` falls.

    Raises
    ------
    ConvergenceError
        If the tolerance is missed and `check` is true. Its ``result`` holds how far it got.

    Examples
    --------
    >>> import sparsekit as sk
    >>> U, s, Vh = sk.svds(sk.from_dense([[1.0, 5.0], [7.0, 13.0]]), 1, center=True)
    >>> Vh
    array([[0.6, 0.8]])
    """
    backend = get_backend(_arguments.device_for(A, device)).require(BlockBackend)
    matrix, mean = as_rectangular(A, backend), None
    (m, n), is_streamed = matrix.shape, isinstance(matrix, StreamedRectangular)
    if (k := _arguments.count("k", k, 1)) > min(m, n):
        raise ValueError(f"k is {k}; expected at most {min(m, n)}, since A has shape {(m, n)}")
    with (
        monitored(rtol, maxiter, progress, matrix.given, 2 * min(m, n)) as monitor,
        serial_blas() if is_streamed or matrix.work < np.inf else nullcontext(),
    ):
        if (means := matrix.column_means() if center else None) is not None:
            mean = scale_by(backend.to_host(means).copy(), -matrix.power).astype(matrix.given)
        problems = [Triplets(matrix, backend, means, k)]
        if isinstance(matrix, StreamedRectangular) and matrix.can_square:
            problems.insert(0, SquaredTriplets(matrix, backend, means, k, monitor.rtol))
        for problem in problems:
            pairs, status = search(problem, method := problem.method(), monitor)
            if status is Status.CONVERGED or (monitor.is_spent and len(pairs.values)):
                break
        residuals = problem.relative_residuals(pairs)
        s = scale_by(pairs.values, -matrix.power).astype(np.finfo(matrix.given).dtype)
    long = np.empty((0, max(m, n)), matrix.dtype) if pairs.partners is None else pairs.partners
    left, right = (long, backend.fetch(pairs.vectors))[:: -1 if matrix.is_wide else 1]
    turns = phases(right)[:, None]
    left *= turns
    right *= turns
    U, Vh = left.astype(matrix.given, copy=False).T, right.astype(matrix.given, copy=False).conj()
    return SvdResult(residuals, status, monitor.steps, method.name, U, s, Vh, mean)._checked(check)
