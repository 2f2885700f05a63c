"""Choosing the layout in which a matrix moves the fewest bytes, and copying it into that."""

from typing import Final

import numpy as np

from .. import host
from ..arrays import HostMatrix, with_data
from ..indexing import index_dtype
from ..interface import Packed
from ..runtime.copying import flat_copy
from ..runtime.operands import KERNEL_DTYPES, for_kernels
from .bsr.launch import Bsr
from .bsr.layout import hidden_blocks
from .csr.launch import Csr, Sliced
from .csr.layout import slice_rows

# With fewer entries a product takes microseconds in any layout, and inspection would not pay.
_WORTH_INSPECTING: Final = 2_000


def pack(matrix: HostMatrix, dtype: np.dtype, layout: str) -> Packed[np.ndarray, np.ndarray]:
    """A copy of a valid CSR or BSR matrix with values of type `dtype`."""
    if dtype != matrix.dtype:
        _check_holds(dtype, matrix.data)
    if dtype not in KERNEL_DTYPES:
        return Unpacked(with_data(matrix, matrix.data.astype(dtype), copy=True))
    stored = matrix.indptr[-1]
    narrowest = index_dtype(stored, *matrix.shape)
    data = for_kernels(matrix.data[:stored], dtype)
    indices = for_kernels(matrix.indices[:stored], narrowest)
    indptr = for_kernels(matrix.indptr, narrowest)
    if matrix.format == "bsr":
        return Bsr(matrix.shape, matrix.blocksize, flat_copy(data), indices.copy(), indptr.copy())
    if layout == "auto" and stored >= _WORTH_INSPECTING:
        if blocks := hidden_blocks(matrix.shape, indices, indptr):
            side, columns, starts = blocks
            return Bsr(matrix.shape, (side, side), flat_copy(data), columns, starts, by_rows=True)
        if matrix.shape[1] < 1 << 32:
            return Sliced(matrix.shape, *slice_rows(matrix.shape, data, indices, indptr))
    return Csr(matrix.shape, flat_copy(data), flat_copy(indices), indptr.copy())


def _check_holds(dtype: np.dtype, values: np.ndarray) -> None:
    """Refuse a type that the CPU cannot multiply in, or that would wrap or overflow a value."""
    if dtype.kind not in "biufc" or dtype.char == "e" or not dtype.isnative:
        raise TypeError(
            f"dtype is {dtype}, which 'cpu' does not multiply in; expected float32, float64, "
            "complex64, complex128, or another type that SciPy's formats hold"
        )
    if np.can_cast(values.dtype, dtype):
        return
    with np.errstate(over="ignore"):
        narrowed = values.astype(dtype)
    is_whole = dtype.kind in "iu"
    lost = narrowed != values if is_whole else np.isinf(narrowed) & np.isfinite(values)
    if lost.any():
        raise ValueError(
            f"the matrix holds {values[lost][0]}, which overflows {dtype}; choose a wider dtype, "
            "or scale the matrix first"
        )


class Unpacked(Packed[np.ndarray, np.ndarray]):
    """Integers, booleans or extended precision, which no layout holds, kept as SciPy has them."""

    def __init__(self, matrix: HostMatrix) -> None:
        self.shape, self.dtype, self.layout = matrix.shape, matrix.dtype, matrix.format
        self._matrix = matrix

    @property
    def nbytes(self) -> int:
        return sum(getattr(self._matrix, name).nbytes for name in ("data", "indices", "indptr"))

    def multiply(
        self,
        dense: np.ndarray,
        out: np.ndarray | None = None,
        alpha: complex = 1,
        beta: complex = 0,
    ) -> np.ndarray:
        return host.multiply(self._matrix, dense, out, alpha, beta)

    def apply(
        self, x: np.ndarray, out: np.ndarray, against: np.ndarray | None = None
    ) -> np.ndarray | None:
        raise TypeError(f"solvers iterate in floating point, not in {self.dtype}")

    def with_values(self, values: np.ndarray) -> "Unpacked":
        data = np.array(values).reshape(self._matrix.data.shape)
        return Unpacked(with_data(self._matrix, data))

    def unpack(self) -> HostMatrix:
        return self._matrix.copy()
