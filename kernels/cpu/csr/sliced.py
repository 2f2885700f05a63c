"""The sliced layout: eight rows at a time, one to each SIMD lane, in fewer bytes than CSR.

Rows are taken in windows of at most 1024. Inside a window they are regrouped into slices of eight,
each stored in the cheapest of four ways. With `w` entries in the slice's longest row:

=========  ====================================================  ===========  ===========
kind       its rows                                              indices      values
=========  ====================================================  ===========  ===========
STENCIL    follow each other, shifted by a column, equal values  w            w
DIAGONALS  follow each other, shifted by a column                w            w × 8
GATHER     have like lengths, longest first; padding is masked   w × 8        w × 8
ROWS       are too long or uneven to pad                         as in CSR    as in CSR
=========  ====================================================  ===========  ===========

Indices count from the window's first column, in 16 bits when every window is narrow enough. Each
row keeps its entries in their order, duplicates too, so nothing is lost. `layout` builds it.
Kernels take the arrays of a `launch.Sliced` as one tuple, in the order of its fields.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, Final

from ...runtime.jit import Arrays, Buffer, inlined
from ...runtime.pool import parallel
from ...runtime.ranges import first_row, inner
from ...runtime.simd import (
    blend,
    fma,
    gather,
    keep,
    lane,
    lanes_in,
    load,
    prefetch,
    raw,
    shift,
    total,
    zero,
    zeros,
)
from ...runtime.team import Work, fork
from ..matrix import AHEAD

SLICE: Final = 8
STENCIL, DIAGONALS, GATHER, ROWS = range(4)
# The rows of the table of windows. All but BASE, the first column, are running totals.
ROW, ENTRY, INDEX, VALUE, BASE = range(5)


@inlined
def windows_of(task: int, tasks: int, table: Buffer) -> tuple[int, int]:
    """The windows that a task takes."""
    count = table.shape[1] - 1
    entries = shift(raw(table), ENTRY * (count + 1))
    return first_row(task, tasks, entries, count), first_row(task + 1, tasks, entries, count)


@inlined
def window(table: Buffer, w: int) -> tuple[int, int, int, int, int]:
    """A window's first row, last row plus one, first index, first value and first column."""
    cells, size = shift(raw(table), w), table.shape[1]
    return cells[0], cells[1], cells[INDEX * size], cells[VALUE * size], cells[BASE * size]


@inlined
def locate(kind: int, place: int, width: int, length: int, index: int, value: int) -> Any:
    """Find row `place` of a slice, given the cursors `index` and `value` into the two arrays.

    Returns the position and step of its indices, the shift of its columns, the position and step
    of its values, and the cursors for the next row.
    """
    if kind == ROWS:
        return index, 1, 0, value, 1, index + length, value + length
    index_step, index_place = (SLICE, place) if kind == GATHER else (1, 0)
    value_step, value_place = (1, 0) if kind == STENCIL else (SLICE, place)
    passed = width if place == SLICE - 1 else 0
    return (
        index + index_place,
        index_step,
        place - index_place,
        value + value_place,
        value_step,
        index + passed * index_step,
        value + passed * value_step,
    )


