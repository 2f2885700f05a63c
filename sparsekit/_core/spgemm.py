"""Sparse times sparse: of two host matrices, and of two matrices that a device holds."""

from typing import Any, Final

import numpy as np

from sparsekit.kernels import get_backend
from sparsekit.kernels.algebra import algebra_of
from sparsekit.kernels.host import plain, survey
from sparsekit.kernels.runtime.operands import KERNEL_DTYPES

from .resident import ResidentStorage, can_admit
from .storage import Placement, Sparsity, Storage
from .validation import check_on_all_threads

# With fewer terms SciPy takes a few milliseconds, which is not worth compiling for.
_FEWEST_TERMS: Final = 500_000
# Products of products keep their patterns only so far, or a loop of powers would keep them all.
_DEEPEST_KEPT: Final = 3


def is_worth_threads(A: Any, B: Any) -> bool:
    """Whether a CSR or CSC matrix times any sparse one is a job for `host_spgemm`."""
    if A.ndim != 2 or B.ndim != 2 or np.promote_types(A.dtype, B.dtype) not in KERNEL_DTYPES:
        return False
    # Each thread has scratch as long as a row, which would dwarf a matrix that is mostly shape.
    return bool(A.nnz * B.nnz // max(B.shape[0], 1) >= max(_FEWEST_TERMS, *A.shape, *B.shape))


def host_spgemm(A: Any, B: Any) -> Any:
    """`A B` as SciPy's array, for two CSR or two CSC matrices. Sums that vanish are dropped."""
    for matrix in A, B:
        check_on_all_threads(matrix)
    if A.format == "csc":
        return host_spgemm(plain(B).T, plain(A).T).T
    algebra, dtype = algebra_of(get_backend("cpu")), np.promote_types(A.dtype, B.dtype)
    left, right = (M._replace(data=np.asarray(M.data, dtype)) for M in map(algebra.put, (A, B)))
    C = algebra.get(algebra.multiply(left, right))
    if not (survey.is_large(C.data) and survey.extremes(C.data)[0] > 0):
        C.eliminate_zeros()
    return C


def device_spgemm(A: Storage, B: Storage) -> Storage:
    """`A B` where both lie. Its pattern is symbolic, and is kept for as long as theirs are."""
    _check_factors(A, B)
    algebra, placement = algebra_of(A.backend), A.placement
    dtype = np.promote_types(*(np.promote_types(M.dtype, np.float32) for M in (A, B)))
    left = algebra.unpack(A.packed, dtype)
    right = left if B is A else algebra.unpack(B.packed, dtype)
    depth = 1 + max(A.sparsity.depth, B.sparsity.depth)
    pattern, sparsity = A.sparsity.products.get(B.sparsity, (None, Sparsity(depth)))
    C = algebra.multiply(left, right, pattern)
    if depth <= _DEEPEST_KEPT:
        A.sparsity.products[B.sparsity] = C._replace(data=C.indptr), sparsity
    kind, stored = ResidentStorage if can_admit(placement) else Storage, len(C.data)
    product = kind(placement, algebra.pack(C), None, stored, "auto", (stored,))
    product.sparsity = sparsity
    return product


def _check_factors(A: Storage, B: Storage) -> None:
    if A.shape[1] != B.shape[0]:
        raise ValueError(
            f"dimension mismatch: the operators have shapes {A.shape} and {B.shape}; expected "
            f"the second to have {A.shape[1]} rows"
        )
    if A.backend is not B.backend:
        raise ValueError(
            f"the operators are on {A.backend.name!r} and {B.backend.name!r}; expected one "
            "device. Move one with .to(device)"
        )
    is_sharded = any(type(M.placement) is not Placement for M in (A, B))
    if is_sharded or A.backend.algebra is None:
        where = "sharded" if is_sharded else f"on {A.backend.name!r}"
        raise NotImplementedError(
            f"operators that are {where} cannot be multiplied together; move them with .to('cpu') "
            "or .to('cuda'), or apply one after the other, as in A @ (B @ x)"
        )
    for M in A, B:
        if M.dtype.kind in "biu" or M.dtype.char in "gG":
            raise TypeError(
                f"an operator has dtype {M.dtype}; expected single or double precision. Convert "
                "it with .to(device, dtype='float64'), or multiply the host matrices"
            )
