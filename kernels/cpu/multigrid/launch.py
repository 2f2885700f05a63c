"""Aggregation on the thread pool: greedy, within bands of rows at once and then along their seams.

P. Vaněk, J. Mandel and M. Brezina, Computing 56 (1996), 179-196.
"""

from collections.abc import Callable
from typing import Final

import numpy as np

from ...algebra import JOINING_ROUNDS, Aggregator, CsrArrays, HostCsr, Strength
from ...runtime.copying import cleared
from ...runtime.pool import task_count
from ..algebra.kernels import running_total
from . import kernels

# Seams make for uneven aggregates, so bands are wide. The thread count plays no part in them.
_BAND_ROWS: Final = 1 << 17
_MOST_BANDS: Final = 16


class CpuAggregator(Aggregator[np.ndarray]):
    def strength(
        self,
        A: HostCsr,
        diagonal: np.ndarray,
        threshold: float,
        by_column: Callable[[np.ndarray], np.ndarray] = np.asarray,
    ) -> Strength[np.ndarray]:
        """If `A` is only the first rows, `by_column` extends a vector of theirs to all rows."""
        n, tasks = A.shape[0], task_count(len(A.data))
        roots, grades, lumped = np.empty(n), np.empty(len(A.data), np.int8), np.empty_like(diagonal)
        kernels.find_largest(tasks, A[:3], diagonal, roots)
        kernels.grade(tasks, A[:3], diagonal, by_column(roots), threshold, grades, lumped)
        return Strength(grades, lumped)

    def aggregate(self, A: HostCsr, grades: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        n, tasks = A.shape[0], task_count(len(A.data))
        owners, states = cleared(n, A.indices.dtype), cleared(n, np.int8)
        for bands in sorted({1, min(1 + n // _BAND_ROWS, _MOST_BANDS)}, reverse=True):
            kernels.choose_roots(bands, A[:3], grades, owners, states)
        spare, left_free, free = np.empty_like(owners), np.empty(tasks, np.int64), n
        for _ in range(JOINING_ROUNDS):
            kernels.join(tasks, A[:3], grades, owners, spare, left_free)
            owners, spare, before, free = spare, owners, free, left_free.sum()
            if free in (0, before):
                break
        roots = np.flatnonzero(states == kernels.ROOT)
        spare[roots] = np.arange(len(roots), dtype=spare.dtype)
        kernels.renumber(tasks, owners, spare)
        return owners, roots

    def jacobi(
        self, A: HostCsr, grades: np.ndarray, diagonal: np.ndarray, weight: float
    ) -> HostCsr:
        tasks, indptr = task_count(len(A.data)), np.empty_like(A.indptr)
        kernels.count_strong(tasks, A.indptr, grades, indptr)
        stored = running_total(indptr[None])
        arrays = np.empty(stored, A.data.dtype), np.empty(stored, indptr.dtype), indptr
        kernels.fill_jacobi(tasks, A[:3], grades, diagonal, weight, arrays)
        return CsrArrays(*arrays, A.shape)
