"""Runs of LSMR on the true residual, the choice of their preconditioner, and the verdict.

A direction with a small singular value σ adds only σ times its part of `r` to the gradient, and no
run can tell that it is there before the gradient has fallen that far. The recomputed gradient
drowns in the rounding of `b − A x` long before. So a run ends on LSMR's own estimates, which fall
further, and the recomputed gradient must then confirm it.

The condition number magnifies whatever a run leaves, so it goes on to the last digit, as LAPACK's
accuracy needs. Below the `noise` of the products that may blow `x` up along a null vector. Then the
run goes back to the `x` that it had at the noise.
"""

import math
from typing import Any, Final

import numpy as np

from sparsekit.kernels.arrays import Array

from .._methods.diagonal import Diagonal
from .._monitor import Monitor
from .._result import Status
from .._rows import copy_of, double_of
from .._scaling import rounding_for
from .._systems.base import Action
from .._systems.rectangular import Rectangular, SparseRectangular
from .lsmr import Iterate, lsmr
from .normal import NormalEquations, SparseEquations

# Columns whose norms differ by less are left alone, which gives the solution of least norm.
_WORTH_SCALING: Final = 4
# Scaling shows its rate over so many steps, and for one part in so many of the factors' cost.
_FEWEST_STEPS, _TRIAL = 8, 12
# Rounding x to the caller's type may move the fit by this part of b.
_MOST_ROUNDING: Final = 1e-3


