"""Bringing any format into the CSR or BSR that back ends pack, while tracking where values go."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from sparsekit.kernels.arrays import HostMatrix, with_data
from sparsekit.kernels.indexing import index_dtype


@dataclass(frozen=True)
class Arrangement:
    """A CSR or BSR matrix, and for each of the source's values its place in the matrix's.

    `slots` is None when the order is unchanged. Slots repeat only where duplicates share a block.
    """

    matrix: HostMatrix
    slots: np.ndarray | None = None

    def converted(self, convert: Callable[[Any], HostMatrix]) -> "Arrangement":
        """Apply a SciPy conversion that only moves entries, learning how from numbered ones."""
        data = self.matrix.data
        numbers = np.arange(data.size, dtype=index_dtype(data.size))
        numbered = with_data(self.matrix, numbers.reshape(data.shape))
        numbered.has_canonical_format = True  # Keeps SciPy from summing duplicates.
        result = convert(numbered)
        slots = np.empty_like(numbers)
        slots[result.data.ravel()] = numbers
        return self._then(with_data(result, data.ravel()[result.data]), slots)

    def blocked(self, blocksize: tuple[int, int]) -> "Arrangement":
        """A CSR matrix as dense blocks, filled up with zeros."""
        (m, n), (height, width) = self.matrix.shape, blocksize
        entries = self.matrix.tocoo()
        block_rows, rows = np.divmod(entries.row.astype(np.int64), height)
        block_columns, columns = np.divmod(entries.col, width)
        across = max(n // width, 1)
        blocks, block_of = np.unique(block_rows * across + block_columns, return_inverse=True)
        slots = (block_of * height + rows) * width + columns
        data = place(entries.data, slots, len(blocks) * height * width).reshape(-1, *blocksize)
        indptr = np.searchsorted(blocks, np.arange(m // height + 1) * across)
        return self._then(scipy.sparse.bsr_array((data, blocks % across, indptr), (m, n)), slots)

    def _then(self, matrix: HostMatrix, slots: np.ndarray) -> "Arrangement":
        return Arrangement(matrix, slots if self.slots is None else slots[self.slots])


def arrange(matrix: HostMatrix, layout: str, blocksize: object) -> Arrangement:
    """A valid CSR, CSC, COO or BSR array in the format that `layout` and `blocksize` ask for."""
    if layout not in ("auto", "csr", "bsr"):
        raise ValueError(f"layout is {layout!r}; expected 'auto', 'csr' or 'bsr'")
    if blocksize is not None:
        if layout == "csr":
            raise ValueError("blocksize is given, but layout is 'csr'; pass layout='bsr'")
        blocksize = block_shape(blocksize, matrix.shape)
    result = Arrangement(matrix)
    if matrix.format == "bsr" and layout != "csr" and blocksize in (None, matrix.blocksize):
        return result
    if matrix.format != "csr":
        result = result.converted(lambda numbered: numbered.tocsr())
    if layout == "bsr" and blocksize is None:
        blocksize = result.matrix.tobsr().blocksize
    return result if blocksize is None else result.blocked(blocksize)


def is_kept_as_stored(matrix: HostMatrix, layout: str, blocksize: object) -> bool:
    """Whether `arrange` would neither make blocks nor break them up."""
    return blocksize is None and layout in ("auto", own_layout(matrix))


def own_layout(matrix: HostMatrix) -> str:
    """The layout that keeps a matrix as it is stored, and so takes no search for a better one."""
    return "bsr" if matrix.format == "bsr" else "csr"


def place(values: np.ndarray, slots: np.ndarray, size: int) -> np.ndarray:
    """`size` values, each the sum of those whose slot it is."""
    placed = np.zeros(size, values.dtype)
    np.add.at(placed, slots, values)
    return placed


def block_shape(blocksize: Any, shape: tuple[int, ...]) -> tuple[int, int]:
    """A user's `blocksize` as a pair that divides `shape`."""
    try:
        height, width = map(operator.index, np.broadcast_to(blocksize, 2))
    except (TypeError, ValueError):
        height = width = 0
    if height < 1 or width < 1:
        raise ValueError(f"blocksize is {blocksize!r}; expected one or two positive integers")
    if shape[0] % height or shape[1] % width:
        raise ValueError(
            f"blocksize {(height, width)} does not divide the shape {shape}; "
            "pad the matrix or choose another blocksize"
        )
    return height, width
