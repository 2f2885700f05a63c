"""SciPy's own view of a matrix, whose methods do not lead back to our kernels."""

from typing import Any

from scipy.sparse import bsr_array, coo_array, csc_array, csr_array

_COMPRESSED = {"csr": csr_array, "csc": csc_array, "bsr": bsr_array}


def plain(matrix: Any, copy: bool = False) -> Any:
    """A CSR, CSC, COO or BSR matrix of any class as SciPy's array, on the same memory if it can."""
    if matrix.format == "coo":
        return coo_array((matrix.data, matrix.coords), matrix.shape, copy=copy)
    arrays = matrix.data, matrix.indices, matrix.indptr
    return _COMPRESSED[matrix.format](arrays, matrix.shape, copy=copy)
