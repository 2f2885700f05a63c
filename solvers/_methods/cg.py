"""Conjugate gradients, for a Hermitian definite matrix and preconditioner of either sign.

M. R. Hestenes and E. Stiefel, J. Res. Nat. Bur. Standards 49 (1952), 409-436.
"""

from collections.abc import Iterator
from math import sqrt
from typing import Any

from sparsekit.kernels.arrays import Array

from .._result import Status
from .base import Krylov, Step
from .diagonal import Diagonal


class CG(Krylov):
    """Four vectors. A step is three passes, which move the matrix and ten vectors' worth of data.

    Jacobi is folded into those passes, and adds two vectors' worth.
    """

    name = "cg"
    needs_hermitian = True
    period = 1

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._signs: dict[int, tuple[bool, bool]] = {}

    def steps(self) -> Iterator[tuple[Array, ...]]:
        backend, A, M, x, r = self.backend, self.A, self.M, self.x, self.r
        p, q = self.vectors(), self.vectors()
        diagonal = M.diagonal if isinstance(M, Diagonal) else None
        separate = M if diagonal is None else None
        z = r if separate is None else q

        backend.axpby(p, (1, self.precondition(r, p)))
        rho = backend.dot(r, p).real
        while True:
            curvature = A.apply(p, q, against=p).real
            alpha = backend.ratio(rho, curvature)
            # r -= alpha q
            squares, next_rho = backend.cg_residual(r, q, alpha, diagonal)
            if separate is not None:
                next_rho = separate.apply(r, z, against=r).real
            # x += alpha p, then p = M r + beta p
            backend.cg_direction(x, p, z, alpha, backend.ratio(next_rho, rho), diagonal)
            (rho,) = backend.carry((rho,), (next_rho,))
            yield squares, curvature, alpha

    def read(self, step: Step, column: int) -> tuple[float, Status | None]:
        squares, curvatures, alphas = step
        norm, alpha = sqrt(squares[column]), float(alphas[column])
        if alpha == 0.0:
            return norm, Status.BREAKDOWN
        signs = float(curvatures[column]) > 0.0, alpha > 0.0
        definite = self._signs.setdefault(column, signs) == signs
        return norm, None if definite else Status.INDEFINITE
