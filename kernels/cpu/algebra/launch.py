"""`SparseAlgebra` on the thread pool. Rows may be unsorted, and a product's are."""

import mmap
from typing import Final

import numpy as np
from numpy.typing import NDArray

from ...algebra import CsrArrays, HostCsr, SparseAlgebra
from ...arrays import HostMatrix, csr_array
from ...host import canonical
from ...indexing import index_dtype
from ...interface import Packed
from ...runtime.copying import cleared
from ...runtime.operands import for_kernels
from ...runtime.pool import get_num_threads, task_count
from ..csr.launch import Sliced
from ..csr.layout import slice_rows
from ..multigrid.launch import CpuAggregator
from ..packing import pack
from ..survey import launch as survey
from . import kernels

# The entries that a thread takes from a pool at once. No coarse level is of use with a longer row.
_PAGE: Final = 1 << 16
_SMALL: Final = 1 << 18


class CpuAlgebra(SparseAlgebra[np.ndarray]):
    aggregator = CpuAggregator()

    def put(self, matrix: HostMatrix) -> HostCsr:
        stored = int(matrix.indptr[-1])
        dtype = index_dtype(stored, *matrix.shape)
        indices = for_kernels(matrix.indices[:stored], dtype)
        indptr = for_kernels(matrix.indptr, dtype)
        return CsrArrays(for_kernels(matrix.data[:stored]), indices, indptr, matrix.shape)

    def get(self, A: HostCsr) -> HostMatrix:
        return csr_array(A[:3], A.shape)

    def pack(self, A: HostCsr) -> Packed[np.ndarray, np.ndarray]:
        # A small level would gain nothing from a layout of its own but a kernel to compile.
        if 0 < len(A.data) < _SMALL and A.shape[1] < 1 << 32:
            return Sliced(A.shape, *slice_rows(A.shape, *A[:3]))
        return pack(self.get(A), A.data.dtype, "auto")

    def unpack(self, packed: Packed[np.ndarray, np.ndarray], dtype: np.dtype) -> HostCsr:
        return self.put(canonical(packed.unpack(), dtype))

    def multiply(self, A: HostCsr, B: HostCsr, pattern: HostCsr | None = None) -> HostCsr:
        m, n = A.shape[0], B.shape[1]
        threads = _threads_for(len(A.data) * (1 + len(B.data) // max(B.shape[0], 1)), n)
        if pattern is None:
            # The margin keeps the threads' rows on cache lines of their own.
            marks = cleared((threads, n + 16), index_dtype(m + 1))
            lengths = np.empty(m + 1, B.indices.dtype)
            kernels.count_product(threads, A[1:3], B[1:3], lengths[:m], marks, _queue(m, threads))
            C = wanted = _room_for(_indptr_of(lengths, n), A.data.dtype, n)
        else:
            C = pattern._replace(data=np.empty(len(pattern.indices), A.data.dtype))
            wanted = C._replace(indices=C.indices[:0])
        scratch = _scratch(threads, n, n, B)
        kernels.fill_product(threads, A[:3], B[:3], n, wanted[:3], scratch, _queue(m, threads))
        return C

    def galerkin(self, R: HostCsr, A: HostCsr, P: HostCsr, most: int) -> HostCsr | None:
        """In one pass, with no `A P` in memory. Only the pages that it fills take any."""
        (m, n), dtype = R.shape, np.promote_types(A.indices.dtype, P.indices.dtype)
        A, P = (M._replace(indices=M.indices.astype(dtype, copy=False)) for M in (A, P))
        threads = _threads_for(4 * len(A.data), n + m)
        room = 2 * most + threads * _PAGE  # A page may end half empty.
        pool = np.empty(room, A.data.dtype), np.empty(room, dtype)
        places = firsts, lengths = np.empty(m, np.int64), np.empty(m + 1, dtype)
        queues = np.append(_queue(m, threads), [0, _PAGE])
        scratch = _scratch(threads, max(m, n), m + n, A)
        try:
            kernels.triple_product(threads, R[:3], A[:3], P[:3], scratch, pool, places, queues)
        except IndexError:
            return None
        if (indptr := _indptr_of(lengths, m))[-1] > most:
            return None
        C = _room_for(indptr, A.data.dtype, m)
        kernels.collect_rows(task_count(len(C.data)), pool, firsts, C[:3])
        return C

    def transpose(self, A: HostCsr) -> HostCsr:
        m, n = A.shape
        tasks = _threads_for(len(A.data), n)
        cursors = cleared((tasks, n + 1), A.indptr.dtype)
        kernels.count_columns(tasks, A.indices, A.indptr, cursors)
        kernels.running_total(cursors)
        transposed = _room_for(cursors[0].copy(), A.data.dtype, m)
        kernels.scatter_columns(tasks, A[:3], cursors, transposed[:3])
        return transposed

    def diagonal(self, A: HostCsr) -> np.ndarray:
        return survey.diagonal(A)

    def scale(self, A: HostCsr, rows: np.ndarray, columns: np.ndarray, dtype: np.dtype) -> HostCsr:
        out = np.empty(len(A.data), dtype)
        kernels.scale(task_count(len(out)), A[:3], for_kernels(rows), for_kernels(columns), out)
        return A._replace(data=out)


def _threads_for(work: int, columns: int) -> int:
    """Each thread has scratch as long as a row, which must not outweigh its share of the work."""
    return max(1, min(get_num_threads(), task_count(work), work // max(columns, 1)))


def _queue(rows: int, threads: int) -> NDArray[np.int64]:
    return np.array([0, max(1, min(rows // (16 * threads), 1024))])


def _scratch(threads: int, width: int, longest: int, like: HostCsr) -> tuple[np.ndarray, ...]:
    """Each thread's dense rows of sums and marks, and its lists of values and columns.

    Few of their pages are touched, and only those take memory. NumPy would ask for huge ones.
    """
    sizes = [2 * width + 128] * 2 + [longest + 2 * kernels.BATCH] * 2
    dtypes = like.data.dtype, np.dtype(np.int8), like.data.dtype, like.indices.dtype
    try:
        return tuple(
            np.ndarray((threads, size), dtype, mmap.mmap(-1, threads * size * dtype.itemsize))
            for size, dtype in zip(sizes, dtypes, strict=True)
        )
    except OSError as error:
        raise MemoryError(f"no room for the scratch rows of {threads} threads") from error


def _indptr_of(lengths: np.ndarray, width: int) -> np.ndarray:
    """In their place, unless it takes a wider type. `lengths` has one to spare."""
    indptr = lengths.astype(index_dtype(lengths[:-1].sum(), len(lengths), width), copy=False)
    kernels.running_total(indptr[None])
    return indptr


def _room_for(indptr: np.ndarray, dtype: np.dtype, width: int) -> HostCsr:
    data, indices = np.empty(indptr[-1], dtype), np.empty(indptr[-1], indptr.dtype)
    return CsrArrays(data, indices, indptr, (len(indptr) - 1, width))
