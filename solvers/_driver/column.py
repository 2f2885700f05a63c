"""One right-hand side: what its next run is to do, and what comes of the last."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Final, NamedTuple, TypeAlias

import numpy as np

from sparsekit.kernels.arrays import dtype_of

from .._arguments import default_rtol
from .._result import Status
from .._rows import Rows, copy_of, to_host
from .._systems.base import System
from .convergence import ConvergenceTest, Correction
from .run import FINISHED, Course, Patience, Setup, solve_roughly

# A later run aims this far below the tolerance, to leave room for rounding.
_MARGIN: Final = 0.3
# So many runs in a row may fail to lower the best residual by a tenth.
_MOST_STALLS: Final = 3
# Each correction reaches rows some 10⁸ times smaller than the last did.
_MOST_CORRECTIONS: Final = 10
# At the rounding level, a second run may still lower the residual by about this factor.
_WITHIN_REACH: Final = 20
# With the default tolerance, a solve from a first guess lowers its residual at least so far.
_WARM_START_GAIN: Final = 1e-3
# A good guess that moves by this part of its size has probably slid along a null vector.
_ASTRAY: Final = 0.1

LeastResidual: TypeAlias = Callable[[np.ndarray, np.dtype], float]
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
        self.residual, self.history = start, [start]
        self.correction: Correction | None = None
        # An earlier iterate and its residual, kept only while the current one is worse.
        self._best: tuple[float, Rows] | None = None
        # From a first guess that has passed the test, and stands if no better one is found.
        self._guess: Correction | None = None
        self._reset()
        if not math.isfinite(start):
            self.status = Status.NON_FINITE
        elif not b_norm:
            self.status = Status.CONVERGED
        else:
            self.settle(None, r)
        if limits.rtol is None and not limits.atol and limits.maxiter:
            self._ask_for_progress(r)

    def _ask_for_progress(self, r: Rows) -> None:
        """A step in time may change `x` by less than the tolerance, and must still be taken."""
        self._first_goal = min(self.target, _WARM_START_GAIN * self.residual)
        if not self.residual or self.status is not Status.CONVERGED:
            return
        norm = self._system.norm
        is_real = abs(r) > self.test.row_noise / 2 * self.test.sizes()
        # Rounding errors stay in, unless they would swamp the rest.
        if size := norm(rest := r * (is_real | (abs(r) <= 10 * norm(r * is_real)))):
            self._guess = Correction(copy_of(self._x), rest, _WARM_START_GAIN * size)
            self.status, self.correction = None, self._guess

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
        goal = self.target * _MARGIN if self.runs else self._first_goal
        if self.correction:
            r[:] = self.correction.residual
            start, goal = self._system.norm(r), self.correction.goal
        steps = self._limits.maxiter - self.iterations
        return Course(start, goal, steps, patience, self.is_inconsistent, self.test.is_strict)

    def conclude(self, course: Course, x: Rows, r: Rows, size: float, setup: Setup) -> None:
        """Take in the `x` that a run has led to, whose residual `r` has this `size`."""
        ending = course.status if math.isfinite(size) else Status.NON_FINITE
        self.history += [*course.estimates[:-1], size]
        if not size <= self.target and self._has_overshot(course, x):
            self._first_goal, r[:] = self.target, self._true_residual()
            return
        self.runs += 1
        if self.correction and not _is_of_use(course, ending):
            self._fail(ending, course)
            return
        # An earlier run's drift was for a larger residual, as when single precision ended it.
        earlier = self.test.drift * (size / self.residual if size < self.residual else 1)
        self.test.drift = max(earlier, course.drift)
        self._move(x, size)
        # A method that has finished short of the target has drifted, or met the rounding level.
        if size <= self.target or (ending in FINISHED and not self._is_worth_another_run()):
            self.status = self._judge(r, setup)
        if self.status in FINISHED:
            self._best = None
        elif status := self.status or self._failure(ending):
            self._fail(status, course)

    def _has_overshot(self, course: Course, x: Rows) -> bool:
        """Whether a run from a first guess passed the target, and then went astray to `x`.

        Beyond the target, a singular system may be inconsistent by the rounding of `A` and `b`.
        """
        is_first, norm = not (self.runs or self.correction or self._limit()), self._system.norm
        if not (is_first and max(course.goal, min(course.estimates)) < self.target):
            return False
        return course.status not in FINISHED or norm(x - self._x) > _ASTRAY * norm(self._x)

    def _true_residual(self) -> Rows:
        return self._system.residual(self._b[None], self._x[None])[0]

    def _move(self, x: Rows, size: float) -> None:
        record = self._best[0] if self._best else self.residual
        self._stalls = 0 if size < 0.9 * record else self._stalls + 1
        # The norm of the residual cannot tell whether a correction is good.
        if self.correction or size <= record:
            self._best = None
        elif self._best is None:
            self._best = self.residual, copy_of(self._x)
        self._x[:], self.residual, self.correction = x, size, None

    def _is_worth_another_run(self) -> bool:
        """Whether to try for the target, even if the residual is at the rounding level."""
        is_close = self.runs == 1 and self.residual < _WITHIN_REACH * self.target
        is_asked = self._limits.rtol is not None
        return (is_close or is_asked) and self._stalls < _MOST_STALLS and not self._limit()

    def _failure(self, ending: Status | None) -> Status | None:
        """Why no run should follow one that had this `ending`, if none should."""
        if ending not in (*FINISHED, Status.BREAKDOWN):  # A restart may get round those.
            return ending
        if self._stalls < _MOST_STALLS:
            return self._limit()
        return Status.STAGNATED if ending in FINISHED else ending

    def _fail(self, status: Status | None, course: Course) -> None:
        self.status, self.too_slow, self.to_come = status, course.too_slow, course.to_come
        if not self.too_slow:  # Otherwise a stronger method is worth its cost.
            self._restore_guess()

    def reopen(self, after_factors: bool) -> None:
        """Leave the most useful iterate for the next method."""
        self._restore_best()
        # A large part along a null vector would stay in x for good, and its rounding errors
        # would pass for the precision limit. Factors of a singular matrix leave one.
        is_suspect = (after_factors or not self.too_slow) and not self.correction
        is_suspect = is_suspect and self._system.anywhere(self._x.any())
        if not self.residual < math.inf or (
            is_suspect and self.test.rounding_level() > self.target
        ):
            self._x[:], self.residual, self._first_goal = 0, self.b_norm, self.target
        self._reset()

    def finish(self) -> None:
        """Leave the best iterate in `x`."""
        # A first run that is cut short keeps its progress, which the residual need not show.
        if not (self.status is Status.ITERATION_LIMIT and self.runs == 1):
            self._restore_best()
        if self.status not in FINISHED:
            self._restore_guess()

    def _restore_best(self) -> None:
        if self._best:
            (self.residual, self._x[:]), self._best = self._best, None

    def _restore_guess(self) -> None:
        if self._guess:
            self.residual, self._x[:] = self.history[0], self._guess.x
            self.status, self.test.error, self.correction = Status.CONVERGED, None, None
            self._best = None

    def _limit(self) -> Status | None:
        return Status.ITERATION_LIMIT if self.iterations >= self._limits.maxiter else None

    def _judge(self, r: Rows | None, setup: Setup | None) -> Status | None:
        r, limits = self._true_residual() if r is None else r, self._limits
        solve = partial(solve_roughly, self._system, limits.maxiter, limits.like_scipy)
        verdict = self.test.verdict(r, self.residual, partial(solve, setup) if setup else None)
        if isinstance(verdict, Correction):
            self.correction, self._stalls, self._corrections = verdict, 0, self._corrections + 1
            return Status.STAGNATED if self._corrections > _MOST_CORRECTIONS else None
        if verdict is Status.STAGNATED and self.residual <= self.target:  # Only by chance.
            self.residual = self.test.rounding_level()
        return verdict


def _is_of_use(course: Course, ending: Status | None) -> bool:
    """Whether a correction has reached its goal, or was on its way there when it was cut short."""
    is_cut_short = ending in (Status.ITERATION_LIMIT, Status.BREAKDOWN)
    return ending in FINISHED or (is_cut_short and course.estimates[-1] < course.start)
