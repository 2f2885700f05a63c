"""Runs of LSMR on the true residual, the choice of their preconditioner, and the verdict.

A direction with a small singular value σ adds only σ times its part of `r` to the gradient, and no
run can tell that it is there before the gradient has fallen that far. The recomputed gradient
drowns in the rounding of `b − A x` long before. So a run ends on LSMR's own estimates, which fall
further, and the recomputed gradient must then confirm it.
"""

import math
from typing import Final, NamedTuple

import numpy as np

from sparsekit.kernels.arrays import Array

from .._methods.diagonal import Diagonal
from .._monitor import Monitor
from .._result import Status
from .._rows import copy_of, double_of
from .._scaling import rounding_for
from .._systems.base import Action
from .._systems.rectangular import Rectangular, SparseRectangular, StreamedRectangular
from .lsmr import Residual, lsmr
from .normal import DenseEquations, NormalEquations, SparseEquations

# Columns whose norms differ by less are left alone, which gives the solution of least norm.
_WORTH_SCALING: Final = 4
# Scaling shows its rate over so many steps, and for one part in so many of the factors' cost.
_FEWEST_STEPS, _TRIAL = 8, 12
# Rounding x to the caller's type may move the fit by this part of b.
_MOST_ROUNDING: Final = 1e-3


class Iterate(NamedTuple):
    """An `x`, with its true residual. `gradient` and `size` are norms for columns of norm 1."""

    x: Array
    residual: Residual
    gradient: float
    size: float

    def improves_on(self, other: "Iterate") -> bool:
        """Whether the gradient or the residual is clearly smaller."""
        return self.gradient < other.gradient / 2 or self.residual.norm < 0.99 * other.residual.norm


class Fit(NamedTuple):
    """How the solve for one right-hand side ended."""

    x: Array
    status: Status
    iterations: int
    residual: float
    optimality: float
    method: str


class LeastSquares:
    """The least `‖b − A x‖² + damp² ‖x‖²`, for one `b` after another, with `x` of type `given`."""

    def __init__(self, A: Rectangular, damp: float, given: np.dtype) -> None:
        self.A, self.damp, self.given, self.dtype = A, damp, given, double_of(given)
        (m, n), norms = A.shape, np.hypot(A.column_norms(), damp)
        norms[norms == 0] = largest = norms.max(initial=0) or 1.0
        self.norms, self.inverse_norms = (A.backend.to_device(d) for d in (norms, 1 / norms))
        # Scaling would also change which of a wide system's solutions is found.
        is_scaled = m >= n and largest > _WORTH_SCALING * norms.min(initial=largest)
        squares = (norms if is_scaled else np.full(n, largest)) ** 2
        self.scaling = Diagonal(A.backend, 1 / squares, self.dtype)
        self.normal: NormalEquations | None = None
        if isinstance(A, SparseRectangular):
            self.normal = SparseEquations(A, damp, squares)
        elif isinstance(A, StreamedRectangular):
            self.normal = DenseEquations(A, damp, squares)
        self.rounding = max(A.noise, rounding_for(A.asymmetry))
        speeds, moved = A.backend.speeds, (3 * A.work + 5 * m + 18 * n) * self.dtype.itemsize
        self.step_seconds = 25 * speeds.call_seconds + moved / speeds.bytes_per_second

    def solve(self, b: Array, columns: int, monitor: Monitor) -> Fit:
        """For `b` of norm near 1, the first of so many `columns` that will share any factors."""
        solve, normal = _Solve(self, b, monitor), self.normal
        status, method = None, "lsmr"
        if not (normal and normal.is_factored):
            status = solve.run(self.scaling, 0, columns if normal else 0)
        if status in (None, Status.STAGNATED) and normal and normal.factor():
            method = "factors"
            if normal.is_wide and solve.meet_every_row(normal):
                status = Status.CONVERGED
            else:
                status = solve.run(normal, normal.noise)
        if status is None:  # There was no room for factors after all.
            status = solve.run(self.scaling)
        assert status
        x, residual, gradient, _ = solve.latest
        if status is Status.CONVERGED and solve.is_spoilt(x):
            status = Status.PRECISION_LIMIT
        misfit = solve.norm(residual.vector) / (solve.b_norm or 1)
        return Fit(x, status, monitor.steps, misfit, gradient / (residual.norm or 1), method)


