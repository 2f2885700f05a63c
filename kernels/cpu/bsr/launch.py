"""A BSR matrix, and the launches that make up its products."""

from dataclasses import dataclass, replace

import numpy as np

from ...arrays import HostMatrix, bsr_array
from ...runtime.operands import split_panels
from ...runtime.simd import REGISTER_BYTES
from ..matrix import CpuMatrix, panel_registers, spmm_tasks
from . import kernels
from .layout import SMALL


@dataclass(eq=False)
class Bsr(CpuMatrix):
    """Rows of dense blocks, on the arrays that it is given. `data` is flat."""

    shape: tuple[int, int]
    blocksize: tuple[int, int]
    data: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray
    by_rows: bool = False

    layout = "bsr"

    def __post_init__(self) -> None:
        self.dtype, self.work = self.data.dtype, len(self.data) + self.shape[0]
        self._arrays = self.data, self.indices, self.indptr
        self._arguments = self._arrays, *self.blocksize, self.by_rows

    def with_values(self, values: np.ndarray) -> "Bsr":
        return replace(self, data=np.array(values))

    def unpack(self) -> HostMatrix:
        arrays = self.data.reshape(-1, *self.blocksize), self.indices, self.indptr
        blocks = bsr_array(arrays, self.shape, copy=True)
        if not self.by_rows:
            return blocks
        rows = blocks.tocsr()
        rows.data[:] = self.data
        return rows

    def _spmv(self, tasks: int, *operands: object) -> None:
        height, width = self.blocksize
        kernel = kernels.spmv_for(min(height, 4 if height > SMALL else SMALL), _unrolled(width))
        kernel(tasks, *self._arguments, *operands)

    def _spmm(self, dense: np.ndarray, out: np.ndarray, alpha: complex, beta: complex) -> None:
        (height, width), (n, k) = self.blocksize, dense.shape
        rows = _tile_rows(height, dense.dtype)
        registers = panel_registers(dense, most=4 if REGISTER_BYTES == 64 or rows <= 3 else 2)
        lanes = registers * REGISTER_BYTES // dense.itemsize
        strides = k, lanes
        # Where each row of `dense` is used often, it pays to lay its panels out one by one.
        if k > 2 * lanes and height > SMALL and len(self.data) > 64 * n:
            panels = split_panels(dense, np.arange(n), lanes)
            dense, strides = panels.reshape(-1, lanes), (lanes, n * lanes)
        kernel = kernels.spmm_for(rows, _unrolled(width), registers)
        kernel(spmm_tasks(self.work, out), *self._arguments, dense, n, *strides, out, alpha, beta)


def _unrolled(width: int) -> int:
    """The block width as a constant for the compiler, or 0 to read it at run time."""
    return width if width <= SMALL else 0


def _tile_rows(height: int, dtype: np.dtype) -> int:
    """Rows to a tile of sums: as many as the registers hold, unless the last tile wastes more."""
    choices = (3, 2) if dtype.kind == "c" else (6, 5, 4)
    if height <= choices[0]:
        return height
    return min(choices, key=lambda rows: -(-height // rows) * (rows + 1))
