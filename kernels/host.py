"""The CPU's kernels on a SciPy matrix's own arrays, with no packing, for every format and type.

Work that stays on the host, whatever the device, reaches them through here.
"""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import coo_array, csc_array

from .arrays import HostMatrix, bsr_array, csr_array, pattern_arrays
from .cpu.bsr.launch import Bsr
from .cpu.csr import scatter
from .cpu.csr.kernels import absolute_spmv
from .cpu.csr.launch import Csr, matvec, scatter_product
from .cpu.factors import kernels as factors
from .cpu.halo import launch as halo
from .cpu.matrix import CpuMatrix, scale_into
from .cpu.multigrid.launch import CpuAggregator
from .cpu.streaming import kernels as streaming
from .cpu.survey import launch as survey
from .indexing import index_dtype
from .runtime.copying import flat_copy
from .runtime.operands import KERNEL_DTYPES, for_kernels
from .runtime.pool import task_count

__all__ = [
    "CpuAggregator",
    "add_csc_product",
    "add_csr_product",
    "canonical",
    "factors",
    "halo",
    "magnitudes",
    "matvec",
    "multiply",
    "plain",
    "streaming",
    "survey",
    "without_duplicates",
]

_CLASSES: dict[str, type[HostMatrix]] = {
    "coo": coo_array,
    "csr": csr_array,
    "csc": csc_array,
    "bsr": bsr_array,
}


def plain(matrix: HostMatrix, copy: bool = False) -> HostMatrix:
    """A CSR, CSC, COO or BSR matrix of any class as SciPy's array, on the same memory if it can."""
    tables = (matrix.coords,) if matrix.format == "coo" else (matrix.indices, matrix.indptr)
    return _CLASSES[matrix.format]((matrix.data, *tables), matrix.shape, copy=copy)


def without_duplicates(matrix: HostMatrix) -> HostMatrix:
    """A valid matrix in its format, sorted and with duplicates summed, copied if it was not."""
    if matrix.format == "coo" and matrix.ndim == 2 and matrix.shape[0] <= 8 * matrix.nnz:
        return matrix.tocsr().tocoo(copy=False)  # A counting sort, unless rows are too many for it.
    if matrix.format != "coo" and survey.has_large_pattern(matrix):
        matrix.has_canonical_format = survey.is_canonical(matrix, max(matrix.shape))
    if matrix.has_canonical_format:
        return matrix
    if matrix.format == "bsr":  # SciPy would sum in Python, block by block.
        return without_duplicates(matrix.tocsr()).tobsr(matrix.blocksize).sorted_indices()
    if survey.is_large_csr(matrix):
        arrays = flat_copy(matrix.data), flat_copy(matrix.indices), matrix.indptr.copy()
        survey.sort_rows(matrix := type(matrix)(arrays, matrix.shape))
        matrix.has_canonical_format = survey.is_canonical(matrix, matrix.shape[-1])
    else:
        matrix = matrix.copy()
    matrix.sum_duplicates()
    return matrix


def canonical(matrix: HostMatrix, dtype: np.dtype) -> HostMatrix:
    """A valid matrix as sorted CSR of `dtype`, in which repeats are summed, copied only as needed.

    Its arrays are contiguous, and its indices have 32 bits if they fit.
    """
    source = plain(matrix)
    source.data = source.data.astype(dtype, copy=False)
    rows = without_duplicates(source.tocsr())
    narrowest = index_dtype(rows.nnz, *rows.shape)
    rows.data = np.ascontiguousarray(rows.data)
    rows.indices = np.ascontiguousarray(rows.indices, narrowest)
    rows.indptr = np.ascontiguousarray(rows.indptr, narrowest)
    return rows


def multiply(
    matrix: HostMatrix,
    dense: np.ndarray,
    out: np.ndarray | None = None,
    alpha: complex = 1,
    beta: complex = 0,
) -> np.ndarray:
    """`alpha A dense + beta out` for a CSR, CSC, COO or BSR matrix, in the type of `dense`.

    The lengths of the matrix's arrays must agree. In the `KERNEL_DTYPES` a bad index raises
    `IndexError`; other types go to SciPy, which trusts the indices.
    """
    if dense.dtype not in KERNEL_DTYPES:
        product = np.reshape(plain(matrix) @ dense, (matrix.shape[0], *dense.shape[1:]))
        return scale_into(out, product, alpha, beta)
    if matrix.format in ("csr", "bsr"):
        return _view(matrix, dense.dtype).multiply(dense, out, alpha, beta)
    kernel = scatter.csc if matrix.format == "csc" else scatter.coo
    arrays = _values(matrix.data, dense.dtype), *map(_indices, pattern_arrays(matrix))
    product = scatter_product(kernel, arrays, matrix.shape[0], for_kernels(dense))
    return scale_into(out, product, alpha, beta)


def add_csr_product(arrays: Sequence[np.ndarray], dense: np.ndarray, out: np.ndarray) -> None:
    """`out += A dense` from `(data, indices, indptr)`, on the calling thread."""
    matrix = Csr((len(out), len(dense)), _values(arrays[0], dense.dtype), *arrays[1:])
    matrix.work = 0
    matrix.multiply(dense, out, 1, 1)


def add_csc_product(arrays: Sequence[np.ndarray], dense: np.ndarray, out: np.ndarray) -> None:
    """`out += A dense`, on the calling thread: a second would need an output of its own."""
    dense, out = (array[:, None] if array.ndim == 1 else array for array in (dense, out))
    no_others = np.empty((0, 1, 0), out.dtype)
    scatter.csc(1, (_values(arrays[0], dense.dtype), *arrays[1:]), dense, out, no_others)


def magnitudes(matrix: HostMatrix, x: np.ndarray) -> np.ndarray:
    """`|A||x|` in double precision, for a CSR matrix and a vector in the `KERNEL_DTYPES`."""
    out, pattern = np.empty(matrix.shape[0]), map(_indices, (matrix.indices, matrix.indptr))
    tasks = task_count(len(matrix.data) + len(out))
    absolute_spmv(tasks, (for_kernels(matrix.data), *pattern), for_kernels(x), out)
    return out


def _view(matrix: HostMatrix, dtype: np.dtype) -> CpuMatrix:
    """A CSR or BSR matrix on its own arrays, ready for operands of type `dtype`."""
    data = _values(matrix.data, dtype).reshape(-1)
    pattern = _indices(matrix.indices), _indices(matrix.indptr)
    if matrix.format == "csr" or matrix.blocksize == (1, 1):
        return Csr(matrix.shape, data, *pattern)
    return Bsr(matrix.shape, matrix.blocksize, data, *pattern)


def _values(data: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Kernels widen floating-point values as they read them; others are converted first."""
    return for_kernels(data, None if data.dtype in KERNEL_DTYPES else dtype)


def _indices(array: np.ndarray) -> np.ndarray:
    return for_kernels(array, None if array.dtype == np.int32 else np.dtype(np.int64))