class _Solve:
    """The state of one right-hand side."""

    def __init__(self, problem: LeastSquares, b: Array, monitor: Monitor) -> None:
        self._problem, self._b, self._monitor, monitor.steps = problem, b, monitor, 0
        # A run that went below the noise would blow `x` up along a null vector.
        self._backend, self._rtol = problem.A.backend, max(monitor.rtol, problem.A.noise)
        self.b_norm = self.norm(b)
        self.latest = self._measure(self._backend.zeros(1, problem.A.shape[1], problem.dtype))

    def norm(self, vector: Array) -> float:
        """The 2-norm."""
        return math.sqrt(self._backend.to_host(self._backend.dot(vector, vector))[0].real)

    def is_spoilt(self, x: Array) -> bool:
        """Whether `x` is so large that the caller's type cannot hold the fit."""
        rounding = np.finfo(self._problem.given).eps * self.norm(x * self._problem.norms)
        return bool(rounding > _MOST_ROUNDING * self.b_norm)

    def meet_every_row(self, normal: NormalEquations) -> bool:
        """Refine a wide system's solution, if it has one. The rows' scales then do not matter."""
        best = self._measure(0 * self.latest.x)
        while best.residual.norm and not self._monitor.is_spent:
            self._monitor.step(best.residual.norm / self.b_norm)
            now = self._measure(best.x + normal.shortest(best.residual.vector))
            if not now.residual.norm < best.residual.norm / 2:
                break
            best = now
        goal = self._rtol * self.b_norm + math.ulp(1) * best.size
        if is_met := best.residual.norm <= goal:
            self.latest = best
        return is_met

    def run(self, P: Action, noise: float = 0, columns: int = 0) -> Status | None:
        """Go on from the `latest` iterate. `P` may magnify a gradient's rounding to `noise`.

        None means that factors for so many `columns` would pay.
        """
        while self.latest.gradient:
            start, x = self.latest, copy_of(self.latest.x)
            status = self._iterate(P, x, noise, columns)
            if not math.isfinite((now := self._measure(x)).gradient):
                return Status.NON_FINITE
            self.latest = now
            if status is not Status.CONVERGED or self._passes(now):
                return status
            if not now.improves_on(start):
                self.latest = min(start, now, key=lambda iterate: iterate.gradient)
                return Status.STAGNATED
        return Status.CONVERGED

    def _iterate(self, P: Action, x: Array, noise: float, columns: int) -> Status | None:
        """Improve `x` until LSMR's estimates say that it will do."""
        problem, monitor = self._problem, self._monitor
        if monitor.is_spent:
            return Status.ITERATION_LIMIT
        before, then = 1.0, monitor.steps
        for residual, gradient in lsmr(problem.A, problem.damp, P, x, self.latest.residual):
            monitor.step(error := min(gradient / (residual or 1), residual / self.b_norm))
            if not error > self._rtol:
                break
            if gradient <= noise * residual and self._passes(self._measure(x)):
                break
            if monitor.is_spent:
                return Status.ITERATION_LIMIT
            if (count := monitor.steps - then) >= max(then // 8, _FEWEST_STEPS):
                if self.is_spoilt(x):
                    return Status.PRECISION_LIMIT
                if columns and self._factors_pay(error, math.log(before / error) / count, columns):
                    return None
                before, then = error, monitor.steps
        return Status.CONVERGED

    def _passes(self, at: Iterate) -> bool:
        """An `x` that has blown up cannot excuse a gradient that is large beside `b`."""
        rounding, b, r = self._problem.rounding, self.b_norm, at.residual.norm
        floor = min(rounding * (b + at.size), rounding**0.5 * b)
        return at.gradient <= max(self._rtol * r, floor) or r <= self._rtol * b

    def _factors_pay(self, error: float, rate: float, columns: int) -> bool:
        """Whether they cost less than the steps to come, if each divides the error by `e**rate`."""
        problem, steps = self._problem, self._monitor.steps
        to_come = min(math.log(error / self._rtol) / rate if rate > 0 else math.inf, _TRIAL * steps)
        seconds = problem.step_seconds * (to_come + (columns - 1) * (to_come + steps))
        return problem.normal is not None and problem.normal.costs_under(seconds)

    def _measure(self, x: Array) -> Iterate:
        problem, A, damp = self._problem, self._problem.A, self._problem.damp
        r = self._b - A.multiply(x[0])
        gradient = A.multiply_adjoint(r[0]) - damp**2 * x
        residual = Residual(r, math.hypot(self.norm(r), damp * self.norm(x)), gradient)
        return Iterate(
            x, residual, self.norm(gradient * problem.inverse_norms), self.norm(x * problem.norms)
        )
