"""Aggregation on the thread pool: greedy, within bands of rows at once and then along their seams.

P. Vaněk, J. Mandel and M. Brezina, Computing 56 (1996), 179-196.
"""

from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from ...algebra import JOINING_ROUNDS, Aggregator, CsrArrays, HostCsr, Strength
from ...runtime.pool import task_count
from . import kernels

# Seams make for uneven aggregates, so bands are wide. The thread count plays no part in them.
_BAND_ROWS: Final = 1 << 17
_MOST_BANDS: Final = 16


class CpuAggregator(Aggregator[NDArray[Any]]):
    def strength(
        self, A: HostCsr, diagonal: NDArray[Any], threshold: float
    ) -> Strength[NDArray[Any]]:
        n, tasks = A.shape[0], task_count(len(A.data))
        roots, grades, sums = np.empty(n), np.empty(len(A.data), np.int8), np.empty((2, n))
        kernels.find_largest(tasks, A[:3], diagonal, roots)
        kernels.grade(tasks, A[:3], diagonal, roots, threshold, grades, sums)
        return Strength(grades, *sums)

    def aggregate(self, A: HostCsr, grades: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        n, index_dtype = A.shape[0], A.indices.dtype
        owners, done = np.full(n, -1, index_dtype), np.zeros(n, np.int8)
        for bands in sorted({1, min(1 + n // _BAND_ROWS, _MOST_BANDS)}, reverse=True):
            kernels.choose_roots(bands, A.indices, A.indptr, grades, owners, done)
        roots = np.flatnonzero(owners == np.arange(n, dtype=index_dtype))
        rest = np.flatnonzero(owners < 0)
        for _ in range(JOINING_ROUNDS):
            chosen = np.empty(len(rest), index_dtype)
            kernels.join(task_count(8 * len(rest)), A[:3], grades, owners, rest, chosen)
            owners[rest], before, rest = chosen, len(rest), rest[chosen < 0]
            if len(rest) in (0, before):
                break
        numbers = np.empty(n + 1, index_dtype)
        numbers[roots], numbers[-1] = np.arange(len(roots)), -1
        return numbers.take(owners), roots

    def jacobi(
        self, A: HostCsr, grades: NDArray[Any], factors: NDArray[Any], centre: float
    ) -> HostCsr:
        tasks, indptr = task_count(len(A.data)), np.zeros_like(A.indptr)
        kernels.count_strong(tasks, A.indptr, grades, indptr[1:])
        stored = np.cumsum(indptr, out=indptr)[-1]
        S = CsrArrays(
            np.empty(stored, A.data.dtype), np.empty(stored, indptr.dtype), indptr, A.shape
        )
        kernels.fill_jacobi(tasks, A[:3], grades, factors, centre, S[:3])
        return S
