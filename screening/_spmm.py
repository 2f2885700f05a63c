"""`screened_spmm`: a dense product that reads only the entries whose bounds are significant."""

import sys
from typing import Any, Final

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike, NDArray

from sparsekit._core.dense import as_array, check_dense, eager, is_tracked, like, refuse_transforms
from sparsekit._core.extras import is_tensor
from sparsekit._core.operator import Operator
from sparsekit.kernels import get_backend
from sparsekit.kernels.arrays import type_name
from sparsekit.kernels.indexing import offsets_of, rows_of
from sparsekit.kernels.runtime.operands import KERNEL_DTYPES

from ._arguments import bounds_array, count, non_negative
from ._kernels import spmm
from ._staircase import count_above

# NumPy gathers one entry by its two indices in the time that it copies so many in order.
_GATHER_COST: Final = 32
# Entries that are checked at a time, where that takes temporaries.
_CHUNK: Final = 1 << 22


@eager
def screened_spmm(
    A: Any,
    row_bounds: ArrayLike,
    col_bounds: ArrayLike,
    B: Any,
    threshold: float,
    device: object = None,
    *,
    blocksize: int = 32,
    check: bool = True,
) -> Any:
    """Return ``A @ B`` without the entries of `A` whose bound is at most `threshold`.

    Column c is then off by at most ``threshold * sum(abs(B[:, c]))``, plus rounding. Rows and
    columns are taken by falling bound, so the entries that remain fill few tiles. The CPU
    multiplies them as it reads them. For another device, or for gradients, the tiles are copied.

    Parameters
    ----------
    A : array_like or tensor
        Dense, of shape (m, k), with ``abs(A[i, j]) <= row_bounds[i] * col_bounds[j]``.
    row_bounds, col_bounds : array_like
        Of shapes (m,) and (k,).
    B : array_like or tensor
        Of shape (k, n) or (k,). The result is a tensor if this is one, and is then differentiable
        with respect to `A` and `B`.
    threshold : float
        The largest entry that may be dropped.
    device : str, optional
        Where the product runs, by default where `B` is. It must hold the operands' types.
    blocksize : int
        The side of the tiles, where they are copied.
    check : bool
        Whether to confirm that no dropped entry exceeds `threshold`, which takes one pass over
        `A`. Without it, bounds that do not hold give a wrong product.

    Returns
    -------
    ndarray or tensor
        Of shape (m, n) or (m,), in the type to which `A` and `B` are promoted.

    Raises
    ------
    ValueError
        If the shapes do not match, a bound is negative or not finite, or a dropped entry
        exceeds `threshold`.
    TypeError
        If the device does not hold the type of `A`.

    Examples
    --------
    >>> from sparsekit import screening
    >>> A = [[1.0, 1e-6], [1e-6, 1e-12]]
    >>> screening.screened_spmm(A, [1.0, 1e-6], [1.0, 1e-6], [0.0, 1.0], 1e-10)
    array([1.e-06, 0.e+00])
    """
    threshold, size = non_negative("threshold", threshold), count("blocksize", blocksize)
    B = _dense("B", B)
    A = _dense("A", A) if is_tensor(B) else as_array("A", A)
    if A.ndim != 2 or B.ndim not in (1, 2) or A.shape[1] != len(B):
        raise ValueError(
            f"dimension mismatch: A has shape {tuple(A.shape)} and B has shape {tuple(B.shape)}; "
            "expected (m, k), and (k, n) or (k,)"
        )
    by_row = _bounds("row_bounds", row_bounds, A.shape[0], "row")
    by_column = _bounds("col_bounds", col_bounds, A.shape[1], "column")
    if device is None:
        device = B.device if is_tensor(B) else "cpu"
    _check_held(device, A)
    if check:
        _check_dropped(A, by_row, by_column, threshold)
    # Row i keeps the first `cuts[i]` of `columns`.
    columns = np.argsort(-by_column, kind="stable")
    cuts = count_above(by_row, by_column[columns], threshold)
    on_cpu = get_backend(device) is get_backend("cpu")
    if on_cpu and all(_is_readable(each) and not is_tracked(each) for each in (A, B)):
        right = as_array("B", B[:, None] if B.ndim == 1 else B)
        product = spmm.multiply(as_array("A", A), columns, cuts, right)
        return like(B, product[:, 0] if B.ndim == 1 else product)
    tiles = _Tiles(columns, cuts, size)
    return (tiles.operator(A, device) @ B[tiles.columns])[tiles.places]


def _is_readable(dense: Any) -> bool:
    """Whether the CPU's kernels can read it where it lies."""
    if not is_tensor(dense):
        return dense.dtype in KERNEL_DTYPES
    return dense.is_cpu and type_name(dense.dtype) in map(str, KERNEL_DTYPES)


