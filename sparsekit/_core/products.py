"""`spmv` and `spmm`: products with scaling and a place for the result."""

from typing import Any

import numpy as np

from .arguments import host_matrix
from .arrangement import own_layout
from .dense import is_bfloat16_tensor, is_tracked, needs_torch
from .extras import is_sparse_tensor, is_tensor
from .multiply import host_product, multiply
from .operator import Operator
from .resident import admit_from_cupy, is_cupy_matrix
from .storage import Values


def spmv(A: Any, x: Any, *, alpha: complex = 1, beta: complex = 0, out: Any = None) -> Any:
    """Return ``alpha * (A @ x) + beta * out`` for a vector `x`.

    Parameters
    ----------
    A : sparse matrix, Operator or torch sparse tensor
        Of shape (m, n).
    x : array_like or tensor
        Of shape (n,). The result is a tensor if this is one, and is then differentiable with
        respect to `x` and to the values of `A`.
    alpha, beta : number
        With ``beta=0``, `out` is not read, so it may hold anything.
    out : array or tensor, optional
        Where the result goes, of shape (m,) and a type that holds it. It may overlap `x`.

    Returns
    -------
    array or tensor
        `out` if that is given, and otherwise the kind of array that `x` is.

    Examples
    --------
    >>> import numpy as np, sparsekit as sk
    >>> A, b = sk.from_dense([[2.0, 0.0], [1.0, 3.0]]), np.array([2.0, 5.0])
    >>> sk.spmv(A, [1.0, 1.0], alpha=-1, beta=1, out=b)
    array([0., 1.])
    """
    if (x.ndim if is_tensor(x) else np.ndim(x)) != 1:
        raise ValueError(
            f"x has shape {tuple(np.shape(x))}; expected a vector. Use spmm for a matrix"
        )
    return product(A, "x", x, alpha, beta, out)


def spmm(A: Any, B: Any, *, alpha: complex = 1, beta: complex = 0, out: Any = None) -> Any:
    """Return ``alpha * (A @ B) + beta * out`` for a dense matrix `B` in any memory order.

    Parameters
    ----------
    A : sparse matrix, Operator or torch sparse tensor
        Of shape (m, n).
    B : array_like or tensor
        Of shape (n, k). A tensor may have leading batch dimensions, which broadcast with those of
        `A`, and makes the result differentiable.
    alpha, beta : number
        With ``beta=0``, `out` is not read, so it may hold anything.
    out : array or tensor, optional
        Where the result goes, of shape (m, k) and a type that holds it. It may overlap `B`.

    Returns
    -------
    array or tensor
        `out` if that is given, and otherwise the kind of array that `B` is.

    Examples
    --------
    >>> import numpy as np, sparsekit as sk
    >>> sk.spmm(sk.from_dense([[2.0, 0.0], [1.0, 3.0]]), np.ones((2, 2)))
    array([[2., 2.],
           [4., 4.]])
    """
    if B.ndim < 2 if is_tensor(B) else np.ndim(B) != 2:
        raise ValueError(
            f"B has shape {tuple(np.shape(B))}; expected a matrix. Use spmv for a vector"
        )
    return product(A, "B", B, alpha, beta, out)


def product(A: object, name: str, operand: object, alpha: complex, beta: complex, out: Any) -> Any:
    """`alpha A operand + beta out` for any kind of `A`."""
    if isinstance(A, Operator):
        return A._product(name, operand, alpha, beta, out)
    is_for_torch = type(operand) is not np.ndarray and (
        needs_torch(operand, out) or is_bfloat16_tensor(operand)
    )
    if is_tensor(A) and (is_for_torch or not _is_plain(A)):
        from .._torch import sparse_tensors

        return sparse_tensors.product(A, name, operand, alpha, beta, out)
    if is_cupy_matrix(A):
        return product(as_operator_if_needed(A), name, operand, alpha, beta, out)
    matrix = host_matrix(A)
    if is_for_torch:  # The backward pass must see the matrix as it is now.
        snapshot = Operator(matrix, layout=own_layout(matrix))
        return snapshot._product(name, operand, alpha, beta, out)
    return multiply(host_product, matrix, name, operand, alpha, beta, out)


def as_operator_if_needed(A: Any) -> Any:
    """`A`, but as an Operator if it is CuPy's, or a sparse tensor that SciPy cannot stand for."""
    if is_cupy_matrix(A):
        return Operator._of(Values(admit_from_cupy(A)))
    if not is_sparse_tensor(A) or _is_plain(A):
        return A
    from .._torch.sparse_tensors import to_operator

    return to_operator(A)


def _is_plain(tensor: Any) -> bool:
    """Whether SciPy can stand for a sparse tensor."""
    is_16_bit = tensor.dtype.is_floating_point and tensor.dtype.itemsize < 4
    return tensor.is_cpu and tensor.ndim == 2 and not (is_16_bit or is_tracked(tensor))
