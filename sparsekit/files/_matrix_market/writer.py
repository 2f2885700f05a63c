"""Writing Matrix Market, a block at a time, with digits enough to read every value back."""

import io
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np
import scipy.io
import scipy.sparse

from sparsekit.kernels.host import without_duplicates

from .._assemble import Array

_ENTRIES_AT_ONCE = 1 << 20


def write_blocks(
    file: BinaryIO, matrix: Any, count: int, blocks: Iterable[tuple[Array, ...]]
) -> None:
    """Write `matrix`, whose `count` values, rows and columns come in `blocks`."""
    (field, written), (m, n) = _field(matrix.dtype), matrix.shape
    file.write(f"%%MatrixMarket matrix coordinate {field} general\n{m} {n} {count}\n".encode())
    for block in blocks:
        for start in range(0, len(block[0]), _ENTRIES_AT_ONCE):
            values, *coords = (array[start : start + _ENTRIES_AT_ONCE] for array in block)
            file.write(_body(scipy.sparse.coo_array((values.astype(written), coords), (m, n))))


def write_whole(file: BinaryIO, array: Any) -> None:
    """Write a sparse or dense matrix, or a vector as one column."""
    if scipy.sparse.issparse(array):
        # Duplicates of a narrow type may sum to another value than a reader's int64 would give.
        summed = without_duplicates(array) if array.dtype.kind in "biu" else array
        entries = summed.tocoo(copy=False)
        write_blocks(file, entries, entries.nnz, [(entries.data, *entries.coords)])
        return
    (field, written), (rows, columns) = _field(array.dtype), (*array.shape, 1)[:2]
    file.write(f"%%MatrixMarket matrix array {field} general\n{rows} {columns}\n".encode())
    if array.size:
        file.write(_body(array.astype(written).reshape(rows, columns)))


def _field(dtype: np.dtype) -> tuple[str, type[np.generic]]:
    """Readers parse to double precision, so the shortest float32 digits would change a value."""
    if dtype == np.uint64:
        return "unsigned-integer", np.uint64
    if dtype.kind in "biu":
        return "integer", np.int64
    return ("real", np.float64) if dtype.kind == "f" else ("complex", np.complex128)


def _body(block: Any) -> memoryview:
    """SciPy's text for `block`, from the line after the size line."""
    text = io.BytesIO()
    scipy.io.mmwrite(text, block, symmetry="general")
    text.seek(0)
    while text.readline().startswith(b"%"):
        pass
    return text.getbuffer()[text.tell() :]
