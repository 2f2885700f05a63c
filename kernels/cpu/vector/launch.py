"""The solvers' vectors, the rows of a (k, n) NumPy array, and a launch for each of their steps.

With one right-hand side `Scalars` are NumPy scalars, whose arithmetic is ten times as quick as an
array's. On a small system that arithmetic is much of a step.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ...arrays import Array
from ...interface import Steps, Term
from ...runtime.copying import cleared
from ...runtime.pool import task_count
from . import kernels as vector
from .kernels import sum_tasks

_SMALLEST_NORMAL = {np.dtype(code): np.finfo(np.dtype(code)).tiny for code in "fdFD"}


class CpuSteps(Steps[np.ndarray, np.ndarray]):
    """The part of the back end that the solvers iterate with."""

    def adopt(self, rows: Array) -> np.ndarray:
        return np.asarray(rows)

    def fetch(self, vectors: np.ndarray) -> np.ndarray:
        return np.asarray(vectors)

    def zeros(self, k: int, n: int, dtype: np.dtype) -> np.ndarray:
        return cleared((k, n), dtype)

    def basis(self, size: int, k: int, n: int, dtype: np.dtype) -> Any:
        return np.empty((size, k, n), dtype)

    def clear(self, vectors: np.ndarray, index: int) -> None:
        vectors[index] = 0

    def run(self, steps: Iterator[Sequence[np.ndarray]], count: int) -> list[list[Any]]:
        return [[a.tolist() if a.ndim else [a] for a in next(steps)] for _ in range(count)]

    def ratio(self, numerator: np.ndarray | float, denominator: np.ndarray) -> np.ndarray:
        vanishes = abs(denominator) < _SMALLEST_NORMAL[denominator.dtype]
        if not denominator.ndim:
            return denominator * 0 if vanishes else numerator / denominator
        return np.where(vanishes, 0, numerator / np.where(vanishes, 1, denominator))

    def dot(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        sums = _sums(x)
        vector.dot(len(sums), x, y, sums)
        return sum_tasks(sums)

    def axpby(
        self, out: np.ndarray, *terms: Term[np.ndarray, np.ndarray], norm: bool = False
    ) -> np.ndarray | None:
        (a, x), (b, y), (c, z) = terms[0], terms[len(terms) // 2], terms[-1]
        sums, scalar = _sums(out), _scalar_type(out)
        vector.axpby(len(sums), out, sums, len(terms), scalar(a), x, scalar(b), y, scalar(c), z)
        return sum_tasks(sums).real if norm else None

    def scale_rows(
        self,
        diagonal: np.ndarray,
        x: np.ndarray,
        out: np.ndarray,
        against: np.ndarray | None = None,
    ) -> np.ndarray | None:
        sums = _sums(out)
        vector.scale_rows(len(sums), diagonal, x, out, out if against is None else against, sums)
        return None if against is None else sum_tasks(sums)

    def cg_residual(
        self, r: np.ndarray, q: np.ndarray, alpha: np.ndarray, diagonal: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        squares, rhos, weights = _sums(r), _sums(r), r[:0] if diagonal is None else diagonal
        vector.cg_residual(len(rhos), r, q, _scalar_type(r)(alpha), weights, squares, rhos)
        return sum_tasks(squares).real, sum_tasks(rhos).real

    def cg_direction(
        self,
        x: np.ndarray,
        p: np.ndarray,
        z: np.ndarray,
        alpha: np.ndarray,
        beta: np.ndarray,
        diagonal: np.ndarray | None,
    ) -> None:
        scalar, weights = _scalar_type(x), x[:0] if diagonal is None else diagonal
        vector.cg_direction(task_count(x.size), x, p, z, scalar(alpha), scalar(beta), weights)

    def project(self, basis: Any, count: int) -> Any:
        used = basis[: count + 1]
        sums = np.zeros((_basis_tasks(used[0], count), used.shape[1], count, 2), used.dtype)
        vector.project(len(sums), used, sums)
        return sum_tasks(sums)

    def accumulate(self, out: np.ndarray, basis: Any, weights: np.ndarray) -> np.ndarray:
        sums = np.zeros((_basis_tasks(out, weights.shape[1]), len(out)), out.dtype)
        vector.accumulate(len(sums), out, basis, np.ascontiguousarray(weights, out.dtype), sums)
        return sum_tasks(sums).real


def _sums(vectors: np.ndarray) -> np.ndarray:
    """Room for each task's share of one sum for each vector."""
    return np.empty((task_count(vectors.size), len(vectors)), vectors.dtype)


def _scalar_type(vectors: np.ndarray) -> Callable[[Any], Any]:
    """A function that gives every coefficient one type, so that a kernel compiles once."""
    if len(vectors) > 1:
        return lambda factor: np.full(len(vectors), factor, vectors.dtype)
    return complex if vectors.dtype.kind == "c" else float


def _basis_tasks(vectors: np.ndarray, count: int) -> int:
    """Tasks for a pass over `count` such vectors, each with a long enough piece to stream."""
    return task_count(vectors.size * min(count, 4))
