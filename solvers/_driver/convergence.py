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
from typing import Final, NamedTuple, TypeAlias

import numpy as np

from sparsekit.kernels.arrays import dtype_of

from .._result import Status
from .._rows import Rows, beside, cast, copy_of, double_of, is_double, namespace, sizes_of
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
_TINY: Final = 1e-320

RoughSolver: TypeAlias = Callable[[Rows, float], Rows]
"""From a right-hand side and a norm for its residual, an attempt at the solution."""


class Correction(NamedTuple):
    """A further solve, which is to take the norm of `residual` down to `goal`."""

    residual: Rows
    goal: float
    estimate: Callable[[Rows], float | None] | None = None
    """From the residual that it has left, the error of `x`, if it went far enough to tell."""


class ConvergenceTest:
    """Judges `x`, which is improved in place. With an infinite `rtol`, by `target` alone."""

    def __init__(
        self, system: System, b: Rows, x: Rows, b_norm: float, target: float, rtol: float
    ) -> None:
        self._system, self._b, self._x, self._b_norm, self._target = system, b, x, b_norm, target
        self._eps = float(np.finfo(dtype_of(x)).eps)
        # What rounding `x`, and then forming `A x` in double precision, is worth in a row.
        self._noise = self._eps / 2 + 8 * math.ulp(1.0)
        self._rtol = max(rtol, self._noise / 4)
        self._allowed = _ERROR_PER_RTOL * self._rtol
        self.is_strict = self._allowed < 1
        self.error: float | None = None

    def verdict(
        self,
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
        self.error, x_norm = None, system.norm(self._x) or _TINY
        if is_met and is_loose and not self._is_noisy(8 * system.largest_entry * x_norm):
            return Status.CONVERGED
        for sizes in self._sizes():
            errors = abs(r) / sizes
            is_right = is_loose or self._vouches(self._rms(errors), drift / x_norm)
            is_right = is_right or self._accepts(self._bound(r, sizes, errors, x_norm))
            if is_met and is_right:
                break
        size = system.norm(sizes)
        if not (is_met or r_norm <= 4 * self._eps * size):
            return None
        if not is_right:
            r = r * (errors > 4 * self._noise)
            if not self._accepts(done.estimate(r) if done and done.estimate else None):
                return self._correction(r, sizes)
        if is_met and not self._is_noisy(size):
            return Status.CONVERGED
        if solve is None:
            return None
        self.error = max(self.error or 0, self._rounding_error(sizes, solve) / x_norm)
        if not self.error < 1:
            return Status.STAGNATED
        return Status.CONVERGED if is_met else Status.PRECISION_LIMIT

    def significant(self, r: Rows) -> Rows:
        """`r`, less the rounding errors that would swamp the rest. Zero if there is no rest."""
        *_, sizes = self._sizes()
        is_real = abs(r) > self._noise / 2 * sizes
        kept: Rows = is_real | (abs(r) <= 10 * self._system.norm(r * is_real))
        return r * kept

    def rounding_level(self) -> float:
        """The norm of a residual that rounding can explain."""
        *_, sizes = self._sizes()
        return 4 * self._eps * self._system.norm(sizes)

    def _sizes(self) -> Iterator[Rows]:
        """Ever sharper estimates of `|A||x| + |b|`, kept above zero for division."""
        for magnitudes in self._system.magnitudes_from_below(self._x):
            yield sizes_of(self._b) + magnitudes + _TINY

    def _rms(self, vector: Rows) -> float:
        return self._system.norm(vector) / math.sqrt(self._system.n)

    def _vouches(self, backward: float, drift: float) -> bool:
        """Whether this `backward` error is enough, given the signs of an ill-conditioned `A`."""
        if backward <= 8 * self._noise:  # No direct solve does better.
            return True
        if drift > self._allowed or not backward <= _SLACK * self._rtol:
            return False
        return backward <= self._rtol or self._system.contrast <= _EVEN

    def _accepts(self, error: float | None) -> bool:
        """Note an estimate of the error, if there is one, and tell whether it is small enough."""
        self.error = error
        return error is not None and error <= self._allowed

    def _is_noisy(self, size: float) -> bool:
        """Whether the residual, a difference of terms of this `size`, may be rounding error."""
        return is_double(self._x) and self._eps * size > max(
            2 * self._target, _NOISY * self._b_norm
        )

    def _correction(self, r: Rows, sizes: Rows) -> Correction:
        """The solve that mends the worst rows, or in a tail only goes far enough to measure."""
        system, norm, x, origin = self._system, self._system.norm, self._x, copy_of(self._x)
        backward = self._rms(errors := abs(r) / sizes)
        suspects = errors >= backward / 2
        mended = norm(r * suspects) / _MEASURING_GAIN
        # Far larger rows may have to reach their rounding level first, where they drop out of `r`.
        reachable = self._noise * norm(sizes * (errors > 0))
        if system.contrast <= _EVEN and self._is_tail(sizes, errors):
            # There are always larger rows here, and those below their rounding level hide nothing.
            goal, mended = 0.3 * mended, max(mended, 3 * reachable)
        else:
            goal = 0.3 * mended * min(_MEASURING_GAIN * self._rtol / backward, 1)

        def estimate(rest: Rows) -> float | None:
            if not norm(rest * suspects) <= mended:
                return None
            # Still smaller rows may have escaped. They are allowed a condition number of 1000.
            unsolved = 1e3 * norm(rest / beside(rest, system.row_sizes + _TINY))
            return max(norm(x - origin), unsolved) / (norm(x) or _TINY)

        return Correction(r, max(goal, reachable), estimate)

    def _bound(self, r: Rows, sizes: Rows, errors: Rows, x_norm: float) -> float | None:
        """Varah's bound on the error (Linear Algebra Appl. 11 (1975), 3-5), for a tail of `x`."""
        margins = self._system.dominance_beside(r)
        if margins is None or not self._is_tail(sizes, errors):
            return None
        return self._system.maximum(abs(r) / margins) * math.sqrt(self._system.n) / x_norm

    def _is_tail(self, sizes: Rows, errors: Rows) -> bool:
        """Whether the unsolved rows are where `x` fades out, and not a field in smaller units.

        Few rows lie between two fields in size, whereas a tail has many of each size.
        """
        system, count = self._system, namespace(sizes).count_nonzero
        unsolved = system.maximum(sizes * (errors > self._allowed))
        level, larger = system.maximum(sizes), 0
        while (level := level / 100) > unsolved > 0:
            before, larger = larger, int(system.total(int(count(sizes > level))).real)
            if larger < 1.1 * before:
                return False
        return True

    def _rounding_error(self, sizes: Rows, solve: RoughSolver) -> float:
        """How far rounding errors could move `x`.

        An inconsistent singular system also reaches the rounding level, by blowing `x` up along a
        null vector. But then the move that those errors ask for cannot be found, or is as large as
        `x`. They may lie in the range of `A` by chance, so the residual is tried as well, formed
        at another scale to change its rounding errors. Both can miss the rows in which a null
        vector lies, as with a pressure, so where they are large `x` itself must be in range too.
        """
        system, norm, scale = self._system, self._system.norm, math.sqrt(0.5)
        x, b = (cast(rows, double_of(dtype_of(self._x))) for rows in (self._x, self._b))

        def move_for(push: Rows, runs: int = 1) -> float:
            if not (goal := min(norm(push) / 4, _IN_RANGE * self._b_norm)):
                return 0.0
            move, rest = 0 * push, push
            for _ in range(runs):
                move = move + solve(rest, goal)
                if norm(rest := system.residual(push[None], move[None])[0]) <= 2 * goal:
                    return norm(move)
            return math.inf

        if (level := self._eps * norm(sizes)) > max(_NOISY, math.sqrt(self._eps)) * self._b_norm:
            along_x = beside(x, system.row_sizes) * (x / (norm(x) or _TINY))
            # It is so smooth that one run may drift, which is no sign of singularity.
            if move_for(along_x * (level / (norm(along_x) or 1)), runs=3) == math.inf:
                return math.inf
        move = move_for(self._eps * sizes * (x / (abs(x) + _TINY)))
        residual = system.residual(scale * b[None], scale * x[None])[0] / scale
        return max(move, move_for(residual)) if move < math.inf else move
