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
from numpy.typing import NDArray
from scipy.sparse.linalg import LinearOperator

from sparsekit._dense import as_array
from sparsekit.kernels import get_backend
from sparsekit.solvers import _arguments
from sparsekit.solvers._arguments import as_preconditioner, as_system
from sparsekit.solvers._bicgstab import BiCGSTAB
from sparsekit.solvers._cg import CG
from sparsekit.solvers._gmres import GMRES
from sparsekit.solvers._krylov import Krylov
from sparsekit.solvers._luck import hidden_residual
from sparsekit.solvers._minres import MINRES
from sparsekit.solvers._refinement import Refinement
from sparsekit.solvers._rows import double_of
from sparsekit.solvers._run import Course, Setup, run
from sparsekit.solvers._scaling import largest, norm
from sparsekit.solvers._sparse_system import SparseSystem
from sparsekit.solvers._status import Status
from sparsekit.solvers._system import System

Answer: TypeAlias = tuple[NDArray[Any], int]
Callback: TypeAlias = Callable[[Any], object] | None

_BREAKDOWN: Final = -10
# GMRES gives up after so many cycles in a row that gain nothing.
_FUTILE_CYCLES: Final = 10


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
    per_step, per_cycle = (None, callback) if callback_type == "x" else (callback, None)
    with np.errstate(all="ignore"):
        converged = problem.cycle(
            restart, maxiter, maxiter if counts_steps else maxiter * restart, per_step, per_cycle
        )
    return problem.x[0], 0 if converged else max(maxiter, 1)


class _Problem:
    """The arguments of a SciPy-style call, checked, with `b` and `x` as single rows."""

    def __init__(
        self, A: Any, b: Any, x0: Any, M: Any, rtol: float, atol: float, shift: float = 0.0
    ) -> None:
        self.rtol = _arguments.tolerance("rtol", rtol)
        self.atol = _arguments.tolerance("atol", atol)
        self.backend = get_backend(_arguments.device_for(A))
        self.A = _shifted(as_system("A", A), shift)
        if not self.A.has_entries:  # SciPy's tests allow no further product, to rule out luck.
            self.A.largest_entry = 0
        if M is None and hasattr(A, "psolve"):
            M = LinearOperator(A.shape, A.psolve, dtype=self.A.dtype)
        self.M = None if M is None else as_preconditioner("M", M, self.A)
        rhs = _arguments.right_hand_sides("b", b, self.A.n)
        if rhs.size != self.A.n:
            raise ValueError(f"b has shape {rhs.shape}; for several columns, use sparsekit.solve")
        dtype = _arguments.solution_dtype(self.A, self.M, rhs)
        self.b = _arguments.as_rows(rhs).astype(dtype, copy=False)
        if isinstance(x0, str) and x0 == "Mb":
            x0 = self._precondition(self.b)[0]
        self.x = _arguments.first_guess(x0 if x0 is None else as_array("x0", x0), rhs, dtype)

    def limit(self, maxiter: int | None) -> int:
        return _arguments.count("maxiter", 10 * self.A.n if maxiter is None else maxiter, 0)

    def solve(self, method: type[Krylov], maxiter: int | None, callback: Callback) -> Answer:
        """Refine with one of the short recurrences."""
        callback = _arguments.callback(callback)
        with np.errstate(all="ignore"):
            work = Refinement(
                self.A,
                self.b,
                self.x,
                self.rtol,
                self.atol,
                self.limit(maxiter),
                strict=True,
                patient=True,
                callback=callback and (lambda rows: callback(rows[0])),
            )
            if work.unsolved:
                work.improve(self._setup(method, self.A, self.M))
            work.finish()
        (column,) = work.columns
        if column.status is Status.CONVERGED:
            return self.x[0], 0
        failed = column.status in (Status.BREAKDOWN, Status.NON_FINITE)
        return self.x[0], _BREAKDOWN if failed else max(column.iterations, 1)

    def cycle(
        self, restart: int, cycles: int, steps: int, per_step: Callback, per_cycle: Callback
    ) -> bool:
        """GMRES on `M A x = M b`, a cycle at a time. Returns whether the true residual was met."""
        b_norm = norm(self.b[0])
        if b_norm == 0:
            self.x[:] = 0
            return True
        target = max(self.atol, self.rtol * b_norm)
        setup = self._setup(partial(GMRES, restart=restart), self._left_preconditioned(), None)
        double = double_of(self.b.dtype)
        r = self.A.residual(self.b, self.x) if self.x.any() else self.b.astype(double)
        size, futile, margin = norm(r[0]), 0, 1.0
        record, stalled = np.inf, 0

        def report(_: object) -> None:
            if per_step:
                per_step(np.float64(course.estimates[-1] / b_norm))

        for _ in range(cycles):
            if not size > target or not steps or futile == _FUTILE_CYCLES:
                break
            z = self._precondition(r)
            start = norm(z[0])
            # Each cycle minimises this norm, so only rounding or a dead end keeps it from falling.
            record, stalled = (start, 0) if start < record else (record, stalled + 1)
            if not 0 < start < np.inf or stalled == _FUTILE_CYCLES:
                break
            course = Course(start, margin * start * (target / size), min(restart, steps))
            correction = run(setup, z, [course], report if per_step else None, patient=True)
            if not np.isfinite(correction).all():
                break
            self.x += correction
            steps -= len(course.estimates)
            r, before = self.A.residual(self.b, self.x), size
            size = norm(r[0])
            if per_cycle:
                per_cycle(self.x[0].copy())
            if course.status is not Status.ITERATION_LIMIT:
                # The preconditioned residual fell as far as asked and the true one did not.
                margin /= 4
                futile = 0 if size < 0.9 * before else futile + 1
        (b,), (x,) = self.b, self.x
        return size <= target and not hidden_residual(self.A, b, x, largest(x), b_norm, target)

    def _precondition(self, rows: NDArray[Any]) -> NDArray[Any]:
        if self.M is None:
            return rows
        return self.M.product(rows.astype(self.x.dtype, copy=False)).astype(rows.dtype, copy=False)

    def _left_preconditioned(self) -> System:
        if self.M is None:
            return self.A
        return _matrix_free(self.A, lambda v: self._precondition(self.A.product(v[None]))[0])

    def _setup(self, method: Callable[..., Krylov], A: System, M: System | None) -> Setup:
        backend, dtype = self.backend, self.backend.working_dtype(self.x.dtype)
        preconditioner = (lambda _: M.on(backend, dtype)) if M else None
        return Setup(method, backend, dtype, A.on(backend, dtype), preconditioner)


def _shifted(A: System, shift: float) -> System:
    if not (isinstance(shift, numbers.Real) and np.isfinite(shift)):
        raise ValueError(f"shift is {shift!r}; expected a finite real number")
    if shift == 0:
        return A
    if isinstance(A, SparseSystem) and A.dtype.char not in "fF":  # Single would round the shift.
        return as_system("A", A.matrix - shift * scipy.sparse.eye_array(A.n, format="csr"))
    return _matrix_free(A, lambda v: A.product(v[None])[0] - shift * v)


def _matrix_free(A: System, matvec: Callable[[NDArray[Any]], NDArray[Any]]) -> System:
    return as_system("A", LinearOperator((A.n, A.n), matvec, dtype=A.dtype))
