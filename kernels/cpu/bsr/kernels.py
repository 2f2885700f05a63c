"""BSR products for any block shape. Like CSR's, the kernels check every pointer and index.

Values lie either block after block, as in SciPy's BSR, or `by_rows`, as in the CSR matrix whose
blocks were hidden. The two differ only in the strides between a block's rows and between blocks.
"""

from collections.abc import Callable
from functools import cache
from typing import Final

from ...runtime.jit import Arrays, Buffer
from ...runtime.pool import parallel
from ...runtime.ranges import first_row, inner
from ...runtime.simd import (
    blend,
    lanes_in,
    load,
    outer_fma,
    outside,
    prefetch,
    raw,
    rows_fma,
    shift,
    tile,
    total,
    zeros,
)
from ...runtime.team import Work, fork
from ..matrix import AHEAD

# Rows of the dense operand that one pass over a tile of sums takes; their panel stays in L1.
_DEPTH: Final = 256


@cache
def spmv_for(rows: int, fixed_width: int) -> Callable[..., None]:
    lanes = 1 << (fixed_width - 1).bit_length() if fixed_width else 8

    @parallel
    def spmv(
        work: Work,
        A: Arrays,
        height: int,
        width: int,
        by_rows: bool,
        x: Buffer,
        out: Buffer,
        alpha: complex,
        beta: complex,
        against: Buffer,
        sums: Buffer,
    ) -> None:
        """`x` is (k, n) and `out` (k, m). `rows` rows are summed at once, lanes along the block."""
        task, tasks = fork(work)
        width = fixed_width or width
        (k, n), m, stored = x.shape, out.shape[1], len(A[1])
        values, columns, starts = raw(A)
        first = first_row(task, tasks, starts, m // height)
        last = first_row(task + 1, tasks, starts, m // height)
        block_step, extent = width if by_rows else height * width, n // width
        for j in range(k):
            source, target = shift(raw(x), j * n), shift(raw(out), j * m)
            like = zeros(target, lanes)
            for row in range(first, last):
                start, stop = starts[row], starts[row + 1]
                if outside(stop, stored + 1) or outside(start, stop + 1):
                    raise IndexError
                row_step = (stop - start) * width if by_rows else width
                for done in range(0, height, rows):
                    top = min(done, height - rows)  # The last tile overlaps the one before.
                    at = start * height * width + top * row_step
                    result = tile(like, rows)
                    for block in range(start, stop):
                        column = columns[block]
                        if outside(column, extent):
                            raise IndexError
                        prefetch(values, block * height * width + AHEAD, 1)
                        for c in range(0, width, lanes):
                            part = load(source, column * width + c, like, width - c)
                            result = rows_fma(values, at + c, row_step, width - c, part, result)
                        at += block_step
                    for i in range(rows):
                        if top + i >= done:
                            blend(target, row * height + top + i, total(result[i]), alpha, beta, 1)
            if len(sums):
                left = shift(raw(against), j * m)
                raw(sums)[task * k + j] = inner(left, target, first * height, last * height)

    return spmv


@cache
def spmm_for(rows: int, fixed_width: int, registers: int) -> Callable[..., None]:
    @parallel
    def spmm(
        work: Work,
        A: Arrays,
        height: int,
        width: int,
        by_rows: bool,
        dense: Buffer,
        n: int,
        dense_step: int,
        panel_step: int,
        out: Buffer,
        alpha: complex,
        beta: complex,
    ) -> None:
        """`out` is (m, k), and a tile of it, `rows` by `registers`, is summed in registers.

        Row `i` of panel `p` of the (n, k) operand is at `p * panel_step + i * dense_step`.
        """
        task, tasks = fork(work)
        width = fixed_width or width
        (m, k), stored = out.shape, len(A[1])
        (values, columns, starts), target = raw(A), raw(out)
        lanes = lanes_in(target, registers)
        like = zeros(target, lanes)
        block_step, extent = width if by_rows else height * width, n // width
        group = max(1, _DEPTH // width)
        first = first_row(task, tasks, starts, m // height)
        for row in range(first, first_row(task + 1, tasks, starts, m // height)):
            start, stop = starts[row], starts[row + 1]
            if outside(stop, stored + 1) or outside(start, stop + 1):
                raise IndexError
            row_step = (stop - start) * width if by_rows else width
            for begin in range(start, max(stop, start + 1), group):
                carried = beta if begin == start else 1
                for p in range((k + lanes - 1) // lanes):
                    source, left = shift(raw(dense), p * panel_step), k - p * lanes
                    for done in range(0, height, rows):
                        top = min(done, height - rows)  # The last tile overlaps the one before.
                        at = start * height * width + (begin - start) * block_step + top * row_step
                        result = tile(like, rows)
                        for block in range(begin, min(begin + group, stop)):
                            column = columns[block]
                            if outside(column, extent):
                                raise IndexError
                            if fixed_width:  # Large blocks have the arithmetic to hide the wait.
                                prefetch(values, block * height * width + AHEAD, 1)
                                coming = columns[min(block + 6, stored - 1)] * width
                                for c in range(width):
                                    prefetch(source, (coming + c) * dense_step, lanes)
                            for c in range(width):
                                part = load(source, (column * width + c) * dense_step, like, left)
                                result = outer_fma(values, at + c, row_step, part, result)
                            at += block_step
                        for i in range(rows):
                            if top + i >= done:
                                place = (row * height + top + i) * k + p * lanes
                                blend(target, place, result[i], alpha, carried, left)

    return spmm
