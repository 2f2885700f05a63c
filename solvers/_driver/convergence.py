"""The one convergence test, for every method, option, device and kind of matrix.

The norm of a residual depends on the units of the rows, so it can be small while whole equations
are unsolved. The componentwise backward error, `|r| / (|A||x| + |b|)`, does not (W. Oettli and
W. Prager, Numer. Math. 6 (1964), 405-409), and where it is small too, `x` stands. But it is also
large where a right answer decays to nothing. Then the error is estimated, by solving for the
correction that the worst rows ask for. Once `x` has been seen to move far for a small backward
error, neither is trusted, and `x` is refined until it is about as good as a direct solve's.
"""

import math
from collections.abc import Callable, Iterator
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
# A correction measures the error only if it lowers the residual of the suspect rows this much.
_MEASURING_GAIN: Final = 100
# Rounding can cancel a residual by chance once it is worth more than this part of `b`.
_NOISY: Final = 1e-6
# However large the rounding level, all of `b` but about this part must prove to be within reach.
_IN_RANGE: Final = 0.005
_TINY: Final = 1e-320

RoughSolver: TypeAlias = Callable[[Rows, float], float]
"""From a right-hand side and a norm for its residual, the norm of a solution, or infinity."""


class Correction(NamedTuple):
    """A further solve, which is to take the norm of `residual` down to `goal`."""

    residual: Rows
    goal: float


