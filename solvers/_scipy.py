"""`cg`, `bicgstab`, `minres` and `gmres` with SciPy's signatures, callbacks and return codes.

They run the same methods as `solve`. Unlike SciPy's, they return `info = 0` only when the true
residual meets the tolerance, and they refuse infinities and NaN.
"""

import numbers
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Final, TypeAlias

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import LinearOperator

from sparsekit._core.dense import as_array, cast
from sparsekit.kernels import get_backend

from . import _arguments
from ._arguments import as_preconditioner, as_system
from ._driver.column import Column, Limits
from ._driver.progress import Progress
from ._driver.refinement import Refinement
from ._driver.run import Setup
from ._methods import CG, GMRES, MINRES, BiCGSTAB, Krylov
from ._result import Status
from ._rows import Rows
from ._scaling import norm
from ._systems.base import System
from ._systems.resident import ResidentSystem
from ._systems.sparse import SparseSystem

Answer: TypeAlias = tuple[np.ndarray, int]
Callback: TypeAlias = Callable[[Any], object] | None

_BREAKDOWN: Final = -10


def cg(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    maxiter: int | None = None,
    M: Any = None,
    callback: Callback = None,
) -> Answer:
    """Solve a Hermitian definite system by conjugate gradients, like `scipy.sparse.linalg.cg`.

    Parameters
    ----------
    A : sparse matrix, Operator, array or linear operator
        Square. An Operator iterates on its own device.
    b, x0 : array_like
        The right-hand side and the first guess, of shape (n,) or (n, 1).
    rtol, atol : float
        The solve has converged when ``‖b − A x‖ ≤ max(rtol ‖b‖, atol)``.
    maxiter : int, optional
        The most steps to take, by default 10 n.
    M : matrix or linear operator, optional
        An approximation to the inverse of `A`.
    callback : callable, optional
        Called after each step with a copy of the current `x`.

    Returns
    -------
    x : ndarray
        The solution.
    info : int
        0 if the true residual meets the tolerance; otherwise the number of iterations, or a
        negative number after a breakdown.

    Examples
    --------
    >>> import sparsekit as sk
    >>> x, info = sk.solvers.cg(sk.from_dense([[4.0, 1.0], [1.0, 3.0]]), [5.0, 4.0])
    >>> x.round(6), info
    (array([1., 1.]), 0)
    """
    return _Problem(A, b, x0, M, rtol, atol).solve(CG, maxiter, callback)


def bicgstab(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    maxiter: int | None = None,
    M: Any = None,
    callback: Callback = None,
) -> Answer:
    """Solve a general system, like `scipy.sparse.linalg.bicgstab`.

    Parameters
    ----------
    A, b, x0, rtol, atol, maxiter, M, callback
        As for `cg`.

    Returns
    -------
    x, info
        As for `cg`.

    Examples
    --------
    >>> import sparsekit as sk
    >>> x, info = sk.solvers.bicgstab(sk.from_dense([[4.0, 1.0], [2.0, 3.0]]), [6.0, 8.0])
    >>> x.round(6), info
    (array([1., 2.]), 0)
    """
    return _Problem(A, b, x0, M, rtol, atol).solve(BiCGSTAB, maxiter, callback)


