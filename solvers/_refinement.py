"""The outer loop of every solve: correct `x`, check it against the caller's `A`, and decide.

A method's own residual drifts from the true one, and on a single-precision device it cannot go far.
So each run starts from the true residual, computed here in double precision, and only that decides.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from sparsekit.solvers._luck import careful_residual, hidden_residual
from sparsekit.solvers._rows import Rows, cast, copy_of, double_of, dtype_of, is_double, to_host
from sparsekit.solvers._run import Course, Setup, run
from sparsekit.solvers._scaling import largest
from sparsekit.solvers._status import Status
from sparsekit.solvers._system import System

# A later run aims this far below the tolerance, to leave room for rounding.
_MARGIN: Final = 0.3
# So many runs in a row may fail to lower the best residual by a tenth.
_STRIKES: Final = 3
# At the rounding level, a second run may still lower the residual by about this factor.
_WITHIN_REACH: Final = 20
# However large the rounding level, all of `b` but about this part must prove to be within reach.
_IN_RANGE: Final = 0.005
_FAILURES: Final = Status.STAGNATED, Status.BREAKDOWN, Status.INDEFINITE, Status.NON_FINITE


@dataclass
class Column:
    """The state of one right-hand side. Norms are absolute."""

    b_norm: float
    target: float
    history: list[float]
    residual: float
    status: Status | None = None
    runs: int = 0
    strikes: int = 0
    """The runs in a row that have gained little or nothing."""
    too_slow: bool = False
    blown_up: bool = False
    """Whether the iterate has run off along a null vector of `A`."""
    was_lucky: bool = False
    """Whether rounding errors have hidden a residual, by happening to cancel it."""
    lopsided: bool = False
    """Whether only the largest rows are solved, although that meets the tolerance."""
    least: float | None = None
    """A residual that no `x` gets below, once one has been looked for."""
    best: tuple[float, Rows] | None = None
    """An earlier iterate and its residual, kept only while the current one is worse."""

    @property
    def iterations(self) -> int:
        return len(self.history) - 1

    @property
    def outcome(self) -> Status:
        """The status, once there is one."""
        assert self.status is not None
        return self.status

    @property
    def is_inconsistent(self) -> bool:
        """Whether it is known that no `x` meets the tolerance."""
        return self.least is not None and self.least > self.target


@dataclass
class Refinement:
    """`A x = b` for the rows of `b`. The rows of `x` hold a first guess, improved in place.

    `strict` keeps trying at the rounding level, where otherwise the solve ends. `patient` is as in
    `run`.
    """

    system: System
    b: Rows
    x: Rows
    rtol: float
    atol: float
    maxiter: int
    strict: bool
    patient: bool = False
    callback: Callable[[Rows], object] | None = None
    progress: Callable[[int, float], None] | None = None
    least_residual: Callable[[NDArray[Any], np.dtype[Any]], float] | None = None
    """From a right-hand side and the type of `x`, a residual that no `x` gets below."""
    columns: list[Column] = field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        norm = self.system.norm
        b_norms = list(map(norm, self.b))
        if math.inf in b_norms:
            raise ValueError("the norm of b overflows double precision; scale the system down")
        if 0 in b_norms:
            self.x[[size == 0 for size in b_norms]] = 0
        self._residuals = self._true_residuals(slice(None))
        for j, b_norm in enumerate(b_norms):
            start = norm(self._residuals[j])
            column = Column(b_norm, max(self.atol, b_norm and self.rtol * b_norm), [start], start)
            self.columns.append(column)
            if b_norm and start <= column.target:
                column.residual = self._confirmed(j, self.x[j], largest(self.x[j]), start)
                column.history = [column.residual]
            column.status = self._settled(column)

    @property
    def unsolved(self) -> list[int]:
        """The columns that have no status yet."""
        return [j for j, column in enumerate(self.columns) if column.status is None]

    @property
    def failed(self) -> list[int]:
        """The columns on which a method has failed, and another still could succeed."""
        return [
            j
            for j, column in enumerate(self.columns)
            if column.status in _FAILURES
            and not self._is_inconsistent(j)
            and column.iterations < self.maxiter
        ]

    def _is_inconsistent(self, j: int) -> bool:
        column = self.columns[j]
        if column.least is None and self.least_residual:
            column.least = self.least_residual(to_host(self.b[j]), dtype_of(self.x))
        return column.is_inconsistent

    def improve(self, setup: Setup, horizon: int | None = None) -> None:
        """Run a method until every column has a status. `horizon` is as in `Course`."""
        while unsolved := self.unsolved:
            self._correct(setup, unsolved, horizon)

    def reopen(self, after_factors: bool) -> None:
        """Hand the failed columns to the next method, each from its most useful iterate."""
        for j in self.failed:
            column = self.columns[j]
            # CG lowers the error at every step, even while the residual is above its best.
            if not (column.too_slow and column.best and column.residual < 100 * column.best[0]):
                self._restore_best(j)
            # A large part along a null vector would stay in x for good, and its rounding errors
            # would pass for the precision limit. Factors of a singular matrix leave one.
            if (after_factors or not column.too_slow) and self.system.anywhere(self.x[j].any()):
                column.blown_up |= self._rounding(j, to_host(self.x[j]))[1] > column.target
            if column.blown_up or not math.isfinite(column.residual):
                self.x[j], column.residual, column.best = 0, column.b_norm, None
            column.status, column.runs, column.strikes = None, 0, 0
            column.too_slow = column.blown_up = False

    def finish(self) -> None:
        """Leave the best iterate of each column in `x`."""
        for j, column in enumerate(self.columns):
            # A first run that is cut short keeps its progress, which the residual need not show.
            cut_short = column.status is Status.ITERATION_LIMIT and column.runs == 1
            if not cut_short:
                self._restore_best(j)

    def _restore_best(self, j: int) -> None:
        column = self.columns[j]
        if column.best:
            (column.residual, self.x[j]), column.best = column.best, None

    def _settled(self, column: Column) -> Status | None:
        """The status of a column that needs no run, or can have none."""
        if column.residual <= column.target:
            return Status.CONVERGED
        if not math.isfinite(column.residual):
            return Status.NON_FINITE
        return Status.ITERATION_LIMIT if column.iterations >= self.maxiter else None

    def _correct(self, setup: Setup, unsolved: list[int], horizon: int | None) -> None:
        """One run for the unsolved columns, and the verdict on it."""
        rows, columns = self._rows(unsolved), [self.columns[j] for j in unsolved]
        courses = [
            Course(
                c.residual,
                c.target * (_MARGIN if c.runs else 1),
                self.maxiter - c.iterations,
                horizon,
                partial(self._is_inconsistent, j),
            )
            for j, c in zip(unsolved, columns, strict=True)
        ]

        is_watched = self.callback or self.progress
        observe = partial(self._observe, unsolved, courses) if is_watched else None
        candidates = run(setup, self._take_residuals(rows), courses, observe, self.patient)
        candidates += self.x[rows]
        candidates = cast(candidates, dtype_of(self.x))
        residuals = self.system.residual(self.b[rows], candidates)
        for i, j in enumerate(unsolved):
            self._move(j, courses[i], candidates[i], residuals[i])
            columns[i].status = self._verdict(j, courses[i].status, setup)
        if all(column.status is None for column in columns):
            self._residuals = residuals

    def _rows(self, columns: list[int]) -> slice | list[int]:
        """The index of some columns in `b` and `x`: if possible a slice, which copies nothing."""
        return slice(None) if len(columns) == len(self.columns) else columns

    def _observe(
        self, running: list[int], courses: list[Course], corrections: Callable[[], Rows]
    ) -> None:
        """Show the caller a step of the run that the `running` columns are on."""
        if self.callback:
            x = copy_of(self.x)
            x[self._rows(running)] += corrections()
            self.callback(x)
        if self.progress:
            pairs = [(self.columns[j], course) for j, course in zip(running, courses, strict=True)]
            self.progress(
                max(column.iterations + len(course.estimates) for column, course in pairs),
                max(course.estimates[-1] / column.b_norm for column, course in pairs),
            )

    def _take_residuals(self, rows: Any) -> Rows:
        """The true residuals of the unsolved `rows`, for a run to use up."""
        residuals, self._residuals = self._residuals, None
        is_current = residuals is not None and len(residuals) == len(self.unsolved)
        residuals = residuals if is_current else self._true_residuals(rows)
        for i, j in enumerate(self.unsolved):
            if self.columns[j].was_lucky:
                residuals[i] = careful_residual(self.system, self.b[j], self.x[j])
        return residuals

    def _true_residuals(self, rows: Any) -> Rows:
        x = self.x[rows]
        if self.system.anywhere(x.any()):
            return self.system.residual(self.b[rows], x)
        return cast(self.b[rows], double_of(dtype_of(x)), copy=True)

    def _move(self, j: int, course: Course, candidate: Rows, residual: Rows) -> None:
        """Make `candidate` the iterate of column `j`, remembering an earlier one that is better."""
        column, x = self.columns[j], self.x[j]
        peak = largest(candidate)
        overflows = self.system.anywhere(not math.isfinite(peak))
        size = math.nan if overflows else self.system.norm(residual)
        if size <= column.target:
            size = self._confirmed(j, candidate, peak, size)
        column.history += [*course.estimates[:-1], size]
        column.runs, column.too_slow = column.runs + 1, course.too_slow
        record = column.best[0] if column.best else column.residual
        column.strikes = 0 if size < 0.9 * record else column.strikes + 1
        if size < record:
            column.best = None
        elif column.best is None:
            column.best = column.residual, copy_of(x)
        x[:], column.residual = candidate, size

    def _confirmed(self, j: int, x: Rows, peak: float, size: float) -> float:
        """The `size` of a residual that meets the tolerance, or a truer one if that was luck."""
        column = self.columns[j]
        hidden = hidden_residual(self.system, self.b[j], x, peak, column.b_norm, column.target)
        column.was_lucky |= hidden is not None
        return hidden or size

    def _verdict(self, j: int, ending: Status | None, setup: Setup) -> Status | None:
        """The status of column `j` after a run that had this `ending`, or None for another run."""
        column = self.columns[j]
        settled, gives_up = self._settled(column), column.strikes >= _STRIKES
        if settled in (Status.CONVERGED, Status.NON_FINITE):
            return settled
        if ending is Status.BREAKDOWN:  # A restart usually gets round it.
            return ending if gives_up else settled
        if ending not in (Status.CONVERGED, Status.PRECISION_LIMIT):
            return ending
        # The method believes that it has finished, so it has drifted or met the rounding level.
        residual, x = column.best or (column.residual, self.x[j])
        worth_a_run = self.strict or (column.runs == 1 and residual < _WITHIN_REACH * column.target)
        if gives_up or settled or not worth_a_run:
            x = to_host(x)
            blur, level = self._rounding(j, x)
            if residual <= level:
                column.blown_up = not self._is_well_determined(j, x, blur, setup)
                return Status.STAGNATED if column.blown_up else Status.PRECISION_LIMIT
        return Status.STAGNATED if gives_up else settled

    def _rounding(self, j: int, x: NDArray[Any]) -> tuple[NDArray[Any], float]:
        """What rounding is worth in each row of `A x`, and the residual that it can explain."""
        eps = float(np.finfo(x.dtype).eps)
        blur = eps * self.system.magnitudes(x)
        return blur, 4 * self.system.norm(blur + eps * np.abs(to_host(self.b[j])))

    def _is_well_determined(
        self, j: int, x: NDArray[Any], blur: NDArray[Any], setup: Setup
    ) -> bool:
        """Whether the rounding errors of `A`, worth `blur` in `A x`, leave `x` much as it is.

        A residual at the rounding level does not by itself put the blame on rounding, since an
        inconsistent singular system gets one by blowing `x` up along a null vector. But then the
        change that those errors ask of `x` cannot be found, or is as large as `x`. They may lie in
        the range of `A` by chance, so the same is asked of the residual itself, and more strictly
        where rounding is a large part of `b`, since a plain residual can then be small by luck.
        """
        system, b, most = self.system, to_host(self.b[j]), _IN_RANGE * self.columns[j].b_norm
        norm = system.norm
        is_noisy = is_double(x) and norm(blur) > most

        def residual_of(b: NDArray[Any], x: NDArray[Any]) -> Rows:
            if is_noisy:
                return careful_residual(system, b, x)[None]
            return system.residual(b[None], x[None])

        def asks_little(push: NDArray[Any], most: float, share: float) -> bool:
            size = norm(push[0])
            if size == 0:
                return True
            goal = min(size / 4, most)
            change = run(setup, push.copy(), [Course(size, goal, self.maxiter, self.maxiter)])
            found = norm(residual_of(push[0], change[0])[0]) <= 2 * goal
            return found and norm(change[0]) <= share * norm(x)

        if not asks_little((np.sign(x) * blur)[None], math.inf, 1):
            return False
        return asks_little(residual_of(b, x), most, _IN_RANGE if is_noisy else 1)
