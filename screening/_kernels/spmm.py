"""`A B` for a dense `A` of which each row keeps only the first few columns of a given order.

`A` is (m, k) with any strides and `B` is (k, n), each of one of the four kernel types. Sums are in
the type to which both are promoted. A task gathers what a strip of rows keeps into a small buffer
and multiplies it while it is in the cache, so `A` is read once and never copied whole.
"""

from collections.abc import Callable
from functools import cache
from typing import Final, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from sparsekit.kernels.runtime.jit import Buffer, Pointer, inlined
from sparsekit.kernels.runtime.operands import for_kernels, split_panels
from sparsekit.kernels.runtime.pool import get_num_threads, parallel, task_count
from sparsekit.kernels.runtime.simd import (
    REGISTER_BYTES,
    claim,
    fma,
    lanes_in,
    load,
    outer_fma,
    prefetch,
    raw,
    shift,
    store,
    tile,
    zeros,
)
from sparsekit.kernels.runtime.team import Work, fork

# Rows to a strip, in whole tiles. `B` is read once for each strip.
_HEIGHT: Final = 96
# Columns gathered at a time. Those kept are scattered, so each gathering fetches most of a row.
_WIDTH: Final = 8192
# Columns that one pass over a tile of sums takes; their panel of `B` stays in L1.
_DEPTH: Final = 256
# A row that keeps less than one entry in so many is not worth fetching whole.
_SPARSEST: Final = 16
# How many steps ahead of a loop its operand is prefetched.
_AHEAD: Final = 8


