"""The outer loop of every solve: correct `x`, check it against the caller's `A`, and decide.

A method's own residual drifts from the true one, and on a single-precision device it cannot go far.
So each run starts from the true residual, computed here in double precision, and only that decides.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparsekit.kernels.arrays import dtype_of

from .._arguments import default_rtol
from .._result import Status
from .._rows import Rows, cast, copy_of, double_of, to_host
from .._scaling import largest
from .._systems.base import System
from .convergence import ConvergenceTest, Correction
from .run import Course, Observer, Patience, Setup, run, substitute, within

# A later run aims this far below the tolerance, to leave room for rounding.
_MARGIN: Final = 0.3
# So many runs in a row may fail to lower the best residual by a tenth. A run that is preconditioned
# on the left lowers another norm, so it gets more.
_MOST_STALLS, _MOST_STALLS_FROM_THE_LEFT = 3, 10
# Each correction reaches rows some 10⁸ times smaller than the last did.
_MOST_CORRECTIONS: Final = 10
# At the rounding level, a second run may still lower the residual by about this factor.
_WITHIN_REACH: Final = 20
# With the default tolerance, a solve from a first guess lowers its residual at least so far.
_WARM_START_GAIN: Final = 1e-3
# A solve with factors that gains less may have run off along a null vector, and is not kept.
_DIRECT_GAIN: Final = 1e-4

_FINISHED: Final = Status.CONVERGED, Status.PRECISION_LIMIT
_FAILURES: Final = (
    Status.STAGNATED,
    Status.BREAKDOWN,
    Status.INDEFINITE,
    Status.NON_FINITE,
    Status.OUT_OF_MEMORY,
)


class Progress(NamedTuple):
    """Where a solve stands after a step. Residuals are estimates, of the worst column, over ‖b‖."""

    steps: int
    residual: float
    preconditioned_residual: float
    iterate: Callable[[], Rows]
    """Forms a copy of `x`, at the cost of a pass over it."""


@dataclass
class Column:
    """The state of one right-hand side. Norms are absolute."""

    test: ConvergenceTest
    b_norm: float
    target: float
    history: list[float]
    residual: float
    first_goal: float
    status: Status | None = None
    correction: Correction | None = None
    """What the test has asked for, of an `x` whose residual is small enough."""
    corrections: int = 0
    drift: float = 0.0
    """How far `x` moved while a long run gained its last digit."""
    runs: int = 0
    stalls: int = 0
    """The runs in a row that have gained little or nothing."""
    too_slow: bool = False
    to_come: float = 0.0
    """As in `Course`."""
    blown_up: bool = False
    """Whether the iterate has run off along a null vector of `A`."""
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

    With an `rtol` it keeps trying at the rounding level, where otherwise the solve ends.
    `like_scipy` asks for a small residual and no more, and makes each run `patient`.
    """

    system: System
    b: Rows
    x: Rows
    rtol: float | None
    atol: float
    maxiter: int
    like_scipy: bool = False
    observe: Callable[[Progress], object] | None = None
    least_residual: Callable[[NDArray[Any], np.dtype[Any]], float] | None = None
    """From a right-hand side and the type of `x`, a residual that no `x` gets below."""
    columns: list[Column] = field(init=False, default_factory=list)
    _is_trial: bool = field(init=False, default=False)

    def __post_init__(self) -> None:
        b_norms = list(map(self.system.norm, self.b))
        if math.inf in b_norms:
            raise ValueError("the norm of b overflows double precision; scale the system down")
        if 0 in b_norms:
            self.x[[size == 0 for size in b_norms]] = 0
        self._residuals: Rows | None = self._true_residuals(slice(None))
        for j, b_norm in enumerate(b_norms):
            self._start(j, b_norm, self._residuals[j])

    def _start(self, j: int, b_norm: float, r: Rows) -> None:
        system, x, dtype = self.system, self.x[j], dtype_of(self.x)
        usual, start = default_rtol(dtype), system.norm(r)
        rtol = usual if self.rtol is None else self.rtol
        target = max(self.atol, b_norm and rtol * b_norm)
        stops_early = self.like_scipy or self.atol > max(rtol, usual) * b_norm or not b_norm
        test = ConvergenceTest(
            system, self.b[j], b_norm, target, math.inf if stops_early else target / b_norm, dtype
        )
        self.columns.append(column := Column(test, b_norm, target, [start], start, target))
        if self.rtol is None and not self.atol and self.maxiter:
            # A step in time may change `x` by less than the tolerance, and must still be taken.
            if start > target:
                column.first_goal = min(target, _WARM_START_GAIN * start)
            elif start and (size := system.norm(rest := test.significant(x, r))):
                column.correction = Correction(copy_of(x), rest, _WARM_START_GAIN * size)
                return
        if not math.isfinite(start):
            column.status = Status.NON_FINITE
        elif not b_norm:
            column.status = Status.CONVERGED
        else:
            column.status = self._judge(j, r, None) if start <= target else self._limit(column)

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
            and ((self._is_trial and column.too_slow) or not self._is_inconsistent(j))
            and column.iterations < self.maxiter
        ]

    def _is_inconsistent(self, j: int) -> bool:
        column = self.columns[j]
        if column.least is None and self.least_residual:
            column.least = self.least_residual(to_host(self.b[j]), dtype_of(self.x))
        return column.is_inconsistent

    def improve(self, setup: Setup, patience: Patience | None = None, trial: bool = False) -> None:
        """Run a method until every column has a status. `patience` is as in `Course`.

        That a mere `trial` is too slow raises no doubt that there is a solution.
        """
        self._is_trial = trial
        for j in self.unsolved:
            column = self.columns[j]
            # To judge a residual that may be rounding error takes a method.
            if column.residual <= column.target and column.correction is None:
                column.status = self._judge(j, self._true_residuals([j])[0], setup)
        while unsolved := self.unsolved:
            self._correct(setup, unsolved, patience)

    def reopen(self, after_factors: bool) -> None:
        """Hand the failed columns to the next method, each from its most useful iterate."""
        for j in self.failed:
            column, x = self.columns[j], self.x[j]
            # CG lowers the error at every step, even while the residual is above its best.
            if not (column.too_slow and column.best and column.residual < 100 * column.best[0]):
                self._restore_best(j)
            # A large part along a null vector would stay in x for good, and its rounding errors
            # would pass for the precision limit. Factors of a singular matrix leave one.
            is_suspect = (after_factors or not column.too_slow) and column.correction is None
            if is_suspect and self.system.anywhere(x.any()):
                column.blown_up |= column.test.rounding_level(x) > column.target
            if column.blown_up or not math.isfinite(column.residual):
                x[:], column.residual, column.best, column.correction = 0, column.b_norm, None, None
            column.status, column.runs, column.stalls, column.corrections = None, 0, 0, 0
            column.too_slow, column.blown_up, column.to_come, column.drift = False, False, 0, 0
        self._residuals = None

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

    def _limit(self, column: Column) -> Status | None:
        return Status.ITERATION_LIMIT if column.iterations >= self.maxiter else None

    # One run

    def _correct(self, setup: Setup, unsolved: list[int], patience: Patience | None) -> None:
        """One run for the unsolved columns, and the verdict on it."""
        rows, columns = self._rows(unsolved), [self.columns[j] for j in unsolved]
        residuals, self._residuals = self._residuals, None
        if residuals is None or len(residuals) != len(unsolved):
            residuals = self._true_residuals(rows)
        courses = []
        for i, (j, column) in enumerate(zip(unsolved, columns, strict=True)):
            later_goal = column.target * _MARGIN ** (1 + column.stalls)
            start, goal = column.residual, later_goal if column.runs else column.first_goal
            if column.correction:
                residuals[i] = column.correction.residual
                start, goal = self.system.norm(residuals[i]), column.correction.goal
            steps, is_hopeless = self.maxiter - column.iterations, partial(self._is_inconsistent, j)
            courses.append(Course(start, goal, steps, patience, is_hopeless, column.test.is_strict))

        observe = partial(self._observe, unsolved, courses) if self.observe else None
        is_direct = setup.exact and not any(column.runs or column.correction for column in columns)
        solve = substitute if is_direct else partial(self._run, observe=observe)
        candidates = solve(setup, residuals, courses)
        del residuals
        for column, course, step in zip(columns, courses, candidates, strict=True):
            if course.earlier is not None:
                course.earlier -= step
                column.drift, course.earlier = self.system.norm(course.earlier), None
        candidates += self.x[rows]
        candidates = cast(candidates, dtype_of(self.x))
        residuals = self.system.residual(self.b[rows], candidates)
        sizes = list(map(self.system.norm, residuals))
        if is_direct:
            if not all(s <= _DIRECT_GAIN * c.start for s, c in zip(sizes, courses, strict=True)):
                self._correct(replace(setup, exact=None), unsolved, patience)
                return
            if observe:
                observe(lambda: candidates - self.x[rows])
        for i, (j, column, course) in enumerate(zip(unsolved, columns, courses, strict=True)):
            overflows = self.system.anywhere(not math.isfinite(largest(candidates[i])))
            size = math.nan if overflows else sizes[i]
            column.history += [*course.estimates[:-1], size]
            column.runs, column.too_slow = column.runs + 1, course.too_slow
            column.to_come = course.to_come
            conclude = self._after_correction if column.correction else self._after_run
            column.status = conclude(j, course, candidates[i], residuals[i], setup)
        if all(column.status is None for column in columns):
            self._residuals = residuals

    def _run(
        self, setup: Setup, residuals: Rows, courses: list[Course], observe: Observer | None = None
    ) -> Rows:
        if setup.left:
            residuals = setup.left(residuals)
            for course, row in zip(courses, residuals, strict=True):
                weight = self.system.norm(row) / course.start
                course.weight = weight if 0 < weight < math.inf else 1.0
        return run(setup, residuals, courses, observe, patient=self.like_scipy)

    def _rows(self, columns: list[int]) -> slice | list[int]:
        """The index of some columns in `b` and `x`: if possible a slice, which copies nothing."""
        return slice(None) if len(columns) == len(self.columns) else columns

    def _true_residuals(self, rows: Any) -> Rows:
        x = self.x[rows]
        if self.system.anywhere(x.any()):
            return self.system.residual(self.b[rows], x)
        return cast(self.b[rows], double_of(dtype_of(x)), copy=True)

    def _observe(
        self, running: list[int], courses: list[Course], corrections: Callable[[], Rows]
    ) -> None:
        """Show the caller a step of the run that the `running` columns are on."""

        def iterate() -> Rows:
            x = copy_of(self.x)
            x[self._rows(running)] += corrections()
            return x

        pairs = [(self.columns[j], course) for j, course in zip(running, courses, strict=True)]
        steps = max(column.iterations + len(course.estimates) for column, course in pairs)
        worst, weight = max((c.estimates[-1] / column.b_norm, c.weight) for column, c in pairs)
        assert self.observe is not None
        self.observe(Progress(steps, worst, worst * weight, iterate))

    # What comes of it. Each gives the status of column `j`, or None for another run.

    def _after_run(
        self, j: int, course: Course, candidate: Rows, r: Rows, setup: Setup
    ) -> Status | None:
        column, x, size = self.columns[j], self.x[j], self.columns[j].history[-1]
        record = column.best[0] if column.best else column.residual
        column.stalls = 0 if size < 0.9 * record else column.stalls + 1
        if size <= record:
            column.best = None
        elif column.best is None:
            column.best = column.residual, copy_of(x)
        x[:], column.residual = candidate, size
        if not math.isfinite(size):
            return Status.NON_FINITE
        if size <= column.target:
            return self._judge(j, r, setup)
        gives_up = column.stalls >= (_MOST_STALLS_FROM_THE_LEFT if setup.left else _MOST_STALLS)
        if course.status is Status.BREAKDOWN:  # A restart usually gets round it.
            return course.status if gives_up else self._limit(column)
        if course.status not in _FINISHED:
            return course.status
        # The method believes that it has finished, so it has drifted or met the rounding level.
        is_close = column.runs == 1 and min(size, record) < _WITHIN_REACH * column.target
        if gives_up or self._limit(column) or not (self.rtol is not None or is_close):
            if column.best:
                self._restore_best(j)
                r[:] = self._true_residuals([j])[0]
            if (status := self._judge(j, r, setup)) or column.correction:
                return status
        return Status.STAGNATED if gives_up else self._limit(column)

    def _after_correction(
        self, j: int, course: Course, candidate: Rows, r: Rows, setup: Setup
    ) -> Status | None:
        column, x, correction = self.columns[j], self.x[j], self.columns[j].correction
        assert correction is not None
        ending = course.status if math.isfinite(column.history[-1]) else Status.NON_FINITE
        # The norm of the residual cannot tell a better `x` here, so only the run's end does.
        is_better = course.too_slow or ending in (*_FINISHED, Status.ITERATION_LIMIT)
        if is_better or (ending is Status.BREAKDOWN and course.rate):
            x[:], column.residual = candidate, column.history[-1]
        else:
            r[:] = self._true_residuals([j])[0]
        if ending not in _FINISHED:
            # A run that fell short of its goal may still have gone far enough.
            if is_better and correction.suspects is not None:
                verdict = column.test.verdict(x, r, column.residual, column.drift, correction, None)
                if verdict is Status.CONVERGED:
                    column.correction, column.too_slow = None, False
                    return verdict
            correction.residual = column.test.significant(x, r)
            if self.system.norm(correction.residual) > correction.goal:
                column.corrections += 1
                if ending is Status.BREAKDOWN and column.corrections < _MOST_CORRECTIONS:
                    return self._limit(column)
                if correction.suspects is not None or course.too_slow:
                    return ending
                x[:] = correction.origin
                r[:] = self._true_residuals([j])[0]
                column.residual = self.system.norm(r)
        column.correction, column.stalls = None, 0
        if self.rtol is not None and column.residual > column.target:
            return self._limit(column)
        return self._judge(j, r, setup, correction)

    def _judge(
        self, j: int, r: Rows, setup: Setup | None, done: Correction | None = None
    ) -> Status | None:
        column, x = self.columns[j], self.x[j]
        solve = partial(self._solve_roughly, setup) if setup else None
        verdict = column.test.verdict(x, r, column.residual, column.drift, done, solve)
        if isinstance(verdict, Correction):
            column.correction, column.best, column.drift = verdict, None, 0.0
            column.corrections += 1
            if column.corrections > _MOST_CORRECTIONS:
                return Status.STAGNATED
        elif verdict is not None:
            column.blown_up = verdict is Status.STAGNATED
            if column.blown_up and column.residual <= column.target:  # Only by chance.
                column.residual = column.test.rounding_level(x)
            return verdict
        return self._limit(column)

    def _solve_roughly(self, setup: Setup, b: Rows, goal: float) -> Rows:
        course = Course(self.system.norm(b), goal, self.maxiter, within(self.maxiter))
        return self._run(setup, copy_of(b)[None], [course])[0]
