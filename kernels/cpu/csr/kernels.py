"""CSR products with `A = (data, indices, indptr)`, which may be a user's: all of it is checked."""

from collections.abc import Callable
from functools import cache

import numpy as np

from ...runtime.jit import Arrays, Buffer, compiled
from ...runtime.pool import parallel
from ...runtime.ranges import first_row, inner
from ...runtime.simd import blend, fma, lanes_in, load, outside, prefetch, raw, shift, zero, zeros
from ...runtime.team import Work, fork
from ..matrix import AHEAD
from .chunks import CHUNK, any_outside, running_sums, shortest_chunked


@cache
def spmv_for(scaled: bool, prefetches: bool) -> Callable[..., None]:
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
        """`x` is (k, n) and `out` (k, m). A row is summed in order, unfused, just as SciPy does."""
        task, tasks = fork(work)
        (k, n), m, stored = x.shape, out.shape[1], len(A[1])
        values, columns, starts = raw(A)
        first, last = first_row(task, tasks, starts, m), first_row(task + 1, tasks, starts, m)
        running, shortest = running_sums(raw(out)), shortest_chunked(starts, first, last, tasks)
        # Rows that end by here can be read beyond. What follows the last row may be anything.
        roomy = min(max(starts[m], 0), stored) - 2 * CHUNK
        for j in range(k):
            source, target = shift(raw(x), j * n), shift(raw(out), j * m)
            stop = np.int64(starts[first])
            if outside(stop, stored + 1):
                raise IndexError
            for row in range(first, last):
                entry, stop, result = stop, np.int64(starts[row + 1]), zero(target)
                if entry + shortest <= stop <= roomy:
                    while entry < stop:
                        if prefetches:
                            prefetch(values, entry + AHEAD, 1)
                            prefetch(columns, entry + 2 * AHEAD, 1)
                        if any_outside(columns, entry, n):
                            raise IndexError
                        for i in range(CHUNK):
                            result += values[entry + i] * source[columns[entry + i]]
                            running[i] = result
                        entry += CHUNK
                    result = running[stop - entry + CHUNK - 1]
                elif entry < stop <= roomy:  # Under two chunks, and the exit will be predicted.
                    if prefetches:
                        prefetch(values, entry + AHEAD, 1)
                        prefetch(columns, entry + 2 * AHEAD, 1)
                    if any_outside(columns, entry, n) or any_outside(columns, entry + CHUNK, n):
                        raise IndexError
                    for i in range(2 * CHUNK):
                        result += values[entry + i] * source[columns[entry + i]]
                        if i + 1 == stop - entry:
                            break
                else:
                    if stop < entry or stop > stored:
                        raise IndexError
                    for at in range(entry, stop):
                        if outside(columns[at], n):
                            raise IndexError
                        result += values[at] * source[columns[at]]
                if scaled:
                    blend(target, row, result, alpha, beta, 1)
                else:
                    target[row] = result
            if len(sums):
                raw(sums)[task * k + j] = inner(shift(raw(against), j * m), target, first, last)

    return spmv


@compiled
def small_spmv(data: Buffer, indices: Buffer, indptr: Buffer, x: Buffer, out: Buffer) -> None:
    """`spmv` for one task and one vector. Its few, flat arguments make it much quicker to call."""
    (values, columns, starts), (source, target) = raw((data, indices, indptr)), raw((x, out))
    stop = np.int64(0)
    for row in range(len(out)):
        entry, stop, result = stop, np.int64(starts[row + 1]), zero(target)
        if stop < entry or stop > len(indices):
            raise IndexError
        while entry < stop:
            if outside(columns[entry], len(x)):
                raise IndexError
            result += values[entry] * source[columns[entry]]
            entry += 1
        target[row] = result


@parallel
def absolute_spmv(work: Work, A: Arrays, x: Buffer, out: Buffer) -> None:
    """`out = |A||x|`, for one vector."""
    task, tasks = fork(work)
    m, n, stored = len(out), len(x), len(A[1])
    (values, columns, starts), (source, target) = raw(A), raw((x, out))
    for row in range(first_row(task, tasks, starts, m), first_row(task + 1, tasks, starts, m)):
        start, stop, total = starts[row], starts[row + 1], 0.0
        if outside(stop, stored + 1) or outside(start, stop + 1):
            raise IndexError
        prefetch(values, start + AHEAD, 1)
        prefetch(columns, start + 2 * AHEAD, 1)
        for entry in range(start, stop):
            if outside(columns[entry], n):
                raise IndexError
            total += np.float64(abs(values[entry])) * abs(source[columns[entry]])
        target[row] = total


@cache
def spmm_for(registers: int) -> Callable[..., None]:
    @parallel
    def spmm(
        work: Work, A: Arrays, dense: Buffer, out: Buffer, alpha: complex, beta: complex
    ) -> None:
        """`dense` is (n, k) and `out` (m, k). A panel of a row of `out` is summed in registers."""
        task, tasks = fork(work)
        (n, k), m, stored = dense.shape, len(out), len(A[1])
        (values, columns, starts), (source, target) = raw(A), raw((dense, out))
        lanes = lanes_in(target, registers)
        for row in range(first_row(task, tasks, starts, m), first_row(task + 1, tasks, starts, m)):
            start, stop = starts[row], starts[row + 1]
            if outside(stop, stored + 1) or outside(start, stop + 1):
                raise IndexError
            prefetch(values, start + AHEAD, 1)
            prefetch(columns, start + 2 * AHEAD, 1)
            for panel in range(0, k, lanes):
                prefetch(target, (row + 4) * k + panel, lanes)
                sums = zeros(target, lanes)
                for entry in range(start, stop):
                    column = columns[entry]
                    if outside(column, n):
                        raise IndexError
                    prefetch(source, columns[min(entry + 40, stored - 1)] * k + panel, lanes)
                    sums = fma(
                        values[entry], load(source, column * k + panel, sums, k - panel), sums
                    )
                blend(target, row * k + panel, sums, alpha, beta, k - panel)

    return spmm
