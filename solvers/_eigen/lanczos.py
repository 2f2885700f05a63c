"""Block Lanczos with thick restarts and full reorthogonalisation.

K. Wu and H. Simon, *Thick-restart Lanczos method for large symmetric eigenvalue problems*, SIAM J.
Matrix Anal. Appl. 22, 2000; in blocks as in Y. Zhou and Y. Saad, Numer. Algorithms 47, 2008.
"""

from abc import ABC, abstractmethod
from typing import Final

import numpy as np

from sparsekit.kernels.arrays import Array

from .._monitor import Monitor
from .driver import Counter, Method, Pairs, Problem, resolution
from .space import EPS
from .wanted import Wanted

# The next Ritz value in line must be so many of its residuals short of being wanted.
_GUARD: Final = 100
# Ritz values cost about as much as so many times their number, cubed, of a product's entries.
_RITZ_COST: Final = 2


class Transform(ABC):
    """A self-adjoint operator on a problem's space. A product reads about `work` entries."""

    is_inverse = False
    count_below: Counter | None = None

    def __init__(self, problem: Problem, wanted: Wanted, work: float) -> None:
        self.space, self.wanted, self.work = problem.space, wanted, work
        self.noise = max(EPS, problem.asymmetry)
        self.of_theta = wanted
        """Which of its own eigenvalues θ stand for the `wanted` ones."""

    @abstractmethod
    def apply(self, x: Array, out: Array) -> None:
        """`out` = the products."""

    def theta(self, values: np.ndarray) -> np.ndarray:
        """The eigenvalues that stand for a problem's `values`."""
        return values

    def tolerances(self, theta: np.ndarray, rtol: float) -> np.ndarray:
        """The residuals at which the problem's own meet `rtol`."""
        return rtol * abs(theta)

    def floor(self, theta: np.ndarray) -> float:
        """The residual below which a run would only chase the products' rounding."""
        return float(self.noise * abs(theta).max())


def basis_size(k: int, width: int) -> int:
    """The vectors at which a run restarts."""
    return max(2 * k + 8 * width, 3 * k, 40)


def has_room(n: int, k: int, width: int) -> bool:
    """Whether a space is large enough for a basis beside k locked vectors."""
    return n >= k + basis_size(k, width) + 2 * width


class Lanczos(Method):
    """In blocks of `width` vectors. A run gives up after `patience` steps."""

    def __init__(self, transform: Transform, width: int, patience: float = np.inf) -> None:
        self.name = "shift-invert" if transform.is_inverse else "lanczos"
        self.wanted, self.width, self._patience = transform.wanted, width, patience
        self._transform, self.count_below = transform, transform.count_below

    def run(self, locked: Pairs, rtol: float, monitor: Monitor) -> tuple[Array, bool]:
        op, space, b = self._transform, self._transform.space, int(self.width)
        known, most = op.theta(locked.values), basis_size(self.wanted.k, b)
        whole, first = space.empty(len(known) + most + b), len(known)
        whole[:first], V = locked.vectors, whole[first:]
        V[:b] = space.random(b)
        if op.is_inverse:  # That leaves nothing of the stiffest modes, which A would magnify.
            op.apply(space.random(b), V[:b])
        space.orthonormalise(whole[: first + b], first)

        # OP V[:j] = V[:j + b] H[:j + b, :j]
        H = np.zeros((most + b, most), space.dtype)
        j, unchecked, worst, last = 0, 0.0, 1.0, monitor.steps + self._patience
        while True:
            op.apply(V[j : j + b], V[j + b : j + 2 * b])
            j += b
            H[: j + b, j - b : j] = space.orthonormalise(whole[: first + j + b], first + j)[first:]
            monitor.step(worst)
            unchecked += b * op.work + j * space.n
            is_full, is_over = j + b > most, monitor.is_spent or monitor.steps >= last
            is_due = first + j >= self.wanted.k + b and unchecked >= _RITZ_COST * j**3
            if not (is_full or is_over or is_due):
                continue

            theta, S = np.linalg.eigh(H[:j, :j], "U")
            tails, unchecked = H[j : j + b, :j] @ S, 0.0
            residuals = np.linalg.norm(tails, axis=0)
            order, count, needed = _rank(op.of_theta, theta, residuals, known)
            apart = resolution(theta[order[: self.wanted.k + b]], rtol)
            goals = op.tolerances(theta, rtol / 2).clip(max=apart).clip(op.floor(theta))
            worst = float((residuals / abs(theta))[needed].max(initial=0))
            if (is_done := (residuals <= goals)[needed].all()) or is_over:
                best = order[:count]
                # One more step of inverse iteration comes free, and tames the true residual.
                more = tails[:, best] / theta[best] if op.is_inverse else tails[:0, best]
                weights = np.vstack([S[:, best], more])
                return space.combined(V[: len(weights)], weights), bool(is_done)
            if is_full:
                kept = np.union1d(needed, order[: count + (j - count) * 2 // 5])
                space.backend.combine(V[: len(kept)], V[:j], S[:, kept])
                V[len(kept) : len(kept) + b], j = V[j : j + b], len(kept)
                H[...] = 0
                H[:j, :j] = np.diag(theta[kept])


def _rank(
    wanted: Wanted, theta: np.ndarray, residuals: np.ndarray, known: np.ndarray
) -> tuple[np.ndarray, int, np.ndarray]:
    """The Ritz values in order, how many are wanted beside the `known`, and which must converge.

    Ritz values move outwards, so at each end the first of the others may yet prove to be wanted.
    """

    def new(order: np.ndarray) -> np.ndarray:
        return np.asarray(order[order >= len(known)] - len(known))

    ranks = wanted.order(np.concatenate([known, theta]))
    order, best = new(ranks), new(ranks[: wanted.k])
    others, moved = order[len(best) :], theta.copy()
    for end, way in ((others.min(), -1), (others.max(), 1)) if len(others) else ():
        is_next = end == others[0] or wanted.which == "BE"
        moved[end] += way * (_GUARD if is_next else 1) * residuals[end]
    return order, len(best), np.union1d(best, new(wanted.best(np.concatenate([known, moved]))))
