"""A matrix is a valid `(data, indices, indptr)`, and `entries` are rising places in it."""

import numpy as np

from ...algebra import MUTUAL, WEAK
from ...runtime.jit import Arrays, Buffer, compiled
from ...runtime.pool import parallel
from ...runtime.ranges import first_row
from ...runtime.simd import raw
from ...runtime.team import Work, fork


@compiled
def cut(A: Arrays, entries: Buffer, shift: int, rest: Arrays, gone: Buffer) -> None:
    """`A` without some `entries`, its columns lower by `shift`. `gone` is the `indptr` of those."""
    (values, columns, starts), (new_values, new_columns, new_starts) = raw(A), raw(rest)
    places, count, first = raw(entries), len(entries), 0
    for i in range(count + 1):
        last = places[i] if i < count else len(A[0])
        for entry in range(first, last):
            new_values[entry - i], new_columns[entry - i] = values[entry], columns[entry] - shift
        first = last + 1
    i = 0
    for row in range(len(gone)):
        while i < count and places[i] < starts[row]:
            i += 1
        new_starts[row], raw(gone)[row] = starts[row] - i, i


@compiled
def weaken(indptr: Buffer, entries: Buffer, grades: Buffer) -> None:
    """Make some `entries` weak, and all of a row that has most of its mutual ones among them."""
    (starts, places, kinds), row, i = raw((indptr, entries, grades)), 0, 0
    while i < len(entries):
        while starts[row + 1] <= places[i]:
            row += 1
        votes = 0
        while i < len(entries) and places[i] < starts[row + 1]:
            votes -= kinds[places[i]] == MUTUAL
            kinds[places[i]], i = WEAK, i + 1
        for entry in range(starts[row], starts[row + 1]):
            votes += kinds[entry] == MUTUAL
        for entry in range(starts[row], starts[row + (votes < 0)]):
            kinds[entry] = WEAK


@parallel
def spread_rows(work: Work, A: Arrays, C: Arrays) -> None:
    """Copy each row of `A` to the start of that of `C`, which may be longer."""
    task, tasks = fork(work)
    (values, columns, starts), (new_values, new_columns, new_starts) = raw(A), raw(C)
    m = len(A[2]) - 1
    for row in range(first_row(task, tasks, starts, m), first_row(task + 1, tasks, starts, m)):
        entry, at, stop = np.int64(starts[row]), np.int64(new_starts[row]), starts[row + 1]
        while entry < stop:
            new_values[at], new_columns[at] = values[entry], columns[entry]
            entry, at = entry + 1, at + 1


@compiled
def label(keys: Buffer, table: Buffer, found: Buffer, labels: Buffer) -> int:
    """Number the `keys` as they are first `found`. `table` is zeros, a power of two of them.

    A key's first slot is its low bits, so that neighbours share a cache line. Its stride is
    hashed, so that runs of keys which collide do not pile up.
    """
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
    return total
