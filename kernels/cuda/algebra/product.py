"""Sparse times sparse on a GPU, in bands of rows whose workspace is bounded."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Final

import torch
from torch import Tensor

from ...algebra import CsrArrays
from ...arrays import making_valid_sparse_tensors
from ..csr.indexing import index_dtype, indptr_of, offsets_of, rows_of
from ..interpreter import INTERPRETED
from ..launching import ceil_div, launch
from . import kernels

# The workspace is some tens of bytes for each term `a_ik b_kj` of a band.
_TERMS_AT_ONCE: Final = 1 << 25
_SHORT_ROW: Final = 12
_LANES: Final = 64


def multiply(A: CsrArrays[Tensor], B: CsrArrays[Tensor]) -> CsrArrays[Tensor]:
    """`A B`, with sorted rows."""
    shape = A.shape[0], B.shape[1]
    # Torch hands cuSPARSE 32-bit indices, whatever they were.
    has_library = not INTERPRETED and index_dtype(len(B.data), *B.shape, *shape) is torch.int32
    # cuSPARSE gives up at some hundreds of millions of terms, which a single row can have.
    most = 2 * _TERMS_AT_ONCE if has_library else 0
    bands = [
        _by_cusparse(band, B) if 0 < terms <= most else _by_sorting(band, B, terms)
        for band, terms in _bands(A, B)
    ]
    dtype = index_dtype(sum(len(band.data) for band in bands), *shape)
    if len(bands) == 1:
        data, indices, indptr, _ = bands[0]
        return CsrArrays(data, indices.to(dtype), indptr.to(dtype), shape)
    indptr = offsets_of(torch.cat([band.indptr.diff() for band in bands]), dtype)
    indices = torch.cat([band.indices for band in bands]).to(dtype)
    return CsrArrays(torch.cat([band.data for band in bands]), indices, indptr, shape)


def fill(
    A: CsrArrays[Tensor], B: CsrArrays[Tensor], indices: Tensor, indptr: Tensor
) -> CsrArrays[Tensor]:
    """`A B` on a sorted pattern that is known to hold it."""
    m, data = A.shape[0], A.data.new_zeros(len(indices))
    width = 4 if len(B.data) <= _SHORT_ROW * B.shape[0] else 32
    rows = _LANES // width
    programs = ceil_div(m, rows) if len(data) else 0
    pointers, arrays = (*A[1:3], *B[1:3], indices, indptr), (A.data, B.data, data)
    launch(kernels.fill_product, programs, data.device, pointers, arrays, (m, rows, width), warps=2)
    return CsrArrays(data, indices, indptr, (m, B.shape[1]))


def _bands(A: CsrArrays[Tensor], B: CsrArrays[Tensor]) -> Iterator[tuple[CsrArrays[Tensor], int]]:
    """Consecutive rows of `A`, and their terms: `_TERMS_AT_ONCE` at most, and one row's more."""
    counts = B.indptr.diff().index_select(0, A.indices)
    if (total := int(counts.sum())) <= _TERMS_AT_ONCE:
        yield A, total
        return
    before = offsets_of(counts, torch.int64).index_select(0, A.indptr)
    del counts
    marks = torch.arange(0, total, _TERMS_AT_ONCE, device=before.device)
    tops = torch.cat([torch.searchsorted(before, marks), marks.new_full((1,), A.shape[0])])
    edges = torch.stack([tops, A.indptr[tops], before[tops]], 1).tolist()
    for (top, first, done), (bottom, last, due) in pairwise(edges):
        if bottom > top:
            # Copies are aligned, which spares the kernels a variant for each offset.
            arrays = A.data[first:last].clone(), A.indices[first:last].clone()
            indptr = A.indptr[top : bottom + 1] - first
            yield CsrArrays(*arrays, indptr, (bottom - top, A.shape[1])), due - done


def _by_cusparse(A: CsrArrays[Tensor], B: CsrArrays[Tensor]) -> CsrArrays[Tensor]:
    """cuSPARSE promises sorted rows, and the same bits on every run."""
    with making_valid_sparse_tensors(), torch.autocast("cuda", enabled=False):
        left, right = (
            torch.sparse_csr_tensor(
                indptr, indices, data, shape, device=data.device, check_invariants=False
            )
            for data, indices, indptr, shape in (A, B)
        )
        C = left @ right
    return CsrArrays(C.values(), C.col_indices(), C.crow_indices(), (A.shape[0], B.shape[1]))


def _by_sorting(A: CsrArrays[Tensor], B: CsrArrays[Tensor], terms: int) -> CsrArrays[Tensor]:
    """List the position of every term, and sort out those that repeat."""
    m, n = A.shape[0], max(B.shape[1], 1)
    if m * n >= 1 << 63:
        raise ValueError(f"the product has shape {(m, n)}; expected under 2**63 elements on a GPU")
    firsts = B.indptr.index_select(0, A.indices)
    offsets = offsets_of(B.indptr.diff().index_select(0, A.indices), torch.int64)
    entry = rows_of(offsets, terms)
    source = torch.arange(terms, device=entry.device).add_((firsts - offsets[:-1])[entry])
    keys = (rows_of(A.indptr, len(A.data)).long() * n)[entry].add_(B.indices[source]).unique()
    dtype = index_dtype(len(keys), m, n)
    return fill(A, B, (keys % n).to(dtype), indptr_of(keys // n, m).to(dtype))
