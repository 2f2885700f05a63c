"""Kernels whose result is a sparse matrix. They trust their operands' indices.

Products are by rows (F. G. Gustavson, ACM Trans. Math. Softw. 4 (1978), 250-269). A task is a
thread with scratch rows of its own, and it claims rows as it goes. Whether a column is new, and
where a short row ends, are coin tosses, so the loops do without those branches.
"""

from typing import Any, Final

import numpy as np
from numba import types

from ...runtime.emit import Emitter, Kind, Typed, operation
from ...runtime.jit import Arrays, Buffer, Pointer, compiled, inlined
from ...runtime.pool import parallel
from ...runtime.ranges import first_row
from ...runtime.simd import claim, load, raw, shift, store, times, zero, zeros
from ...runtime.team import Work, fork

BATCH: Final = 512
"""The terms that are listed before they are summed."""
_LANES: Final = 8


@compiled
def running_total(counts: Buffer) -> int:
    """Replace each count by the sum of those before it, column by column, and return the total.

    The last column has no counts. So a row of lengths becomes an `indptr`.
    """
    (parts, size), cells, total = counts.shape, raw(counts), 0
    for column in range(size - 1):
        at = column
        while at < parts * size:
            cells[at], total, at = total, total + cells[at], at + size
    cells[size - 1] = total
    return total


@parallel
def count_product(
    work: Work, A: Arrays, B: Arrays, lengths: Buffer, marks: Buffer, queue: Buffer
) -> None:
    """The length of each row of `A B`, from `(indices, indptr)`. `queue` is `[0, rows a claim]`."""
    task, _ = fork(work)
    (a_columns, a_starts), (b_columns, b_starts) = raw(A), raw(B)
    mark, m, step = shift(raw(marks), task * marks.shape[1]), len(lengths), raw(queue)[1]
    for _ in range(0, m, step):
        first = claim(raw(queue)) * step
        for row in range(first, min(first + step, m)):
            length = 0
            for entry in range(a_starts[row], a_starts[row + 1]):
                middle = a_columns[entry]
                at, stop = np.int64(b_starts[middle]), b_starts[middle + 1]
                while at < stop:
                    length += mark[b_columns[at]] != row + 1
                    mark[b_columns[at]] = row + 1
                    at += 1
            raw(lengths)[row] = length


@operation(lambda pointer: types.CPointer(getattr(types, f"float{pointer.dtype.bitwidth}")))
def _as_floats(e: Emitter, kind: Kind, pointer: Typed) -> Any:
    """Indices, in the guise in which a vector can carry them."""
    return e.builder.bitcast(pointer[1], e.context.get_value_type(kind))


@inlined
def _combine_rows(
    factors: Pointer,
    rows: Pointer,
    count: int,
    B: Arrays,
    dense: tuple[Pointer, ...],
    out: tuple[Pointer, ...],
) -> int:
    """Sum so many `rows` of `B` into the values and columns `out`, and return the length.

    Terms are copied after the columns found so far, a vector at a time, and summed in one long
    loop. `dense` has a sum and a mark for each column, all zeros before and after.
    """
    (values, columns, starts), (terms, seen), (total, mark) = raw(B), out, dense
    source, target, stored, factor = _as_floats(columns), _as_floats(seen), len(B[0]), zero(values)
    length = at = end = i = 0
    while i < count or at < end:
        stop = length
        while stop < length + BATCH and (i < count or at < end):
            if at >= end:
                factor, at, end, i = factors[i], starts[rows[i]], starts[rows[i] + 1], i + 1
            part = load(values, at, zeros(values, _LANES), stored - at)
            store(terms, stop, times(factor, part), _LANES)
            store(target, stop, load(source, at, zeros(source, _LANES), stored - at), _LANES)
            stop, at = stop + min(end - at, _LANES), at + _LANES
        for term in range(length, stop):
            seen[length] = column = seen[term]
            total[column] += terms[term]
            length += 1 - mark[column]
            mark[column] = 1
    for i in range(length):
        column = seen[i]
        terms[i], total[column], mark[column] = total[column], 0, 0
    return length


@inlined
def _own(scratch: Arrays, task: int, centre: int) -> Any:
    """A task's `dense` and `out`. The first slides, so that a band touches only its middle."""
    (total, mark, values, columns), size = raw(scratch), scratch[0].shape[1]
    at, to = task * size + size // 2 - centre, task * scratch[2].shape[1]
    return (shift(total, at), shift(mark, at)), (shift(values, to), shift(columns, to))


