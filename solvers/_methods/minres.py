"""MINRES, for a Hermitian matrix and a positive definite preconditioner.

C. C. Paige and M. A. Saunders, SIAM J. Numer. Anal. 12 (1975), 617-629. The method minimises the
residual in the preconditioner's norm, so with one, the plain residual is carried along as well.
"""

from collections.abc import Iterator
from math import sqrt

from sparsekit.kernels.arrays import Array

from .._result import Status
from .base import Krylov, Step


class MINRES(Krylov):
    """Six vectors, and two more with a preconditioner.

    The Lanczos vectors `u` and `z = M u` are kept as they come, `beta` times too long.
    """

    name = "minres"
    needs_hermitian = needs_positive_preconditioner = stays_with_jacobi = True

    def steps(self) -> Iterator[tuple[Array, ...]]:
        backend, A, M, x, r = self.backend, self.A, self.M, self.x, self.r
        u_old, y, w, w_old = (self.vectors() for _ in range(4))
        u = z = r
        if M is not None:
            u, z = self.vectors(), self.vectors()
            backend.axpby(u, (1, r))
        first_squares = backend.dot(u, self.precondition(u, z)).real

        beta = abs(first_squares) ** 0.5
        # Arithmetic on beta makes each scalar a new array on the device, for `carry` to write to.
        state = beta, beta * 1, beta * 0 - 1, *(beta * 0 for _ in range(4))
        while True:
            beta, phi_bar, c, s, delta_bar, epsilon, growth = state
            # Lanczos: u_new = A z / beta - (alpha / beta) u - growth u_old
            inverse = backend.ratio(1, beta)
            alpha = A.apply(z, y, against=z).real * inverse * inverse
            terms = (inverse, y), (-alpha * inverse, u), (-growth, u_old)
            beta_squared = backend.axpby(u_old, *terms, norm=M is None)
            u, u_old = u_old, u
            if M is not None:
                beta_squared = M.apply(u, y, against=u).real
            beta = abs(beta_squared) ** 0.5

            # The last rotation meets the new column of the tridiagonal, and the next is formed.
            delta, gamma_bar = c * delta_bar + s * alpha, s * delta_bar - c * alpha
            scale = backend.ratio(1, (gamma_bar * gamma_bar + beta * beta) ** 0.5)
            terms = (inverse * scale, z), (-epsilon * scale, w_old), (-delta * scale, w)
            backend.axpby(w_old, *terms)
            w, w_old = w_old, w
            epsilon, delta_bar = s * beta, -c * beta
            c, s = gamma_bar * scale, beta * scale
            phi, phi_bar = c * phi_bar, s * phi_bar
            backend.axpby(x, (1, x), (phi, w))

            if M is None:
                z, squares = u, phi_bar * phi_bar
            else:
                z, y = y, z
                squares = backend.axpby(r, (s * s, r), (-phi * scale, u), norm=True)
            state = backend.carry(state, (beta, phi_bar, c, s, delta_bar, epsilon, beta * inverse))
            yield squares, beta_squared, scale, first_squares

    def read(self, step: Step, column: int) -> tuple[float, Status | None]:
        squares, beta_squared, scale, first_squares = step
        norm = sqrt(squares[column])
        if beta_squared[column] < 0 or first_squares[column] < 0:
            return norm, Status.INDEFINITE
        return norm, None if scale[column] else Status.BREAKDOWN
