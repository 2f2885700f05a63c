"""A matrix in an HDF5 file, once its convention has been translated."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparsekit.kernels.indexing import index_dtype

from ..._core.memory import require_memory
from .._assemble import Array, completed, compressed, coordinates
from .._container import MatrixInfo
from .arrays import AnyArray, Computed, StoredArray


@dataclass(frozen=True)
class StoredSparse:
    """Entries in the order of a major axis: rows, or columns if `by_columns`.

    With `pointers` alone this is CSR, CSC or BSR; with `majors` alone, coordinates; and with both,
    a compressed matrix that lists only its non-empty rows or columns.
    """

    info: MatrixInfo
    by_columns: bool
    values: AnyArray
    minors: AnyArray
    pointers: StoredArray | None = None
    majors: StoredArray | None = None
    blocksize: tuple[int, ...] = ()
    symmetry: str = "general"

    def __post_init__(self) -> None:
        block = math.prod(self.blocksize)
        if self.values.size != self.minors.size * block:
            raise ValueError(
                f"there are {self.values.size:,} values and {self.minors.size:,} indices; "
                f"expected {block} value{'s' * (block > 1)} for each index"
            )
        lines = self.info.shape[self.by_columns] // (*self.blocksize, 1)[0]
        lines = lines if self.majors is None else self.majors.size
        if self.pointers is not None and self.pointers.size != lines + 1:
            raise ValueError(
                f"there are {self.pointers.size:,} pointers; expected {lines + 1:,} for a "
                f"{self.info.format.upper()} matrix of shape {self.info.shape}"
            )

    @property
    def arrays(self) -> list[AnyArray]:
        arrays = (self.values, self.minors, self.pointers, self.majors)
        return [array for array in arrays if array is not None]

    @property
    def streamable(self) -> bool:
        return self.info.format in ("csr", "csc") and self.symmetry == "general"

    def read(self) -> Any:
        for array in self.arrays:
            array.check()
        nbytes = sum(array.size * array.dtype.itemsize for array in self.arrays)
        remedy = "stream it with sparsekit.open" if self.streamable else "use a larger machine"
        require_memory(nbytes if self.symmetry == "general" else 4 * nbytes, "the matrix", remedy)

        values, minors = self.values.read(), self.minors.read()
        shape, format = self.info.shape, self.info.format
        if self.majors is None:
            assert self.pointers is not None
            values = values.reshape(len(minors), *self.blocksize)
            matrix = compressed(format, values, minors, self.pointers.read(), shape)
            return completed(matrix, self.symmetry)

        majors = self.majors.read()
        if self.pointers is not None:
            extents = (len(majors), shape[not self.by_columns])
            packed = compressed("csr", values, minors, self.pointers.read(), extents)
            majors = np.repeat(majors, np.diff(packed.indptr))
        rows, columns = (minors, majors) if self.by_columns else (majors, minors)
        return coordinates(values, rows, columns, shape, self.symmetry)


@dataclass(frozen=True)
class StoredDense:
    """Every element, row after row, or column after column if `by_columns`."""

    info: MatrixInfo
    by_columns: bool
    values: AnyArray
    streamable = True

    @property
    def arrays(self) -> list[AnyArray]:
        """Those of a CSR or CSC matrix that lists every element, to be read by whole lines."""
        count, width = self.info.shape[:: -1 if self.by_columns else 1]
        index = index_dtype(width)

        def indices(start: int, stop: int) -> Array:
            return np.tile(np.arange(width, dtype=index), (stop - start) // max(width, 1))

        pointers = Computed(np.dtype(np.int64), count + 1, lambda a, b: np.arange(a, b) * width)
        return [self.values, Computed(index, self.values.size, indices), pointers]

    def read(self, rows: slice = slice(None)) -> Array:
        """Consecutive `rows` of a vector or a matrix, and nothing else."""
        (m, *rest), (start, stop, _) = self.info.shape, rows.indices(self.info.shape[0])
        count, width = stop - start, math.prod(rest)
        require_memory(count * width * self.info.dtype.itemsize, "a dense array of this shape")
        self.values.check()
        if not (self.by_columns and width > 1):
            return self.values.read(start * width, stop * width).reshape(count, *rest)
        if count == m:
            return self.values.read().reshape(width, m).T
        return np.stack([self.values.read(j * m + start, j * m + stop) for j in range(width)], 1)


Stored = StoredSparse | StoredDense