class _Source(NamedTuple):
    """`A`, by its corner `A[:1, :1]` and its strides in elements, and its number of columns."""

    corner: np.ndarray
    row_step: int
    column_step: int
    k: int

    @classmethod
    def of(cls, A: np.ndarray) -> Self:
        return cls(A[:1, :1], A.strides[0] // A.itemsize, A.strides[1] // A.itemsize, A.shape[1])


def multiply(
    A: np.ndarray, columns: NDArray[np.int64], cuts: NDArray[np.int64], B: np.ndarray
) -> np.ndarray:
    """Row i of the result is `A[i, kept] @ B[kept]`, where `kept = columns[: cuts[i]]`."""
    B = for_kernels(B, np.promote_types(A.dtype, B.dtype))
    out = np.zeros((len(A), B.shape[1]), B.dtype)
    if not (out.size and cuts.any()):
        return out
    A = _aligned(A)
    columns, rows = columns[: cuts.max()], np.argsort(-cuts)[: np.count_nonzero(cuts)]
    if by_columns := 0 < abs(A.strides[0]) < abs(A.strides[1]):
        # A strip's rows must then be neighbours, to share cache lines.
        rows = np.lexsort((-cuts, np.arange(len(A)) // _HEIGHT))
    padding = 0, -len(rows) % _HEIGHT
    strips = np.pad(rows, padding, "edge"), np.pad(cuts[rows], padding)
    tile_rows, registers = (3, 4) if B.dtype.kind == "c" else (6, 2)
    lanes = registers * REGISTER_BYTES // B.itemsize
    panels = split_panels(B, columns, lanes)
    work = int(cuts.sum()) * len(panels)
    tasks = min(task_count(work), len(strips[0]) // _HEIGHT, get_num_threads())
    width = min(len(columns), _DEPTH if by_columns else _WIDTH)
    # Rows that are an odd number of cache lines apart do not evict each other.
    pitch = (-(-width * A.itemsize // 64) | 1) * 64 // A.itemsize
    buffers = np.empty((tasks, _HEIGHT, pitch), A.dtype)
    room = width, buffers, np.empty((tasks, _HEIGHT), np.int64), np.zeros(1, np.int64)
    kernel = _gathered_strips(tile_rows, registers)
    kernel(tasks, _Source.of(A), by_columns, columns, *strips, *room, panels, out)
    return out


def bounds_hold(
    A: np.ndarray, by_row: np.ndarray, by_column: np.ndarray, level: float, limit: float
) -> bool:
    """Whether `abs(A[i, j]) <= limit` wherever `by_row[i] * by_column[j] <= level`."""
    if not A.size:
        return True
    if abs(A.strides[0]) < abs(A.strides[1]):
        A, by_row, by_column = A.T, by_column, by_row
    A, counts = _aligned(A), np.zeros(task_count(A.size), np.int64)
    factors = np.ascontiguousarray(by_row), np.ascontiguousarray(by_column)
    _count_excess(len(counts), _Source.of(A), *factors, level, limit, counts)
    return not counts.any()


def _aligned(A: np.ndarray) -> np.ndarray:
    return A if A.flags.aligned and not any(step % A.itemsize for step in A.strides) else A.copy()


@parallel
def _count_excess(
    work: Work,
    A: _Source,
    by_row: Buffer,
    by_column: Buffer,
    level: float,
    limit: float,
    counts: Buffer,
) -> None:
    task, tasks = fork(work)
    across, found = raw(by_column), 0
    for i in range(len(by_row) * task // tasks, len(by_row) * (task + 1) // tasks):
        row, down = shift(raw(A.corner), i * A.row_step), by_row[i]
        for j in range(A.k):
            found += (down * across[j] <= level) & (not abs(row[j * A.column_step]) <= limit)
    counts[task] = found


@inlined
def _gather_by_rows(
    A: _Source, rows: Pointer, columns: Pointer, ends: Pointer, buffer: Pointer, pitch: int
) -> None:
    """`buffer[r, c] = A[rows[r], columns[c]]` for `c < ends[r]`, which fall."""
    for r in range(_HEIGHT):
        row, target = shift(raw(A.corner), rows[r] * A.row_step), shift(buffer, r * pitch)
        # Hardware cannot foresee scattered reads, so the next row is fetched meanwhile, in order,
        # unless too little of a row is wanted.
        following = shift(raw(A.corner), rows[min(r + 1, _HEIGHT - 1)] * A.row_step)
        pace = -(-A.k // ends[r]) if _SPARSEST * ends[r] > A.k else 0
        for c in range(ends[r]):
            prefetch(following, min(c * pace, A.k) * A.column_step, 1)
            target[c] = row[columns[c] * A.column_step]


@inlined
def _gather_by_columns(
    A: _Source, rows: Pointer, columns: Pointer, ends: Pointer, buffer: Pointer, pitch: int
) -> None:
    """The same, for an `A` that lies column by column."""
    height = _HEIGHT
    for c in range(ends[0]):
        while ends[height - 1] <= c:
            height -= 1
        column = shift(raw(A.corner), columns[c] * A.column_step)
        following = shift(raw(A.corner), columns[min(c + _AHEAD, ends[0] - 1)] * A.column_step)
        for r in range(height):
            prefetch(following, rows[r] * A.row_step, 1)
            buffer[r * pitch + c] = column[rows[r] * A.row_step]


@cache
def _gathered_strips(tile_rows: int, registers: int) -> Callable[..., None]:
    @parallel
    def gathered_strips(
        work: Work,
        A: _Source,
        by_columns: bool,
        columns: Buffer,
        rows: Buffer,
        cuts: Buffer,
        width: int,
        buffers: Buffer,
        buffer_ends: Buffer,
        counter: Buffer,
        panels: Buffer,
        out: Buffer,
    ) -> None:
        """Add to `out`, a tile of `tile_rows` by `registers` at a time. A strip's `cuts` fall.

        Tasks take strips from `counter`, and gather `width` columns of one at a time.
        """
        task = fork(work)[0]
        n, pitch, target = out.shape[1], buffers.shape[2], raw(out)
        buffer = shift(raw(buffers), task * _HEIGHT * pitch)
        ends = shift(raw(buffer_ends), task * _HEIGHT)
        lanes = lanes_in(target, registers)
        like = zeros(target, lanes)
        for _ in range(0, len(rows), _HEIGHT):
            strip = claim(raw(counter)) * _HEIGHT
            if strip >= len(rows):
                break
            names = shift(raw(rows), strip)
            for left in range(0, cuts[strip], width):
                for r in range(_HEIGHT):
                    ends[r] = min(max(cuts[strip + r] - left, 0), width)
                    # A tile is as long as its first row.
                    for c in range(ends[r], ends[r - r % tile_rows]):
                        buffer[r * pitch + c] = 0
                wanted = shift(raw(columns), left)
                if by_columns:
                    _gather_by_columns(A, names, wanted, ends, buffer, pitch)
                else:
                    _gather_by_rows(A, names, wanted, ends, buffer, pitch)
                for begin in range(0, ends[0], _DEPTH):
                    for p in range(len(panels)):
                        panel = shift(raw(panels), (p * len(columns) + left) * lanes)
                        count = n - p * lanes
                        for top in range(0, _HEIGHT, tile_rows):
                            if ends[top] <= begin:
                                break
                            sums = tile(like, tile_rows)
                            for c in range(begin, min(begin + _DEPTH, ends[top])):
                                part = load(panel, c * lanes, like, lanes)
                                sums = outer_fma(buffer, top * pitch + c, pitch, part, sums)
                            for i in range(tile_rows):
                                if ends[top + i] > begin:
                                    at = names[top + i] * n + p * lanes
                                    earlier = load(target, at, like, count)
                                    store(target, at, fma(1, sums[i], earlier), count)

    return gathered_strips
