"""`DistributedMatrix`, and bringing a distributed vector together."""

import math
from typing import Any

import numpy as np
import scipy.sparse

from sparsekit.kernels.arrays import HostMatrix, dtype_of, with_data
from sparsekit.kernels.indexing import offsets_of
from sparsekit.kernels.runtime.operands import KERNEL_DTYPES
from sparsekit.solvers._scaling import largest, scale_by

from .._core.arguments import checked_matrix
from .._core.convert import from_scipy
from .._core.dense import as_array, cast, like, refuse_gradients
from .._core.extras import is_tensor
from .._core.multiply import native_array
from ._startup import init
from ._system import DistributedSystem


class DistributedMatrix:
    """A square matrix of which each rank holds a run of rows, in the order of the ranks.

    Parameters
    ----------
    rows : sparse matrix
        This rank's rows, perhaps none, with the columns of the whole. They are copied. Integers
        become float64.

    Attributes
    ----------
    shape, dtype, nnz
        Those of the whole matrix.
    rows : slice
        The rows that this rank holds, of the matrix and of every vector.
    halo : int
        How many elements of other ranks this one receives in a product with a vector.

    Examples
    --------
    >>> import scipy.sparse
    >>> from sparsekit import distributed
    >>> A = distributed.DistributedMatrix(2 * scipy.sparse.eye_array(3))
    >>> A.rows, A @ [1.0, 2.0, 3.0]
    (slice(0, 3, None), array([2., 4., 6.]))
    """

    ndim = 2
    __array_ufunc__ = None

    def __init__(self, rows: Any) -> None:
        ranks = init()
        with ranks.together() as agree:
            matrix = _as_csr(rows)
            agree(the_number_of_columns=matrix.shape[1], the_type_of_the_rows=matrix.dtype)
        cuts, n = offsets_of(ranks.all_gather(matrix.shape[0])), matrix.shape[1]
        if cuts[-1] != n:
            raise ValueError(
                f"the ranks hold {cuts[-1]:,} rows in all, of {n:,} columns; expected a square "
                "matrix. Give each rank only its own rows, with the columns of the whole"
            )
        with ranks.together():
            _check_finite(matrix, cuts[ranks.rank])
            system = self._system = DistributedSystem(ranks, matrix, cuts)
        self.shape, self.dtype, self.nnz = (n, n), matrix.dtype, int(system.entry_counts.sum())
        self.rows, self.halo = slice(system.rows.start, system.rows.stop), len(system.split.halo)
        system.serial = next(ranks.serials)

    def diagonal_block(self) -> Any:
        """Return a copy of this rank's rows in its own columns, to build a preconditioner from."""
        return from_scipy(self._system.split.block, copy=True)

    def __matmul__(self, x: Any) -> Any:
        """This rank's rows of the product, from its rows of `x`, computed where `x` lies."""
        system, ranks = self._system, self._system.ranks
        backend = ranks.backend
        with ranks.together() as agree:
            refuse_gradients("x", x)
            stays = backend.is_native(x)
            dense = native_array(backend, "x", x) if stays else as_array("x", x)
            check_rows("x", dense, len(system.rows))
            dtype = np.result_type(self.dtype, dtype_of(dense))
            if dtype not in KERNEL_DTYPES or (stays and backend.working_dtype(dtype) != dtype):
                raise TypeError(f"A and x together are {dtype}; convert them to a narrower type")
            agree(the_type_of_x=dtype, the_shape_of_a_row_of_x=tuple(dense.shape[1:]))
            agree(whether_x_is_on_the_device=stays, the_matrix=system.serial)
            action: Any = stays and system.on(backend, dtype)
        with ranks.abort_on_error():
            if not stays:
                return like(x, system.multiply(np.ascontiguousarray(dense, dtype)))
            product = action.packed.multiply(cast(dense, dtype))
            return backend.like(x, scale_by(product, -action.power))

    def __repr__(self) -> str:
        return (
            f"<DistributedMatrix of shape {self.shape} and dtype {self.dtype}: rows "
            f"{self.rows.start} to {self.rows.stop} here, with a halo of {self.halo}>"
        )


def gather(x: Any, A: DistributedMatrix | None = None) -> np.ndarray | None:
    """Return the whole of a vector, or of several columns, on rank 0, and None on the others.

    Parameters
    ----------
    x : array_like or tensor
        This rank's rows.
    A : DistributedMatrix, optional
        The matrix that `x` goes with. Without it, parts of any lengths are joined.

    Returns
    -------
    ndarray or None

    Examples
    --------
    >>> from sparsekit import distributed
    >>> distributed.gather([1.0, 2.0])
    array([1., 2.])
    """
    ranks = init()
    with ranks.together() as agree:
        backend = ranks.backend
        own = backend.to_host(backend.to_device(x)) if backend.is_native(x) else as_array("x", x)
        check_rows("x", own, len(np.atleast_1d(own) if A is None else check_matrix(A)._system.rows))
        agree(the_type_of_x=own.dtype, the_shape_of_a_row_of_x=own.shape[1:])
    with ranks.abort_on_error():
        lengths = ranks.all_gather(len(own)).tolist()
        if ranks.rank:
            ranks.exchange(own.copy(), {0: len(own)}, {})()
            return None
        others = ranks.exchange(own[:0], {}, dict(enumerate(lengths[1:], 1)))()
        return np.concatenate([own, others])


def check_matrix(A: Any) -> DistributedMatrix:
    """`A`, if it is spread over the ranks."""
    if not isinstance(A, DistributedMatrix):
        raise TypeError(
            f"A is a {type(A).__name__}; expected a DistributedMatrix, made from this rank's rows "
            "or by distributed.load"
        )
    return A


def check_rows(name: str, dense: Any, rows: int) -> None:
    """Refuse an array that is not this rank's part of some vectors."""
    if dense.ndim not in (1, 2) or len(dense) != rows:
        raise ValueError(
            f"{name} has shape {tuple(dense.shape)}; expected ({rows},) or ({rows}, k), for the "
            f"rows that this rank holds. Of a whole vector, pass {name}[A.rows]"
        )


def _check_finite(matrix: HostMatrix, first_row: int) -> None:
    if not math.isfinite(largest(matrix.data)):
        at = np.isfinite(matrix.data).argmin()
        row = first_row + np.searchsorted(matrix.indptr, at, side="right") - 1
        raise ValueError(
            f"A[{row}, {matrix.indices[at]}] is {matrix.data[at]}; expected finite numbers only"
        )


def _as_csr(rows: Any) -> HostMatrix:
    if not (scipy.sparse.issparse(rows) or is_tensor(rows)):
        raise TypeError(
            f"rows is a {type(rows).__name__}; expected a sparse matrix. Convert an array with "
            "sparsekit.from_dense, or read a file with distributed.load"
        )
    matrix = checked_matrix(rows)
    if matrix.dtype.kind in "biu":
        matrix = with_data(matrix, matrix.data.astype(np.float64))
    if matrix.dtype not in KERNEL_DTYPES:
        raise TypeError(f"the rows are {matrix.dtype}; convert them to double precision")
    return matrix.tocsr()
