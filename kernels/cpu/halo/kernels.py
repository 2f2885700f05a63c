"""A matrix is its `(data, indices, indptr)`, whose pointers are trusted."""

from typing import Any

import numpy as np

from ...runtime.pool import parallel
from ...runtime.ranges import first_row
from ...runtime.simd import raw
from ...runtime.team import Work, fork


@parallel
def count_outside(work: Work, indices: Any, indptr: Any, low: int, high: int, lengths: Any) -> None:
    task, tasks = fork(work)
    (columns, starts), m = raw((indices, indptr)), len(lengths)
    for row in range(first_row(task, tasks, starts, m), first_row(task + 1, tasks, starts, m)):
        entry, stop, length = np.int64(starts[row]), starts[row + 1], 0
        while entry < stop:
            length += (columns[entry] < low) | (columns[entry] >= high)
            entry += 1
        raw(lengths)[row] = length


@parallel
def cut(work: Work, A: Any, low: int, high: int, inside: Any, outside: Any) -> None:
    task, tasks = fork(work)
    (values, columns, starts), m = raw(A), len(A[2]) - 1
    (in_values, in_columns, _), (out_values, out_columns, out_starts) = raw(inside), raw(outside)
    first, last = first_row(task, tasks, starts, m), first_row(task + 1, tasks, starts, m)
    gone = np.int64(out_starts[first])
    for entry in range(starts[first], starts[last]):
        if low <= columns[entry] < high:
            in_values[entry - gone], in_columns[entry - gone] = values[entry], columns[entry] - low
        else:
            out_values[gone], out_columns[gone] = values[entry], columns[entry]
            gone += 1


@parallel
def spread_rows(work: Work, A: Any, C: Any) -> None:
    """Copy each row of `A` to the start of that of `C`, which may be longer."""
    task, tasks = fork(work)
    (values, columns, starts), (new_values, new_columns, new_starts) = raw(A), raw(C)
    m = len(A[2]) - 1
    for row in range(first_row(task, tasks, starts, m), first_row(task + 1, tasks, starts, m)):
        entry, at, stop = np.int64(starts[row]), np.int64(new_starts[row]), starts[row + 1]
        while entry < stop:
            new_values[at], new_columns[at] = values[entry], columns[entry]
            entry, at = entry + 1, at + 1


@parallel
def label(work: Work, keys: Any, table: Any, found: Any, labels: Any, count: Any) -> None:
    """Number the `keys` as they are first `found`. `table` is zeros, a power of two of them.

    A key's first slot is its low bits, so that neighbours share a cache line. Its stride is
    hashed, so that runs of keys which collide do not pile up.
    """
    fork(work)
    slots, known, mask, total = raw(table), raw(found), len(table) - 1, 0
    for i in range(len(keys)):
        key = np.int64(raw(keys)[i])
        slot = key & mask
        while slots[slot] and known[slots[slot] - 1] != key:
            slot = (slot + (key * 0x9E3779B1 >> 8 | 1)) & mask
        if not slots[slot]:
            known[total] = key
            total += 1
            slots[slot] = total
        raw(labels)[i] = slots[slot] - 1
    raw(count)[0] = total
