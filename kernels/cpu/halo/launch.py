"""What NumPy does in several passes, each with a temporary as long as the matrix."""

import numpy as np

from ...algebra import CsrArrays, HostCsr
from ...indexing import index_dtype
from ...runtime.operands import for_kernels
from ...runtime.pool import task_count
from . import kernels


def cut(A: HostCsr, columns: range) -> tuple[HostCsr, HostCsr]:
    """Copies of `A[:, columns]` and of the other entries, whose indices stay as they are."""
    arrays, bounds = tuple(map(for_kernels, A[:3])), (columns.start, columns.stop)
    tasks, dtype = task_count(len(A.data)), index_dtype(len(A.data), A.shape[0], len(columns))
    gone = np.zeros(len(A.indptr), dtype)
    kernels.count_outside(tasks, *arrays[1:], *bounds, gone[1:])
    np.cumsum(gone, out=gone)
    inside = _empty(A, np.subtract(A.indptr, gone, dtype=dtype), dtype)
    outside = _empty(A, gone, A.indices.dtype)
    kernels.cut(tasks, arrays, *bounds, inside[:3], outside[:3])
    return inside._replace(shape=(A.shape[0], len(columns))), outside


def appended(A: HostCsr, rows: np.ndarray, B: HostCsr) -> HostCsr:
    """`A` with each row i of `B` at the end of its row `rows[i]`. Those may repeat."""
    dtype = np.promote_types(B.indices.dtype, index_dtype(len(A.data) + len(B.data)))
    lengths, indptr = np.diff(B.indptr).astype(dtype), np.zeros(len(A.indptr), dtype)
    np.add.at(indptr, rows + 1, lengths)
    np.cumsum(indptr, out=indptr)
    C = _empty(A, np.add(indptr, A.indptr, out=indptr), dtype)
    kernels.spread_rows(task_count(len(A.data)), A[:3], C[:3])
    order, starts = np.argsort(rows, kind="stable"), np.empty(len(rows), dtype)
    starts[order] = A.indptr[rows[order] + 1] + lengths[order].cumsum() - lengths[order]
    added = for_kernels(B.data), for_kernels(B.indices, dtype), for_kernels(B.indptr, dtype)
    kernels.spread_rows(task_count(len(B.data)), added, (C.data, C.indices, starts))
    return C


def unique(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`np.unique` with its inverse, for indices that repeat: only the distinct ones are sorted."""
    dtype, count = index_dtype(len(keys)), np.zeros(1, np.int64)
    table = np.zeros(1 << (3 * len(keys) // 2).bit_length(), dtype)
    found, labels = np.empty_like(keys), np.empty(len(keys), dtype)
    kernels.label(1, for_kernels(keys), table, found, labels, count)
    order = np.argsort(found[: count[0]])
    places = np.empty(len(order), dtype)
    places[order] = np.arange(len(order))
    return found[order], places.take(labels)


def _empty(like: HostCsr, indptr: np.ndarray, dtype: np.dtype) -> HostCsr:
    data, indices = (np.empty(indptr[-1], kind) for kind in (like.data.dtype, dtype))
    return CsrArrays(data, indices, indptr, like.shape)
