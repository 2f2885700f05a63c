"""Packing a CSR matrix into the layout that `sliced` describes, and unpacking it."""

from typing import Final

import numpy as np
from numba import types
from numpy.typing import NDArray

from ...runtime.copying import cleared, flat_copy
from ...runtime.jit import Arrays, Buffer
from ...runtime.pool import TASK_SIZE, parallel, task_count
from ...runtime.simd import raw, shift
from ...runtime.team import Work, fork
from .sliced import (
    BASE,
    DIAGONALS,
    ENTRY,
    GATHER,
    INDEX,
    ROW,
    ROWS,
    SLICE,
    STENCIL,
    VALUE,
    locate,
    window,
    windows_of,
)

_WINDOW: Final = 1024
_LONG: Final = 255  # A row of this length or more is never padded, so a length fits a byte.

_memcmp = types.ExternalFunction("memcmp", types.intc(types.intp, types.intp, types.intp))


def slice_rows(
    shape: tuple[int, int], data: np.ndarray, indices: np.ndarray, indptr: np.ndarray
) -> tuple[np.ndarray, ...]:
    """The arrays of a `Sliced`, from valid CSR arrays of fewer than 2³² columns."""
    rows, tasks = shape[0], task_count(len(data) + shape[0])
    table = _cut_windows(indptr)
    kinds, order = np.empty(-(-rows // SLICE), np.uint8), np.empty(rows, np.uint16)
    plan = table, kinds, order, np.empty(rows, np.uint8), flat_copy(indptr)
    spans = np.empty(table.shape[1] - 1, np.int64)
    scratch = np.empty((tasks, _WINDOW + _LONG + 1), np.int32)
    _group(tasks, plan, indices, data.ctypes.data, data.itemsize, spans, scratch)
    np.cumsum(table[INDEX : VALUE + 1], axis=1, out=table[INDEX : VALUE + 1])
    offsets = cleared(table[INDEX, -1], np.uint16 if spans.max() < 1 << 16 else np.uint32)
    values = cleared(table[VALUE, -1], data.dtype)
    fill(tasks, arrays := (*plan, offsets, values), indices, data)
    return arrays


def _cut_windows(indptr: np.ndarray) -> NDArray[np.int64]:
    """A table with the windows' rows and entries. Heavy windows are cut short, for balance."""
    rows = len(indptr) - 1
    bounds = np.minimum(np.arange(0, rows + _WINDOW, _WINDOW), rows)
    if indptr[-1] > 2 * TASK_SIZE:
        heavy = np.diff(indptr[bounds]) > 2 * TASK_SIZE
        marks = np.arange(0, indptr[-1], TASK_SIZE, dtype=indptr.dtype)
        cuts = (np.searchsorted(indptr, marks, side="right") - 1) & -SLICE
        bounds = np.union1d(bounds, cuts[heavy[cuts // _WINDOW]])
    table = np.zeros((BASE + 1, len(bounds)), np.int64)
    table[ROW], table[ENTRY] = bounds, indptr[bounds]
    return table


@parallel
def _group(
    work: Work,
    plan: Arrays,
    indices: Buffer,
    data_address: int,
    itemsize: int,
    spans: Buffer,
    scratch: Buffer,
) -> None:
    """Group each window's rows into slices, and note its sizes and its range of columns."""
    task, tasks = fork(work)
    table, size = plan[0], plan[0].shape[1]
    (cells, kind, rows, widths, starts), columns = raw(plan), raw(indices)
    loose = shift(raw(scratch), task * scratch.shape[1])
    counts = shift(loose, _WINDOW)
    first_window, last_window = windows_of(task, tasks, table)
    for w in range(first_window, last_window):
        first, last = cells[w], cells[w + 1]
        low = high = columns[starts[first]] if starts[first] < starts[last] else 0
        for entry in range(starts[first], starts[last]):
            low = columns[entry] if columns[entry] < low else low
            high = columns[entry] if columns[entry] > high else high
        cells[BASE * size + w], raw(spans)[w] = low, high - low

        # Eight rows that are each the one before, moved by a column, make a slice as they stand.
        for length in range(_LONG + 1):
            counts[length] = 0
        row = at = first
        n_loose = n_indices = n_values = 0
        while row < last:
            start, width = starts[row], starts[row + 1] - starts[row]
            run, entry = 1, start + width
            while run < SLICE and row + run < last and starts[row + run + 1] == entry + width:
                end = entry + width
                while entry < end and columns[entry] == columns[entry - width] + 1:
                    entry += 1
                if entry < end:
                    break
                run += 1
            if run == SLICE and width < _LONG:
                here, step = data_address + start * itemsize, width * itemsize
                varies = _memcmp(here, here + step, step * (SLICE - 1)) != 0
                kind[at >> 3] = DIAGONALS if varies else STENCIL
                for place in range(SLICE):
                    rows[at + place], widths[at + place] = row + place - first, width
                at += SLICE
                n_indices += width
                n_values += width * SLICE if varies else width
            else:
                for place in range(run):
                    loose[n_loose + place] = row + place - first
                n_loose += run
                counts[width if width < _LONG else _LONG] += run
            row += run

        # A counting sort puts the other rows after them, longest first.
        placed = 0
        for length in range(_LONG, -1, -1):
            placed, counts[length] = placed + counts[length], placed
        for item in range(n_loose):
            length = starts[first + loose[item] + 1] - starts[first + loose[item]]
            length = length if length < _LONG else _LONG
            rows[at + counts[length]], widths[at + counts[length]] = loose[item], length
            counts[length] += 1
        while at < last:
            stored = 0
            for place in range(at, at + SLICE if at + SLICE < last else last):
                stored += starts[first + rows[place] + 1] - starts[first + rows[place]]
            padded = SLICE * widths[at]
            even = at + SLICE <= last and widths[at] < _LONG and 2 * padded <= 3 * stored
            kind[at >> 3] = GATHER if even else ROWS
            n_indices += padded if even else stored
            n_values += padded if even else stored
            at += SLICE
        cells[INDEX * size + w + 1], cells[VALUE * size + w + 1] = n_indices, n_values


@parallel
def fill(work: Work, A: Arrays, indices: Buffer, data: Buffer) -> None:
    """Copy CSR's `data`, and its `indices` unless those are empty, to their places."""
    task, tasks = fork(work)
    table, (_, kinds, order, lengths, starts, offsets, values) = A[0], raw(A)
    first_window, last_window = windows_of(task, tasks, table)
    for w in range(first_window, last_window):
        first, last, index, value, base = window(table, w)
        for at in range(first, last):
            row, kind = first + order[at], kinds[at >> 3]
            start, length = starts[row], starts[row + 1] - starts[row]
            i, i_step, moved, v, v_step, index, value = locate(
                kind, at & 7, lengths[at & -8], length, index, value
            )
            if len(indices) and not moved:
                for entry in range(length):
                    offsets[i + entry * i_step] = raw(indices)[start + entry] - base
            if kind != STENCIL or not moved:
                for entry in range(length):
                    values[v + entry * v_step] = raw(data)[start + entry]


@parallel
def extract(work: Work, A: Arrays, indices: Buffer, data: Buffer) -> None:
    """The inverse of `fill`."""
    task, tasks = fork(work)
    table, (_, kinds, order, lengths, starts, offsets, values) = A[0], raw(A)
    first_window, last_window = windows_of(task, tasks, table)
    for w in range(first_window, last_window):
        first, last, index, value, base = window(table, w)
        for at in range(first, last):
            row = first + order[at]
            start, length = starts[row], starts[row + 1] - starts[row]
            i, i_step, moved, v, v_step, index, value = locate(
                kinds[at >> 3], at & 7, lengths[at & -8], length, index, value
            )
            for entry in range(length):
                raw(indices)[start + entry] = base + moved + offsets[i + entry * i_step]
                raw(data)[start + entry] = values[v + entry * v_step]
