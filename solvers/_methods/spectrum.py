"""Estimates of the extreme eigenvalues of a preconditioned Hermitian definite matrix."""

from typing import Final

import numpy as np
from scipy.linalg import eigvalsh_tridiagonal

from sparsekit.kernels.arrays import Vectors
from sparsekit.kernels.interface import Backend

from .._rows import namespace
from .._systems.base import Action
from .cg import CG

SAFETY: Final = 1.1
"""Widens the estimates: they are from inside, and beyond its interval a polynomial explodes."""

# Random numbers cost more than the steps that use them, so they repeat. No grid has this period.
_PERIOD: Final = 65_521


def random_rows(backend: Backend, rows: range, dtype: np.dtype) -> Vectors:
    """One fixed random vector, of norm near 1, of which this process holds `rows`."""
    n = len(rows)
    draws = np.random.default_rng(rows.start).random((1, min(n, _PERIOD)), np.float32) - 0.5
    draws = (draws * (12 / backend.whole_length(n)) ** 0.5).astype(dtype)
    period = backend.to_device(draws) if backend.algebra else draws
    return backend.adopt(namespace(period).tile(period, (1, -(-n // _PERIOD)))[:, :n])


def estimate_spectrum(
    backend: Backend, A: Action, M: Action | None, rows: range, dtype: np.dtype, most_steps: int
) -> tuple[float, float]:
    """The eigenvalues of `M A` nearest to and furthest from zero, both estimated from inside.

    CG's coefficients define the Lanczos tridiagonal, whose extreme eigenvalues these are. The far
    one is good to a few percent after ten steps. Steps go on until the near one settles too.
    `rows` are those that this process holds.
    """
    n = len(rows)
    cg = CG(backend, A, M, random_rows(backend, rows, dtype), (1, n), dtype)
    steps, near, far = cg.steps(), np.inf, np.inf
    alphas: list[float] = []
    rhos: list[float] = []
    while len(alphas) < most_steps:
        count = min(max(10, len(alphas) // 2), most_steps - len(alphas))
        exhausted = False
        for (squares,), (curvature,), (alpha,) in backend.run(steps, count):
            if not exhausted and 0 < abs(alpha) < np.inf:
                alphas.append(float(alpha))
                rhos.append(float(alpha) * float(curvature))
            exhausted = exhausted or not (alpha and squares > cg.eps)
        if not alphas:
            raise ValueError("A has no spectrum to estimate: it is zero, or not finite")
        before = near
        near, far = _extreme_ritz_values(np.array(alphas), np.array(rhos))
        if exhausted or abs(near) > 0.9 * abs(before):
            break
    return near, far


def _extreme_ritz_values(alphas: np.ndarray, rhos: np.ndarray) -> tuple[float, float]:
    betas, diagonal = rhos[1:] / rhos[:-1], 1 / alphas
    diagonal[1:] += betas / alphas[:-1]
    values = eigvalsh_tridiagonal(diagonal, np.sqrt(np.abs(betas)) / alphas[:-1])
    low, high = float(values[0]), float(values[-1])
    return (low, high) if abs(low) <= abs(high) else (high, low)
