"""Runs of LSMR on the true residual, the choice of their preconditioner, and the verdict."""

import math
from collections.abc import Callable, Iterator
from typing import Any, Final, NamedTuple

import numpy as np

from sparsekit.kernels.arrays import Array

from .._methods.diagonal import Diagonal
from .._result import Status
from .._rows import copy_of
from .._scaling import rounding_for
from .._systems.base import Action
from .._systems.rectangular import Rectangular, SparseRectangular
from .lsmr import Residual, lsmr
from .normal import NOISE, NormalEquations

# Columns whose norms differ by less are left alone, which gives the solution of least norm.
_WORTH_SCALING: Final = 4
# A run ends when so little of its gradient is left: by scaling, and by factors.
_EXHAUSTED, _REFINED = 1e-14, 1e-3
# x has settled if the last eighth of the steps has moved it by at most so many tolerances.
_SETTLED: Final = 100
# Scaling shows its rate for at least one part in so many of what the factors would cost.
_TRIAL: Final = 12


class Iterate(NamedTuple):
    """An `x`, with its true residual. `gradient` and `size` are norms for columns of norm 1.

    With factors, `gradient` is in their norm if that is larger. It is then about the part of the
    residual that a better `x` would remove, which a small singular value cannot hide.
    """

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
    """The least `‖b − A x‖² + damp² ‖x‖²`, for one `b` after another, in `dtype`."""

    def __init__(
        self, A: Rectangular, damp: float, dtype: np.dtype[Any], rtol: float, maxiter: int
    ) -> None:
        self.A, self.damp, self.dtype, self.rtol, self.maxiter = A, damp, dtype, rtol, maxiter
        (m, n), norms = A.shape, np.hypot(A.column_norms(), damp)
        norms[norms == 0] = largest = norms.max(initial=0) or 1.0
        self.norms, self.inverse_norms = (A.backend.to_device(d) for d in (norms, 1 / norms))
        # Scaling would also change which of a wide system's solutions is found.
        is_scaled = m >= n and largest > _WORTH_SCALING * norms.min(initial=largest)
        squares = (norms if is_scaled else np.full(n, largest)) ** 2
        self.scaling = Diagonal(A.backend, 1 / squares, dtype)
        self.normal = (
            NormalEquations(A, damp, squares) if isinstance(A, SparseRectangular) else None
        )
        self.rounding = rounding_for(A.asymmetry)
        speeds, moved = A.backend.speeds, (2 * 1.5 * A.work + 5 * m + 18 * n) * dtype.itemsize
        self.step_seconds = 25 * speeds.call_seconds + moved / speeds.bytes_per_second

    def solve(
        self, b: Array, columns: int, show: Callable[[int, float], None] | None = None
    ) -> Fit:
        """For `b` of norm near 1, the first of so many `columns` that will share any factors."""
        solve = _Solve(self, b, show)
        status, method = solve.run(self.scaling, columns if self.normal else 0), "lsmr"
        if status in (None, Status.STAGNATED) and self.normal:
            if self.normal.costs_under(math.inf) and self.normal.factor():
                is_met = self.normal.is_wide and solve.meet_every_row(self.normal)
                status, method = Status.CONVERGED if is_met else solve.run(self.normal), "factors"
            if status is None:
                status, method = solve.run(self.scaling), "lsmr"
        assert status
        best = solve.latest
        residual = solve.norm(best.residual.vector) / (solve.b_norm or 1)
        optimality = solve.norm(best.residual.gradient * self.inverse_norms) / (
            best.residual.norm or 1
        )
        return Fit(best.x, status, solve.steps, residual, optimality, method)


