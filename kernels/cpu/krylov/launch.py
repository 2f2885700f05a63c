"""CG on one short vector, where the calls around the kernels cost more than the kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...interface import FusedSteps
from ..vector import kernels as vector


class SmallCG(FusedSteps):
    """The general steps' kernels, each as one task, on sums that are allocated once."""

    steps_per_read = 1

    def __init__(
        self, spmv: Callable[..., None], x: np.ndarray, r: np.ndarray, diagonal: np.ndarray | None
    ) -> None:
        self._spmv = spmv
        weights = r[:0] if diagonal is None else diagonal
        p = r.copy() if diagonal is None else diagonal * r
        self._vectors = x, r, p, np.empty_like(r), weights
        self._sums = np.empty((1, 1)), np.empty((1, 1))
        vector.dot(1, r, p, self._sums[0])
        self._rho: float = self._sums[0].item()

    def run(self, count: int) -> list[list[Any]]:
        (x, r, p, q, weights), (first, second), steps = self._vectors, self._sums, []
        for _ in range(count):
            self._spmv(1, p, q, 1.0, 0.0, p, first)
            rho, curvature = self._rho, first.item()
            alpha = _ratio(rho, curvature)
            vector.cg_residual(1, r, q, alpha, weights, first, second)
            squares, self._rho = first.item(), second.item()
            vector.cg_direction(1, x, p, r, alpha, _ratio(self._rho, rho), weights)
            steps.append([[squares], [curvature], [alpha]])
        return steps


def _ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else 0.0