class _Tiles:
    """The staircase of tiles that remains once rows and columns are sorted by falling bound."""

    def __init__(self, columns: NDArray[np.int64], cuts: NDArray[np.int64], size: int) -> None:
        rows = np.argsort(-cuts, kind="stable")
        cuts = cuts[rows]
        self.places, self._size = np.argsort(rows), size
        # Whole tiles are made by repeating the last row and column, which `_cuts` then masks.
        self.columns = self._padded(columns[: cuts.max(initial=0)])
        self._rows = self._padded(rows).reshape(-1, size)
        self._cuts = np.pad(cuts, (0, self._rows.size - len(rows))).reshape(-1, size)
        lengths = -(-self._cuts[:, 0] // size)
        self._indptr = offsets_of(lengths)
        self._tile_rows = rows_of(self._indptr)
        self._indices = np.arange(self._indptr[-1]) - self._indptr[self._tile_rows]

    def operator(self, A: Any, device: object) -> Operator:
        """The entries of `A` that remain. A tensor's stay on its device and in its graph."""
        if not is_tensor(A):
            return self._holding(self._from_array(A), device)
        values = self._from_tensor(A)
        return self._holding(np.zeros(values.shape, np.float32), device).with_values(values)

    def _from_array(self, A: np.ndarray) -> np.ndarray:
        """A row of tiles at a time, so that each row of `A` is read while it is in the cache."""
        size = self._size
        values = np.empty((self._indptr[-1], size, size), A.dtype.newbyteorder("="))
        for at in np.flatnonzero(np.diff(self._indptr)):
            tiles = values[self._indptr[at] : self._indptr[at + 1]]
            rows, columns = self._rows[at], self.columns[: len(tiles) * size]
            is_wide = _GATHER_COST * len(columns) > A.shape[1]
            strip = A[rows].take(columns, axis=1) if is_wide else A[rows[:, None], columns]
            cuts, shortest = self._cuts[at, :, None], self._cuts[at, -1]
            strip[:, shortest:][np.arange(shortest, strip.shape[1]) >= cuts] = 0
            tiles[...] = strip.reshape(size, -1, size).swapaxes(0, 1)
        return values

    def _from_tensor(self, A: Any) -> Any:
        """In one step, since the backward pass of each makes a matrix as large as `A`."""
        places = self._size * self._indices[:, None, None] + np.arange(self._size)
        dropped = places >= self._cuts[self._tile_rows, :, None]
        values = A[self._rows[self._tile_rows, :, None], self.columns[places]]
        return values.masked_fill(sys.modules["torch"].from_numpy(dropped).to(A.device), 0)

    def _holding(self, values: np.ndarray, device: object) -> Operator:
        shape = self._rows.size, len(self.columns)
        matrix = scipy.sparse.bsr_array((values, self._indices, self._indptr), shape=shape)
        return Operator(matrix, device, layout="bsr")

    def _padded(self, order: np.ndarray) -> np.ndarray:
        return np.append(order, np.repeat(order[-1:], -len(order) % self._size))


def _dense(name: str, value: object) -> Any:
    if not is_tensor(value):
        return as_array(name, value)
    check_dense(name, value)
    refuse_transforms(name, value)
    return value


def _check_held(device: object, A: Any) -> None:
    backend = get_backend(device)
    if not is_tensor(A) and A.dtype.kind in "fc" and A.dtype.itemsize >= 4:
        dtype = A.dtype.newbyteorder("=")
        if (held := backend.working_dtype(dtype)) != dtype:
            raise TypeError(f"{backend.name} does not hold {dtype}; convert A and B to {held}")


def _on_host(value: object) -> Any:
    """Bounds only choose entries, so nothing is lost by leaving the device and the graph."""
    if not is_tensor(value):
        return value
    return value.detach().cpu() if value.is_complex() else value.detach().cpu().double()


def _bounds(name: str, value: object, length: int, axis: str) -> NDArray[np.float64]:
    bounds = bounds_array(name, _on_host(value))
    if bounds.shape != (length,):
        raise ValueError(
            f"{name} has shape {bounds.shape}; expected ({length},), one for each {axis} of A"
        )
    return bounds


def _check_dropped(A: Any, by_row: np.ndarray, by_column: np.ndarray, threshold: float) -> None:
    # An entry that attains its bound may have been rounded up in A's own type.
    limit = threshold * (1 + (2**-7 if A.dtype.itemsize == 2 else 1e-6))
    if _is_readable(A):
        array = A.numpy(force=True) if is_tensor(A) else A
        if spmm.bounds_hold(array, by_row, by_column, threshold, limit):
            return
    # Any other type is checked where it lies, and a failure is located, by array operations.
    factors: list[Any] = [by_row[:, None], by_column, np.ones(1)]
    if is_tensor(A):
        A, factors = A.detach(), [sys.modules["torch"].from_numpy(f).to(A.device) for f in factors]
    # Multiplying by `one` widens to double precision, in which `limit` does not underflow.
    down, across, one = factors
    step = max(_CHUNK // max(len(by_column), 1), 1)
    for first in range(0, len(A), step):
        rows = slice(first, first + step)
        wrong = (down[rows] * across <= threshold) & ~(abs(A[rows] * one) <= limit)
        if wrong.any():
            i, j = divmod(first * len(by_column) + int((1 * wrong).argmax()), len(by_column))
            raise ValueError(
                f"A[{i}, {j}] is {A[i, j].item()}, but its bound is {by_row[i] * by_column[j]}, so "
                "it would be dropped; expected abs(A[i, j]) <= row_bounds[i] * col_bounds[j]"
            )
