"""`solve` and `Solver`: the front door to the methods and preconditioners."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import LinearOperator

from sparsekit._core.dense import as_array, eager
from sparsekit._core.extras import is_tensor
from sparsekit._core.operator import Operator
from sparsekit.kernels import get_backend

from . import _arguments
from ._auto.engine import Engine
from ._driver.column import Limits
from ._driver.diagnosis import report
from ._driver.progress import Progress, progress_bar
from ._driver.refinement import Refinement
from ._inverse import Inverse, transpose
from ._result import ConvergenceError, SolveResult, Status
from ._rows import Rows
from ._systems.base import System
from ._systems.resident import ResidentSystem
from ._systems.source import Source
from ._systems.sparse import SparseSystem
from .preconditioners import Preconditioner


class FixedSolver:
    """A `Solver` whose matrix never changes, and so need not remember its pattern."""

    _engine_type = Engine
    _notices_edits = False

    @eager
    def __init__(
        self,
        A: Any,
        *,
        method: str = "auto",
        preconditioner: Any = "auto",
        rtol: float | None = None,
        atol: float = 0.0,
        maxiter: int | None = None,
        restart: int = 30,
        max_memory: float | None = None,
        device: object = None,
        check: bool = True,
    ) -> None:
        self._rtol = None if rtol is None else _arguments.tolerance("rtol", rtol)
        self._atol, self._check = _arguments.tolerance("atol", atol), bool(check)
        max_bytes = (
            None if max_memory is None else 1e6 * _arguments.tolerance("max_memory", max_memory)
        )
        self._source = Source(A, self._notices_edits)
        A = self._source.detached
        backend = get_backend(_arguments.device_for(A, device))
        system = _arguments.as_system("A", A, backend, self._notices_edits)
        steps = max(10 * system.n, 5000) if maxiter is None else maxiter
        self._maxiter = _arguments.count("maxiter", steps, 0)
        restart = _arguments.count("restart", restart, 1)
        self._engine = self._engine_type(
            system, backend, method, preconditioner, restart, max_bytes
        )
        self._given = preconditioner
        shared = {"method": method, "maxiter": steps, "restart": restart, "max_memory": max_memory}
        self._alike = partial(FixedSolver, **shared, device=backend.name, check=check)
        """Makes a solver for another matrix, with its own preconditioner and tolerances."""
        self._remember(system)

    def _remember(self, system: System) -> None:
        """Note whatever a later change of values needs."""

    @eager
    def _solve(
        self,
        b: Any,
        x0: Any = None,
        callback: Callable[[Any], object] | None = None,
        progress: bool = False,
        rtol: float | None = None,
    ) -> SolveResult:
        engine, source, callback = self._engine, self._source, _arguments.callback(callback)
        system, backend, differentiates = engine.system, engine.backend, source.needs_gradients(b)
        given_rtol = self._rtol if rtol is None else _arguments.tolerance("rtol", rtol)
        rhs = _arguments.checked("b", _arguments.bring("b", b, system, backend), len(system.rows))
        x0 = None if x0 is None else _arguments.bring("x0", x0, system, backend)
        dtype = _arguments.solution_dtype(system, engine.given, rhs)
        rtol = _arguments.default_rtol(dtype) if given_rtol is None else given_rtol

        def shaped(rows: Rows) -> Any:
            return _arguments.hand_back(b, rows[0] if rhs.ndim == 1 else rows.T, backend)

        bar = self._progress_bar(rtol) if progress else nullcontext()
        # Overflow is an outcome that the status reports, not a warning.
        with np.errstate(all="ignore"), bar as show:

            def observe(step: Progress) -> None:
                if callback:
                    callback(shaped(step.iterate()))
                if show:
                    show(step.steps, step.residual)

            work = Refinement(
                system,
                _arguments.as_rows(rhs),
                _arguments.first_guess(x0, rhs, dtype),
                Limits(given_rtol, self._atol, self._maxiter),
                observe=observe if callback or show else None,
                least_residual=engine.survey.least_residual,
            )
            attempts = engine.solve(work)
            work.finish()

        x = shaped(work.x)
        if differentiates:
            from ._autograd import with_gradients

            x = with_gradients(x, source.A, b, self._solve_adjoint)
        result = report(work, x, attempts, rhs.ndim == 1, source.is_edited)
        excused = Status.PRECISION_LIMIT if given_rtol is None else Status.CONVERGED
        if self._check and any(c.status not in (Status.CONVERGED, excused) for c in work.columns):
            raise self._failure(result)
        return result

    def _failure(self, result: SolveResult) -> Exception:
        return ConvergenceError(result)

    def _progress_bar(self, rtol: float) -> AbstractContextManager[Callable[[int, float], None]]:
        return progress_bar(rtol)

    def _solve_adjoint(self, adjoint_of_A: Any, gradient: Any) -> SolveResult:
        """The same kind of solve. A gradient has a scale of its own, so `atol` does not apply."""
        M = self._given.name if isinstance(self._given, Preconditioner) else self._given
        M = transpose("preconditioner", M, conjugate=True)
        solver: FixedSolver = self._alike(adjoint_of_A, preconditioner=M, rtol=self._rtol or None)
        return solver._solve(gradient)


class Solver(FixedSolver):
    """A solver that is set up once for a matrix, and then solves for any number of `b`.

    The first solve packs the matrix and builds the preconditioner; later ones reuse both, and
    ``"auto"`` starts with what last succeeded. Call `update` after changing `A`: otherwise a solve
    is slower or fails, since every answer must fit `A` as it then stands. One Solver can serve
    several threads at once.

    Parameters
    ----------
    A, method, preconditioner, rtol, atol, maxiter, restart, max_memory, device, check
        As for `sparsekit.solve`.

    Examples
    --------
    >>> import sparsekit as sk
    >>> A = sk.from_dense([[4.0, 1.0], [1.0, 3.0]])
    >>> solver = sk.Solver(A)
    >>> solver.solve([5.0, 4.0]).x.round(6)
    array([1., 1.])
    >>> solver.update(2 * A)
    >>> solver.solve([5.0, 4.0]).x.round(6)
    array([0.5, 0.5])
    """

    _notices_edits = True

    @eager
    def solve(
        self,
        b: Any,
        *,
        trans: str = "N",
        rtol: float | None = None,
        x0: Any = None,
        callback: Callable[[Any], object] | None = None,
        progress: bool = False,
    ) -> SolveResult:
        """Solve ``A x = b``, or the transposed system.

        Parameters
        ----------
        b, x0, callback, progress
            As for `sparsekit.solve`.
        trans : {"N", "T", "H"}
            Solve with `A`, its transpose or its conjugate transpose. Factors that an earlier solve
            has made serve all three.
        rtol : float, optional
            A tolerance for this solve alone, in place of the Solver's.

        Returns
        -------
        SolveResult
        """
        if trans not in ("N", "T", "H"):
            raise ValueError(f"trans is {trans!r}; expected 'N', 'T' or 'H'")
        conjugate = trans == "H" and self._engine.system.dtype.kind == "c"
        solver = self if trans == "N" else self._transposed(b, conjugate)
        return solver._solve(b, x0, callback, progress, rtol)

    @property
    def inverse(self) -> LinearOperator:
        """The inverse of `A`, as a SciPy `LinearOperator` each of whose products is a `solve`.

        It serves as SciPy's ``OPinv`` and as a preconditioner, and it follows `update`.

        Examples
        --------
        >>> import sparsekit as sk
        >>> sk.Solver(sk.from_dense([[2.0, 0.0], [0.0, 4.0]])).inverse @ [1.0, 1.0]
        array([0.5 , 0.25])
        """
        return Inverse(self.solve, self._engine.system)

    def _transposed(self, b: Any, conjugate: bool) -> FixedSolver:
        self._source.needs_gradients(b)  # Which refuses changes that no solve would see.
        digest = self._source.digest()
        if (twin := self._twins.get(conjugate)) is None or twin[0] != digest:
            A = transpose("A", self._source.A, conjugate)
            M = transpose("preconditioner", self._given, conjugate)
            solver = self._alike(A, preconditioner=M, rtol=self._rtol, atol=self._atol)
            solver._engine.borrow_transposed(self._engine, conjugate)
            twin = self._twins[conjugate] = digest, solver
        return twin[1]

    def _remember(self, system: System) -> None:
        self._twins: dict[bool, tuple[object, FixedSolver]] = {}
        """The solvers of the transposes, each with a digest of the matrix that it was made from."""
        self._pattern = system.fingerprint()
        self._template = system.unplaced()
        """The latest that came as a matrix. Bare values take their order from it."""

    @eager
    def update(self, A: Any, *, keep_preconditioner: bool = False) -> None:
        """Take new values, as time stepping and Newton's method need.

        On the same pattern, the packed layout, multigrid's aggregates and the order of the factors
        are reused.

        Parameters
        ----------
        A : matrix, Operator, linear operator or array_like
            A matrix of the same shape, which may be the earlier one edited in place, or new values
            shaped like a sparse matrix's ``data``.
        keep_preconditioner : bool
            Go on with the preconditioner or the factors of the earlier values, which saves their
            set-up and costs iterations. One that the caller built is always kept.

        Raises
        ------
        ValueError
            If `A` has another shape, or holds an infinity or NaN, or is values whose order is in
            doubt. The Solver stays as it was.
        """
        earlier, template = self._engine.system, self._template
        if isinstance(template, SparseSystem) and A is template.matrix.data:
            A = template.matrix  # So that the next edit in place is noticed too.
        are_values = _are_values(A, self._source.A)
        source = Source(self._holding(A) if are_values else A, is_watched=True)
        system = _arguments.as_system("A", source.detached, self._engine.backend, True)
        if system.n != earlier.n:
            raise ValueError(
                f"A has shape {(system.n,) * 2}; expected {(earlier.n,) * 2}, as before. "
                "Make a new Solver for another size"
            )
        pattern = self._pattern if are_values else system.fingerprint()
        same_pattern = pattern == self._pattern
        if not are_values or isinstance(source.A, Operator):
            template = system.unplaced()
        if isinstance(system, SparseSystem) and same_pattern:
            system.reuse_packing(earlier)
        self._engine = self._engine.for_values(system, same_pattern, keep_preconditioner)
        self._source, self._pattern, self._template, self._twins = source, pattern, template, {}

    def _holding(self, values: Any) -> Any:
        """The caller's matrix or Operator, with other values."""
        A, template = self._source.A, self._template
        if isinstance(A, Operator) and is_tensor(values):
            return A.with_values(values)
        if isinstance(template, ResidentSystem):
            return template.source.with_values(values)
        if self._source.is_converted or not isinstance(template, SparseSystem):
            raise ValueError(
                "bare values serve only for an Operator, or a CSR, CSC, COO or BSR matrix; pass "
                "the new matrix as a sparse one"
            )
        if template.fingerprint() != self._pattern:
            raise ValueError(
                "the indices of A have changed in place since it was set up, so the order of these "
                "values is in doubt; pass the matrix itself. SciPy sorts indices in calls such as "
                "A.sum(), which A.sum_duplicates() before the set-up prevents"
            )
        return template.with_values(as_array("A", values))


