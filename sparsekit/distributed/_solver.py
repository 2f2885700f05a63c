"""`solve` and `Solver` for a `DistributedMatrix`: checks that the ranks agree, then the usual."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Final

import numpy as np

from sparsekit.solvers import PRECONDITIONERS, Preconditioner, SolveResult, _arguments
from sparsekit.solvers._api import FixedSolver
from sparsekit.solvers._direct.memory import budget
from sparsekit.solvers._methods import BY_NAME
from sparsekit.solvers._systems.base import check_finite
from sparsekit.solvers._systems.source import Source

from .._core.dense import refuse_gradients
from ._engine import DistributedEngine
from ._matrix import DistributedMatrix, check_matrix, check_rows
from ._multigrid import Multigrid
from ._ranks import on_every_rank
from ._startup import init
from ._system import DistributedSurvey

_FOR_ONE_PROCESS: Final = [name for name, kind in BY_NAME.items() if kind.factors]


class Solver(FixedSolver):
    """A solver that is set up once, and then solves for any number of `b`.

    Parameters
    ----------
    A : DistributedMatrix
    preconditioner, method, rtol, atol, maxiter, restart, max_memory, check
        As for `distributed.solve`, and the same on every rank.

    Examples
    --------
    >>> import scipy.sparse
    >>> from sparsekit import distributed
    >>> solver = distributed.Solver(distributed.DistributedMatrix(2 * scipy.sparse.eye_array(2)))
    >>> solver.solve([2.0, 4.0]).x
    array([1., 2.])
    >>> solver.update(distributed.DistributedMatrix(4 * scipy.sparse.eye_array(2)))
    >>> solver.solve([2.0, 4.0]).x
    array([0.5, 1. ])
    """

    _engine_type = DistributedEngine
    _engine: DistributedEngine

    def __init__(
        self, A: DistributedMatrix, *, preconditioner: Any = "auto", **options: Any
    ) -> None:
        self._ranks = ranks = init()
        with ranks.together() as agree:
            check_matrix(A)
            if "device" in options:
                raise TypeError("a solve on ranks takes no device; give it to distributed.init")
            if (method := options.get("method")) in _FOR_ONE_PROCESS:
                raise ValueError(
                    f"method is {method!r}, which does not run across ranks; use 'auto' or an "
                    "iterative method"
                )
            agree(the_matrix=A._system.serial, a_hierarchy_over_the_ranks=_spans(preconditioner))
        self._serial, M = next(ranks.serials), _own_preconditioner(A, preconditioner)
        with ranks.together() as agree:
            super().__init__(A._system, preconditioner=M, device=ranks.device, **options)
            engine = self._engine
            agree(
                method=engine.method, preconditioner=engine.preconditioner, restart=engine.restart
            )
            agree(rtol=self._rtol, atol=self._atol, maxiter=self._maxiter, check=self._check)
        # Machines differ in memory, and the budget decides which preconditioners are tried.
        engine.survey = DistributedSurvey(
            A._system, ranks.all_gather(float(budget(engine.survey.max_bytes))).min()
        )
        self._requested = preconditioner

    def update(self, A: DistributedMatrix, *, keep_preconditioner: bool = False) -> None:
        """Take new values, as time stepping and Newton's method need.

        A block that keeps its pattern keeps its layout. If all do, multigrid keeps its aggregates.

        Parameters
        ----------
        A : DistributedMatrix
            Of the same shape as before, with the same rows on each rank.
        keep_preconditioner : bool
            Go on with the preconditioner of the earlier values, which saves its set-up and costs
            iterations. Otherwise a class or function that was given is called again. One that the
            caller built is always kept.

        Raises
        ------
        ValueError
            If the ranks hold other rows than before. The Solver stays as it was.
        """
        ranks, earlier, keeps = self._ranks, self._engine.system, bool(keep_preconditioner)
        with ranks.together() as agree:
            system = check_matrix(A)._system
            if (system.n, system.rows) != (earlier.n, earlier.rows):
                raise ValueError(
                    f"A has rows {system.rows.start} to {system.rows.stop} of {system.n} here; "
                    f"expected {earlier.rows.start} to {earlier.rows.stop} of {earlier.n}, as "
                    "before. Make a new Solver for other rows"
                )
            agree(the_solver=self._serial, the_matrix=system.serial, keep_preconditioner=keeps)
            if same_pattern := system.block.fingerprint() == earlier.block.fingerprint():
                system.block.reuse_packing(earlier.block)
        M = self._given if keeps else _own_preconditioner(A, self._requested)
        with ranks.abort_on_error():
            engine = self._engine.for_values(system, same_pattern, keeps)
        with ranks.together(system.where):
            engine._take_preconditioner(M)
        self._engine, self._given, self._source = engine, M, Source(system)

    def solve(
        self,
        b: Any,
        *,
        x0: Any = None,
        callback: Callable[[Any], object] | None = None,
        progress: bool = False,
    ) -> SolveResult:
        """Solve ``A x = b``. The arguments and the result are those of `distributed.solve`."""
        ranks, engine = self._ranks, self._engine
        with ranks.together(engine.system.where) as agree:
            agree(the_solver=self._serial)
            refuse_gradients("b", b)
            _arguments.callback(callback)
            rhs = self._own_rows("b", b)
            dtype = _arguments.solution_dtype(engine.system, engine.given, rhs)
            if x0 is not None:
                _arguments.first_guess(self._own_rows("x0", x0), rhs, dtype)
            agree(the_type_of_x=dtype, the_shape_of_a_row_of_b=rhs.shape[1:])
        with ranks.abort_on_error():
            # Being watched changes what a method sums and when, so all are watched if any is.
            calls, draws = ranks.all_gather([callback is not None, bool(progress)]).max(0)
            if calls and callback is None:
                callback = _ignore
            return self._solve(b, x0, callback, draws)

    def _own_rows(self, name: str, value: Any) -> Any:
        system = self._engine.system
        rows = _arguments.bring(name, value, system, self._engine.backend)
        check_rows(name, rows, len(system.rows))
        check_finite(name, rows)
        return rows

    def _failure(self, result: SolveResult) -> Exception:
        return on_every_rank(super()._failure(result))

    def _progress_bar(self, rtol: float) -> AbstractContextManager[Callable[[int, float], None]]:
        return nullcontext(_ignore) if self._ranks.rank else super()._progress_bar(rtol)


def solve(
    A: DistributedMatrix,
    b: Any,
    *,
    x0: Any = None,
    callback: Callable[[Any], object] | None = None,
    progress: bool = False,
    **options: Any,
) -> SolveResult:
    """Solve ``A x = b`` across the ranks, and verify the answer, as `sparsekit.solve` does.

    Every rank gets the same status, iteration count and residual, which is the true one of the
    whole system, in double precision. Bad input on any rank raises the same error on all.

    Parameters
    ----------
    A : DistributedMatrix
    b, x0 : array_like or tensor
        This rank's rows, ``A.rows``. The result's ``x`` has the same. There are no gradients.
    callback : callable, optional
        Called after each step with this rank's rows of `x`. Any of the ranks may have one.
    progress : bool
        Whether rank 0 draws a progress bar.
    method : str
        Any of `sparsekit.solve`'s but ``"direct"``.
    preconditioner : str, None, callable or linear operator
        ``"amg"`` or a `distributed.Multigrid`, which spans the ranks. Or another of
        `sparsekit.solve`'s names, which each rank applies to its own diagonal block. Or an
        approximation to the inverse of ``A.diagonal_block()``, or better a class or function that
        makes one from it, so that a failure on one block reaches all ranks.
    rtol, atol, maxiter, restart, max_memory, check
        As for `sparsekit.solve`.

    Returns
    -------
    SolveResult

    Raises
    ------
    ConvergenceError
        On every rank, if the solve fails and `check` is true.
    RankError
        If another rank dies, or does not answer within the timeout given to `init`.

    Examples
    --------
    >>> import numpy as np, scipy.sparse
    >>> from sparsekit import distributed
    >>> rows = scipy.sparse.diags_array([-1.0, 3.0, -1.0], offsets=[-1, 0, 1], shape=(50, 50))
    >>> A = distributed.DistributedMatrix(rows)
    >>> result = distributed.solve(A, A @ np.ones(50))
    >>> result.converged, result.method, np.allclose(result.x, 1)
    (True, 'cg', True)
    """
    return Solver(A, **options).solve(b, x0=x0, callback=callback, progress=progress)


def _own_preconditioner(A: DistributedMatrix, given: Any) -> Any:
    """Built, if it is a class or a function. A rank with no rows takes the others' kind."""
    if _spans(given):
        return given if isinstance(given, Multigrid) else given(A)
    system = A._system
    with system.ranks.together(system.where):
        if system.rows and (isinstance(given, type) or (callable(given) and not np.shape(given))):
            given = given(A.diagonal_block())
    names = None, *PRECONDITIONERS
    name = given.name if isinstance(given, Preconditioner) else given
    kind = names.index(name) if isinstance(name, str | None) and name in names else len(names)
    kind = system.ranks.all_gather(kind if system.rows else 0).max()
    return given if system.rows else (*names, np.empty((0, 0), A.dtype))[kind]


def _spans(given: Any) -> str | bool:
    """Which hierarchy over the ranks it is, or whether it is their class or a `partial` of that."""
    if isinstance(given, Multigrid):
        return given._serial
    return getattr(given, "func", given) is Multigrid


def _ignore(*_: Any) -> None:
    pass
