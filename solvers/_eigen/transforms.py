"""The operators whose extreme eigenvalues θ stand for the wanted eigenvalues λ."""

from collections.abc import Callable
from typing import Any, Final

import numpy as np

from sparsekit._core.multiply import host_product
from sparsekit.kernels.arrays import Array

from .._api import Solver
from .._direct import Analysis, Factors, analyse
from .._result import SEVERITY, Status
from .._rows import adopted
from .._scaling import norm, scale_by
from .driver import AIM
from .lanczos import Transform
from .pencil import Pencil
from .space import SearchError, Space
from .wanted import Wanted

Solve = Callable[[np.ndarray], np.ndarray]
"""From host rows to host rows."""

NUDGE: Final = 1e-12
"""How far a shift stays from a point that may be an eigenvalue, for the size of the matrix."""
_STRIDE, _MOST_STRIDES, _BISECTIONS, _MOST_REFINEMENTS = 100, 16, 3, 4


class Regular(Transform):
    """`M⁻¹ A`."""

    def __init__(self, pencil: Pencil, wanted: Wanted, work: float) -> None:
        super().__init__(pencil, wanted, work)
        self._A, M = pencil.A, pencil.mass
        self._solve = _by_solver(M, pencil.space, pencil.mass_power) if M else None

    def apply(self, x: Array, out: Array) -> None:
        self._A.apply(x, out)
        if self._solve:
            _on_host(self.space, self._solve, out, out)


class ShiftInvert(Transform):
    """`(A − shift M)⁻¹ M`, whose `which` eigenvalues are the `wanted` ones."""

    is_inverse = True

    def __init__(self, shifts: "Shifts", wanted: Wanted, which: str) -> None:
        super().__init__(shifts.pencil, wanted, np.inf)
        self.of_theta, self.count_below = Wanted(wanted.k, which), shifts.count_below
        self._shift, self._solve, self._least = shifts.shift, shifts.solver(), shifts.pencil.least

    def apply(self, x: Array, out: Array) -> None:
        _on_host(self.space, self._solve, self.space.image(self.space.M, x, out), out)

    def theta(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(1 / (values - self._shift))

    def tolerances(self, theta: np.ndarray, rtol: float) -> np.ndarray:
        # The residual of λ is that of θ over θ².
        goals = np.maximum(rtol * abs(self._shift + 1 / theta), AIM * self._least)
        return np.asarray(np.minimum(goals * theta**2, max(rtol, 1e-3) * abs(theta)))


class Shifts:
    """Factors of `A − shift M`, on one analysis. Their inertia counts the eigenvalues below it."""

    def __init__(self, pencil: Pencil, may_factor: bool) -> None:
        self.pencil, self.shift, self._may_factor = pencil, 0.0, may_factor
        self._analysis: Analysis | None = None
        self._factors: Factors | None = None
        self._counts = {-np.inf: 0, np.inf: pencil.space.n}

    def settle_near(self, sigma: float) -> None:
        """Take a shift just below `sigma`, which may itself be an eigenvalue."""
        for step in NUDGE * max(self.pencil.least, abs(sigma)) * _STRIDE ** np.arange(4.0):
            self.shift, self._factors = sigma - step, None
            if self._may_factor:
                self._factors = self._factor(self.shift)
            if not (self._factors and self._factors.perturbed):
                return

    def settle_beyond(self, edge: float, step: float) -> bool:
        """Find a shift at least a `step` from `edge`, and beyond all the eigenvalues that way."""
        outside, inside = 0 if step < 0 else self.pencil.space.n, 0.0

        def tries(step: float) -> bool:
            factors = self._factor(edge + step)
            if is_beyond := self._counts.get(edge + step) == outside:
                self.shift, self._factors = edge + step, factors
            return is_beyond

        for _ in range(_MOST_STRIDES):
            if tries(step):
                break
            inside, step = step, _STRIDE * step
        else:
            return False
        for _ in range(_BISECTIONS if inside else 0):
            middle = inside * (step / inside) ** 0.5
            inside, step = (inside, middle) if tries(middle) else (middle, step)
        return True

    def count_below(self, point: float) -> int | None:
        """By Sylvester's law, unless the pivots cannot tell."""
        least = max(count for at, count in self._counts.items() if at <= point)
        if least == min(count for at, count in self._counts.items() if at >= point):
            return least
        if self._factors:
            try:
                self._factor(point)
            except MemoryError:
                return None
        return self._counts.get(point)

    def solver(self) -> Solve:
        """For today's shift."""
        factors = self._factors
        if factors is None:
            return _by_solver(self.pencil.shifted(self.shift), self.pencil.space)
        if self._counts.get(self.shift) in (0, self.pencil.space.n):
            return factors.solve
        return _refined(factors, self.pencil.shifted(self.shift))

    def _factor(self, shift: float) -> Factors:
        matrix = self.pencil.shifted(shift)
        factors = (self._analysis or analyse(matrix, needs_inertia=True)).factor(matrix)
        # One that exchanges rows, for a weak diagonal, would hide the next shift's inertia too.
        self._analysis = factors.analysis if factors.inertia else None
        if factors.inertia and not factors.inertia.zero:
            self._counts[shift] = factors.inertia.negative
        return factors


def _refined(factors: Factors, matrix: Any) -> Solve:
    """Indefinite factors lose digits. A trial shows how many steps of refinement regain any."""

    def refine(b: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, float]:
        r = b - host_product(matrix, x.T).T
        return x + factors.solve(r), norm(r.ravel())

    def solve(b: np.ndarray) -> np.ndarray:
        x = factors.solve(b)
        for _ in range(steps):
            x, _ = refine(b, x)
        return x

    b = np.random.default_rng(0).random((1, matrix.shape[0])).astype(matrix.dtype) - 0.5
    steps, (x, before) = 0, refine(b, factors.solve(b))
    while steps < _MOST_REFINEMENTS:
        x, after = refine(b, x)
        if not after < before / 4:
            break
        steps, before = steps + 1, after
    return solve


def _by_solver(matrix: Any, space: Space, power: int = 0) -> Solve:
    """With `2**power` times the `matrix`."""
    solver = Solver(matrix, rtol=1e-13, device=space.backend.name, check=False)

    def solve(b: np.ndarray) -> np.ndarray:
        if not np.isfinite(b).all():
            raise SearchError(Status.NON_FINITE)
        result = solver.solve(b.T)
        if max(SEVERITY[status] for status in result.status) > SEVERITY[Status.PRECISION_LIMIT]:
            raise SearchError(Status.STAGNATED)
        return scale_by(np.asarray(result.x.T), -power)

    return solve


def _on_host(space: Space, solve: Solve, x: Array, out: Array) -> None:
    out[...] = adopted(space.backend, solve(space.backend.fetch(x)), space.dtype)