@eager
def solve(
    A: Any,
    b: Any,
    *,
    method: str = "auto",
    preconditioner: Any = "auto",
    rtol: float | None = None,
    atol: float = 0.0,
    maxiter: int | None = None,
    restart: int = 30,
    max_memory: float | None = None,
    x0: Any = None,
    device: object = None,
    check: bool = True,
    callback: Callable[[Any], object] | None = None,
    progress: bool = False,
) -> SolveResult:
    """Solve ``A x = b``, and verify the answer.

    A solve has converged when ``‖b − A x‖ ≤ max(rtol ‖b‖, atol)``, with the residual recomputed
    in double precision from the returned `x` and the caller's `A`, and when `x` also satisfies each
    equation on its own scale, or has an estimated relative error of at most ``1e4 * rtol``.

    Parameters
    ----------
    A : sparse matrix, Operator, array or linear operator
        Square. A linear operator is anything with ``shape`` and ``matvec``, which gets vectors of
        shape (n,) and may overwrite them. Its ``matmat`` and ``diagonal()`` are used if it has any.
    b : array_like or tensor
        Of shape (n,), or (n, k) for k right-hand sides, each with its own verdict. For a tensor,
        ``x`` is differentiable with respect to `b` and to the values of `A`, by one more solve.
    method : {"auto", "cg", "gmres", "bicgstab", "minres", "chebyshev", "direct"}
        ``"auto"`` starts with the cheapest likely choice, and moves on, keeping its progress, when
        one fails or is too slow. The result's ``attempts`` say what was tried and why.
    preconditioner : str, None or linear operator
        An approximation to the inverse of `A`, or the name of one: ``"jacobi"``,
        ``"block_jacobi"``, ``"chebyshev"``, ``"ic"``, ``"ilu0"``, ``"ilu"``, ``"amg"`` or
        ``"saddle_point"``. ``"auto"`` chooses in the same way, but stays with Jacobi if MINRES or
        Chebyshev is named. ``"equilibration"`` in a result is Jacobi's stand-in for a diagonal
        with zeros, or for a linear operator's, which it estimates from products.
    rtol : float, optional
        By default 1e-8 in double precision and 1e-5 in single, and then a solve that rounding keeps
        from getting there ends quietly with the status ``precision_limit``. A given one is strict.
    atol : float
        The absolute tolerance. One that stops the solve early asks for a small residual alone.
    maxiter : int, optional
        The most steps to take, over all restarts. By default 10 n, and at least 5000.
    restart : int
        The steps in one cycle of GMRES.
    max_memory : float, optional
        The most that factors may take, in MB. By default a quarter of the machine's memory, or
        half of what this process can still take under its container's limit and ``ulimit``, if
        that is less.
    x0 : array_like, optional
        The first guess, shaped like `b`. It is not changed. With the default tolerances, the solve
        also lowers the guess's own residual a thousandfold, unless rounding explains that.
    device : str, optional
        Where to iterate. By default an Operator's own device, and otherwise ``"cpu"``.
    check : bool
        Whether a failure raises.
    callback : callable, optional
        Called after each step with a copy of the current `x`.
    progress : bool
        Whether to draw a progress bar.

    Returns
    -------
    SolveResult

    Raises
    ------
    ConvergenceError
        If the solve fails and `check` is true. Its ``result`` holds how far it got.
    ValueError
        Before any step, if the shapes disagree or the input holds an infinity or NaN.
    MemoryError
        If a method or preconditioner that was named does not fit. ``"auto"`` tries the next.

    Examples
    --------
    >>> import numpy as np, scipy.sparse, sparsekit as sk
    >>> S = scipy.sparse.diags_array([-1.0, 3.0, -1.0], offsets=[-1, 0, 1], shape=(50, 50))
    >>> result = sk.solve(sk.from_scipy(S), S @ np.ones(50))
    >>> result.converged, result.residual < 1e-8, np.allclose(result.x, 1)
    (True, True, True)
    """
    solver = FixedSolver(
        A,
        method=method,
        preconditioner=preconditioner,
        rtol=rtol,
        atol=atol,
        maxiter=maxiter,
        restart=restart,
        max_memory=max_memory,
        device=device,
        check=check,
    )
    return solver._solve(b, x0, callback, progress)


def _are_values(A: Any, earlier: Any) -> bool:
    """Whether `A` is an array like the `data` of an `earlier` matrix, which is 2-D only in DIA."""
    if scipy.sparse.issparse(A) or hasattr(A, "matvec"):
        return False
    is_dia = getattr(earlier, "format", None) == "dia"
    return np.ndim(A) in (1, 3) or (is_dia and np.shape(A) == earlier.data.shape)
