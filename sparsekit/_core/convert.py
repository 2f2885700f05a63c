"""Making sparsekit matrices from SciPy's, from dense arrays and from torch tensors."""

from typing import Any

import scipy.sparse

from .._formats import FORMATS, BSRMatrix, COOMatrix, CSCMatrix, CSRMatrix
from .._from_spmatrix import FORMATS_FROM_SPMATRIX, multiplied_as_matrix
from .._torch.conversion import from_tensor
from .arrangement import block_shape
from .dense import as_array
from .extras import is_tensor
from .operator import Operator
from .resident import admit_from_cupy, is_cupy_matrix
from .storage import Values

Matrix = CSRMatrix | CSCMatrix | COOMatrix | BSRMatrix


def from_scipy(S: Any, copy: bool = False) -> Matrix:
    """Return a SciPy sparse array or matrix as a sparsekit matrix of the same format and dtype.

    The result is a sparse *array*, on which ``*`` is element-wise. If `S` is a ``csr_matrix`` or
    its like, where ``*`` was the matrix product, then ``*`` with anything but a number, and
    ``**``, raise `TypeError` on the result and on what is derived from it.

    Parameters
    ----------
    S : sparse array or matrix
        DIA, LIL and DOK become CSR.
    copy : bool
        By default the result shares the arrays of `S` where it can.

    Returns
    -------
    CSRMatrix, CSCMatrix, COOMatrix or BSRMatrix

    Raises
    ------
    ValueError
        If an index or a pointer of `S` is out of range.

    Examples
    --------
    >>> import scipy.sparse, sparsekit as sk
    >>> A = sk.from_scipy(2 * scipy.sparse.eye_array(3))
    >>> A @ [1.0, 2.0, 3.0]
    array([2., 4., 6.])
    """
    if not scipy.sparse.issparse(S):
        raise TypeError(
            f"S is a {type(S).__name__}; expected a SciPy sparse array or matrix. "
            "Use from_dense for arrays, from_torch for sparse tensors and load for files"
        )
    formats = FORMATS_FROM_SPMATRIX if multiplied_as_matrix(S) else FORMATS
    matrix: Matrix = formats[S.format if S.format in FORMATS else "csr"](S, copy=copy)
    return matrix


def from_dense(
    D: Any, format: str = "csr", blocksize: int | tuple[int, int] | None = None
) -> Matrix:
    """Return the nonzero entries of a 2-D array, list or tensor as a sparse matrix of its dtype.

    Parameters
    ----------
    D : array_like
        The dense matrix.
    format : {"csr", "csc", "coo", "bsr"}
        The format of the result.
    blocksize : int or (int, int), optional
        For ``"bsr"``: the shape of a block, which must divide the matrix's. By default one is
        estimated from the pattern.

    Returns
    -------
    CSRMatrix, CSCMatrix, COOMatrix or BSRMatrix

    Examples
    --------
    >>> import sparsekit as sk
    >>> sk.from_dense([[0, 5], [0, 0]], format="coo").nnz
    1
    """
    if format not in FORMATS:
        raise ValueError(f"format is {format!r}; expected one of {', '.join(map(repr, FORMATS))}")
    dense = as_array("D", D.detach().cpu() if is_tensor(D) else D)
    if dense.ndim != 2:
        raise ValueError(f"D has shape {dense.shape}; expected a 2-D array")
    if dense.dtype.char == "e":
        raise TypeError("D is float16, which SciPy's formats cannot hold; convert it to float32")
    dense = dense.astype(dense.dtype.newbyteorder("="), copy=False)
    if blocksize is None:
        matrix: Matrix = FORMATS[format](dense)
        return matrix
    if format != "bsr":
        raise ValueError(f"blocksize is given, but format is {format!r}; pass format='bsr'")
    return BSRMatrix(dense, blocksize=block_shape(blocksize, dense.shape))


def from_torch(T: Any) -> Matrix:
    """Return a 2-D torch sparse tensor as a host matrix of the same layout and dtype.

    Parameters
    ----------
    T : torch sparse tensor
        On any device. A CPU tensor's memory is shared. Gradients are not tracked: for those, and
        for batches and 16-bit values, use `operator`.

    Returns
    -------
    CSRMatrix, CSCMatrix, COOMatrix or BSRMatrix
        BSC becomes BSR.

    Examples
    --------
    >>> import torch, sparsekit as sk
    >>> sk.from_torch(torch.eye(2).to_sparse()).toarray()
    array([[1., 0.],
           [0., 1.]], dtype=float32)
    """
    if not is_tensor(T):
        raise TypeError(f"T is a {type(T).__name__}; expected a torch sparse tensor")
    return from_scipy(from_tensor(T))


def operator(T: Any) -> Operator:
    """Return a torch or CuPy sparse matrix as an Operator on the same device, of the same type.

    Ordinarily that is a snapshot, as from ``A.to(device)``. If `T` requires gradients, is a batch,
    or is 16-bit on the CPU, the Operator reads the values of `T` anew at each use, and so follows
    an optimiser's steps.

    Parameters
    ----------
    T : torch sparse tensor or cupyx.scipy.sparse matrix
        In any layout. The matrices of a batch must have one pattern. The Operator's values are
        in the order in which `T` stores them, so for COO in that of the indices it was built from.
        If it follows `T`, the first of any repeated entries holds their sum.

    Returns
    -------
    Operator

    Examples
    --------
    >>> import torch, sparsekit as sk
    >>> T = torch.tensor([[2.0, 0.0], [1.0, 3.0]]).to_sparse().requires_grad_()
    >>> (sk.operator(T) @ torch.tensor([1.0, 10.0])).sum().backward()
    >>> T.grad.to_dense()
    tensor([[ 1.,  0.],
            [ 1., 10.]])
    """
    if is_cupy_matrix(T):
        return Operator._of(Values(admit_from_cupy(T)))
    if not is_tensor(T):
        raise TypeError(
            f"T is a {type(T).__name__}; expected a torch sparse tensor or a CuPy matrix. For a "
            "host matrix, use from_scipy(S).to(device)"
        )
    from .._torch.sparse_tensors import to_operator

    return to_operator(T)
