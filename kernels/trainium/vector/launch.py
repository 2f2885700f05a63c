"""The solvers' vectors on a logical core, and a launch for each of their steps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...arrays import Array
from ...interface import Scalars, Steps, Term
from ..device import LogicalCore
from .layout import MAX_VECTORS, BasisMember, PaddedVectors, padded_length


class VectorSteps(Steps[Array, PaddedVectors]):
    """The part of the back end that the solvers iterate with."""

    # A read makes the host wait for the queue to drain, which takes as long as several launches.
    steps_per_read = 8

    def __init__(self, core: LogicalCore) -> None:
        self.core = core
        self._kernels = core.kernels.vector

    def columns(self, vectors: PaddedVectors) -> Array:
        return vectors.array[: vectors.n]

    def adopt(self, rows: Array) -> PaddedVectors:
        k, n = rows.shape
        columns = np.zeros(self._vectors_shape(k, n), np.float32)
        columns[:n] = rows.T
        return PaddedVectors(n, self.core.upload(columns))

    def fetch(self, vectors: PaddedVectors) -> np.ndarray:
        return np.ascontiguousarray(self.core.download(vectors.array)[: vectors.n].T)

    def zeros(self, k: int, n: int, dtype: np.dtype) -> PaddedVectors:
        return PaddedVectors(n, self.core.zeros(*self._vectors_shape(k, n)))

    def basis(self, size: int, k: int, n: int, dtype: np.dtype) -> list[BasisMember]:
        rows, _ = self._vectors_shape(k, n)
        stack = self.core.zeros(size * rows, k)
        return [BasisMember(n, stack, index) for index in range(size)]

    def clear(self, vectors: PaddedVectors, index: int) -> None:
        vectors.array[:, index] = 0

    def ratio(self, numerator: Scalars | float, denominator: Scalars) -> Scalars:
        k = len(denominator)
        return self.core.launch(
            self._kernels.ratio, self._row(numerator, k), self._row(denominator, k)
        ).reshape(k)

    def dot(self, x: PaddedVectors, y: PaddedVectors) -> Scalars:
        return self.core.launch(self._kernels.dot, x.array, y.array)[0]

    def axpby(
        self, out: PaddedVectors, *terms: Term[Array, PaddedVectors], norm: bool = False
    ) -> Scalars | None:
        operands: list[Array | None] = [None] * 6
        for at, (coefficient, vectors) in enumerate(terms):
            operands[2 * at : 2 * at + 2] = self._row(coefficient, out.k), vectors.array
        result, sums = self.core.launch(self._kernels.axpby, *operands)
        out.set(result)
        return sums[0] if norm else None

    def scale_rows(
        self,
        diagonal: PaddedVectors,
        x: PaddedVectors,
        out: PaddedVectors,
        against: PaddedVectors | None = None,
    ) -> Scalars | None:
        result, sums = self.core.launch(
            self._kernels.scale_rows, diagonal.array, x.array, (against or x).array
        )
        out.set(result)
        return sums[0] if against else None

    def cg_residual(
        self, r: PaddedVectors, q: PaddedVectors, alpha: Scalars, diagonal: PaddedVectors | None
    ) -> tuple[Scalars, Scalars]:
        result, squares, rho = self.core.launch(
            self._kernels.cg_residual,
            *(r.array, q.array, self._row(alpha, r.k), diagonal and diagonal.array),
        )
        r.set(result)
        return squares[0], rho[0]

    def cg_direction(
        self,
        x: PaddedVectors,
        p: PaddedVectors,
        z: PaddedVectors,
        alpha: Scalars,
        beta: Scalars,
        diagonal: PaddedVectors | None,
    ) -> None:
        next_x, next_p = self.core.launch(
            self._kernels.cg_direction,
            *(x.array, p.array, z.array),
            *(self._row(alpha, x.k), self._row(beta, x.k), diagonal and diagonal.array),
        )
        x.set(next_x)
        p.set(next_p)

    def project(self, basis: Sequence[Any], count: int) -> Array:
        u, w = basis[count - 1], basis[count]
        sums = self.core.launch(
            self._kernels.project, w.stack, self.core.count(count), u.array, w.array
        )
        return sums[:count].reshape(count, 2, w.k).swapaxes(1, 2).swapaxes(0, 1)

    def accumulate(self, out: PaddedVectors, basis: Sequence[Any], weights: Array) -> Scalars:
        stack, count = basis[0].stack, weights.shape[1]
        # Padded to the size of the basis, so that one compile serves every count.
        table = self.core.zeros(len(stack) // len(out.array), out.k)
        table[:count] = weights.swapaxes(0, 1)
        result, sums = self.core.launch(
            self._kernels.accumulate, stack, self.core.count(count), table, out.array
        )
        out.set(result)
        return sums[0]

    def _vectors_shape(self, k: int, n: int) -> tuple[int, int]:
        if k > MAX_VECTORS:
            raise ValueError(
                f"b has {k} columns; {self.core.name} solves at most {MAX_VECTORS} at once. "
                "Solve them in groups, with one Solver"
            )
        return padded_length(n), k

    def _row(self, scalars: Scalars | float, k: int) -> Array:
        """Scalars as a (1, k) array."""
        if isinstance(scalars, int | float | np.generic):
            return self.core.constant(float(scalars), k, "float32")
        return scalars.reshape(1, k)
