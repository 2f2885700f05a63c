"""`lstsq`: its arguments and its result."""

import math
from dataclasses import dataclass, field
from typing import Any, Final

import numpy as np

from sparsekit._core.dense import as_array, is_tracked
from sparsekit._core.multiply import native_array
from sparsekit.kernels import get_backend
from sparsekit.kernels.optional import BlockBackend

from .. import _arguments
from .._monitor import monitored
from .._result import SEVERITY, Solution, Status
from .._rows import double_of
from .._scaling import exponent, largest, scale_by
from .._systems.base import check_finite
from .._systems.rectangular import as_rectangular
from .driver import LeastSquares

_ADVICE: Final = {
    Status.CONVERGED: "The true residual is as short as the tolerance asks.",
    Status.PRECISION_LIMIT: (
        "A is so nearly rank deficient that rounding x spoils the fit. Pass a damp, or a b in "
        "double precision if this was single."
    ),
    Status.ITERATION_LIMIT: "Raise maxiter or rtol. If A is nearly rank deficient, pass a damp.",
    Status.STAGNATED: "Aᴴ r has stopped falling. Loosen rtol, or pass a damp.",
    Status.NON_FINITE: "An infinity or NaN appeared. Check what A returns, and the size of x.",
}


@dataclass(frozen=True, eq=False)
class LeastSquaresResult(Solution):
    """A least-squares solution, and the verdict on it.

    For a 2-D `b`, all but `x` are arrays with an item for each column. The result counts as true if
    every column has converged, and ``np.asarray(result)`` is `x`.

    Attributes
    ----------
    x : array or tensor
        The solution, as the kind of array that `b` is.
    status : Status
    converged : bool
    iterations : int
    residual : float
        ``‖b − A x‖ / ‖b‖``, which need not be small.
    optimality : float
        ``‖Aᴴ r‖ / ‖r‖`` for the residual `r`, with the columns of `A` scaled to norm 1. Both
        include the damping. It is small unless `r` itself is.
    method : str
        ``"lsmr"``, or ``"factors"`` for those of the normal equations, with refinement.

    Examples
    --------
    >>> import sparsekit as sk
    >>> result = sk.lstsq(sk.from_dense([[1.0], [1.0]]), [3.0, -3.0])
    >>> result.x, result.residual, result.converged
    (array([0.]), 1.0, True)
    """

    x: Any = field(repr=False)
    status: Any
    iterations: Any
    residual: Any
    optimality: Any
    method: Any

    def __str__(self) -> str:
        facts = self.status, self.iterations, self.residual, self.optimality, self.method
        columns = [facts] if isinstance(self.status, Status) else list(zip(*facts, strict=True))
        if not columns:
            return "There were no right-hand sides."
        worst = max(range(len(columns)), key=lambda j: SEVERITY[columns[j][0]])
        status, steps, residual, optimality, method = columns[worst]
        return (
            f"{f'Column {worst}, ' if len(columns) > 1 else ''}{method}: {status} after {steps} "
            f"iterations, relative residual {residual:.2e}, optimality {optimality:.2e}. "
            f"{_ADVICE[status]}"
        )


def lstsq(
    A: Any,
    b: Any,
    damp: float = 0.0,
    *,
    rtol: float = 0.0,
    maxiter: int | None = None,
    device: object = None,
    check: bool = True,
    progress: bool = False,
) -> LeastSquaresResult:
    """Find the `x` with the least ``‖b − A x‖² + damp² ‖x‖²``, and check it.

    Parameters
    ----------
    A : sparse matrix, Operator, streamed matrix, array, or linear operator with ``rmatvec``
        Of any shape (m, n) and any rank. Of many solutions, a wide `A` gets the shortest.
    b : array or tensor
        Of shape (m,) or (m, k).
    damp : float
        The weight of Tikhonov's regularisation.
    rtol : float
        The bound on the result's ``optimality``, or else on its ``residual``, as far as rounding
        allows, which is the default. Singular values below about `rtol` may be taken for zero.
        For a well-conditioned `A`, 1e-8 saves many steps.
    maxiter : int, optional
        The most steps for each column. By default ten times the shorter side, and at least 10,000.
    device : str, optional
        ``"cpu"`` or a GPU. By default an Operator's own device, and otherwise ``"cpu"``.
    check : bool
        Whether failure raises.
    progress : bool
        Whether to show a progress bar.

    Returns
    -------
    LeastSquaresResult

    Raises
    ------
    ConvergenceError
        If the tolerance is missed and `check` is true. Its ``result`` holds how far it got.

    Examples
    --------
    >>> import sparsekit as sk
    >>> A = sk.from_dense([[1.0, 0.0], [1.0, 1.0], [1.0, 2.0]])
    >>> sk.lstsq(A, [1.0, 2.0, 6.0]).x
    array([0.5, 2.5])
    """
    backend = get_backend(_arguments.device_for(A, device)).require(BlockBackend)
    if (damp := _arguments.tolerance("damp", damp)) == math.inf:
        raise ValueError("damp is inf; expected a finite number")
    if is_tracked(b):
        raise TypeError("b requires gradients, which lstsq does not give; pass b.detach()")
    matrix = as_rectangular(A, backend)
    m, n = matrix.shape
    is_native = backend.is_native(b)
    given = as_array("b", backend.to_host(native_array(backend, "b", b)) if is_native else b)
    if given.ndim not in (1, 2) or len(given) != m:
        raise ValueError(
            f"b has shape {given.shape}, but A has shape {(m, n)}; expected ({m},) or ({m}, k)"
        )
    check_finite("b", given)
    dtype = np.result_type(matrix.given, given.dtype if given.dtype.kind in "fc" else float)
    if dtype.char not in "fdFD":
        raise TypeError(f"A and b together are {dtype}; convert them to double precision")

    rows = np.array(_arguments.as_rows(given), double_of(dtype), order="C")
    x, facts = np.empty((len(rows), n), dtype), np.empty((5, len(rows)), object)
    with monitored(rtol or 0, maxiter, progress, dtype, 10 * min(m, n)) as monitor:
        problem = LeastSquares(matrix, scale_by(damp, matrix.power), dtype, monitor)
        for j, row in enumerate(rows):
            power = -exponent(largest(row))
            unit = backend.adopt(scale_by(row, power)[None])
            found, facts[:, j] = problem.solve(unit, len(rows) - j)
            x[j] = scale_by(backend.fetch(found)[0], matrix.power - power)
            if not np.isfinite(x[j]).all():
                facts[0, j] = Status.NON_FINITE
    if given.ndim == 1:
        result = LeastSquaresResult(_arguments.hand_back(b, x[0], backend), *facts[:, 0])
    else:
        columns: Any = map(np.array, facts, (object, int, float, float, str))
        result = LeastSquaresResult(_arguments.hand_back(b, x.T, backend), *columns)
    return result._checked(check)
