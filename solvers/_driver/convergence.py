"""The one convergence test, for every method, option, device and kind of matrix.

The norm of a residual depends on the units of the rows, so it can be small while whole equations
are unsolved. The componentwise backward error, `|r| / (|A||x| + |b|)`, does not (W. Oettli and
W. Prager, Numer. Math. 6 (1964), 405-409), and where it is small too, `x` stands. But it is also
large where a right answer decays to nothing. Then the error is estimated, by solving for the
correction that the worst rows ask for. Once `x` has been seen to move far for a small backward
error, neither is trusted, and `x` is refined until it is about as good as a direct solve's.
"""

import math
from collections.abc import Callable
from typing import Final, NamedTuple, TypeAlias

import numpy as np

from sparsekit._core.dense import cast
from sparsekit.kernels.arrays import dtype_of

from .._result import Status
from .._rows import Rows, beside, copy_of, double_of, is_double, namespace, sizes_of
from .._systems.base import System

# The relative error that `x` may have, as a multiple of `rtol`.
_ERROR_PER_RTOL: Final = 1e4
# The backward error's root mean square may exceed `rtol` so many times, as for a point load,
# if the rows are even in size. A higher contrast can hide an error from the residual.
_SLACK, _EVEN = 30, 1e4
# A correction measures the error only if it lowers the residual of the worst rows this much.
_MEASURING_GAIN: Final = 100
# Rounding can cancel a residual by chance once it is worth more than this part of `b`.
_NOISY: Final = 1e-6
# However large the rounding level, all of `b` but about this part must prove to be within reach.
_IN_RANGE: Final = 0.005
# Products with anything less are subnormal, and several times slower.
_LEAST_FACTOR: Final = 1e-300
_TINY: Final = 1e-320

RoughSolver: TypeAlias = Callable[[Rows, float], float]
"""From a right-hand side and a norm for its residual, the norm of a solution, or infinity."""


class Correction(NamedTuple):
    """A further solve from `x`, which is to take the norm of `residual` down to `goal`."""

    x: Rows
    residual: Rows
    goal: float
    measuring: float = 0.0
    """A norm at which it has gone far enough for its size to estimate the error."""


