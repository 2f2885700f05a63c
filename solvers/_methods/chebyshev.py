"""Chebyshev iteration: as a method, and with a fixed number of steps as a preconditioner.

It is CG with the coefficients known in advance, from an interval that holds the spectrum of `M A`.
With centre c and half-width h: alpha₀ = 1 / c, beta₀ = (h alpha₀)² / 2, then
alpha = 1 / (c − beta / old alpha) and beta = (h alpha / 2)². See M. H. Gutknecht and S. Röllin,
Parallel Comput. 28 (2002), 263-283.
"""

from collections.abc import Iterator
from math import sqrt
from typing import Any, Final

import numpy as np

from sparsekit.kernels.arrays import Array, Vectors
from sparsekit.kernels.interface import Backend

from .._result import Status
from .._systems.base import Action
from .base import Context, Krylov, Step
from .diagonal import Diagonal
from .spectrum import SAFETY, estimate_spectrum

# The residual starts near 1, and an eigenvalue outside the interval makes it grow without bound.
_DIVERGED: Final = 1e4


class ChebyshevIteration(Krylov):
    """Four vectors. No step waits for an inner product: the one norm only tells when to stop."""

    name = "chebyshev"
    needs_hermitian = stays_with_jacobi = True

    @classmethod
    def options(cls, context: Context) -> dict[str, Any]:
        system, backend, A, M, dtype, _ = context
        system.require_hermitian(cls.name)
        near, far = estimate_spectrum(backend, A, M and M(1), system.rows, dtype, most_steps=2000)
        if near / far <= 0:
            raise ValueError("'chebyshev' needs a definite matrix, and A is not; use 'minres'")
        return {"interval": (near / SAFETY, far * SAFETY)}

    def __init__(self, *arguments: Any, interval: tuple[float, float]) -> None:
        super().__init__(*arguments)
        self._centre, self._half_width = _centre_and_half_width(interval)

    def steps(self) -> Iterator[tuple[Array, ...]]:
        backend, A, M, x, r = self.backend, self.A, self.M, self.x, self.r
        p, q = self.vectors(), self.vectors()
        diagonal = M.diagonal if isinstance(M, Diagonal) else None
        c, h = self._centre, self._half_width

        zero = backend.dot(p, p).real
        backend.axpby(p, (1, self.precondition(r, p)))
        state: tuple[Array, ...] = zero + 1 / c, zero + (h / c) ** 2 / 2
        while True:
            alpha, beta = state
            A.apply(p, q)
            squares = backend.axpby(r, (1, r), (-alpha, q), norm=True)
            z = r if diagonal is not None else self.precondition(r, q)
            backend.cg_direction(x, p, z, alpha, beta, diagonal)
            alpha = backend.ratio(1, c - backend.ratio(beta, alpha))
            state = backend.carry(state, (alpha, (h / 2 * alpha) * (h / 2 * alpha)))
            yield (squares,)

    def read(self, step: Step, column: int) -> tuple[float, Status | None]:
        (squares,) = step
        size = sqrt(squares[column])
        return size, Status.INDEFINITE if size > _DIVERGED else None


class Polynomial:
    """`degree` steps of the iteration from zero, which apply a polynomial in `D A`, times `D`.

    It owns three work vectors, so each thread needs its own.
    """

    def __init__(
        self,
        backend: Backend,
        A: Action,
        D: Diagonal,
        interval: tuple[float, float],
        degree: int,
        shape: tuple[int, int],
        dtype: np.dtype,
    ) -> None:
        self._backend, self._A, self._D = backend, A, D
        self._r, self._p, self._q = (backend.zeros(*shape, dtype) for _ in range(3))
        c, h = _centre_and_half_width(interval)
        zero = backend.dot(self._p, self._p).real
        alpha, beta, self._steps = 1 / c, (h / c) ** 2 / 2, []
        for _ in range(degree - 1):
            self._steps.append((zero - alpha, zero + alpha, zero + beta))
            alpha = 1 / (c - beta / alpha)
            beta = (h * alpha / 2) ** 2
        self._last_alpha = zero + alpha

    def apply(self, x: Vectors, out: Vectors, against: Vectors | None = None) -> Any:
        backend, r, p, q = self._backend, x, self._p, self._q
        self._D.apply(r, p)
        backend.axpby(out, (0, p))
        for minus_alpha, alpha, beta in self._steps:
            self._A.apply(p, q)
            backend.axpby(self._r, (1, r), (minus_alpha, q))
            r = self._r
            backend.cg_direction(out, p, r, alpha, beta, self._D.diagonal)
        backend.axpby(out, (self._last_alpha, p), (1, out))
        return None if against is None else backend.dot(against, out)


def _centre_and_half_width(interval: tuple[float, float]) -> tuple[float, float]:
    return (interval[0] + interval[1]) / 2, abs(interval[1] - interval[0]) / 2
