"""Products with CSC and COO arrays as they stand, and so with the transpose of a CSR matrix.

Entries of one output row are spread over the tasks, so each task sums into an output of its own,
and those are added in order. Every pointer and index is checked.
"""

from ...runtime.jit import Arrays, Buffer, Pointer, inlined
from ...runtime.pool import parallel
from ...runtime.ranges import elements_of, first_row
from ...runtime.simd import fma, lanes_in, load, outside, raw, shift, store, zeros
from ...runtime.team import Work, fork


@inlined
def _add_row(
    target: Pointer, row: int, value: complex, source: Pointer, column: int, k: int
) -> None:
    """`target[row] += value * source[column]`, on rows of k elements."""
    if k == 1:
        target[row] += value * source[column]
        return
    lanes = lanes_in(target, 1)
    like = zeros(target, lanes)
    for j in range(0, k, lanes):
        part = load(source, column * k + j, like, k - j)
        store(target, row * k + j, fma(value, part, load(target, row * k + j, like, k - j)), k - j)


@parallel
def csc(work: Work, A: Arrays, dense: Buffer, out: Buffer, others: Buffer) -> None:
    """`dense` is (n, k). Task 0 adds into `out` (m, k), and task t into `others[t - 1]`."""
    task, tasks = fork(work)
    (n, k), m, stored = dense.shape, len(out), len(A[1])
    values, rows, starts = raw(A)
    target = shift(raw(others), (task - 1) * m * k) if task else raw(out)
    for column in range(first_row(task, tasks, starts, n), first_row(task + 1, tasks, starts, n)):
        start, stop = starts[column], starts[column + 1]
        if outside(stop, stored + 1) or outside(start, stop + 1):
            raise IndexError
        for entry in range(start, stop):
            row = rows[entry]
            if outside(row, m):
                raise IndexError
            _add_row(target, row, values[entry], raw(dense), column, k)


@parallel
def coo(work: Work, A: Arrays, dense: Buffer, out: Buffer, others: Buffer) -> None:
    """As `csc`, with a row and a column for each entry."""
    task, tasks = fork(work)
    (n, k), m = dense.shape, len(out)
    values, rows, columns = raw(A)
    target = shift(raw(others), (task - 1) * m * k) if task else raw(out)
    start, stop = elements_of(task, tasks, len(A[0]))
    for entry in range(start, stop):
        row, column = rows[entry], columns[entry]
        if outside(row, m) or outside(column, n):
            raise IndexError
        _add_row(target, row, values[entry], raw(dense), column, k)
