"""Kernels on a block of CSR rows. Only `is_canonical` checks it, so that comes first.

All but `add_gram` run on the calling thread, since the threads of a pass have a block each.
"""

from typing import Any

import numpy as np

from ...runtime.emit import Emitter, Typed, Vector, operation
from ...runtime.jit import Arrays, Buffer, Pointer, compiled, inlined
from ...runtime.pool import parallel
from ...runtime.simd import conj, fma, lanes_in, load, raw, shift, store, total, zero, zeros
from ...runtime.team import Work, fork
from ..survey.kernels import inspect


def is_canonical(indices: Buffer, pointers: Buffer, width: int) -> bool:
    """Whether the indices rise in each row. One that is out of range raises `IndexError`."""
    inspect(1, indices, pointers, width, disorder := np.empty(1, np.int64))
    return not disorder[0]


@compiled
def keep_ranges(array: Buffer, starts: Buffer, stops: Buffer) -> None:
    """Move rising ranges of `array` to its front."""
    target = raw(array)
    for k in range(len(starts)):
        source, count = shift(raw(array), starts[k]), stops[k] - starts[k]
        for entry in range(count):
            target[entry] = source[entry]
        target = shift(target, count)


@compiled
def keep_columns(
    data: Buffer, indices: Buffer, pointers: Buffer, places: Buffer, first: int
) -> None:
    """Renumber column `j` as `places[j - first]`, in place. A place of -1, as the last is, goes."""
    values, columns, table = raw((data, indices, places))
    start, kept, last = 0, 0, np.uint64(len(places) - 1)
    for row in range(1, len(pointers)):
        for entry in range(start, pointers[row]):
            place = table[min(np.uint64(columns[entry] - first), last)]
            values[kept], columns[kept] = values[entry], place
            kept += place >= 0  # a branch would be mispredicted
        start, pointers[row] = pointers[row], kept


@compiled
def scale(data: Buffer, indices: Buffer, pointers: Buffer, factors: Buffer, by_row: bool) -> None:
    """Multiply each value by the factor of its row, or of its column."""
    values, columns, by = raw((data, indices, factors))
    for row in range(len(pointers) - 1):
        for entry in range(pointers[row], pointers[row + 1]):
            values[entry] *= by[row if by_row else columns[entry]]


@operation(lambda scalars, like: like)
def _vector(e: Emitter, kind: Vector, scalars: Typed, like: Typed) -> Any:
    items = zip(e.members(scalars[1]), scalars[0], strict=True)
    return e.from_scalars([e.context.cast(e.builder, *item, kind.dtype) for item in items], kind)


@inlined
def _square(x: complex) -> float:
    return (x.conjugate() * x).real


@inlined
def _centre(moments: Pointer) -> None:
    """`moments` has some numbers' count and sum, any `c`, and Σ|x − c|². Make `c` their mean."""
    count = moments[0].real
    if count:
        mean = moments[1] * (1 / count)
        moments[2], moments[3] = mean, moments[3] - count * _square(mean - moments[2])


@inlined
def _merge(moments: Pointer, count: float, added: complex, mean: complex, squares: float) -> None:
    """Join more numbers: T. F. Chan, G. H. Golub and R. J. LeVeque, Amer. Statist. 37, 1983."""
    _centre(moments)
    before, gap = moments[0].real, mean - moments[2]
    share = count / (before + count)
    moments[0], moments[1], moments[2] = (
        before + count,
        moments[1] + added,
        moments[2] + gap * share,
    )
    moments[3] += squares + (before * share * _square(gap) if before else 0.0)


