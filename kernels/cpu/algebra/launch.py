"""`SparseAlgebra` on the thread pool. Rows may be unsorted, and a product's are."""

from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from ...algebra import CsrArrays, HostCsr, SparseAlgebra
from ...arrays import HostMatrix, csr_array
from ...host import canonical
from ...interface import Packed
from ...runtime.operands import for_kernels
from ...runtime.pool import get_num_threads, task_count
from ..csr.launch import Sliced
from ..csr.layout import slice_rows
from ..multigrid.launch import CpuAggregator
from ..packing import pack
from . import kernels

# The entries that a thread takes from a pool at once. No coarse level is of use with a longer row.
_PAGE: Final = 1 << 16
_SMALL: Final = 1 << 18


class CpuAlgebra(SparseAlgebra[NDArray[Any]]):
    aggregator = CpuAggregator()

    def put(self, matrix: HostMatrix) -> HostCsr:
        stored = int(matrix.indptr[-1])
        index_dtype = _index_dtype(stored, *matrix.shape)
        pattern = (
            for_kernels(array, index_dtype) for array in (matrix.indices[:stored], matrix.indptr)
        )
        return CsrArrays(
            for_kernels(matrix.data[:stored]), next(pattern), next(pattern), matrix.shape
        )

    def get(self, A: HostCsr) -> HostMatrix:
        return csr_array(A[:3], A.shape)

    def pack(self, A: HostCsr) -> Packed[NDArray[Any], NDArray[Any]]:
        # A small level would gain nothing from a layout of its own but a kernel to compile.
        if 0 < len(A.data) < _SMALL and A.shape[1] < 1 << 32:
            return Sliced(A.shape, *slice_rows(A.shape, *A[:3]))
        return pack(self.get(A), A.data.dtype, "auto")

    def unpack(self, packed: Packed[NDArray[Any], NDArray[Any]], dtype: np.dtype[Any]) -> HostCsr:
        return self.put(canonical(packed.unpack(), dtype))

    def multiply(self, A: HostCsr, B: HostCsr, pattern: HostCsr | None = None) -> HostCsr:
        m, n = A.shape[0], B.shape[1]
        work = len(A.data) * (1 + len(B.data) // max(B.shape[0], 1))
        threads = _threads_for(work, n)
        step = max(1, min(m // (16 * threads), 1024))
        marks_dtype = _index_dtype(m + 1)
        if pattern is None:
            indptr, marks = np.zeros(m + 1, np.int64), np.zeros((threads, n + 16), marks_dtype)
            kernels.count_product(threads, A[1:3], B[1:3], indptr[1:], marks, np.array([0, step]))
            stored = int(np.cumsum(indptr, out=indptr)[-1])
            indptr = indptr.astype(_index_dtype(stored, m, n), copy=False)
            indices = np.empty(stored, indptr.dtype)
        else:
            indices, indptr = pattern.indices, pattern.indptr
        C = CsrArrays(np.empty(len(indices), A.data.dtype), indices, indptr, (m, n))
        # The margin keeps the threads' rows on cache lines of their own.
        scratch = (
            np.zeros((threads, n + 16), t) for t in (marks_dtype, A.data.dtype, indices.dtype)
        )
        kernels.fill_product(
            threads, A[:3], B[:3], C[:3], pattern is None, *scratch, np.array([0, step])
        )
        return C

    def galerkin(self, R: HostCsr, A: HostCsr, P: HostCsr, most: int) -> HostCsr | None:
        """In one pass, with no `A P` in memory. Only the pages that it fills take any."""
        (m, n), dtype, index_dtype = R.shape, A.data.dtype, A.indices.dtype
        threads, page = _threads_for(4 * len(A.data), n + m), _PAGE
        room = 2 * most + threads * page  # A page may end half empty.
        pool = np.empty(room, dtype), np.empty(room, index_dtype)
        kinds = index_dtype, dtype, index_dtype, dtype
        scratch = tuple(np.zeros((threads, n + m + 32), kind) for kind in kinds)
        places = np.empty((2, m), np.int64)
        queues = np.array([0, max(1, min(m // (16 * threads), 256)), 0, page])
        try:
            kernels.triple_product(threads, R[:3], A[:3], P[:3], scratch, pool, places, queues)
        except IndexError:
            return None
        del scratch
        indptr = np.concatenate([[0], np.cumsum(places[1])])
        if (stored := int(indptr[-1])) > most:
            return None
        indptr = indptr.astype(_index_dtype(stored, m), copy=False)
        C = CsrArrays(np.empty(stored, dtype), np.empty(stored, indptr.dtype), indptr, (m, m))
        kernels.collect_rows(task_count(stored), pool, places[0], C[:3])
        return C

    def transpose(self, A: HostCsr) -> HostCsr:
        m, n = A.shape
        tasks = _threads_for(len(A.data), n)
        cursors = np.zeros((tasks + 1, n), A.indptr.dtype)
        kernels.count_columns(tasks, A.indices, A.indptr, cursors[1:])
        indptr = np.zeros(n + 1, A.indptr.dtype)
        np.cumsum(cursors.sum(0, indptr.dtype), out=indptr[1:])
        cursors[0] = indptr[:-1]
        for task in range(1, tasks):
            cursors[task] += cursors[task - 1]
        transposed = CsrArrays(np.empty_like(A.data), np.empty_like(A.indices), indptr, (n, m))
        kernels.scatter_columns(tasks, A[:3], cursors, transposed[:3])
        return transposed

    def diagonal(self, A: HostCsr) -> NDArray[Any]:
        out = np.empty(A.shape[0], A.data.dtype)
        kernels.diagonal(task_count(len(A.data)), A[:3], out)
        return out

    def scale(
        self, A: HostCsr, rows: NDArray[Any], columns: NDArray[Any], dtype: np.dtype[Any]
    ) -> HostCsr:
        out = np.empty(len(A.data), dtype)
        kernels.scale(task_count(len(out)), A[:3], for_kernels(rows), for_kernels(columns), out)
        return A._replace(data=out)


def _threads_for(work: int, columns: int) -> int:
    """Each thread has scratch as long as a row, which must not outweigh its share of the work."""
    return max(1, min(get_num_threads(), task_count(work), work // max(columns, 1)))


def _index_dtype(*sizes: int) -> np.dtype[Any]:
    return np.dtype(np.int32 if max(sizes) < 1 << 31 else np.int64)
