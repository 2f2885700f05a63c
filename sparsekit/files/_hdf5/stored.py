"""A matrix in an HDF5 file, once its convention has been translated."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import h5py
import numpy as np

from ..._core.memory import require_memory
from .._assemble import Array, completed, compressed, coordinates
from .._container import MatrixInfo
from .arrays import AnyArray, StoredArray, is_complete, read_dense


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
    """A dataset of the matrix's shape, or of the reverse if `by_columns`, or a flat array."""

    info: MatrixInfo
    source: Any
    by_columns: bool = False
    missing: Sequence[Any] = ()

    @property
    def streamable(self) -> bool:
        return len(self.info.shape) == 2

    @property
    def chunk_bytes(self) -> int:
        """The least that is decoded to read a row."""
        if isinstance(self.source, AnyArray):
            return self.source.chunk_bytes
        rows = (self.source.chunks or (0, 0))[self.by_columns]
        return int(rows * self.info.shape[1] * self.info.dtype.itemsize)

    @cached_property
    def _has_holes(self) -> bool:
        """Parts that were never written are zeros only if the writer says so, as MATLAB does."""
        said = self.source.id.get_create_plist().fill_value_defined()
        is_zero = said == h5py.h5d.FILL_VALUE_USER_DEFINED and not self.source.fillvalue
        return not (self.by_columns or is_zero or is_complete(self.source))

    def read(self, rows: slice = slice(None)) -> Array:
        """Consecutive `rows` of a vector or a matrix, and nothing else."""
        (m, *rest), (start, stop, _) = self.info.shape, rows.indices(self.info.shape[0])
        count, width = stop - start, math.prod(rest)
        require_memory(count * width * self.info.dtype.itemsize, "a dense array of this shape")
        if not isinstance(self.source, AnyArray):
            if self._has_holes:
                raise ValueError(
                    "parts of the dataset were never written; its writer did not finish, or, if "
                    "they are zeros, did not create it with fillvalue=0"
                )
            flipped = self.by_columns
            array = np.empty((*rest, count) if flipped else (count, *rest), self.info.dtype)
            read_dense(self.source, array, (0, start) if flipped and rest else (start, 0))
            for marker in self.missing:
                if marker and (array == marker).any():
                    raise ValueError(f"it has its fill value, {marker}; expected no missing values")
            return array.T if flipped else array
        self.source.check()
        if not (self.by_columns and width > 1):
            return self.source.read(start * width, stop * width).reshape(count, *rest)
        if count == m:
            return self.source.read().reshape(width, m).T
        return np.stack([self.source.read(j * m + start, j * m + stop) for j in range(width)], 1)


Stored = StoredSparse | StoredDense
