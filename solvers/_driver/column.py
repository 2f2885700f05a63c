"""One right-hand side: what its next run is to do, and what comes of the last."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, Final, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sparsekit.kernels.arrays import dtype_of

from .._arguments import default_rtol
from .._result import Status
from .._rows import Rows, copy_of, to_host
from .._systems.base import System
from .convergence import ConvergenceTest, Correction
from .run import Course, Patience, Setup, solve_roughly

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
_FINISHED: Final = Status.CONVERGED, Status.PRECISION_LIMIT

LeastResidual: TypeAlias = Callable[[NDArray[Any], np.dtype[Any]], float]
"""From a right-hand side and the type of `x`, a residual that no `x` gets below."""


class Limits(NamedTuple):
    """When to stop. With an `rtol`, a solve keeps trying at the rounding level."""

    rtol: float | None
    atol: float
    maxiter: int
    like_scipy: bool = False
    """Asks for a small residual and no more, and makes each run patient."""


class Column:
    """Improves `x` in place, from its residual `r`. Norms are absolute."""

    status: Status | None

    def __init__(
        self,
        system: System,
        limits: Limits,
        b: Rows,
        x: Rows,
        r: Rows,
        least_residual: LeastResidual,
    ) -> None:
        self._system, self._limits, self._least_residual = system, limits, least_residual
        self._b, self._x, self.b_norm = b, x, (b_norm := system.norm(b))
        if b_norm == math.inf:
            raise ValueError("the norm of b overflows double precision; scale the system down")
        if not b_norm:
            x[:], r[:] = 0, 0
        usual, start = default_rtol(dtype_of(x)), system.norm(r)
        rtol = usual if limits.rtol is None else limits.rtol
        self.target = self._first_goal = target = max(limits.atol, b_norm and rtol * b_norm)
        stops_early = limits.like_scipy or limits.atol > max(rtol, usual) * b_norm or not b_norm
        rtol = math.inf if stops_early else target / b_norm
        self.test = ConvergenceTest(system, b, x, b_norm, target, rtol)
        self.residual, self.history, self._drift = start, [start], 0.0
        self.correction: Correction | None = None
        # An earlier iterate and its residual, kept only while the current one is worse.
        self._best: tuple[float, Rows] | None = None
        self._reset()
        if limits.rtol is None and not limits.atol and limits.maxiter:
            # A step in time may change `x` by less than the tolerance, and must still be taken.
            if start > target:
                self._first_goal = min(target, _WARM_START_GAIN * start)
            elif start and (size := system.norm(rest := self.test.significant(r))):
                self.correction = Correction(rest, _WARM_START_GAIN * size)
        if not math.isfinite(start):
            self.status = Status.NON_FINITE
        elif not b_norm:
            self.status = Status.CONVERGED
        else:
            self.settle(None, r)

    def _reset(self) -> None:
        self.status = None
        self.runs = self._stalls = self._corrections = 0
        self.too_slow, self.to_come = False, 0.0

    @property
    def iterations(self) -> int:
        return len(self.history) - 1

    @property
    def outcome(self) -> Status:
        """The status, once there is one."""
        assert self.status is not None
        return self.status

    @cached_property
    def least(self) -> float:
        """A residual that no `x` gets below."""
        return self._least_residual(to_host(self._b), dtype_of(self._x))

    def is_inconsistent(self) -> bool:
        """Whether it can be shown that no `x` meets the tolerance."""
        return self.least > self.target

    def settle(self, setup: Setup | None, r: Rows | None = None) -> None:
        """Give `x` the status that takes no run. A `setup` is needed if rounding is in doubt."""
        is_due = self.residual <= self.target and not self.correction
        self.status = (self._judge(r, setup) if is_due else None) or self._limit()

    def next_course(self, r: Rows, patience: Patience | None) -> Course:
        """The next run. Its right-hand side is left in `r`, which holds the true residual."""
        start = self.residual
        goal = self.target * _MARGIN ** (1 + self._stalls) if self.runs else self._first_goal
        if self.correction:
            r[:] = self.correction.residual
            start, goal = self._system.norm(r), self.correction.goal
        steps = self._limits.maxiter - self.iterations
        return Course(start, goal, steps, patience, self.is_inconsistent, self.test.is_strict)

    def conclude(self, course: Course, candidate: Rows, r: Rows, size: float, setup: Setup) -> bool:
        """Take in a run's `candidate`, whose residual `r` has this `size`. Is that now `x`?"""
        ending, done = course.status if math.isfinite(size) else Status.NON_FINITE, self.correction
        is_finished, record = ending in _FINISHED, self._best[0] if self._best else self.residual
        self.history += [*course.estimates[:-1], size]
        self.runs, self._stalls = self.runs + 1, 0 if size < 0.9 * record else self._stalls + 1
        # The norm of the residual cannot tell whether a correction is good, so its run's end does.
        if is_taken := not done or is_finished or _is_of_use(course, ending, done):
            is_worse = not (done or size <= record)
            self._best = (self._best or (self.residual, copy_of(self._x))) if is_worse else None
            self._x[:], self.residual, self.correction = candidate, size, None
            self._drift = course.drift or (0.0 if done and is_finished else self._drift)

        most_stalls = _MOST_STALLS_FROM_THE_LEFT if setup.left else _MOST_STALLS
        is_close = self.runs == 1 and min(size, record) < _WITHIN_REACH * self.target
        tries_again = (self._limits.rtol is not None or is_close) and self._stalls < most_stalls
        is_met = self.residual <= self.target and (is_taken or not course.too_slow)
        # A method that has finished short of the target has drifted, or met the rounding level.
        if is_met or (is_finished and (self._limit() or not tries_again)):
            is_taken &= not self._restore_best()
            self.status = self._judge(r if is_taken else None, setup, done)
        if self.status is None and (is_finished or ending is Status.BREAKDOWN):
            failure = Status.STAGNATED if is_finished else ending  # A restart may get round either.
            self.status = failure if self._stalls >= most_stalls else self._limit()
        elif self.status is None:
            self.status, self.too_slow, self.to_come = ending, course.too_slow, course.to_come
        return is_taken

    def reopen(self, after_factors: bool) -> None:
        """Leave the most useful iterate for the next method."""
        # CG lowers the error at every step, even while the residual is above its best.
        if not (self.too_slow and self._best and self.residual < 100 * self._best[0]):
            self._restore_best()
        # A large part along a null vector would stay in x for good, and its rounding errors
        # would pass for the precision limit. Factors of a singular matrix leave one.
        is_suspect = (after_factors or not self.too_slow) and not self.correction
        is_suspect = is_suspect and self._system.anywhere(self._x.any())
        if not self.residual < math.inf or (
            is_suspect and self.test.rounding_level() > self.target
        ):
            self._x[:], self.residual, self._best, self._drift = 0, self.b_norm, None, 0.0
        self._reset()

    def finish(self) -> None:
        """Leave the best iterate in `x`."""
        # A first run that is cut short keeps its progress, which the residual need not show.
        if not (self.status is Status.ITERATION_LIMIT and self.runs == 1):
            self._restore_best()

    def _restore_best(self) -> bool:
        if best := self._best:
            (self.residual, self._x[:]), self._best = best, None
        return best is not None

    def _limit(self) -> Status | None:
        return Status.ITERATION_LIMIT if self.iterations >= self._limits.maxiter else None

    def _judge(
        self, r: Rows | None, setup: Setup | None, done: Correction | None = None
    ) -> Status | None:
        system, limits = self._system, self._limits
        r = system.residual(self._b[None], self._x[None])[0] if r is None else r
        solve = partial(solve_roughly, system, limits.maxiter, limits.like_scipy)
        verdict = self.test.verdict(
            r, self.residual, self._drift, done, partial(solve, setup) if setup else None
        )
        self.correction = None
        if isinstance(verdict, Correction):
            self.correction, self._stalls, self._corrections = verdict, 0, self._corrections + 1
            return Status.STAGNATED if self._corrections > _MOST_CORRECTIONS else None
        if verdict is Status.STAGNATED and self.residual <= self.target:  # Only by chance.
            self.residual = self.test.rounding_level()
        return verdict


def _is_of_use(course: Course, ending: Status | None, correction: Correction) -> bool:
    """Whether a correction that fell short of its goal may still have gone far enough."""
    if ending in (Status.ITERATION_LIMIT, Status.BREAKDOWN):
        return course.estimates[-1] < course.start
    return ending is Status.STAGNATED and course.too_slow and correction.estimate is not None
