"""The V-cycle, of products and vector sums alone, so that it runs on every device."""

import math
from typing import Any, Final

import numpy as np

from sparsekit.kernels.arrays import Vectors

from ..._systems.base import Action
from ._hierarchy import Hierarchy, Level

# The smoother damps the spectrum from its top down to this fraction; coarse levels do the rest.
_SMOOTHED: Final = 0.2


class Cycle:
    """One cycle for k right-hand sides, worked in `dtype`, between two diagonal scalings."""

    def __init__(
        self,
        hierarchy: Hierarchy,
        scalings: tuple[Vectors, Vectors],
        degree: int,
        dtype: np.dtype,
        k: int,
    ) -> None:
        self._backend, (self._left, self._right) = hierarchy.backend, scalings
        *levels, last = hierarchy.levels
        action: Action = last.A
        if hierarchy.inverse_norm is None:
            action = _TwoGrid(hierarchy, last, None, degree, k, dtype)
        for level in reversed(levels):
            action = _TwoGrid(hierarchy, level, action, degree, k, dtype)
        self._finest, n = action, hierarchy.levels[0].A.shape[0]
        self._b, self._x = (self._backend.zeros(k, n, dtype) for _ in range(2))

    def apply(self, x: Vectors, out: Vectors, against: Vectors | None = None) -> Any:
        self._backend.scale_rows(self._left, x, self._b)
        self._finest.apply(self._b, self._x)
        return self._backend.scale_rows(self._right, self._x, out, against)


class _TwoGrid:
    """Smooth, correct from the level `below`, and smooth again, which keeps the cycle symmetric.

    The smoother is Richardson's iteration, weighted by the roots of a Chebyshev polynomial.
    """

    def __init__(
        self,
        hierarchy: Hierarchy,
        level: Level,
        below: Action | None,
        degree: int,
        k: int,
        dtype: np.dtype,
    ) -> None:
        self._backend = backend = hierarchy.backend
        self._level, self._below = level, below
        self._q = backend.zeros(k, level.A.shape[0], dtype)
        if level.R:
            self._b, self._x = (backend.zeros(k, level.R.shape[0], dtype) for _ in range(2))
        empty = backend.zeros(k, 1, dtype)
        zero, weights = backend.dot(empty, empty).real, _weights(level.radius, degree)
        self._minus_one = zero - 1
        self._steps = [(zero + weight, zero - weight) for weight in weights]
        # From zero, the first two steps take one product.
        self._opening = [zero + sum(weights[:2]), zero - math.prod(weights[:2])][:degree]

    def apply(self, x: Vectors, out: Vectors, against: Vectors | None = None) -> None:
        backend, level, q, b = self._backend, self._level, self._q, x
        if len(self._opening) == 2:
            level.A.apply(b, q)
        backend.axpby(out, *zip(self._opening, (b, q), strict=False))
        self._smooth(out, b, self._steps[2:])
        if self._below and level.R and level.P:
            level.A.apply(out, q)
            backend.axpby(q, (1, b), (self._minus_one, q))
            level.R.apply(q, self._b)
            self._below.apply(self._b, self._x)
            level.P.apply(self._x, q)
            backend.axpby(out, (1, out), (1, q))
        self._smooth(out, b, self._steps)

    def _smooth(self, x: Vectors, b: Vectors, steps: list[tuple[Any, Any]]) -> None:
        for weight, minus_weight in steps:
            self._level.A.apply(x, self._q)
            self._backend.axpby(x, (1, x), (weight, b), (minus_weight, self._q))


def _weights(radius: float, degree: int) -> list[float]:
    """Small and large by turns, so that no partial product grows."""
    cosines = np.cos(np.pi * (np.arange(degree) + 0.5) / degree)
    roots = radius * ((1 + _SMOOTHED) + (1 - _SMOOTHED) * cosines) / 2
    return [1 / float(roots[-1 - i // 2 if i % 2 else i // 2]) for i in range(degree)]
