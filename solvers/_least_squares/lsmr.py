"""LSMR: D. C.-L. Fong and M. A. Saunders, SIAM J. Sci. Comput. 33, 2011.

The bidiagonalisation is in the inner product of a preconditioner `P ≈ (Aᴴ A + damp² I)⁻¹`, as in
S. R. Arridge, M. M. Betcke and L. Harhanen, Inverse Problems 30, 2014. Damping enters as further
rows of `A`, so `P` does not change the problem, and a run can start from any `x`.
"""

from collections.abc import Iterator
from math import hypot, sqrt
from typing import NamedTuple

from sparsekit.kernels.arrays import Array
from sparsekit.kernels.interface import Scalars

from .._rows import copy_of, namespace
from .._systems.base import Action
from .._systems.rectangular import Rectangular


class Iterate(NamedTuple):
    """An `x`, with its true residual `r = b − A x` and its gradient `Aᴴ r − damp² x`."""

    x: Array
    r: Array
    gradient: Array
    misfit: float
    """The norm of `r` and `damp x` together."""
    slope: float
    """That of the gradient, and `size` that of `x`, for columns of norm 1."""
    size: float


def lsmr(
    A: Rectangular, damp: float, P: Action, x: Array, start: Iterate
) -> Iterator[tuple[float, float, float]]:
    """Improve `x`, a copy of `start.x`.

    Each step yields the misfit, the gradient's `P`-norm, and about the least singular value of
    `A √P` that the run has met. The last is as in LSQR's estimate of the condition number.
    `u` and `w` are the two parts of the left vector, of norm `beta`. `p` is `alpha P⁻¹ v`.
    """
    backend, axpby = A.backend, A.backend.axpby

    def root(squares: Scalars) -> float:
        return sqrt(max(backend.to_host(squares)[0].real, 0))

    u, w, p, beta = copy_of(start.r), -damp * x, start.gradient / start.misfit, start.misfit
    v, h, h_bar = (namespace(x).zeros_like(x) for _ in range(3))
    alpha = root(P.apply(p, v, p))
    if not alpha > 0:
        return
    axpby(v, (1 / alpha, v))
    axpby(h, (1, v))
    zeta_bar, phi_bar, residual = alpha * beta, beta, beta
    alpha_bar, rho, rho_bar, c_bar, s_bar = alpha, 1.0, 1.0, 1.0, 0.0
    h_norm, inverse_norm = 1.0, 0.0
    while alpha > 0:
        # β u = A v − α u
        squares = axpby(u, (1, A.multiply(v[0])[None]), (-alpha / beta, u), norm=True)
        if damp:
            squares = squares + axpby(w, (damp, v), (-alpha / beta, w), norm=True)
        # α P⁻¹ v = Aᴴ u − β P⁻¹ v
        if (beta := root(squares)) > 0:
            terms = (1 / beta, A.multiply_adjoint(u[0])[None]), (-beta / alpha, p), (damp / beta, w)
            axpby(p, *terms[: 3 if damp else 2])
        alpha = root(P.apply(p, v, p)) if beta > 0 else 0.0
        axpby(v, (1 / (alpha or 1), v))

        old_rho, rho = rho, hypot(alpha_bar, beta)
        if not rho * c_bar:
            return
        theta, alpha_bar = beta / rho * alpha, alpha_bar / rho * alpha
        theta_bar, old_rho_bar, rho_bar = s_bar * rho, rho_bar, hypot(c_bar * rho, theta)
        c_bar, s_bar = c_bar * rho / rho_bar, theta / rho_bar
        zeta, zeta_bar = c_bar * zeta_bar, -s_bar * zeta_bar

        axpby(h_bar, (1, h), (-theta_bar * rho / old_rho / old_rho_bar, h_bar))
        axpby(x, (1, x), (zeta / rho / rho_bar, h_bar))
        axpby(h, (1, v), (-theta / rho, h))
        inverse_norm, h_norm = hypot(inverse_norm, h_norm / rho), hypot(1, theta / rho * h_norm)
        # r is s̄² of the last one and c̄² of LSQR's, which has the norm φ̄ and is the least of all.
        phi_bar *= beta / rho
        residual = sqrt(s_bar**4 * residual**2 + (1 - s_bar**4) * phi_bar**2)
        yield residual, abs(zeta_bar), 1 / inverse_norm
