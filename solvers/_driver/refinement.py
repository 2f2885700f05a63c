"""The outer loop of every solve: correct `x`, check it against the caller's `A`, and decide.

A method's own residual drifts from the true one, and on a single-precision device it cannot go far.
So each run starts from the true residual, computed here in double precision, and only that decides.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Final

from sparsekit._core.dense import cast
from sparsekit.kernels.arrays import dtype_of

from .._result import Status
from .._rows import Rows, copy_of, double_of
from .._scaling import largest
from .._systems.base import System
from .column import Column, LeastResidual, Limits
from .progress import Progress
from .run import Course, Patience, Setup, run, substitute

# A solve with factors that gains less may have run off along a null vector, and is not kept.
_DIRECT_GAIN: Final = 1e-4
_FINAL: Final = None, Status.CONVERGED, Status.PRECISION_LIMIT, Status.ITERATION_LIMIT


class Refinement:
    """`A x = b` for the rows of `b`. The rows of `x` hold a first guess, improved in place."""

    def __init__(
        self,
        system: System,
        b: Rows,
        x: Rows,
        limits: Limits,
        observe: Callable[[Progress], object] | None = None,
        least_residual: LeastResidual = lambda b, dtype: 0.0,
    ) -> None:
        self.system, self.b, self.x, self.limits, self._observer = system, b, x, limits, observe
        self._is_trial = False
        self._residuals: Rows | None = self._true_residuals(slice(None))
        rows = zip(b, x, self._residuals, strict=True)
        self.columns = [Column(system, limits, b, x, r, least_residual) for b, x, r in rows]

    @property
    def unsolved(self) -> list[Column]:
        """The columns that have no status yet."""
        return [column for column in self.columns if column.status is None]

    @property
    def failed(self) -> list[Column]:
        """The columns on which a method has failed, and another still could succeed."""
        return [
            column
            for column in self.columns
            if column.status not in _FINAL
            and ((self._is_trial and column.too_slow) or not column.is_inconsistent())
            and column.iterations < self.limits.maxiter
        ]

    def improve(self, setup: Setup, patience: Patience | None = None, trial: bool = False) -> None:
        """Run a method until every column has a status. `patience` is as in `Course`.

        That a mere `trial` is too slow raises no doubt that there is a solution.
        """
        self._is_trial = trial
        for column in self.unsolved:
            column.settle(setup)
        while self.unsolved:
            self._correct(setup, patience)

    def reopen(self, after_factors: bool) -> None:
        """Hand the failed columns to the next method."""
        for column in self.failed:
            column.reopen(after_factors)
        self._residuals = None

    def finish(self) -> None:
        """Leave the best iterate of each column in `x`."""
        for column in self.columns:
            column.finish()

    def _correct(self, setup: Setup, patience: Patience | None) -> None:
        """One run for the unsolved columns."""
        system, columns = self.system, self.unsolved
        indices = [j for j, column in enumerate(self.columns) if column.status is None]
        rows = slice(None) if len(indices) == len(self.b) else indices  # A slice copies nothing.
        residuals, self._residuals = self._residuals, None
        if residuals is None or len(residuals) != len(columns):
            residuals = self._true_residuals(rows)
        courses = [column.next_course(residuals[i], patience) for i, column in enumerate(columns)]
        observe = partial(self._observe, rows, courses) if self._observer else None
        if is_direct := setup.exact and not any(c.runs or c.correction for c in columns):
            candidates = substitute(setup, residuals, courses)
        else:
            candidates = run(setup, system, residuals, courses, observe, self.limits.like_scipy)
        del residuals
        candidates += self.x[rows]
        candidates = cast(candidates, dtype_of(self.x))
        residuals = system.residual(self.b[rows], candidates)
        sizes = [
            math.nan if system.anywhere(not math.isfinite(largest(x))) else system.norm(r)
            for x, r in zip(candidates, residuals, strict=True)
        ]
        if is_direct:
            if not all(s <= _DIRECT_GAIN * c.start for s, c in zip(sizes, courses, strict=True)):
                self._correct(replace(setup, exact=None), patience)
                return
            if observe:
                observe(lambda: candidates - self.x[rows])
        for i, column in enumerate(columns):
            column.conclude(courses[i], candidates[i], residuals[i], sizes[i], setup)
        self._residuals = residuals if self.unsolved else None

    def _true_residuals(self, rows: slice | list[int]) -> Rows:
        x = self.x[rows]
        if self.system.anywhere(x.any()):
            return self.system.residual(self.b[rows], x)
        return cast(self.b[rows], double_of(dtype_of(x)), copy=True)

    def _observe(
        self, rows: slice | list[int], courses: list[Course], corrections: Callable[[], Rows]
    ) -> None:
        """Show the caller a step of the run that these `rows` are on."""

        def iterate() -> Rows:
            x = copy_of(self.x)
            x[rows] += corrections()
            return x

        pairs = list(zip(self.unsolved, courses, strict=True))
        steps = max(column.iterations + len(course.estimates) for column, course in pairs)
        worst, weight = max((c.estimates[-1] / column.b_norm, c.weight) for column, c in pairs)
        assert self._observer is not None
        self._observer(Progress(steps, worst, worst * weight, iterate))