class _Doubt(NamedTuple):
    """An iterate that was not accepted. Its `suspects` are `mended` at a residual of that norm."""

    x: Rows
    r: Rows
    suspects: Rows
    mended: float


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
        self._x_norm, self._is_ill_conditioned = _TINY, False
        self._doubt: _Doubt | None = None
        self.is_strict = self._allowed < 1
        self.drift = 0.0
        """How far `x` moved while a long run gained its last digit."""
        self.error: float | None = None

    def verdict(
        self, r: Rows, r_norm: float, solve: RoughSolver | None
    ) -> Status | Correction | None:
        """From its residual: the status of `x`, a solve to settle it, or None if unfinished."""
        system, is_met = self._system, r_norm <= self._target
        self.error, self._x_norm = None, (x_norm := system.norm(self._x) or _TINY)
        if not (is_met or r_norm <= self.rounding_level()):
            return None
        if is_met and not (self.is_strict or self._is_noisy(8 * system.largest_entry * x_norm)):
            return Status.CONVERGED
        move, before = self._review(self._doubt) if self._doubt else (math.inf, math.inf)
        for sizes in self._sizes():
            backward = self._rms(errors := abs(r) / sizes)
            self._note_move(self.drift / x_norm, backward)
            is_right = not self.is_strict or self._vouches(backward, move, before)
            if is_right or self._accepts(self._bound(r, sizes, errors)):
                break
        else:
            if correction := self._correction(r, sizes, errors, backward):
                return correction
        if is_met and not self._is_noisy(system.norm(sizes)):
            return Status.CONVERGED
        if solve is None:
            return None
        self.error = max(self.error or 0, self._rounding_error(solve) / x_norm)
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

    def _review(self, doubt: _Doubt) -> tuple[float, float]:
        """How far a correction has moved `x`, and the backward error that it answers."""
        *_, sizes = self._sizes()
        move = self._rms(self._system.magnitudes(self._x - doubt.x) / sizes)
        self._note_move(move, backward := self._rms(doubt.r / sizes))
        return move, backward

    def _note_move(self, move: float, backward: float) -> None:
        """The condition number is about this relative `move` over its `backward` error, or more."""
        if move > _ERROR_PER_RTOL * max(backward, self._rtol):
            self._is_ill_conditioned = True

    def _vouches(self, backward: float, move: float, before: float) -> bool:
        """Whether this `backward` error is enough, after a `move` that started from `before`."""
        if self._is_ill_conditioned:
            # A few small rows may keep it above the rounding level, although `x` moves no more.
            is_at_rest = (
                before / 2 < backward <= 16 * self._eps or max(backward, move) <= self._rtol
            )
            return is_at_rest or backward <= max(self._rtol**2, 2 * self._eps)
        is_near = backward <= _SLACK * self._rtol
        is_small = backward <= max(self._rtol, 8 * self._noise)
        return is_small or (is_near and self._system.contrast <= _EVEN)

    def _accepts(self, error: float | None) -> bool:
        """Note an estimate of the error's norm, if there is one, and tell whether it is small."""
        self.error = error and error / self._x_norm
        return self.error is not None and self.error <= self._allowed

    def _is_noisy(self, size: float) -> bool:
        """Whether the residual, a difference of terms of this `size`, may be rounding error."""
        return is_double(self._x) and self._eps * size > max(
            2 * self._target, _NOISY * self._b_norm
        )

    def _correction(self, r: Rows, sizes: Rows, errors: Rows, backward: float) -> Correction | None:
        """The solve that mends the worst rows, unless the last has shown the error to be small."""
        norm, noise, wanted = self._system.norm, self._noise, self._rtol
        if self._is_ill_conditioned:  # The last digits count, once the other rows are mended.
            noise, wanted = min(noise, max(backward / 400, self._eps / 4)), wanted**2
        r, suspects = r * (is_real := errors > 4 * noise), errors >= backward / 2
        if not self._is_ill_conditioned and self._accepts(self._estimate(r)):
            return None
        # Far larger rows may have to reach their rounding level first, where they drop out of `r`.
        reachable, size = noise * norm(sizes * is_real), norm(r * suspects)
        goal = mended = size / _MEASURING_GAIN
        if self._is_ill_conditioned or not self._is_tail(sizes, errors):
            goal = min(goal, size * wanted / backward)
        else:  # Measuring will do, and larger rows hide nothing below their rounding level.
            mended = max(mended, 3 * reachable)
        self._doubt = _Doubt(copy_of(self._x), r, suspects, mended)
        return Correction(r, max(0.3 * goal, reachable))

    def _estimate(self, r: Rows) -> float | None:
        """The error, by how far a correction has moved `x`, if it went far enough to tell."""
        norm, doubt = self._system.norm, self._doubt
        if not doubt or not norm(r * doubt.suspects) <= doubt.mended:
            return None
        # Still smaller rows may have escaped. They are allowed a condition number of 1000.
        unsolved = 1e3 * norm(r / beside(r, self._system.row_sizes + _TINY))
        return max(norm(self._x - doubt.x), unsolved)

    def _bound(self, r: Rows, sizes: Rows, errors: Rows) -> float | None:
        """Varah's bound on the error (Linear Algebra Appl. 11 (1975), 3-5), for a tail of `x`."""
        margins = self._system.dominance_beside(r)
        if margins is None or not self._is_tail(sizes, errors):
            return None
        return self._system.maximum(abs(r) / margins) * math.sqrt(self._system.n)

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

    def _rounding_error(self, solve: RoughSolver) -> float:
        """How far rounding errors could move `x`.

        An inconsistent singular system also reaches the rounding level, by blowing `x` up along a
        null vector. But then the move that those errors ask for cannot be found, or is as large as
        `x`. They may lie in the range of `A` by chance, so the residual is tried as well, formed
        at another scale to change its rounding errors. Both can miss the rows in which a null
        vector lies, as with a pressure, so where they are large `x` itself must be in range too.
        """
        system, norm, scale = self._system, self._system.norm, math.sqrt(0.5)
        x, b = (cast(rows, double_of(dtype_of(self._x))) for rows in (self._x, self._b))
        *_, sizes = self._sizes()

        def move_for(push: Rows) -> float:
            return solve(push, min(norm(push) / 4, _IN_RANGE * self._b_norm))

        if (level := self._eps * norm(sizes)) > max(_NOISY, math.sqrt(self._eps)) * self._b_norm:
            along_x = beside(x, system.row_sizes) * (x / self._x_norm)
            if move_for(along_x * (level / (norm(along_x) or 1))) == math.inf:
                return math.inf
        move = move_for(self._eps * sizes * (x / (abs(x) + _TINY)))
        residual = system.residual(scale * b[None], scale * x[None])[0] / scale
        return max(move, move_for(residual)) if move < math.inf else move