class _Solve:
    """The state of one right-hand side."""

    def __init__(
        self, problem: LeastSquares, b: Array, show: Callable[[int, float], None] | None
    ) -> None:
        self._problem, self._b, self._show, self.steps = problem, b, show, 0
        self._backend = backend = problem.A.backend
        self.b_norm = self.norm(b)
        self._factors: Action | None = None
        self.latest = self._measure(backend.zeros(1, problem.A.shape[1], problem.dtype))

    def norm(self, vector: Array) -> float:
        """The 2-norm."""
        return math.sqrt(self._backend.to_host(self._backend.dot(vector, vector))[0].real)

    def meet_every_row(self, normal: NormalEquations) -> bool:
        """Refine a wide system's solution, if it has one. The rows' scales then do not matter."""
        best = self._measure(0 * self.latest.x)
        while self.steps < self._problem.maxiter:
            self.steps += 1
            now = self._measure(best.x + normal.shortest(best.residual.vector))
            if not now.residual.norm < best.residual.norm / 2:
                break
            best = now
        if is_met := best.residual.norm <= self._problem.rtol * self.b_norm:
            self.latest = best
        return is_met

    def run(self, P: Action, columns: int = 0) -> Status | None:
        """Go on from the `latest` iterate. None means that factors for `columns` would pay."""
        problem, has_factors = self._problem, P is self._problem.normal
        if has_factors:
            self._factors = P
            self.latest = self._measure(self.latest.x)
        while self.latest.gradient:
            start, x = self.latest, copy_of(self.latest.x)
            steps, has_ended = lsmr(problem.A, problem.damp, P, x, start.residual), False
            while not has_ended:
                count = min(max(self.steps // 8, 8), problem.maxiter - self.steps)
                has_ended = self._advance(steps, count, _REFINED if has_factors else _EXHAUSTED)
                before, self.latest = self.latest, self._measure(copy_of(x))
                if status := self._verdict(before, start if has_ended else None):
                    return status
                if columns and self._factors_pay(before, count, columns):
                    return None
        return Status.CONVERGED

    def _advance(self, steps: Iterator[float], count: int, goal: float) -> bool:
        """Take up to `count` steps, and tell whether their run has ended."""
        for _ in range(count):
            self.steps += 1
            if not next(steps, 0) > goal:
                return True
        return False

    def _verdict(self, before: Iterate, start: Iterate | None) -> Status | None:
        """On the `latest` iterate. `start` is that of its run, if the run has ended."""
        problem, now = self._problem, self.latest
        if self._show:
            self._show(self.steps, self._error(now))
        if not math.isfinite(now.gradient):
            self.latest = before
            return Status.NON_FINITE
        moved = self.norm((now.x - before.x) * problem.norms)
        if self._passes(now) and moved <= _SETTLED * problem.rtol * now.size:
            return Status.CONVERGED
        if self._factors and now.gradient <= min(problem.rtol, NOISE) * now.residual.norm:
            return Status.CONVERGED
        if self._is_rounding(before) and not now.improves_on(before):
            self.latest = before  # Further steps could only wander along a null vector.
            return Status.CONVERGED
        if self.steps >= problem.maxiter:
            return Status.ITERATION_LIMIT
        if start and not now.improves_on(start):
            self.latest = min(start, now, key=lambda iterate: iterate.gradient)
            return Status.CONVERGED if self._passes(self.latest) else Status.STAGNATED
        return None

    def _error(self, at: Iterate) -> float:
        """By how much `A` or `b` would have to change for `x` to be exact."""
        return min(at.gradient / (at.residual.norm or 1), at.residual.norm / self.b_norm)

    def _passes(self, at: Iterate) -> bool:
        return self._error(at) <= self._problem.rtol or self._is_rounding(at)

    def _is_rounding(self, at: Iterate) -> bool:
        """An `x` that has blown up cannot excuse a gradient that is large beside `b`."""
        rounding = self._problem.rounding
        return at.gradient <= min(rounding * (self.b_norm + at.size), rounding**0.5 * self.b_norm)

    def _factors_pay(self, before: Iterate, count: int, columns: int) -> bool:
        """Whether they cost less than the steps to come, at the rate of the last `count`."""
        problem, error = self._problem, self._error(self.latest)
        rate = math.log(self._error(before) / error) / count if error else math.inf
        digits = math.log(max(error / max(problem.rtol, problem.rounding), 10))
        to_come = min(digits / rate if rate > 0 else math.inf, _TRIAL * self.steps)
        seconds = problem.step_seconds * (to_come + (columns - 1) * (to_come + self.steps))
        return problem.normal is not None and problem.normal.costs_under(seconds)

    def _measure(self, x: Array) -> Iterate:
        problem, A, damp = self._problem, self._problem.A, self._problem.damp
        r = self._b - A.multiply(x[0])
        gradient = A.multiply_adjoint(r[0]) - damp**2 * x
        size, solved = self.norm(gradient * problem.inverse_norms), None
        if self._factors:
            squares = self._factors.apply(gradient, solved := copy_of(gradient), gradient)
            size = max(size, math.sqrt(abs(self._backend.to_host(squares)[0])))
        residual = Residual(r, math.hypot(self.norm(r), damp * self.norm(x)), gradient, solved)
        return Iterate(x, residual, size, self.norm(x * problem.norms))
