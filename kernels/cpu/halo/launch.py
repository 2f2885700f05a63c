"""What NumPy does in several passes, each with a temporary as long as the matrix."""

from collections.abc import Callable

import numpy as np

from ...algebra import CsrArrays, HostCsr
from ...indexing import index_dtype
from ...runtime.operands import for_kernels
from ...runtime.pool import task_count
from . import kernels


def cut(A: HostCsr, entries: np.ndarray, columns: range) -> tuple[HostCsr, np.ndarray]:
    """A copy of `A[:, columns]`, and the `indptr` of the other `entries`, whose places rise."""
    dtype, stored = index_dtype(len(A.data), A.shape[0], len(columns)), len(A.data) - len(entries)
    indptr, gone = np.empty(len(A.indptr), dtype), np.empty(len(A.indptr), dtype)
    rest = np.empty(stored, A.data.dtype), np.empty(stored, dtype), indptr
    kernels.cut(tuple(map(for_kernels, A[:3])), entries, columns.start, rest, gone)
    return CsrArrays(*rest, (A.shape[0], len(columns))), gone


def within(A: HostCsr, entries: np.ndarray, grades: np.ndarray) -> np.ndarray:
    """The grades with which a process aggregates on its own, if `entries` lead to others' rows.

    Those are weak. So is all of a row with most of its neighbours elsewhere, which must wait.
    """
    kernels.weaken(A.indptr, entries, grades := grades.copy())
    return grades


def appended(A: HostCsr, rows: np.ndarray, B: HostCsr) -> HostCsr:
    """`A` with each row i of `B` at the end of its row `rows[i]`. Those may repeat."""
    dtype = np.promote_types(B.indices.dtype, index_dtype(len(A.data) + len(B.data)))
    lengths, indptr = np.diff(B.indptr).astype(dtype), np.zeros(len(A.indptr), dtype)
    np.add.at(indptr, rows + 1, lengths)
    np.cumsum(indptr, out=indptr)
    indptr += A.indptr
    C = CsrArrays(np.empty(indptr[-1], A.data.dtype), np.empty(indptr[-1], dtype), indptr, A.shape)
    kernels.spread_rows(task_count(len(A.data)), A[:3], C[:3])
    order, starts = np.argsort(rows, kind="stable"), np.empty(len(rows), dtype)
    starts[order] = A.indptr[rows[order] + 1] + lengths[order].cumsum() - lengths[order]
    added = for_kernels(B.data), for_kernels(B.indices, dtype), for_kernels(B.indptr, dtype)
    kernels.spread_rows(task_count(len(B.data)), added, (C.data, C.indices, starts))
    return C


def unique(
    keys: np.ndarray, rename: Callable[[np.ndarray], np.ndarray] = np.asarray
) -> tuple[np.ndarray, np.ndarray]:
    """`np.unique(rename(keys))` with its inverse. Only the distinct keys are renamed and sorted."""
    dtype = index_dtype(len(keys))
    table = np.zeros(1 << (3 * len(keys) // 2).bit_length(), dtype)
    found, labels = np.empty_like(keys), np.empty(len(keys), dtype)
    found = rename(found[: kernels.label(for_kernels(keys), table, found, labels)])
    order, places = np.argsort(found), np.empty(len(found), dtype)
    places[order] = np.arange(len(order))
    return found[order], places.take(labels)
