"""Jacobi and block Jacobi: the inverse of the diagonal, or of the blocks along it."""

from typing import Any

import numpy as np
import scipy.sparse

from sparsekit._core.dense import cast
from sparsekit.kernels.arrays import dtype_of
from sparsekit.kernels.interface import Backend

from .. import _arguments
from .._methods.diagonal import Diagonal
from .._rows import Rows, double_of, namespace
from .._scaling import exponent, scale_by
from ._base import Placed, Preconditioner


class Jacobi(Preconditioner):
    """Division by the diagonal of `A`. It runs on every device.

    Parameters
    ----------
    A : matrix, or linear operator with a ``diagonal()`` method
        With no zero on its diagonal.
    absolute : bool
        Divide by the sizes of the diagonal entries. MINRES needs that if their signs differ.

    Examples
    --------
    >>> import sparsekit as sk
    >>> sk.solvers.Jacobi(sk.from_dense([[2.0, 1.0], [1.0, -4.0]])) @ [1.0, 1.0]
    array([ 0.5 , -0.25])
    """

    name = "jacobi"

    def __init__(self, A: Any, *, absolute: bool = False) -> None:
        self._absolute = absolute
        super().__init__(A)

    def _build(self) -> None:
        diagonal = self._diagonal(self._system.diagonal)
        self._inverse, self._power = centred_inverse(abs(diagonal) if self._absolute else diagonal)

    def _place(self, backend: Backend, dtype: np.dtype) -> Placed:
        action = Diagonal(backend, self._inverse, dtype)
        return Placed(lambda _: action, self._power)


def centred_inverse(diagonal: Rows) -> tuple[Rows, int]:
    """`1 / (2**power diagonal)`, with the `power` that centres its range on 1."""
    dtype = dtype_of(diagonal)
    inverse = cast(diagonal, dtype if dtype.char in "fF" else double_of(dtype), copy=True)
    sizes = abs(inverse)
    power = -(exponent(float(sizes.min())) + exponent(float(sizes.max()))) // 2
    return namespace(inverse).reciprocal(scale_by(inverse, power), out=inverse), power


class BlockJacobi(Preconditioner):
    """The inverses of the square blocks along the diagonal of `A`. It runs on every device.

    Parameters
    ----------
    A : matrix
        Whose diagonal blocks are not singular.
    blocksize : int, optional
        Rows to a block; the last may have fewer. By default as many whole nodes as fit in 6 rows,
        where the pattern shows several unknowns to a node.

    Examples
    --------
    >>> import sparsekit as sk
    >>> sk.solvers.BlockJacobi(sk.from_dense([[0.0, 2.0], [4.0, 0.0]]), blocksize=2) @ [1.0, 1.0]
    array([0.25, 0.5 ])
    """

    name = "block_jacobi"

    def __init__(self, A: Any, *, blocksize: int | None = None) -> None:
        self._blocksize = None if blocksize is None else _arguments.count("blocksize", blocksize, 1)
        super().__init__(A)

    def _build(self) -> None:
        matrix, self._power = self._entries()
        n, entries = matrix.shape[0], matrix.tocoo()
        node = self._system.sample.unknowns_per_node()
        size = min(self._blocksize or node * max(1, 6 // node), n)
        count = -(-n // size)
        inside = entries.row // size == entries.col // size
        rows = np.zeros((count * size, size), matrix.dtype)
        rows[entries.row[inside], entries.col[inside] % size] = entries.data[inside]
        padding = np.arange(n, len(rows))
        rows[padding, padding % size] = 1
        blocks = rows.reshape(count, size, size)
        signs = np.linalg.slogdet(blocks).sign
        if not signs.all():
            first = int(np.abs(signs).argmin()) * size
            raise ValueError(
                f"'block_jacobi' inverts the diagonal blocks of A, and that of rows {first} to "
                f"{min(first + size, n) - 1} is singular; use another blocksize, or 'ilu'"
            )
        arrays = np.linalg.inv(blocks), np.arange(count), np.arange(count + 1)
        self._inverse = scipy.sparse.bsr_array(arrays, (len(rows),) * 2).tocsr()[:n, :n]

    def _place(self, backend: Backend, dtype: np.dtype) -> Placed:
        packed = backend.pack(self._inverse, dtype, "auto")
        return Placed(lambda _: packed, self._power)
