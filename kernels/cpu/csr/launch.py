"""CSR matrices, plain or sliced, and the launches that make up their products."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Final

import numpy as np
from llvmlite.binding import get_host_cpu_name
from numpy.typing import NDArray

from ...arrays import HostMatrix, csr_array
from ...runtime.operands import KERNEL_DTYPES
from ...runtime.pool import get_num_threads, task_count
from ..matrix import CpuMatrix, panel_registers, spmm_tasks
from ..vector import kernels as vector
from . import kernels, sliced
from .layout import extract, fill
from .sliced import DIAGONALS, ROW, SLICE, STENCIL, VALUE

# Up to so many entries, prefetching only costs time. Xeons from Sapphire Rapids on have a very
# large last cache, and stream from it best unaided.
_CACHED: Final = 1 << 24 if "rapids" in get_host_cpu_name() else 1 << 16
_INDEX_DTYPES: Final = frozenset(map(np.dtype, (np.int32, np.int64)))


class Csr(CpuMatrix):
    """Rows of indices and values, on the arrays that it is given."""

    layout = "csr"

    def __init__(
        self, shape: tuple[int, int], data: np.ndarray, indices: np.ndarray, indptr: np.ndarray
    ) -> None:
        self.shape, self.dtype, self.work = shape, data.dtype, len(data) + shape[0]
        self._arrays = data, indices, indptr

    def with_values(self, values: np.ndarray) -> "Csr":
        return Csr(self.shape, np.array(values), *self._arrays[1:])

    def unpack(self) -> HostMatrix:
        return csr_array(self._arrays, self.shape, copy=True)

    def _spmv(
        self, tasks: int, x: object, out: Any, alpha: complex, beta: complex, *dot: Any
    ) -> None:
        kernel = kernels.spmv_for(alpha != 1 or beta != 0, len(self._arrays[0]) > _CACHED)
        kernel(tasks, self._arrays, x, out, alpha, beta, *dot)

    def _spmm(self, dense: np.ndarray, out: np.ndarray, alpha: complex, beta: complex) -> None:
        kernel = kernels.spmm_for(panel_registers(dense, most=8))
        kernel(spmm_tasks(self.work, dense), self._arrays, dense, out, alpha, beta)


@dataclass(eq=False)
class Sliced(CpuMatrix):
    """A matrix in slices. `order` and `lengths` list each window's rows as its slices hold them."""

    shape: tuple[int, int]
    table: NDArray[np.int64]
    kinds: NDArray[np.uint8]
    order: NDArray[np.uint16]
    lengths: NDArray[np.uint8]
    indptr: np.ndarray
    offsets: np.ndarray
    data: np.ndarray

    layout = "sliced"

    def __post_init__(self) -> None:
        self.dtype, self.work = self.data.dtype, int(self.indptr[-1]) + self.shape[0]
        plan = self.table, self.kinds, self.order, self.lengths, self.indptr
        self._arrays = *plan, self.offsets, self.data

    def with_values(self, values: np.ndarray) -> "Sliced":
        # New values need not repeat, so each stencil gets room for all eight of its rows.
        stencils = self.kinds == STENCIL
        growth = np.cumsum(stencils * self.lengths[::SLICE], dtype=np.int64) * (SLICE - 1)
        table = self.table.copy()
        table[VALUE, 1:] += growth[(table[ROW, 1:] - 1) // SLICE]
        kinds = np.where(stencils, np.uint8(DIAGONALS), self.kinds)
        new = replace(self, table=table, kinds=kinds, data=np.zeros(table[VALUE, -1], values.dtype))
        fill(task_count(self.work), new._arrays, self.indptr[:0], np.ascontiguousarray(values))
        return new

    def unpack(self) -> HostMatrix:
        indices = np.empty(self.indptr[-1], self.indptr.dtype)
        data = np.empty(len(indices), self.dtype)
        extract(task_count(self.work), self._arrays, indices, data)
        return csr_array((data, indices, self.indptr.copy()), self.shape)

    def _spmv(self, tasks: int, *operands: Any) -> None:
        sliced.spmv(tasks, self._arrays, *operands)

    def _spmm(self, dense: np.ndarray, out: np.ndarray, alpha: complex, beta: complex) -> None:
        kernel = sliced.spmm(panel_registers(dense, most=8))
        kernel(spmm_tasks(self.work, dense), self._arrays, dense, out, alpha, beta)


def matvec(matrix: HostMatrix, x: np.ndarray) -> np.ndarray | None:
    """`A x` for a CSR matrix, in fewer steps than SciPy takes to reach its own kernel.

    It gives None if any array would need converting, or is at fault.
    """
    data, indices, indptr = arrays = matrix.data, matrix.indices, matrix.indptr
    dtype, shape, stored = x.dtype, matrix.shape, data.size
    if not (
        (indptr.size - 1, x.size) == shape
        and x.ndim == data.ndim == indices.ndim == indptr.ndim == 1
        and stored == len(indices)
        and dtype is data.dtype
        and dtype in KERNEL_DTYPES
        and indices.dtype in _INDEX_DTYPES
        and indptr.dtype in _INDEX_DTYPES
        and x.flags.carray & data.flags.carray & indices.flags.carray & indptr.flags.carray
        and indptr.item(0) == 0
    ):
        return None
    out, tasks = np.empty(shape[0], dtype), task_count(stored + shape[0])
    try:
        if tasks == 1:
            kernels.small_spmv(data, indices, indptr, x, out)
        else:
            y, (one, zero) = out[None], (1 + 0j, 0j) if dtype.kind == "c" else (1.0, 0.0)
            kernel = kernels.spmv_for(False, stored > _CACHED)
            kernel(tasks, arrays, x[None], y, one, zero, y, y[:0])
    except IndexError:
        return None
    return out


def scatter_product(
    kernel: Callable[..., None], arrays: tuple[np.ndarray, ...], rows: int, dense: np.ndarray
) -> np.ndarray:
    """`A dense` by a kernel of `scatter`, on its `arrays`. `dense` has the result's type."""
    columns = dense.reshape(len(dense), 1) if dense.ndim == 1 else dense
    stored, k = len(arrays[0]), columns.shape[1]
    # One more output is worth zeroing and adding only if it takes enough of the entries.
    tasks = min(task_count(stored * k), max(1, stored // (2 * rows + 1)))
    tasks = min(tasks, get_num_threads()) if tasks > 1 else 1
    out = np.zeros((rows, k), dense.dtype)
    others = np.zeros((tasks - 1, 1, out.size), dense.dtype)
    kernel(tasks, arrays, columns, out, others)
    if tasks > 1:
        # As reals, since a complex 1 times an infinity would be a NaN.
        real = out.real.dtype
        flat, ones = out.reshape(1, -1).view(real), np.ones((1, tasks - 1), real)
        tasks = task_count(others.size)
        vector.accumulate(tasks, flat, others.view(real), ones, np.zeros((tasks, 1), real))
    return out.reshape(rows, *dense.shape[1:])
