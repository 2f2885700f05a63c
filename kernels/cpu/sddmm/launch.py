"""A pattern in host memory, for products whose values change from call to call."""

from functools import cached_property
from typing import Final

import numpy as np

from ... import host
from ...arrays import HostMatrix, with_data
from ...indexing import rows_of
from ...optional import Pattern
from ...runtime.operands import KERNEL_DTYPES, for_kernels
from ..matrix import spmm_tasks
from . import kernels

# From this size on, a block is better left to BLAS, although its factors must be gathered first.
_BLAS_BLOCK: Final = 16 * 16
# So many gathered elements stay in the cache until they are multiplied.
_GATHERED: Final = 1 << 17


class HostPattern(Pattern[np.ndarray]):
    """The index arrays of a valid CSR or BSR matrix, which the kernels read as they are."""

    def __init__(self, matrix: HostMatrix, transpose: bool = False) -> None:
        blank = np.broadcast_to(False, matrix.data.shape)
        self._structure, self._transposed = with_data(matrix, blank), transpose

    @cached_property
    def T(self) -> "HostPattern":
        return HostPattern(self._structure, not self._transposed)

    def multiply(self, values: np.ndarray, dense: np.ndarray) -> np.ndarray:
        batch, _, k = dense.shape
        out = np.empty((batch, self._structure.shape[self._transposed], k), dense.dtype)
        for data, source, target in zip(values, dense, out, strict=True):
            matrix = with_data(self._structure, data.reshape(self._structure.data.shape))
            host.multiply(matrix.T if self._transposed else matrix, source, target)
        return out

    def sample(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        out = np.empty((len(left), self._structure.data.size), left.dtype)
        for *factors, target in zip(left, right, out, strict=True):
            first, second = factors[::-1] if self._transposed else factors
            _sample(self._structure, first, second, target)
        return out


def _sample(pattern: HostMatrix, left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    """`left` is (m, k), `right` (n, k) and `out` flat and contiguous, all of one type."""
    height, width = pattern.blocksize if pattern.format == "bsr" else (1, 1)
    left, right = for_kernels(left), for_kernels(right)
    if height * width >= _BLAS_BLOCK or out.dtype not in KERNEL_DTYPES:
        _sample_by_matmul(pattern, left, right, out.reshape(-1, height, width))
    elif out.size:
        index_dtype = np.promote_types(pattern.indices.dtype, pattern.indptr.dtype)
        tables = for_kernels(pattern.indices, index_dtype), for_kernels(pattern.indptr, index_dtype)
        kernels.sample(spmm_tasks(out.size, left), *tables, height, width, left, right, out)


def _sample_by_matmul(
    pattern: HostMatrix, left: np.ndarray, right: np.ndarray, out: np.ndarray
) -> None:
    (_, height, width), k = out.shape, left.shape[1]
    lefts = left.reshape(len(left) // height, height, k)
    rights = right.reshape(len(right) // width, width, k)
    rows = rows_of(pattern.indptr)
    step = max(_GATHERED // ((height + width) * k or 1), 1)
    for start in range(0, len(out), step):
        some = slice(start, start + step)
        np.matmul(lefts[rows[some]], rights[pattern.indices[some]].mT, out=out[some])
