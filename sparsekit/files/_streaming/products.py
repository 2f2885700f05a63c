"""Products with a view, and its moments, each in one pass."""

from contextlib import closing
from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse

from sparsekit.kernels import host
from sparsekit.kernels.host import streaming as kernels
from sparsekit.kernels.runtime.operands import KERNEL_DTYPES, cache_aligned, for_kernels
from sparsekit.kernels.runtime.pool import task_count

from ..._core.memory import require_memory
from .._assemble import Array
from .passes import accumulate
from .rows import row_blocks
from .view import Piece, View, size

_DENSE = 0.2  # the share of nonzeros from which BLAS forms a Gram matrix sooner


class Moments(NamedTuple):
    """Of each row or column. `squares` is Σ|x − mean|² over all of its elements."""

    nonzeros: Array
    sums: Array
    squares: Array


def multiply(view: View, x: Array) -> Array:
    """`A x`."""
    dtype = np.result_type(view.dtype, x.dtype, np.float32 if x.dtype.kind == "f" else bool)
    shape = (view.shape[0], *x.shape[1:])
    require_memory(int(np.prod(shape, dtype=float)) * dtype.itemsize, f"a product of shape {shape}")
    x = for_kernels(x, dtype) if any(not tile.axis for tile in view.tiles) else x
    out = np.zeros(shape, dtype)

    def add(out: Array, piece: Piece) -> None:
        source, target = (
            (for_kernels(x[piece.at], dtype), out) if piece.axis else (x, out[piece.at])
        )
        if dtype not in KERNEL_DTYPES:
            matrix = piece.block.matrix(view.shape[1 - piece.axis])
            target += (matrix.T if piece.axis else matrix) @ source
        else:
            (host.add_csc_product if piece.axis else host.add_csr_product)(
                piece.block, source, target
            )
        if not piece.axis:
            out[piece.at] = target

    return _total(out, accumulate(view, 0, out, add, check=dtype not in KERNEL_DTYPES))


def multiply_gram(view: View, x: Array) -> Array:
    """`Aᴴ A x` for `x` in double precision. That is one pass if the view `has_whole_rows`."""
    if not view.has_whole_rows:
        return multiply(view.T, multiply(view, x).conj()).conj()
    x, out = for_kernels(x), cache_aligned(x.shape, x.dtype)

    def add(out: Array, piece: Piece) -> None:
        image = np.zeros((size(piece.at), *x.shape[1:]), x.dtype)
        host.add_csr_product(piece.block, x, image)
        host.add_csc_product(piece.block, image.conj(), out)

    return _total(out, accumulate(view, 1, out, add, check=False)).conj()


def gram(view: View) -> tuple[Array, Array]:
    """The upper triangle of `Aᴴ A` and the columns' sums, in double precision and in the budget."""
    n, dtype = view.shape[1], np.result_type(view.dtype, float)
    out, sums = np.zeros((n, n), dtype), np.zeros(n, dtype)
    rank_update = scipy.linalg.get_blas_funcs("herk" if dtype.kind == "c" else "syrk", (out,))
    with closing(row_blocks(view.within(view.budget - out.nbytes))) as blocks:
        for _, block in blocks:
            m, pattern = block.shape[0], (block.indices, block.indptr)
            block.data = block.data.astype(dtype, copy=False)
            host.add_csc_product((block.data, *pattern), np.ones(m, dtype), sums)
            if block.nnz > _DENSE * m * n:
                rank_update(1, block.toarray().T, 1, out.T, lower=True, overwrite_c=True)
                continue
            order = np.arange(block.nnz, dtype=block.indices.dtype)
            columns = scipy.sparse.csr_array((order, *pattern), block.shape).tocsc()
            by_columns = columns.data, columns.indices, columns.indptr
            tasks = task_count(block.nnz**2 // (2 * m))
            kernels.add_gram(tasks, (block.data, *pattern), by_columns, out)
    return out, sums


def moments(view: View) -> Moments:
    """Of the rows, in double precision."""
    (m, n), dtype = view.shape, np.dtype(complex if view.dtype.kind == "c" else float)
    require_memory(10 * m * dtype.itemsize, f"the moments of {m:,} rows or columns")
    out = cache_aligned((m, 4), dtype)

    def add(out: Array, piece: Piece) -> None:
        values, indices, pointers = piece.block
        values = values if values.dtype in KERNEL_DTYPES else values.astype(dtype)
        if piece.axis:
            kernels.add_column_moments(values, indices, out, out.view(np.int64))
        else:
            kernels.add_row_moments(values, pointers, target := out[piece.at])
            out[piece.at] = target

    for other in accumulate(view, 0, out, add):
        kernels.merge_moments(out, other)
    nonzeros, sums, centres, squares = out.T
    with np.errstate(all="ignore"):  # about the mean of the nonzeros, and then the zeros join them
        counts, means = nonzeros.real, sums / nonzeros.real.clip(1)
        squares = (squares.real - counts * abs(means - centres) ** 2).clip(0)
        squares += (abs(means) * np.sqrt(counts * (n - counts) / max(n, 1))) ** 2
    return Moments(counts.astype(np.int64), sums.copy(), squares)


def _total(out: Array, others: list[Array]) -> Array:
    with np.errstate(all="ignore"):  # as silent about infinities as the kernels are
        for other in others:
            out += other
    return out