@parallel
def spmv(
    work: Work,
    A: Arrays,
    x: Buffer,
    out: Buffer,
    alpha: complex,
    beta: complex,
    against: Buffer,
    sums: Buffer,
) -> None:
    """`x` is (k, n) and `out` (k, m), summed in their type. A window serves all k while cached."""
    task, tasks = fork(work)
    (k, n), m = x.shape, out.shape[1]
    table, (_, kinds, rows, widths, starts, columns, values) = A[0], raw(A)
    first_window, last_window = windows_of(task, tasks, table)
    for j in range(k if len(sums) else 0):
        raw(sums)[task * k + j] = zero(raw(sums))
    for w in range(first_window, last_window):
        for j in range(k):
            first, last, index, value, base = window(table, w)
            source, target = shift(raw(x), j * n + base), shift(raw(out), j * m + first)
            for at in range(first, last, SLICE):
                kind, width = kinds[at >> 3], widths[at]
                result = zeros(target, SLICE)
                prefetch(target, at - first + AHEAD, 1)
                if kind < GATHER and width:  # The last diagonal is the first to reach `x`.
                    prefetch(source, columns[index + width - 1] + AHEAD, 1)
                if kind == STENCIL:
                    for _ in range(width):
                        result = fma(
                            values[value], load(source, columns[index], result, SLICE), result
                        )
                        index += 1
                        value += 1
                    blend(target, rows[at], result, alpha, beta, SLICE)
                elif kind == DIAGONALS:
                    for _ in range(width):
                        prefetch(values, value + AHEAD, 1)
                        shifted = load(source, columns[index], result, SLICE)
                        result = fma(load(values, value, result, SLICE), shifted, result)
                        index += 1
                        value += SLICE
                    blend(target, rows[at], result, alpha, beta, SLICE)
                elif kind == GATHER:
                    shortest = widths[at + SLICE - 1]
                    for position in range(width):
                        prefetch(values, value + AHEAD, 1)
                        prefetch(columns, index + AHEAD, 1)
                        found = gather(source, columns, index, result)
                        if position >= shortest:  # Padding times an infinity would be a NaN.
                            found = keep(found, widths, at, position)
                        result = fma(load(values, value, result, SLICE), found, result)
                        index += SLICE
                        value += SLICE
                    for place in range(SLICE):
                        blend(target, rows[at + place], lane(result, place), alpha, beta, 1)
                else:
                    for place in range(at, min(at + SLICE, last)):
                        row = rows[place]
                        end = index + starts[first + row + 1] - starts[first + row]
                        result = zeros(target, SLICE)
                        while index + SLICE <= end:
                            prefetch(values, value + AHEAD, 1)
                            found = gather(source, columns, index, result)
                            result = fma(load(values, value, result, SLICE), found, result)
                            index += SLICE
                            value += SLICE
                        row_sum = total(result)
                        while index < end:
                            row_sum += values[value] * source[columns[index]]
                            index += 1
                            value += 1
                        blend(target, row, row_sum, alpha, beta, 1)
            if len(sums):
                left = shift(raw(against), j * m + first)
                raw(sums)[task * k + j] += inner(left, target, 0, last - first)


@cache
def spmm(registers: int) -> Callable[..., None]:
    """The product with several columns, for panels of so many registers."""

    @parallel
    def spmm(
        work: Work, A: Arrays, dense: Buffer, out: Buffer, alpha: complex, beta: complex
    ) -> None:
        """`dense` is (n, k) and `out` (m, k). The lanes run along k, so rows are taken singly."""
        task, tasks = fork(work)
        k, final = dense.shape[1], len(A[5]) - 1
        table, (_, kinds, order, lengths, starts, columns, values) = A[0], raw(A)
        source, target = raw((dense, out))
        lanes = lanes_in(target, registers)
        first_window, last_window = windows_of(task, tasks, table)
        for w in range(first_window, last_window):
            first, last, index, value, base = window(table, w)
            for at in range(first, last):
                row = first + order[at]
                length, width = starts[row + 1] - starts[row], lengths[at & -8]
                i, i_step, moved, v, v_step, index, value = locate(
                    kinds[at >> 3], at & 7, width, length, index, value
                )
                # Operands are fetched some 50 entries ahead, which may be in the next slice.
                lead = 32 if i_step == 1 else 8 if width < 8 else 4 if width < 16 else 2
                if i_step > 1 and (at & 7) + lead >= SLICE:
                    lead += (width - 1) * SLICE
                coming = first + order[min(at + 4, last - 1)]
                # A slice's rows share their lines of values, so each row fetches a different one.
                prefetch(values, v + AHEAD + (at & 7) * (SLICE - 1), 1)
                for panel in range(0, k, lanes):
                    near = shift(source, (base + moved) * k + panel)
                    prefetch(target, coming * k + panel, lanes)
                    result = zeros(target, lanes)
                    for entry in range(length):
                        ahead = columns[min(i + entry * i_step + lead, final)] * k
                        prefetch(near, ahead, lanes)
                        found = load(near, columns[i + entry * i_step] * k, result, k - panel)
                        result = fma(values[v + entry * v_step], found, result)
                    blend(target, row * k + panel, result, alpha, beta, k - panel)

    return spmm
