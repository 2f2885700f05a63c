"""Facts about a caller's arrays, whose lengths must agree.

Only large arrays go to the kernels, so that small problems compile nothing for them.
"""

import zlib
from typing import Any, Final

import numpy as np

from ...algebra import HostCsr
from ...arrays import HostMatrix
from ...runtime.operands import KERNEL_DTYPES
from ...runtime.pool import task_count
from ..vector import kernels as vector
from . import kernels

_WORTH_A_KERNEL: Final = 1 << 20
_INDEX_DTYPES: Final = np.dtype(np.int32), np.dtype(np.int64)


def is_large(array: np.ndarray) -> bool:
    """Whether an array of values is one for the kernels."""
    return _takes(array, KERNEL_DTYPES)


def has_large_pattern(matrix: HostMatrix) -> bool:
    """Whether the index arrays of a CSR, CSC or BSR matrix are ones for the kernels."""
    indices, indptr = matrix.indices, matrix.indptr
    return _takes(indices, _INDEX_DTYPES) and indptr.dtype == indices.dtype and _is_flat(indptr)


def is_large_csr(matrix: HostMatrix) -> bool:
    """Whether all of a matrix's arrays are."""
    return matrix.format == "csr" and is_large(matrix.data) and has_large_pattern(matrix)


def extremes(array: np.ndarray) -> tuple[float, float]:
    """The least and the largest size of the real and imaginary parts. A NaN is largest."""
    real = np.finfo(array.dtype).dtype
    bits = array.reshape(-1).view(f"i{real.itemsize}")
    out = np.empty((task_count(len(bits)), 2), bits.dtype)
    kernels.extremes(len(out), bits, bits.dtype.type(np.iinfo(bits.dtype).max), out)
    return float(out[:, 0].min().view(real)), float(out[:, 1].max().view(real))


def squared_norm(array: np.ndarray) -> float:
    """That of a large array in double precision, with no guard against overflow."""
    row, sums = array.reshape(1, -1), np.empty((task_count(array.size), 1), array.dtype)
    vector.dot(len(sums), row, row, sums)
    return sum(sums.real.ravel().tolist(), 0.0)


def is_canonical(matrix: HostMatrix, extent: int) -> bool:
    """Whether a large pattern's indices rise in each row. One out of range raises `IndexError`."""
    disorder = np.empty(task_count(len(matrix.indices)), np.int64)
    kernels.inspect(len(disorder), matrix.indices, matrix.indptr, extent, disorder)
    return not disorder.any()


def sort_rows(matrix: HostMatrix) -> None:
    """Sort a valid, large CSR matrix in place."""
    kernels.sort_rows(task_count(len(matrix.data)), matrix.data, matrix.indices, matrix.indptr)


def diagonal(matrix: HostMatrix | HostCsr) -> np.ndarray:
    """That of a square CSR matrix whose arrays suit the kernels."""
    out, arrays = np.empty(matrix.shape[0], matrix.data.dtype), (matrix.data, matrix.indices)
    kernels.diagonal(task_count(len(matrix.data)), *arrays, matrix.indptr, out)
    return out


def square_roots(vector: np.ndarray, is_inverse: bool) -> np.ndarray:
    """Those of the sizes, or their reciprocals, with zeros where `vector` has them."""
    out = np.empty_like(vector)
    kernels.square_roots(task_count(len(out)), vector, is_inverse, out)
    return out


def asymmetry(matrix: HostMatrix, diagonal: np.ndarray, is_weighted: bool) -> tuple[float, float]:
    """`|uᴴ S v − (S u)ᴴ v|` and `‖S u‖²` for a large CSR matrix and two fixed random vectors.

    `S` is the matrix, scaled on both sides to a diagonal of size 1 if it `is_weighted`.
    """
    probes = np.empty((len(diagonal), 2))
    kernels.draw_probes(task_count(probes.size), diagonal, is_weighted, probes)
    sums = np.empty((task_count(len(matrix.data)), 2), np.promote_types(matrix.dtype, float))
    kernels.asymmetry(len(sums), matrix.data, matrix.indices, matrix.indptr, probes, sums)
    gap, squares = map(sum, sums.T.tolist())
    return abs(gap), squares.real


def checksum(array: np.ndarray) -> int:
    """A number that an edit to the array changes."""
    array = np.ascontiguousarray(array)
    if array.size < _WORTH_A_KERNEL:
        return zlib.crc32(array.data)
    words, rest = np.split(array.reshape(-1).view(np.uint8), [array.nbytes & -8])
    sums = np.empty(task_count(len(words) // 8), np.uint64)
    kernels.checksum(len(sums), np.require(words.view(np.uint64), requirements="A"), sums)
    return int(sums.sum()) ^ zlib.crc32(rest.data)


def _takes(array: np.ndarray, dtypes: Any) -> bool:
    return array.size >= _WORTH_A_KERNEL and array.dtype in dtypes and _is_flat(array)


def _is_flat(array: np.ndarray) -> bool:
    return array.flags.c_contiguous and array.flags.aligned