class LeastSquares:
    """The least `‖b − A x‖² + damp² ‖x‖²`, for one `b` after another, with `x` of type `given`."""

    def __init__(self, A: Rectangular, damp: float, given: np.dtype, monitor: Monitor) -> None:
        self._A, self._damp, self._given, self._monitor = A, damp, given, monitor
        (m, n), norms = A.shape, np.hypot(A.column_norms(), damp)
        norms[norms == 0] = largest = norms.max(initial=0) or 1.0
        self._norms = A.backend.to_device(norms)
        # Scaling would also change which of a wide system's solutions is found.
        is_scaled = m >= n and largest > _WORTH_SCALING * norms.min(initial=largest)
        squares = (norms if is_scaled else np.full(n, largest)) ** 2
        self._scaling = Diagonal(A.backend, 1 / squares, double_of(given))
        is_sparse = isinstance(A, SparseRectangular)
        self._normal = (SparseEquations if is_sparse else NormalEquations)(A, damp, squares)
        self._least = max(2 * math.ulp(1), A.asymmetry)
        self._goal = max(monitor.rtol, self._least)

    def solve(self, b: Array, columns: int) -> tuple[Array, tuple[Any, ...]]:
        """`x`, and the other fields of its result.

        `b` has a norm near 1, and is the first of so many `columns` that will share any factors.
        """
        self._b, self._b_norm, self._monitor.steps = b, self._norm(b), 0
        zeros = self._A.backend.zeros(1, self._A.shape[1], double_of(self._given))
        self._latest, normal, method = self._measure(zeros), self._normal, "lsmr"
        status = None if normal.factors else self._run(self._scaling, 1, columns)
        if status in (None, Status.STAGNATED) and normal.factor():
            method, status = "factors", Status.CONVERGED
            if not (normal.is_wide and self._meet_every_row(0 * b)):
                status = self._run(normal, normal.gain)
                if normal.is_wide:  # Its two solves let some of the null space into x.
                    self._meet_every_row(self._latest.r)
        elif status is None:  # There was no room for factors after all.
            status = self._run(self._scaling)
        last = self._latest
        if status is Status.CONVERGED and self._is_spoilt(last.x):
            status = Status.PRECISION_LIMIT
        residual, optimality = (
            self._norm(last.r) / (self._b_norm or 1),
            last.slope / (last.misfit or 1),
        )
        return last.x, (status, self._monitor.steps, residual, optimality, method)

    def _meet_every_row(self, r: Array) -> bool:
        """Refine a wide system's shortest `x` with the residual `r`, if there is one.

        The rows' scales then do not matter.
        """
        best = self._measure(0 * self._latest.x)
        while (miss := self._norm(best.r - r)) and not self._monitor.is_spent:
            self._monitor.step(miss / self._b_norm)
            now = self._measure(best.x + self._normal.shortest(best.r - r))
            if not self._norm(now.r - r) < miss / 2:
                break
            best = now
        if is_met := miss <= self._goal * (self._b_norm + best.size):
            self._latest = best
        return is_met

    def _run(self, P: Action, gain: float = 1, columns: int = 0) -> Status | None:
        """Go on from the latest iterate. `P` may magnify a gradient's rounding by `gain`.

        None means that factors for so many `columns` would pay.
        """
        while (start := self._latest).slope:
            status = self._iterate(P, x := copy_of(start.x), gain, columns)
            if not math.isfinite((now := self._measure(x)).slope):
                return Status.NON_FINITE
            self._latest = now
            if status is not Status.CONVERGED or self._passes(now):
                return status
            if not (now.slope < start.slope / 2 or now.misfit < 0.99 * start.misfit):
                self._latest = min(start, now, key=lambda iterate: iterate.slope)
                return Status.STAGNATED
        return Status.CONVERGED

    def _iterate(self, P: Action, x: Array, gain: float, columns: int) -> Status | None:
        """Improve `x` until LSMR's estimates say that it will do."""
        monitor = self._monitor
        if monitor.is_spent:
            return Status.ITERATION_LIMIT
        noise, goal = gain * self._A.noise, max(monitor.rtol, gain * self._least)
        before, then, safe = 1.0, monitor.steps, None
        for misfit, gradient, singular_value in lsmr(self._A, self._damp, P, x, self._latest):
            optimality, residual = gradient / (misfit or 1), misfit / self._b_norm
            monitor.step(error := min(optimality, residual))
            if safe is not None and (singular_value < noise or self._is_spoilt(x)):
                x[...] = safe
                break
            if not (optimality > goal and residual > self._goal):
                break
            if monitor.is_spent:
                return Status.ITERATION_LIMIT
            if optimality <= noise:
                safe = copy_of(x) if safe is None else safe
            elif (count := monitor.steps - then) >= max(then // 8, _FEWEST_STEPS):
                if self._is_spoilt(x):
                    return Status.PRECISION_LIMIT
                if columns and self._factors_pay(error, math.log(before / error) / count, columns):
                    return None
                before, then = error, monitor.steps
        return Status.CONVERGED

    def _passes(self, at: Iterate) -> bool:
        """An `x` that has blown up cannot excuse a gradient that is large beside `b`."""
        rounding, b = max(self._A.noise, rounding_for(self._A.asymmetry)), self._b_norm
        floor = min(rounding * (b + at.size), rounding**0.5 * b)
        rtol = max(self._goal, self._A.noise)
        return at.slope <= max(rtol * at.misfit, floor) or at.misfit <= rtol * b

    def _is_spoilt(self, x: Array) -> bool:
        """Whether `x` is so large that the caller's type cannot hold the fit."""
        rounding = np.finfo(self._given).eps * self._norm(x * self._norms)
        return bool(rounding > _MOST_ROUNDING * self._b_norm)

    def _factors_pay(self, error: float, rate: float, columns: int) -> bool:
        """Whether they cost less than the steps to come, if each divides the error by `e**rate`."""
        (m, n), speeds, steps = self._A.shape, self._A.backend.speeds, self._monitor.steps
        moved = (3 * self._A.work + 5 * m + 18 * n) * double_of(self._given).itemsize
        step_seconds = 25 * speeds.call_seconds + moved / speeds.bytes_per_second
        to_come = min(math.log(error / self._goal) / rate if rate > 0 else math.inf, _TRIAL * steps)
        return self._normal.costs_under(step_seconds * (columns * (to_come + steps) - steps))

    def _measure(self, x: Array) -> Iterate:
        A, damp, norm = self._A, self._damp, self._norm
        r = self._b - A.multiply(x[0])
        gradient = A.multiply_adjoint(r[0]) - damp**2 * x
        misfit = math.hypot(norm(r), damp * norm(x))
        return Iterate(x, r, gradient, misfit, norm(gradient / self._norms), norm(x * self._norms))

    def _norm(self, vector: Array) -> float:
        backend = self._A.backend
        return math.sqrt(backend.to_host(backend.dot(vector, vector))[0].real)
