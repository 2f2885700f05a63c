"""Sparse arguments: any matrix that a caller hands in, and the type asked for its values."""

from typing import Any

import numpy as np
import scipy.sparse

from sparsekit._dense import refuse_gradients
from sparsekit._extras import is_tensor
from sparsekit._torch import from_tensor
from sparsekit._validation import check_structure
from sparsekit.kernels.host import plain


def host_matrix(A: Any) -> Any:
    """Any sparse matrix or CPU tensor as a 2-D SciPy one in CSR, CSC, COO or BSR."""
    if is_tensor(A):
        refuse_gradients("A", A)
        if not A.is_cpu:
            raise ValueError(f"A is on {A.device}; expected the CPU. Use sparsekit.operator(A)")
        return from_tensor(A)
    if not scipy.sparse.issparse(A):
        remedy = "A.to_scipy()" if hasattr(A, "to_scipy") else "from_dense"
        raise TypeError(
            f"A is a {type(A).__name__}; expected a sparse matrix. Convert it with {remedy}"
        )
    if A.ndim != 2:
        raise ValueError(f"A has shape {A.shape}; expected a 2-D matrix")
    return A if A.format in ("csr", "csc", "coo", "bsr") else A.tocsr()


def checked_matrix(A: Any) -> Any:
    """`host_matrix` as SciPy's own array, once its indices are known to be in range."""
    matrix = host_matrix(A)
    check_structure(matrix)
    return plain(matrix)


def value_type(asked: Any, own: np.dtype[Any]) -> np.dtype[Any] | None:
    """A caller's `dtype`, if any, for a matrix whose values are of type `own`."""
    if asked is None:
        return None
    try:
        dtype = np.dtype(str(asked)[6:] if str(asked).startswith("torch.") else asked)
    except TypeError:  # NumPy knows bfloat16 only once a device that holds it has been opened.
        raise TypeError(
            f"dtype is {asked!r}, which is no type of this device; expected one such as 'float32'. "
            "'bfloat16' needs 'cuda' or 'neuron'"
        ) from None
    if not np.can_cast(own, dtype, "same_kind"):
        raise TypeError(f"dtype is {dtype}, which cannot represent the matrix's {own} values")
    return dtype
