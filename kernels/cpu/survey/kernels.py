"""Kernels that read a caller's arrays. One that meets a bad index raises `IndexError`."""

from typing import Any

import numpy as np

from ...runtime.jit import Buffer, Pointer, inlined
from ...runtime.pool import parallel
from ...runtime.ranges import elements_of, first_row
from ...runtime.simd import outside, raw, zero
from ...runtime.team import Work, fork

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@parallel
def extremes(work: Work, bits: Buffer, mask: int, out: Buffer) -> None:
    """`out[task]` gets the least and the most of `bits & mask`.

    Without their sign, floats order as their bits do, and a NaN comes after infinity.
    """
    task, tasks = fork(work)
    start, stop = elements_of(task, tasks, len(bits))
    least, most, words = mask, zero(raw(bits)), raw(bits)
    for i in range(start, stop):
        least, most = min(least, words[i] & mask), max(most, words[i] & mask)
    raw(out)[2 * task], raw(out)[2 * task + 1] = least, most


@parallel
def inspect(work: Work, indices: Buffer, indptr: Buffer, extent: int, disorder: Buffer) -> None:
    """`disorder[task]` counts the indices that do not exceed the one before them in their row."""
    task, tasks = fork(work)
    (columns, starts), stored = raw((indices, indptr)), len(indices)
    top, bottom = elements_of(task, tasks, len(indptr) - 1)
    first, last, falls = starts[top], starts[bottom], 0
    if outside(last, stored + 1) or outside(first, last + 1):
        raise IndexError
    # Counting every fall, and taking off those between rows, leaves a loop that vectorises.
    for row in range(top, bottom):
        start, stop = starts[row], starts[row + 1]
        if stop < start or stop > last:
            raise IndexError
        if first < start < stop:
            falls -= columns[start] <= columns[start - 1]
    if first < last:
        least = most = columns[first]
        for entry in range(first + 1, last):
            least, most = min(least, columns[entry]), max(most, columns[entry])
            falls += columns[entry] <= columns[entry - 1]
        if least < 0 or most >= extent:
            raise IndexError
    raw(disorder)[task] = falls


@parallel
def sort_rows(work: Work, data: Buffer, indices: Buffer, indptr: Buffer) -> None:
    """Shell's sort of each row of a valid matrix, in place. Short rows get plain insertion."""
    task, tasks = fork(work)
    (values, columns, starts), m = raw((data, indices, indptr)), len(indptr) - 1
    for row in range(first_row(task, tasks, starts, m), first_row(task + 1, tasks, starts, m)):
        start, stop, gap = np.int64(starts[row]), starts[row + 1], 1
        while 12 * gap < stop - start:
            gap = 3 * gap + 1
        while gap:
            for entry in range(start + gap, stop):
                at, column, value = entry, columns[entry], values[entry]
                while at - gap >= start and columns[at - gap] > column:
                    columns[at], values[at] = columns[at - gap], values[at - gap]
                    at -= gap
                columns[at], values[at] = column, value
            gap //= 3


@inlined
def _entries_of(starts: Pointer, row: int, stored: int) -> tuple[int, int]:
    start, stop = starts[row], starts[row + 1]
    if outside(stop, stored + 1) or outside(start, stop + 1):
        raise IndexError
    return start, stop


@parallel
def diagonal(work: Work, data: Buffer, indices: Buffer, indptr: Buffer, out: Buffer) -> None:
    """The diagonal, in which repeated entries are summed."""
    task, tasks = fork(work)
    (values, columns, starts), m = raw((data, indices, indptr)), len(out)
    for row in range(first_row(task, tasks, starts, m), first_row(task + 1, tasks, starts, m)):
        (start, stop), found = _entries_of(starts, row, len(indices)), zero(values)
        for entry in range(start, stop):
            if columns[entry] == row:
                found += values[entry]
        raw(out)[row] = found


@parallel
def square_roots(work: Any, values: Any, is_inverse: bool, out: Any) -> None:
    task, tasks = fork(work)
    start, stop = elements_of(task, tasks, len(values))
    for i in range(start, stop):
        root = np.sqrt(abs(raw(values)[i]))
        raw(out)[i] = 1 / root if is_inverse and root else root


@inlined
def _mixed(word: Any) -> Any:
    """A one-to-one scramble of 64 bits."""
    word = (word ^ word >> np.uint64(31)) * _GOLDEN
    return word ^ word >> np.uint64(29)


@inlined
def _draws(row: int) -> tuple[float, float]:
    """Two numbers between -0.5 and 0.5 that pass for random."""
    word = _mixed(_mixed(np.uint64(row + 1) * _GOLDEN))
    return (word >> np.uint64(32)) / 2.0**32 - 0.5, (word & np.uint64(0xFFFFFFFF)) / 2.0**32 - 0.5


@parallel
def draw_probes(work: Work, diagonal: Buffer, is_weighted: bool, probes: Buffer) -> None:
    """The columns of `probes`, (n, 2), are `W u` and `W v`, with `W = |D|^-½` or the identity."""
    task, tasks = fork(work)
    start, stop = elements_of(task, tasks, len(diagonal))
    for row in range(start, stop):
        weight = 1 / np.sqrt(np.float64(abs(raw(diagonal)[row]))) if is_weighted else 1.0
        u, v = _draws(row)
        raw(probes)[2 * row], raw(probes)[2 * row + 1] = weight * u, weight * v


@parallel
def asymmetry(
    work: Work, data: Buffer, indices: Buffer, indptr: Buffer, probes: Buffer, sums: Buffer
) -> None:
    """With `S = W A W`, `sums[task]` gets its shares of `uᴴ S v − (S u)ᴴ v` and `‖S u‖²`."""
    task, tasks = fork(work)
    (values, columns, starts, drawn), n = raw((data, indices, indptr, probes)), len(probes)
    gap, squares = zero(values) * 0.0, 0.0
    for row in range(first_row(task, tasks, starts, n), first_row(task + 1, tasks, starts, n)):
        start, stop = _entries_of(starts, row, len(indices))
        of_u = of_v = zero(values) * 0.0
        for entry in range(start, stop):
            column = np.int64(columns[entry])
            if outside(column, n):
                raise IndexError
            of_u += values[entry] * drawn[2 * column]
            of_v += values[entry] * drawn[2 * column + 1]
        gap += drawn[2 * row] * of_v - np.conj(of_u) * drawn[2 * row + 1]
        u, v = _draws(row)
        weight = (abs(drawn[2 * row]) + abs(drawn[2 * row + 1])) / (abs(u) + abs(v))
        squares += (weight * of_u.real) ** 2 + (weight * of_u.imag) ** 2
    raw(sums)[2 * task], raw(sums)[2 * task + 1] = gap, squares


@parallel
def checksum(work: Work, words: Buffer, sums: Buffer) -> None:
    """A hash of each task's words, which any change to a single one of them alters."""
    task, tasks = fork(work)
    start, stop = elements_of(task, tasks, len(words))
    total = np.uint64(0)
    for i in range(start, stop):
        total += _mixed(_mixed(raw(words)[i] + np.uint64(i) * _GOLDEN))
    raw(sums)[task] = total
