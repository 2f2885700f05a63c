"""Brings a matrix to a GPU, checks it there, and chooses the layout in which that holds it."""

from typing import Final

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from ..algebra import StoredMatrix
from ..arrays import Array, as_tensor, dtype_of
from .bsr.launch import BlockPattern
from .bsr.layout import Blocks
from .csr.indexing import by_rows, expanded, index_dtype, transposed
from .csr.launch import SlicedPattern
from .matrix import DTYPES, CudaMatrix
from .pattern import CudaPattern
from .transfer import download, upload

# The tensor cores take 16 by 16 at least. Blocks that would fill little of that go entry by entry.
_SHORTEST_SIDE: Final = 8


def admit(
    device: torch.device, matrix: StoredMatrix, dtype: np.dtype
) -> tuple[CudaMatrix, Tensor | None]:
    """`ResidentAlgebra.admit`."""
    if dtype.name not in DTYPES:
        raise TypeError(
            f"the matrix would be {dtype} on the GPU, which holds {', '.join(DTYPES)}; "
            "pass one of those as dtype="
        )
    if not _have_right_forms(matrix):
        raise IndexError("the arrays do not fit each other and the shape")
    format, (m, n) = matrix.format, matrix.shape
    first, second = (_table(table, device) for table in matrix.tables)
    if format == "coo":
        stored = len(first)
        _check_range(first, m)
        _check_range(second, n)
    else:
        stored = _check_pointers(second, len(first))
        first, width = first[:stored], matrix.data.shape[2] if format == "bsr" else 1
        _check_range(first, m if format == "csc" else n // width)
    data = _resident(matrix.data[:stored], device)
    if format == "csr":
        return CudaMatrix(SlicedPattern(first, second, (m, n)), data, dtype), None
    if format == "bsr":
        return _of_blocks(data, first, second, (m, n), dtype), None
    places, indices, indptr = (by_rows if format == "coo" else transposed)(first, second, m)
    slots = torch.empty_like(places, dtype=index_dtype(stored))
    slots[places] = torch.arange(stored, dtype=slots.dtype, device=device)
    return CudaMatrix(SlicedPattern(indices, indptr, (m, n)), data[places], dtype), slots


def _of_blocks(
    data: Tensor, indices: Tensor, indptr: Tensor, shape: tuple[int, int], dtype: np.dtype
) -> CudaMatrix:
    # The values live on the device alone; the host keeps their shape.
    blank = np.broadcast_to(np.zeros((), bool), data.shape)
    structure = scipy.sparse.bsr_array((blank, download(indices), download(indptr)), shape)
    pattern: CudaPattern
    if min(blocksize := structure.blocksize) >= _SHORTEST_SIDE:
        blocks = Blocks(shape, blocksize, structure.indices, structure.indptr)
        pattern, data = BlockPattern(blocks, data.device), data.clone()
    else:
        places, columns, starts = expanded(indices, indptr, blocksize, shape[1])
        pattern = SlicedPattern(columns, starts, shape, places)
    return CudaMatrix(pattern, data.view(-1), dtype, structure)


def _resident(array: Array, device: torch.device) -> Tensor:
    """A contiguous tensor, on the caller's own memory if that is the device's."""
    if isinstance(array, np.ndarray):
        return upload(array, device)
    return as_tensor(array).to(device).resolve_conj().resolve_neg().contiguous()


def _table(array: Array, device: torch.device) -> Tensor:
    table = _resident(array, device)
    return table if table.dtype in (torch.int32, torch.int64) else table.long()


def _have_right_forms(matrix: StoredMatrix) -> bool:
    format, data, (first, second), (m, n) = matrix
    if any(table.ndim != 1 or dtype_of(table).kind not in "iu" for table in matrix.tables):
        return False
    if data.ndim != (3 if format == "bsr" else 1) or len(data) != len(first):
        return False
    height, width = data.shape[1:] or (1, 1)
    if not (height and width) or m % height or n % width:
        return False
    return bool(len(second) == {"coo": len(first), "csc": n + 1}.get(format, m // height + 1))


def _check_pointers(indptr: Tensor, room: int) -> int:
    """The number of entries, if `indptr` rises from 0 to at most `room`."""
    falls = (indptr[1:] < indptr[:-1]).any()
    has_fallen, first, last = torch.stack([falls, indptr[0], indptr[-1]]).tolist()
    if has_fallen or first or last > room:
        raise IndexError("indptr is out of order or out of range")
    return int(last)


def _check_range(indices: Tensor, extent: int) -> None:
    least, most = torch.stack(indices.aminmax()).tolist() if len(indices) else (0, -1)
    if least < 0 or most >= extent:
        raise IndexError("an index is out of range")
