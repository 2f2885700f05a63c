"""Restarted, flexible GMRES with right preconditioning, for any nonsingular matrix.

Y. Saad, SIAM J. Sci. Comput. 14 (1993), 461-469. The Arnoldi step is modified Gram-Schmidt in its
one-reduction form (K. Świrydowicz et al., Numer. Linear Algebra Appl. 28 (2021), e2343): with L the
strict lower triangle of VᴴV, the coefficients are (I + L)⁻¹ Vᴴ w. That reads the basis twice, where
classical Gram-Schmidt, repeated to be as stable, reads it four times.
"""

from collections.abc import Iterator
from math import hypot, sqrt
from typing import Any

import numpy as np

from sparsekit.kernels.arrays import Array, Vectors
from sparsekit.kernels.interface import FusedCycles, FusedSteps

from .._result import Status
from .base import Context, Krylov, Step
from .diagonal import Diagonal


class BasisMemoryError(MemoryError):
    """GMRES's basis does not fit, where the few vectors of another method still may."""


class GMRES(Krylov):
    """`restart + 4` vectors, and `restart` more if the preconditioner may vary between steps."""

    name = "gmres"
    restarts = True

    @classmethod
    def options(cls, context: Context) -> dict[str, Any]:
        return {"restart": context.restart}

    def __init__(self, *arguments: Any, restart: int) -> None:
        super().__init__(*arguments)
        self._restart = min(restart, self.n)
        self._flexible = not (self.M is None or isinstance(self.M, Diagonal))
        self._problems: list[_LeastSquares] = []
        self.period = self._restart
        self._cycles: FusedCycles | None = None
        if self.fusable:
            packed, diagonal = self.fusable
            self._cycles = packed.fuse_gmres(self.r, diagonal, self._restart)
        if self._cycles is None:
            self._allocate()

    def _allocate(self) -> None:
        try:
            self._V = self._Z = self.backend.basis(self._restart + 1, *self.shape, self.dtype)
            if self._flexible:
                self._Z = self.backend.basis(self._restart, *self.shape, self.dtype)
            self._spare = self.vectors()
        except MemoryError as error:
            raise BasisMemoryError(
                f"there is not enough memory for {self._restart} steps of GMRES; free some, lower "
                "restart, or use 'bicgstab'"
            ) from error

    @property
    def patience(self) -> int:
        # A cycle that gains nothing is repeated exactly by the next.
        return 20 * self._restart

    def prepare(self, taken: int) -> int:
        if taken % self._restart == 0:
            self._begin_cycle()
        return self._restart - taken % self._restart

    def fuse(self, goal: float) -> FusedSteps | None:
        if self._cycles or not self.fusable:
            return self._cycles
        packed, diagonal = self.fusable
        return packed.fuse_arnoldi(self._V, diagonal)

    def steps(self) -> Iterator[tuple[Array, ...]]:
        backend, A, V, k = self.backend, self.A, self._V, self.shape[0]
        # T = (I + L)⁻¹ grows by a row at each step.
        T = backend.to_device(np.eye(self._restart, dtype=self.dtype)[None].repeat(k, 0))
        while True:
            for j in range(self._restart):
                z = self.precondition(V[j], self._Z[j] if self._flexible else self._spare)
                A.apply(z, V[j + 1])
                h = backend.substitute(T, backend.project(V, j + 1))
                squares = backend.accumulate(V[j + 1], V, -h)
                self._normalise(V[j + 1], squares)
                yield h, squares

    def read(self, step: Step, column: int) -> tuple[float, Status | None]:
        h, squares = step
        problem = self._problems[column]
        status = problem.extend(h[column], sqrt(squares[column]), self.eps)
        return problem.residual, status

    def solution(self) -> Vectors:
        if self._cycles:
            return self._cycles.solution(self._weights())
        backend, step, weights = self.backend, self._spare, self._weights()
        for column in range(self.shape[0]):
            backend.clear(step, column)
        if weights.size:
            backend.accumulate(step, self._Z, backend.to_device(weights))
        if not self._flexible:
            self.precondition(step, step)
        backend.axpby(step, (1, step), (1, self.x))
        return step

    def retire(self, column: int) -> None:
        super().retire(column)
        self._problems[column] = _LeastSquares(0.0)

    def _normalise(self, v: Vectors, squares: Array) -> None:
        self.backend.axpby(v, (self.backend.ratio(1, squares**0.5), v))

    def _weights(self) -> np.ndarray:
        """Those of the basis in the best correction so far."""
        longest = max(map(len, self._problems), default=0)
        weights = np.zeros((self.shape[0], longest), self.dtype)
        for row, problem in zip(weights, self._problems, strict=False):
            row[: len(problem)] = problem.solve()
        return weights

    def _begin_cycle(self) -> None:
        if self._cycles:
            self._cycles.restart(self._weights(), self._pose_problems)
            return
        backend, v = self.backend, self._V[0]
        if self._problems:
            backend.axpby(self.x, (1, self.solution()))
            self.A.apply(self.x, v)
            squares = backend.axpby(v, (1, self.r), (-1, v), norm=True)
        else:
            squares = backend.axpby(v, (1, self.r), norm=True)
        self._normalise(v, squares)
        self._pose_problems(backend.to_host(squares).tolist())

    def _pose_problems(self, squares: list[float]) -> None:
        norms = list(map(sqrt, squares))
        promised = [problem.residual for problem in self._problems] or norms
        self._problems = [
            _LeastSquares(norm, drifted=norm > 2 * estimate)
            for norm, estimate in zip(norms, promised, strict=True)
        ]


class _LeastSquares:
    """min ‖norm e₁ − H y‖ for a growing Hessenberg H, kept triangular by Givens rotations."""

    def __init__(self, norm: float, drifted: bool = False) -> None:
        self._drifted = drifted
        self._columns: list[list[complex]] = []
        self._rotations: list[tuple[complex, complex, float]] = []
        self._g: list[complex] = [norm]

    def __len__(self) -> int:
        return len(self._columns)

    @property
    def residual(self) -> float:
        return abs(self._g[-1])

    def extend(self, h: list[complex], below: float, eps: float) -> Status | None:
        """Add the column `[*h, below]`, and say if the run should end."""
        noise = 4 * eps * hypot(*map(abs, h), below)
        for i, (c, c_bar, s) in enumerate(self._rotations):
            h[i], h[i + 1] = c_bar * h[i] + s * h[i + 1], c * h[i + 1] - s * h[i]
        pivot = hypot(abs(h[-1]), below)
        if not pivot > noise:
            return Status.BREAKDOWN if pivot <= noise < np.inf else Status.NON_FINITE
        c, s = h[-1] / pivot, below / pivot
        self._rotations.append((c, c.conjugate(), s))
        self._columns.append([*h[:-1], pivot])
        self._g[-1:] = c.conjugate() * self._g[-1], -s * self._g[-1]
        # Either way, this run can gain no more in its precision; a fresh residual can.
        return Status.PRECISION_LIMIT if self._drifted or below <= noise else None

    def solve(self) -> list[complex]:
        y = self._g[:-1]
        for j in reversed(range(len(y))):
            y[j] /= self._columns[j][j]
            y[:j] = [
                value - entry * y[j] for value, entry in zip(y, self._columns[j][:j], strict=False)
            ]
        return y
