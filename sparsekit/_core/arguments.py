"""Sparse arguments: any matrix that a caller hands in, and the type asked for its values."""

from typing import Any

import numpy as np
import scipy.sparse

from sparsekit.kernels.arrays import HostMatrix, type_name
from sparsekit.kernels.host import plain

from .._torch.conversion import from_tensor
from .dense import refuse_gradients
from .extras import is_tensor
from .validation import check_structure


def host_matrix(A: Any) -> Any:
    """Any sparse matrix or CPU tensor as a 2-D SciPy one in CSR, CSC, COO or BSR."""
    if is_tensor(A):
        refuse_gradients("A", A)
        if not A.is_cpu:
            raise ValueError(f"A is on {A.device}; expected the CPU. Use sparsekit.operator(A)")
        return from_tensor(A)
    if not scipy.sparse.issparse(A):
        raise TypeError(f"A is a {type(A).__name__}; expected a sparse matrix. {_remedy(A)}")
    if A.ndim != 2:
        raise ValueError(f"A has shape {A.shape}; expected a 2-D matrix")
    return A if A.format in ("csr", "csc", "coo", "bsr") else A.tocsr()


def checked_matrix(A: object) -> HostMatrix:
    """`host_matrix` as SciPy's own array, once its indices are known to be in range."""
    matrix = host_matrix(A)
    check_structure(matrix)
    return plain(matrix)


def value_type(asked: Any, own: np.dtype) -> np.dtype | None:
    """A caller's `dtype`, if any, for a matrix whose values are of type `own`."""
    if asked is None:
        return None
    try:
        dtype = np.dtype(type_name(asked) if "torch" in str(asked) else asked)
    except TypeError:  # NumPy knows bfloat16 only once a device that holds it has been opened.
        raise TypeError(
            f"dtype is {asked!r}, which is no type of this device; expected one such as 'float32'. "
            "'bfloat16' needs 'cuda' or 'neuron'"
        ) from None
    if not np.can_cast(own, dtype, "same_kind"):
        raise TypeError(f"dtype is {dtype}, which cannot represent the matrix's {own} values")
    return dtype


def _remedy(A: object) -> str:
    """What to do with an `A` that is no sparse matrix."""
    if hasattr(A, "to_scipy"):
        return "Convert it with A.to_scipy()"
    if hasattr(A, "row_blocks"):
        return "Multiply it on disk with A @ x, or read it into memory with sparsekit.load"
    if hasattr(A, "__matmul__") and not hasattr(A, "__array__"):
        return "Multiply it with A @ x, or pass the matrix that it was made from"
    return "Convert it with from_dense"