class ConvergenceTest:
    """Judges `x`, which is improved in place. With an infinite `rtol`, by `target` alone."""

    def __init__(
        self, system: System, b: Rows, x: Rows, b_norm: float, target: float, rtol: float
    ) -> None:
        self._system, self._b, self._x, self._b_norm, self._target = system, b, x, b_norm, target
        self._eps = float(np.finfo(dtype_of(x)).eps)
        # What rounding `x`, and then forming `A x` in double precision, is worth in a row.
        self.row_noise = self._eps / 2 + 8 * math.ulp(1.0)
        self._rtol = max(rtol, self.row_noise / 4)
        self._allowed = _ERROR_PER_RTOL * self._rtol
        self._harmless = max(2 * target, _NOISY * b_norm) if is_double(x) else math.inf
        self._x_norm, self._is_ill_conditioned = _TINY, False
        self._last: Correction | None = None
        self.is_strict = self._allowed < 1
        self.drift = 0.0
        """How far `x` moved while a long run gained its last digit."""
        self.error: float | None = None

    def verdict(
        self, r: Rows, r_norm: float, solve: RoughSolver | None
    ) -> Status | Correction | None:
        """From its residual: the status of `x`, a solve to settle it, or None if unfinished."""
        system, is_met = self._system, r_norm <= self._target
        self.error, self._x_norm = None, system.norm(self._x) or _TINY
        most_noise = 8 * self._eps * system.largest_entry * self._x_norm
        if is_met and not self.is_strict and most_noise <= self._harmless:
            return Status.CONVERGED
        noise = self._eps * system.norm(sizes := self.sizes())
        if not (is_met or r_norm <= 4 * noise):
            return None
        if self.is_strict and (correction := self._correction(r, sizes)):
            self._last = correction
            return correction
        if is_met and noise <= self._harmless:
            return Status.CONVERGED
        if solve is None:
            return None
        self.error = max(self.error or 0, self._rounding_error(sizes, noise, solve) / self._x_norm)
        if not self.error < 1:
            return Status.STAGNATED
        return Status.CONVERGED if is_met else Status.PRECISION_LIMIT

    def sizes(self) -> Rows:
        """`|A||x| + |b|`, kept above zero, and above what `x` loses where it underflows."""
        x = self._x + max(2 * float(np.finfo(dtype_of(self._x)).tiny), _LEAST_FACTOR)
        return self._system.magnitudes(x) + sizes_of(self._b) + _TINY

    def rounding_level(self) -> float:
        """The norm of a residual that rounding can explain."""
        return 4 * self._eps * self._system.norm(self.sizes())

    def _correction(self, r: Rows, sizes: Rows) -> Correction | None:
        """The solve that mends the worst rows, if `x` needs one."""
        norm, noise, wanted = self._system.norm, self.row_noise, self._rtol
        backward = self._rms(errors := abs(r) / sizes)
        if self._is_small(backward, sizes):
            return None
        is_tail = not self._is_ill_conditioned and self._is_tail(sizes, errors)
        if is_tail and self._accepts(self._system.maximum(abs(r)) * self._system.inverse_bound):
            return None
        if self._is_ill_conditioned:  # The last digits count, once the other rows are mended.
            noise, wanted = min(noise, max(backward / 400, self._eps / 4)), wanted**2
        r = r * (is_real := errors > 4 * noise)
        if not self._is_ill_conditioned and self._accepts(self._estimate(r)):
            return None
        # Far larger rows may have to reach their rounding level first, where they drop out of `r`.
        reachable, worst = noise * norm(sizes * is_real), norm(r * (errors >= backward / 2))
        goal = measuring = worst / _MEASURING_GAIN
        if is_tail:  # Measuring will do, and larger rows hide nothing below their rounding level.
            measuring = max(measuring, 3 * reachable)
        else:
            goal = min(goal, worst * wanted / backward)
        return Correction(copy_of(self._x), r, max(0.3 * goal, reachable), measuring)

    def _is_small(self, backward: float, sizes: Rows) -> bool:
        """Whether this `backward` error is small enough, for what has been seen of `A`."""
        rtol, is_at_rest = self._rtol, False
        # The condition number is at least about a relative move over the error that it answers.
        condition = self.drift / self._x_norm / max(backward, rtol)
        if self._last:
            move = self._rms(self._system.magnitudes(self._x - self._last.x) / sizes)
            before = self._rms(self._last.residual / sizes)
            condition = max(condition, move / max(before, rtol))
            # A few small rows may keep it above the rounding level, although `x` moves no more.
            is_at_rest = before / 2 < backward <= 16 * self._eps or max(backward, move) <= rtol
        self._is_ill_conditioned |= condition > _ERROR_PER_RTOL
        if self._is_ill_conditioned:
            return is_at_rest or backward <= max(rtol**2, 2 * self._eps)
        if backward <= max(rtol, 8 * self.row_noise):
            return True
        return backward <= _SLACK * rtol and self._system.contrast <= _EVEN

    def _rms(self, vector: Rows) -> float:
        return self._system.norm(vector) / math.sqrt(self._system.n)

    def _accepts(self, error: float) -> bool:
        """Note an estimate of the error's norm, if it is finite, and tell whether it is small."""
        self.error = error / self._x_norm if error < math.inf else None
        return error <= self._allowed * self._x_norm

    def _estimate(self, r: Rows) -> float:
        """The error, by how far a correction has moved `x`, if it went far enough to tell."""
        norm, last = self._system.norm, self._last
        if not last or not norm(r) <= last.measuring:
            return math.inf
        # Still smaller rows may have escaped. They are allowed a condition number of 1000.
        unsolved = 1e3 * norm(r / beside(r, self._system.row_sizes + _TINY))
        return max(norm(self._x - last.x), unsolved)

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

    def _rounding_error(self, sizes: Rows, noise: float, solve: RoughSolver) -> float:
        """How far rounding errors, whose norm is `noise`, could move `x`.

        An inconsistent singular system also reaches the rounding level, by blowing `x` up along a
        null vector. But then the move that those errors ask for cannot be found, or is as large as
        `x`. They may lie in the range of `A` by chance, so the residual is tried as well, formed
        at another scale to change its rounding errors. Both can miss the rows in which a null
        vector lies, as with a pressure, so where they are large `x` itself must be in range too.
        """
        system, norm, scale = self._system, self._system.norm, math.sqrt(0.5)
        x, b = (cast(rows, double_of(dtype_of(self._x))) for rows in (self._x, self._b))

        def move_for(push: Rows) -> float:
            return solve(push, min(norm(push) / 4, _IN_RANGE * self._b_norm))

        if noise > max(_NOISY, math.sqrt(self._eps)) * self._b_norm:
            along_x = beside(x, system.row_sizes) * (x / self._x_norm)
            if move_for(along_x * (noise / (norm(along_x) or 1))) == math.inf:
                return math.inf
        move = move_for(self._eps * sizes * (x / (abs(x) + _TINY)))
        residual = system.residual(scale * b[None], scale * x[None])[0] / scale
        return max(move, move_for(residual)) if move < math.inf else move