@compiled
def add_column_moments(data: Buffer, indices: Buffer, out: Buffer, bits: Buffer) -> None:
    """Join the nonzero values to the moments of their columns: the rows of `out`, and of `bits`.

    Moving `c` to the mean whenever the count has doubled leaves as little to cancel as Welford's
    method does, with one addition of vectors for each value in place of a division.
    """
    values, columns, words = raw((data, indices, bits))
    like = zeros(raw(out), 4)
    for entry in range(len(data)):
        value, column = zero(raw(out)) + values[entry], np.int64(columns[entry])
        moments = shift(raw(out), 4 * column)
        if value != 0:
            if not words[column * bits.shape[1]] << 12:  # a count with no mantissa: 0, 1, 2, 4, ...
                moments[2] = moments[2] if moments[0] else value
                _centre(moments)
            terms = _vector((1.0, value, 0.0, _square(value - moments[2])), like)
            store(moments, 0, fma(1.0, terms, load(moments, 0, like, 4)), 4)


@compiled
def add_row_moments(data: Buffer, pointers: Buffer, out: Buffer) -> None:
    """As `add_column_moments`, for rows. Each is read twice: for its mean, and for the rest."""
    values, moments = raw((data, out))
    lanes = lanes_in(moments, 2)
    for row in range(len(out)):
        start, stop, count = np.int64(pointers[row]), np.int64(pointers[row + 1]), 0
        for entry in range(start, stop):
            count += values[entry] != 0
        if not count:
            continue
        sums = squares = zeros(moments, lanes)
        for entry in range(start, stop, lanes):
            sums = fma(1.0, load(values, entry, sums, stop - entry), sums)
        mean = total(sums) * (1 / count)
        # Vectors cannot skip the zeros that are stored.
        tail = stop - (stop - start) % lanes if count == stop - start else start
        less = fma(1.0, -mean, squares)
        for entry in range(start, tail, lanes):
            gaps = fma(1.0, load(values, entry, sums, lanes), less)
            squares = fma(conj(gaps), gaps, squares)
        rest = total(squares).real
        for entry in range(tail, stop):
            if values[entry] != 0:
                rest += _square(values[entry] - mean)
        _merge(shift(moments, 4 * row), float(count), total(sums), mean, rest)


@compiled
def merge_moments(out: Buffer, other: Buffer) -> None:
    """Join each row of `other` to that of `out`."""
    for row in range(len(out)):
        given = shift(raw(other), 4 * row)
        if given[0].real:
            _centre(given)
            _merge(shift(raw(out), 4 * row), given[0].real, given[1], given[2], given[3].real)


@compiled
def count_columns(indices: Buffer, counts: Buffer) -> None:
    """Add to `counts` how often each index occurs."""
    for column in indices:
        raw(counts)[column] += 1


@compiled
def distribute(
    entries: Arrays, start: int, bucket_of: Buffer, filled: Buffer, buckets: Buffer
) -> int:
    """Put each value, row and column from `start` on in its row's bucket, until one is full."""
    values, rows, columns = raw(entries)
    for entry in range(start, len(entries[0])):
        bucket = raw(bucket_of)[rows[entry]]
        at = raw(filled)[bucket]
        if at == buckets.shape[1]:
            return entry
        slot, raw(filled)[bucket] = buckets[bucket, at], at + 1
        slot.value, slot.row, slot.column = values[entry], rows[entry], columns[entry]
    return len(entries[0])


@parallel
def add_gram(work: Work, by_rows: Arrays, by_columns: Arrays, out: Buffer) -> None:
    """Add the upper triangle of `Aᴴ A` to `out`, a row at a time, which stays in the cache.

    `by_rows` has the arrays of a sorted CSR matrix, and `by_columns` those of a CSC matrix whose
    values are the positions of the same entries.
    """
    task, tasks = fork(work)
    (values, columns, pointers), (positions, rows, starts) = raw(by_rows), raw(by_columns)
    for i in range(task, len(out), tasks):
        target = shift(raw(out), i * len(out))
        for k in range(starts[i], starts[i + 1]):
            factor = values[positions[k]].conjugate()
            for entry in range(positions[k], pointers[rows[k] + 1]):
                target[columns[entry]] += factor * values[entry]
