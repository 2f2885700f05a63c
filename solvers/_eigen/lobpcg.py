"""LOBPCG, for one end of the spectrum, with an orthonormal basis and soft locking.

A. V. Knyazev, SIAM J. Sci. Comput. 23, 2001; the basis is kept as in J. A. Duersch, M. Shao,
C. Yang and M. Gu, SIAM J. Sci. Comput. 40, 2018. `A X` is formed anew at each step, so the
residuals are true ones, and no image of `P` is needed.
"""

from collections.abc import Callable

import numpy as np

from sparsekit.kernels.arrays import Array

from .._monitor import Monitor
from .._systems.base import Action
from .driver import AIM, Method, Pairs, resolution
from .pencil import Pencil
from .wanted import Wanted

# Steps in which the residuals must halve: once they are at the level of rounding, and before.
_POLISHING, _STALLING = 10, 300


def block_size(k: int) -> int:
    """The spare vectors widen the gap after the last wanted value, which sets the pace."""
    return k + max(2, k // 4)


class Lobpcg(Method):
    """For the k lowest eigenvalues of `sign` times the pencil. It gives up after `patience` steps.

    `precondition(count, lowest)` suits so many vectors, and a spectrum that reaches `lowest`.
    """

    name = "lobpcg"

    def __init__(
        self,
        pencil: Pencil,
        k: int,
        sign: int,
        precondition: Callable[[int, float], Action],
        patience: float,
    ) -> None:
        self.wanted = Wanted(k, "SA" if sign > 0 else "LA")
        self._pencil, self._sign = pencil, sign
        self._precondition, self._patience = precondition, patience

    def run(self, locked: Pairs, rtol: float, monitor: Monitor) -> tuple[Array, bool]:
        pencil, space, k, sign = self._pencil, self._pencil.space, self.wanted.k, self._sign
        m, backend = block_size(k), space.backend
        # S holds X, P and W in turn. R holds images, and then residuals.
        S, R, work = space.empty(3 * m), space.empty(m), space.empty(m)
        X = S[:m]
        self._precondition(m, 0.0).apply(space.random(m), X)
        X[: len(locked.values)] = locked.vectors
        space.orthonormalise(X, 0, work)
        H, active = sign * space.gram(X, space.image(pencil.A, X, R)), np.arange(0)
        record, stalled, last = np.inf, 0, monitor.steps + self._patience
        while True:
            theta, C = np.linalg.eigh(H, "U")
            # P spans what the active vectors have gained from outside the old X.
            gains, _ = np.linalg.qr(C[m:, m:].conj().T @ C[m:, active])
            C = np.hstack([C[:, :m], C[:, m:] @ gains])
            start = C.shape[1]
            backend.combine(S[:start], S[: len(H)], C)
            kept = gains.conj().T * theta[m:] @ gains

            images = space.image(pencil.A, X, R)
            # The rows of X are found afresh, or the rounding of earlier steps would stay in them.
            fresh = sign * space.gram(images, S[:start])
            pairs = pencil.judge(sign * fresh.diagonal().real, X, images, work)
            values, _, residuals, sizes, _ = pairs
            goals = np.minimum(0.9 * rtol * abs(values), resolution(values, rtol))
            misses = residuals / np.maximum(goals, AIM * sizes)
            worst = misses[:k].max()
            record, stalled = (worst, 0) if worst < record / 2 else (record, stalled + 1)
            passes = (residuals <= pencil.targets(pairs, rtol))[:k].all()
            is_done = bool(worst <= 1 or (passes and stalled >= _POLISHING))
            if is_done or monitor.is_spent or monitor.steps >= last or stalled > _STALLING:
                return X[:k], is_done
            monitor.step(float(pencil.relative_residuals(pairs)[:k].max()))

            active = np.flatnonzero(misses > 1)
            stop = start + len(active)
            W, unit = S[start:stop], R[: len(active)]
            backend.combine(unit, R, np.eye(m)[:, active] / residuals[active])
            lowest = min(0.0, sign * values[0] + pencil.rounding * sizes[0])
            self._precondition(len(active), lowest).apply(unit, W)
            space.orthonormalise(S[:stop], start, work)
            H = np.zeros((stop, stop), space.dtype)
            H[:m, :start], H[m:start, m:start] = fresh, kept
            H[:, start:] = sign * space.gram(S[:stop], space.image(pencil.A, W, R))
