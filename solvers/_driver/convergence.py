"""The one convergence test, for every method, option, device and kind of matrix.

The norm of a residual depends on the units of the rows, so it can be small while whole equations
are unsolved. The componentwise backward error, `|r| / (|A||x| + |b|)`, does not (W. Oettli and
W. Prager, Numer. Math. 6 (1964), 405-409), and where it is small too, `x` stands. But it is also
large where a right answer decays to nothing, and it says little while the iterates of an
ill-conditioned system still move. Then the error is estimated, by solving for the correction that
the worst rows ask for.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Final, TypeAlias

import numpy as np

from sparsekit.kernels.arrays import dtype_of

from .._result import Status
from .._rows import Rows, beside, cast, copy_of, double_of, is_double
from .._systems.base import System

# The relative error that `x` may have, as a multiple of `rtol`.
_ERROR_PER_RTOL: Final = 1e4
# The backward error's root mean square may exceed `rtol` so many times, as for a point load,
# if the rows are even in size. A higher contrast can hide an error from the residual.
_SLACK, _EVEN = 30, 1e4
# A correction measures the error only if it lowers the residual of the suspect rows this much.
_MEASURING_GAIN: Final = 100
# Rounding can cancel a residual by chance once it is worth more than this part of `b`.
_NOISY: Final = 1e-6
# However large the rounding level, all of `b` but about this part must prove to be within reach.
_IN_RANGE: Final = 0.005
# Keeps a divisor above zero.
_TINY: Final = 1e-320

RoughSolver: TypeAlias = Callable[[Rows, float], Rows]
"""From a right-hand side and a norm for its residual, an attempt at the solution."""


@dataclass
class Correction:
    """A further solve: from `origin`, take the norm of `residual` down to `goal`."""

    origin: Rows
    residual: Rows
    goal: float
    suspects: Rows | None = None
    """Marks the rows that raised the doubt. With none, the answer does not depend on this solve."""
    mended: float = 0.0
    """The residual in those rows, below which the move from `origin` measures the error."""


class ConvergenceTest:
    """Judges the iterates for one right-hand side. With an infinite `rtol`, by `target` alone."""

    def __init__(
        self, system: System, b: Rows, b_norm: float, target: float, rtol: float, dtype: Any
    ) -> None:
        self._system, self._b, self._b_norm, self._target = system, b, b_norm, target
        self._eps = float(np.finfo(dtype).eps)
        self._noise = self._eps / 2 + 8 * math.ulp(1.0)
        """What rounding `x`, and then forming `A x` in double precision, is worth in a row."""
        self._rtol = max(rtol, self._noise / 4)
        self.is_strict = _ERROR_PER_RTOL * self._rtol < 1
        """Whether the tolerance asks anything of `x`, beyond a small residual."""
        self.error: float | None = None
        """The latest estimate of the relative error in `x`."""

    def verdict(
        self,
        x: Rows,
        r: Rows,
        r_norm: float,
        drift: float,
        done: Correction | None,
        solve: RoughSolver | None,
    ) -> Status | Correction | None:
        """The status of `x`, or the solve that would settle it, or None if it is unfinished.

        `r` is its true residual, `drift` how far it moved while `r` lost its last digit, and `done`
        the correction that has just led to it.
        """
        system, is_met, is_loose = self._system, r_norm <= self._target, not self.is_strict
        self.error = None
        if is_met and is_loose and not self._is_noisy(x, 8 * system.largest_entry * system.norm(x)):
            return Status.CONVERGED
        for sizes in self._sizes(x):
            errors = abs(r) / sizes
            is_right = is_loose or self._vouches(self._rms(errors), x, drift)
            is_right = is_right or self._accepts(self._bound(x, r, sizes, errors))
            if is_met and is_right:
                break
        size = system.norm(sizes)
        if not (is_met or r_norm <= 4 * self._eps * size):
            return None
        if not is_right:
            r = r * (errors > 4 * self._noise)
            if not self._accepts(self._measure(x, r, done)):
                return self._correction(x, r, sizes)
        if is_met and not self._is_noisy(x, size):
            return Status.CONVERGED
        if solve is None:
            return None
        self.error = max(self.error or 0, self._rounding_error(x, sizes, solve))
        if not self.error < 1:
            return Status.STAGNATED
        return Status.CONVERGED if is_met else Status.PRECISION_LIMIT

    def significant(self, x: Rows, r: Rows) -> Rows:
        """`r`, less the rounding errors that would swamp the rest. Zero if there is no rest."""
        *_, sizes = self._sizes(x)
        is_real = abs(r) > self._noise / 2 * sizes
        kept: Rows = is_real | (abs(r) <= 10 * self._system.norm(r * is_real))
        return r * kept

    def rounding_level(self, x: Rows) -> float:
        """The norm of a residual that rounding can explain."""
        *_, sizes = self._sizes(x)
        return 4 * self._eps * self._system.norm(sizes)

    def _sizes(self, x: Rows) -> Iterator[Rows]:
        """Ever sharper estimates of `|A||x| + |b|`, kept above zero for division."""
        floor = abs(cast(self._b, double_of(dtype_of(self._b)))) + _TINY
        return (magnitudes + floor for magnitudes in self._system.magnitudes_from_below(x))

    def _rms(self, vector: Rows) -> float:
        return self._system.norm(vector) / math.sqrt(self._system.n)

    def _vouches(self, backward: float, x: Rows, drift: float) -> bool:
        """Whether this `backward` error is enough, given the signs of an ill-conditioned `A`."""
        system, rtol = self._system, self._rtol
        if backward <= 8 * self._noise:  # No direct solve does better.
            return True
        if drift and drift > _ERROR_PER_RTOL * rtol * system.norm(x):
            return False
        return backward <= rtol or (backward <= _SLACK * rtol and system.contrast <= _EVEN)

    def _accepts(self, error: float | None) -> bool:
        """Note an estimate of the error, if there is one, and tell whether it is small enough."""
        self.error = error
        return error is not None and error <= _ERROR_PER_RTOL * self._rtol

    def _is_noisy(self, x: Rows, size: float) -> bool:
        """Whether the residual, a difference of terms of this `size`, may be rounding error."""
        return is_double(x) and self._eps * size > max(2 * self._target, _NOISY * self._b_norm)

    def _correction(self, x: Rows, r: Rows, sizes: Rows) -> Correction:
        """The solve that mends the worst rows, or in a tail only goes far enough to measure."""
        norm, errors = self._system.norm, abs(r) / sizes
        backward = self._rms(errors)
        suspects = errors >= backward / 2
        suspect_norm = norm(r * suspects)
        mended = suspect_norm / _MEASURING_GAIN
        # Far larger rows may have to reach their rounding level first, where they drop out of `r`.
        reachable = self._noise * norm(sizes * (errors > 0))
        if self._system.contrast <= _EVEN and self._is_tail(sizes, errors):
            # There are always larger rows here, and those below their rounding level hide nothing.
            goal, mended = 0.3 * mended, max(mended, 3 * reachable)
        else:
            goal = 0.3 * min(suspect_norm * self._rtol / backward, mended)
        return Correction(copy_of(x), r, max(goal, reachable), suspects, mended)

    def _measure(self, x: Rows, r: Rows, done: Correction | None) -> float | None:
        """How far a correction has moved `x`, if it did mend the suspect rows."""
        system, norm = self._system, self._system.norm
        if done is None or done.suspects is None or not norm(r * done.suspects) <= done.mended:
            return None
        # Still smaller rows may have escaped it. They are allowed a condition number of 1000.
        unsolved = 1e3 * norm(r / beside(r, system.row_sizes + _TINY))
        return max(norm(x - done.origin), unsolved) / (norm(x) or _TINY)

    def _bound(self, x: Rows, r: Rows, sizes: Rows, errors: Rows) -> float | None:
        """A bound on the error, for a tail of `x` that diagonal dominance makes decay.

        J. M. Varah, Linear Algebra Appl. 11 (1975), 3-5.
        """
        margins = self._system.dominance_beside(r)
        if margins is None or not self._is_tail(sizes, errors):
            return None
        return self._system.maximum(abs(r) / margins) / (self._rms(x) or _TINY)

    def _is_tail(self, sizes: Rows, errors: Rows) -> bool:
        """Whether the unsolved rows are where `x` fades out, and not a field in smaller units.

        Few rows lie between two fields in size, whereas a tail has many of each size.
        """
        system = self._system
        unsolved = system.maximum(sizes * (errors > _ERROR_PER_RTOL * self._rtol))
        level, larger = system.maximum(sizes), 0
        while (level := level / 100) > unsolved > 0:
            before, larger = larger, int(system.total(int((sizes > level).sum())).real)
            if larger < 1.1 * before:
                return False
        return True

    def _rounding_error(self, x: Rows, sizes: Rows, solve: RoughSolver) -> float:
        """How far rounding errors could move `x`, relative to its size.

        An inconsistent singular system also reaches the rounding level, by blowing `x` up along a
        null vector. But then the move that those errors ask for cannot be found, or is as large as
        `x`. They may lie in the range of `A` by chance, so the residual is tried as well, formed
        at another scale to change its rounding errors. Both can miss the rows in which a null
        vector lies, as with a pressure, so where they are large `x` itself must be in range too.
        """
        system, norm, scale = self._system, self._system.norm, math.sqrt(0.5)
        x = cast(x, double_of(dtype_of(x)))
        b = cast(self._b, dtype_of(x))
        residual = system.residual(scale * b[None], scale * x[None])[0] / scale

        def move_for(push: Rows, runs: int = 1) -> float:
            if not (goal := min(norm(push) / 4, _IN_RANGE * self._b_norm)):
                return 0.0
            move, rest = 0 * push, push
            for _ in range(runs):
                move = move + solve(rest, goal)
                if norm(rest := system.residual(push[None], move[None])[0]) <= 2 * goal:
                    return norm(move)
            return math.inf

        level, size = self._eps * norm(sizes), norm(x) or _TINY
        if level > max(_NOISY, math.sqrt(self._eps)) * self._b_norm:
            along_x = beside(x, system.row_sizes) * (x / size)
            # It is so smooth that one run may drift, which is no sign of singularity.
            if move_for(along_x * (level / (norm(along_x) or 1)), runs=3) == math.inf:
                return math.inf
        move = move_for(self._eps * sizes * (x / (abs(x) + _TINY)))
        return max(move, move_for(residual)) / size if move < math.inf else move