def minres(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    rtol: float = 1e-5,
    shift: float = 0.0,
    maxiter: int | None = None,
    M: Any = None,
    callback: Callback = None,
    show: bool = False,
    check: bool = False,
) -> Answer:
    """Solve the Hermitian system ``(A − shift I) x = b``, like `scipy.sparse.linalg.minres`.

    SciPy's measures the residual against ``‖A‖ ‖x‖``; this one measures it against ``‖b‖``, and so
    may take more steps for the same `rtol`.

    Parameters
    ----------
    A, b, x0, rtol, maxiter, M, callback
        As for `cg`, but `maxiter` is 5 n by default, and `M` must be positive definite.
    shift : float
        What to subtract from the diagonal of `A`.
    show : bool
        Whether to print a line about the outcome.
    check : bool
        Whether to raise `ValueError` if `A` or `M` is not Hermitian.

    Returns
    -------
    x, info
        As for `cg`.

    Examples
    --------
    >>> import sparsekit as sk
    >>> x, info = sk.solvers.minres(sk.from_dense([[0.0, 1.0], [1.0, 0.0]]), [1.0, 2.0])
    >>> x.round(6), info
    (array([2., 1.]), 0)
    """
    problem = _Problem(A, b, x0, M, rtol, 0.0, shift)
    for name, system in ("matrix", problem.A), ("preconditioner", problem.M):
        if check and system is not None and not system.is_hermitian():
            raise ValueError(f"non-symmetric {name}; MINRES needs a Hermitian one, so use gmres")
    x, info = problem.solve(MINRES, 5 * problem.A.n if maxiter is None else maxiter, callback)
    if show:
        residual = norm(problem.A.residual(problem.b, x[None])[0])
        print(f"minres: n = {problem.A.n}, shift = {shift}, info = {info}, ‖r‖ = {residual:.3e}")
    return x, info


def gmres(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    restart: int | None = None,
    maxiter: int | None = None,
    M: Any = None,
    callback: Callback = None,
    callback_type: str | None = None,
) -> Answer:
    """Solve a general system, like `scipy.sparse.linalg.gmres`.

    Parameters
    ----------
    A, b, x0, rtol, atol, M
        As for `cg`. `M` is applied on the left.
    restart : int, optional
        The steps in one cycle, by default 20.
    maxiter : int, optional
        The most cycles to take, by default 10 n. With a ``"legacy"`` callback it counts steps.
    callback : callable, optional
        Called as `callback_type` says.
    callback_type : {"x", "pr_norm", "legacy"}, optional
        ``"x"`` passes the iterate after each cycle. The others pass the norm of the preconditioned
        residual, over ``‖b‖``, after each step. The default is ``"legacy"``, with a warning.

    Returns
    -------
    x : ndarray
        The solution.
    info : int
        0 if the true residual meets the tolerance, and otherwise `maxiter`.

    Examples
    --------
    >>> import sparsekit as sk
    >>> x, info = sk.solvers.gmres(sk.from_dense([[4.0, 1.0], [2.0, 3.0]]), [6.0, 8.0])
    >>> x.round(6), info
    (array([1., 2.]), 0)
    """
    if callback_type not in (None, "x", "pr_norm", "legacy"):
        raise ValueError(f"callback_type is {callback_type!r}; expected 'x', 'pr_norm' or 'legacy'")
    if callback is not None and callback_type is None:
        warnings.warn(
            "gmres called without specifying `callback_type`, so maxiter counts steps, not cycles; "
            "pass callback_type='pr_norm', 'x' or 'legacy'",
            DeprecationWarning,
            stacklevel=2,
        )
    problem, callback = _Problem(A, b, x0, M, rtol, atol), _arguments.callback(callback)
    maxiter = problem.limit(maxiter)
    restart = min(_arguments.count("restart", 20 if restart is None else restart, 1), problem.A.n)
    counts_steps = callback is not None and callback_type in (None, "legacy")

    def observe(step: Progress) -> None:
        assert callback is not None
        if callback_type != "x":
            callback(np.float64(step.preconditioned_residual))
        elif step.steps % restart == 0:
            callback(step.iterate()[0])

    steps, method = maxiter if counts_steps else maxiter * restart, partial(GMRES, restart=restart)
    column = problem.refine(method, steps, callback and observe, from_the_left=True)
    if callback and callback_type == "x" and column.iterations and column.iterations % restart:
        callback(problem.x[0].copy())
    return problem.x[0], 0 if column.status is Status.CONVERGED else max(maxiter, 1)


