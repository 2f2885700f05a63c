"""BiCGSTAB with right preconditioning, for any nonsingular matrix.

H. A. van der Vorst, SIAM J. Sci. Stat. Comput. 13 (1992), 631-644.
"""

from collections.abc import Iterator
from math import sqrt

from sparsekit.kernels.arrays import Array

from .._result import Status
from .base import Krylov, Step


class BiCGSTAB(Krylov):
    """Six vectors, and two more with a preconditioner. A step takes two products."""

    name = "bicgstab"

    def steps(self) -> Iterator[tuple[Array, ...]]:
        backend, A, x, r = self.backend, self.A, self.x, self.r
        shadow, p, v, t = (self.vectors() for _ in range(4))
        p_hat, s_hat = (p, r) if self.M is None else (self.vectors(), self.vectors())

        backend.axpby(shadow, (1, r))
        backend.axpby(p, (1, r))
        rho = backend.dot(shadow, r)
        while True:
            alpha = backend.ratio(rho, A.apply(self.precondition(p, p_hat), v, against=shadow))
            backend.axpby(r, (1, r), (-alpha, v))  # r is now the paper's s
            s_dot_t = A.apply(self.precondition(r, s_hat), t, against=r)
            omega = backend.ratio(s_dot_t.conj(), backend.dot(t, t))
            backend.axpby(x, (1, x), (alpha, p_hat), (omega, s_hat))
            squares = backend.axpby(r, (1, r), (-omega, t), norm=True)
            next_rho = backend.dot(shadow, r)
            beta_omega = backend.ratio(next_rho, rho) * alpha
            backend.axpby(p, (1, r), (backend.ratio(beta_omega, omega), p), (-beta_omega, v))
            (rho,) = backend.carry((rho,), (next_rho,))
            yield squares, next_rho, alpha, omega

    def read(self, step: Step, column: int) -> tuple[float, Status | None]:
        squares, rho, alpha, omega = step
        norm = sqrt(squares[column])
        broken = not (alpha[column] and omega[column]) or abs(rho[column]) <= self.eps**2 * norm
        return norm, Status.BREAKDOWN if broken else None