@parallel
def fill_product(
    work: Work, A: Arrays, B: Arrays, n: int, C: Arrays, scratch: Arrays, queue: Buffer
) -> None:
    """`C = A B`, which is `n` wide, in the order of first sight. Empty columns are left out."""
    task, _ = fork(work)
    (factors, rows, starts), (values, columns, firsts), m = raw(A), raw(C), len(C[2]) - 1
    step = raw(queue)[1]
    for _ in range(0, m, step):
        first = claim(raw(queue)) * step
        dense, out = _own(scratch, task, first * n // m)
        for row in range(first, min(first + step, m)):
            at, count = starts[row], starts[row + 1] - starts[row]
            count = _combine_rows(shift(factors, at), shift(rows, at), count, B, dense, out)
            for i in range(count):
                values[firsts[row] + i] = out[0][i]
            for i in range(count if len(C[1]) else 0):
                columns[firsts[row] + i] = out[1][i]


@parallel
def triple_product(
    work: Work,
    R: Arrays,
    A: Arrays,
    P: Arrays,
    scratch: Arrays,
    pool: Arrays,
    places: Arrays,
    queues: Buffer,
) -> None:
    """The rows of `R A P` in one pass, wherever there is room in the `pool` of values and columns.

    `places` gets each row's start and length. `queues` is `[0, rows a claim, 0, entries a page]`.
    Raises `IndexError` if the pool is full.
    """
    task, _ = fork(work)
    (factors, rows, starts), (values, columns), queue = raw(R), raw(pool), raw(queues)
    (firsts, lengths), n, m = raw(places), len(A[2]) - 1, len(places[0])
    step, page, free, end = queue[1], queue[3], 0, 0
    for _ in range(0, m, step):
        first = claim(queue) * step
        fine, (sums, seen) = _own(scratch, task, first * n // m)
        coarse, _ = _own(scratch, task, first)
        for row in range(first, min(first + step, m)):
            at, count = starts[row], starts[row + 1] - starts[row]
            count = _combine_rows(shift(factors, at), shift(rows, at), count, A, fine, (sums, seen))
            out = shift(sums, count), shift(seen, count)
            count = _combine_rows(sums, seen, count, P, coarse, out)
            if free + count > end:
                free = claim(shift(queue, 2)) * page
                end = free + page
            if free + count > end or end > len(pool[0]):
                raise IndexError
            for i in range(count):
                values[free + i], columns[free + i] = out[0][i], out[1][i]
            firsts[row], lengths[row], free = free, count, free + count


@parallel
def collect_rows(work: Work, pool: Arrays, firsts: Buffer, C: Arrays) -> None:
    """Copy each row of `C` from where it begins in the `pool`."""
    task, tasks = fork(work)
    (terms, seen), (values, columns, starts), m = raw(pool), raw(C), len(firsts)
    for row in range(first_row(task, tasks, starts, m), first_row(task + 1, tasks, starts, m)):
        offset = raw(firsts)[row] - starts[row]
        for entry in range(starts[row], starts[row + 1]):
            values[entry], columns[entry] = terms[entry + offset], seen[entry + offset]


@parallel
def count_columns(work: Work, indices: Buffer, indptr: Buffer, counts: Buffer) -> None:
    """`counts[task]`, which starts as zeros, gets the entries of each column in the task's rows."""
    task, tasks = fork(work)
    (columns, starts), m = raw((indices, indptr)), len(indptr) - 1
    count = shift(raw(counts), task * counts.shape[1])
    first, last = first_row(task, tasks, starts, m), first_row(task + 1, tasks, starts, m)
    for entry in range(starts[first], starts[last]):
        count[columns[entry]] += 1


@parallel
def scatter_columns(work: Work, A: Arrays, cursors: Buffer, transposed: Arrays) -> None:
    """Fill the transpose, given where each task's part of each column begins."""
    task, tasks = fork(work)
    (values, columns, starts), (new_values, rows, _) = raw(A), raw(transposed)
    cursor, m = shift(raw(cursors), task * cursors.shape[1]), len(A[2]) - 1
    for row in range(first_row(task, tasks, starts, m), first_row(task + 1, tasks, starts, m)):
        for entry in range(starts[row], starts[row + 1]):
            at = cursor[columns[entry]]
            cursor[columns[entry]] = at + 1
            new_values[at], rows[at] = values[entry], row


@parallel
def scale(work: Work, A: Arrays, by_row: Buffer, by_column: Buffer, out: Buffer) -> None:
    task, tasks = fork(work)
    (values, columns, starts), m = raw(A), len(by_row)
    for row in range(first_row(task, tasks, starts, m), first_row(task + 1, tasks, starts, m)):
        factor = raw(by_row)[row]
        for entry in range(starts[row], starts[row + 1]):
            raw(out)[entry] = values[entry] * (factor * raw(by_column)[columns[entry]])