class _Problem:
    """The arguments of a SciPy-style call, checked, with `b` and `x` as single rows."""

    def __init__(
        self, A: Any, b: Any, x0: Any, M: Any, rtol: float, atol: float, shift: float = 0.0
    ) -> None:
        self.rtol = _arguments.tolerance("rtol", rtol)
        self.atol = _arguments.tolerance("atol", atol)
        self.backend = get_backend(_arguments.device_for(A))
        self.A = _shifted(as_system("A", A), shift)
        if not self.A.has_entries:  # SciPy's tests allow no further product, to rule out chance.
            self.A.largest_entry = 0
        if M is None and hasattr(A, "psolve"):
            M = LinearOperator(A.shape, A.psolve, dtype=self.A.dtype)
        self.M = None if M is None else as_preconditioner("M", M, self.A)
        rhs = _arguments.right_hand_sides("b", b, self.A.n)
        if rhs.size != self.A.n:
            raise ValueError(f"b has shape {rhs.shape}; for several columns, use sparsekit.solve")
        dtype = _arguments.solution_dtype(self.A, self.M, rhs)
        self.b = np.asarray(_arguments.as_rows(rhs), dtype)
        if isinstance(x0, str) and x0 == "Mb":
            x0 = self._precondition(self.b)[0]
        x0 = x0 if x0 is None else as_array("x0", x0)
        self.x = np.asarray(_arguments.first_guess(x0, rhs, dtype))

    def limit(self, maxiter: int | None) -> int:
        return _arguments.count("maxiter", 10 * self.A.n if maxiter is None else maxiter, 0)

    def solve(self, method: type[Krylov], maxiter: int | None, callback: Callback) -> Answer:
        """Refine with one of the short recurrences."""
        callback = _arguments.callback(callback)
        observe = callback and (lambda step: callback(step.iterate()[0]))
        column = self.refine(method, self.limit(maxiter), observe)
        if column.status is Status.CONVERGED:
            return self.x[0], 0
        failed = column.status in (Status.BREAKDOWN, Status.NON_FINITE)
        return self.x[0], _BREAKDOWN if failed else max(column.iterations, 1)

    def refine(
        self,
        method: Callable[..., Krylov],
        steps: int,
        observe: Callable[[Progress], object] | None,
        from_the_left: bool = False,
    ) -> Column:
        """Improve `x` by at most so many `steps`, and tell how that went."""
        with np.errstate(all="ignore"):
            limits = Limits(self.rtol, self.atol, steps, like_scipy=True)
            work = Refinement(self.A, self.b, self.x, limits, observe)
            if work.unsolved:
                work.improve(self._setup(method, from_the_left))
            work.finish()
        return work.columns[0]

    def _precondition(self, rows: Rows) -> Rows:
        if self.M is None:
            return rows
        product: Rows = self.M.product(cast(rows, self.x.dtype))
        return cast(product, rows.dtype)

    def _setup(self, method: Callable[..., Krylov], from_the_left: bool) -> Setup:
        A, M, backend = self.A, self.M, self.backend
        dtype = backend.working_dtype(self.x.dtype)
        if M and from_the_left:
            MA = _matrix_free(A, lambda v: self._precondition(A.product(v[None]))[0])
            return Setup(method, backend, dtype, MA.on(backend, dtype), None, self._precondition)
        preconditioner = (lambda _: M.on(backend, dtype)) if M else None
        return Setup(method, backend, dtype, A.on(backend, dtype), preconditioner)


def _shifted(A: System, shift: float) -> System:
    if not (isinstance(shift, numbers.Real) and np.isfinite(shift)):
        raise ValueError(f"shift is {shift!r}; expected a finite real number")
    if shift == 0:
        return A
    # Single precision would round the shift.
    if isinstance(A, SparseSystem | ResidentSystem) and A.dtype.char not in "fF":
        return as_system("A", A.matrix - shift * scipy.sparse.eye_array(A.n, format="csr"))
    return _matrix_free(A, lambda v: A.product(v[None])[0] - shift * v)


def _matrix_free(A: System, matvec: Callable[[Rows], Rows]) -> System:
    return as_system("A", LinearOperator((A.n, A.n), matvec, dtype=A.dtype))
