"""Coulomb and exchange sums in one pass over stored two-electron integrals.

Rows and columns are the m products of two of the n basis functions; `functions[r]` names the two.
Only the lower triangle is stored, and of each row only a range of columns. `LANES` rows make a
panel, held column by column so that a column is one SIMD vector: first the columns in float64, then
those in float32. All arithmetic is in float64.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numpy.typing import NDArray

from sparsekit.kernels.runtime.emit import I64, Emitter, Kind, Typed, Vector, operation
from sparsekit.kernels.runtime.jit import Buffer, Pointer, inlined
from sparsekit.kernels.runtime.pool import parallel
from sparsekit.kernels.runtime.simd import (
    fma,
    load,
    prefetch,
    raw,
    shift,
    store,
    times,
    total,
    zeros,
)
from sparsekit.kernels.runtime.team import Work, fork

from .integrals import LANES

# For each basis function k, a task keeps a strip of four vectors: with (i, j) the functions of a
# lane's row, D[i, k], D[j, k], and the sums for K[i, k] and K[j, k].
_DI, _DJ, _KI, _KJ, _STRIP = range(0, 5 * LANES, LANES)
# How many values ahead of the sweep the store is prefetched.
_AHEAD = 64 * LANES


class Panels(NamedTuple):
    """The values, where each panel's begin (and then the totals), and its first column."""

    doubles: NDArray[np.float64]
    singles: NDArray[np.float32]
    double_starts: NDArray[np.int64]
    single_starts: NDArray[np.int64]
    first_columns: NDArray[np.int64]

    def columns(self, panel: int) -> tuple[NDArray[np.float64], NDArray[np.float32]]:
        """A panel's columns in float64 and in float32, each as (columns, LANES)."""
        doubles = self.doubles[self.double_starts[panel] : self.double_starts[panel + 1]]
        singles = self.singles[self.single_starts[panel] : self.single_starts[panel + 1]]
        return doubles.reshape(-1, LANES), singles.reshape(-1, LANES)


def scratch_size(n: int) -> int:
    """The doubles that a task of `contract` needs for n basis functions."""
    return -(-n // LANES) * LANES * _STRIP


@inlined
def _add(sums: Pointer, at: int, x: Vector, factors: Pointer, factors_at: int) -> None:
    factor = load(factors, factors_at, x, LANES)
    store(sums, at, fma(x, factor, load(sums, at, x, LANES)), LANES)


@inlined
def _sweep(
    values: Pointer,
    start: int,
    stop: int,
    ends: Pointer,
    d: Pointer,
    J: Pointer,
    strips: Pointer,
    d_rows: Vector,
    j_rows: Vector,
    with_k: bool,
) -> Any:
    """Take in the columns from `start` to `stop`, and return the new `j_rows`."""
    for column in range(start, stop):
        at = (column - start) * LANES
        prefetch(values, at + _AHEAD, 1)
        x = load(values, at, j_rows, LANES)
        j_rows = fma(d[column], x, j_rows)
        J[column] += total(times(x, d_rows))
        if with_k:
            at_k = shift(strips, ends[2 * column] * _STRIP)
            at_l = shift(strips, ends[2 * column + 1] * _STRIP)
            _add(at_k, _KI, x, at_l, _DJ)
            _add(at_k, _KJ, x, at_l, _DI)
            _add(at_l, _KI, x, at_k, _DJ)
            _add(at_l, _KJ, x, at_k, _DI)
    return j_rows


@operation(lambda strips: types.void)
def _transpose(e: Emitter, kind: Kind, strips: Typed) -> None:
    """Transpose the `LANES` vectors that lie `_STRIP` apart, by swapping ever smaller corners."""
    pointer, lanes = Vector(types.float64, LANES).llvm.as_pointer(), range(LANES)
    places = [
        e.builder.bitcast(e.builder.gep(strips[1], [I64(i * _STRIP)]), pointer) for i in lanes
    ]
    rows = [e.builder.load(place, align=8) for place in places]
    for half in (1 << bit for bit in reversed(range(LANES.bit_length() - 1))):
        left = [LANES + j - half if j & half else j for j in lanes]
        right = [j + half for j in left]
        rows = [e.pick(rows[i & ~half], right if i & half else left, rows[i | half]) for i in lanes]
    for place, row in zip(places, rows, strict=True):
        e.builder.store(row, place, align=8)


@inlined
def _open_strips(strips: Pointer, ends: Pointer, D: Pointer, n: int) -> None:
    """Copy in the rows of `D` that a panel's functions name, and clear the sums."""
    nothing = zeros(strips, LANES)
    for k in range(0, n, LANES):
        for side in range(2):
            square = shift(strips, k * _STRIP + side * LANES)
            for lane in range(LANES):
                row = load(D, ends[2 * lane + side] * n + k, nothing, n - k)
                store(square, lane * _STRIP + _DI, row, LANES)
                store(square, lane * _STRIP + _KI, nothing, LANES)
            _transpose(shift(square, _DI))


@inlined
def _close_strips(strips: Pointer, ends: Pointer, K: Pointer, n: int) -> None:
    """Add the sums to the rows of `K` that a panel's functions name."""
    like = zeros(strips, LANES)
    for k in range(0, n, LANES):
        for side in range(2):
            square = shift(strips, k * _STRIP + side * LANES + _KI)
            _transpose(square)
            for lane in range(LANES):
                at, sums = ends[2 * lane + side] * n + k, load(square, lane * _STRIP, like, LANES)
                store(K, at, fma(1.0, sums, load(K, at, like, n - k)), n - k)


@parallel
def contract(
    work: Work,
    first_turn: int,
    sums: Buffer,
    turns: int,
    panels: Panels,
    functions: Buffer,
    density: Buffer,
    packed: Buffer,
    scratch: Buffer,
    with_k: bool,
) -> None:
    """Add to `sums[task]`, of length m + n², half of J by product and then half of K.

    The other halves are the transposes, for K negated if `density`, (n, n), is antisymmetric; it
    must be that or symmetric. `packed[r]` is `density[i, j] + density[j, i]`. `scratch` is
    (tasks, `scratch_size(n)`). A task takes every `turns`-th panel, from `first_turn + task`.
    """
    task, _ = fork(work)
    m, n = len(packed), len(density)
    ends, D, d = raw((functions, density, packed))
    J, strips = shift(raw(sums), task * (m + n * n)), shift(raw(scratch), task * scratch.shape[1])
    K, nothing = shift(J, m), zeros(J, LANES)
    for panel in range(first_turn + task, m // LANES, turns):
        doubles = shift(raw(panels.doubles), panels.double_starts[panel])
        singles = shift(raw(panels.singles), panels.single_starts[panel])
        first = panels.first_columns[panel]
        middle = first + (panels.double_starts[panel + 1] - panels.double_starts[panel]) // LANES
        last = middle + (panels.single_starts[panel + 1] - panels.single_starts[panel]) // LANES
        if first == last:
            continue
        row = panel * LANES
        if with_k:
            _open_strips(strips, shift(ends, 2 * row), D, n)
        d_rows = load(d, row, nothing, LANES)
        j_rows = _sweep(doubles, first, middle, ends, d, J, strips, d_rows, nothing, with_k)
        j_rows = _sweep(singles, middle, last, ends, d, J, strips, d_rows, j_rows, with_k)
        store(J, row, fma(1.0, j_rows, load(J, row, nothing, LANES)), LANES)
        if with_k:
            _close_strips(strips, shift(ends, 2 * row), K, n)


@parallel
def expand(
    work: Work, panels: Panels, places: Buffer, owners: Buffer, weights: Buffer, out: Buffer
) -> None:
    """Write the integrals into `out`, a zeroed lower triangle over the products a >= b.

    Row r is the product `places[r]`, or -1 if a < b, of the shell pair `owners[r]`. `weights[r]`
    undoes the halving of a pair of equal shells.
    """
    task, tasks = fork(work)
    for panel in range(task, len(panels.first_columns), tasks):
        doubles = shift(raw(panels.doubles), panels.double_starts[panel])
        singles = shift(raw(panels.singles), panels.single_starts[panel])
        in_double = panels.double_starts[panel + 1] - panels.double_starts[panel]
        size = in_double + panels.single_starts[panel + 1] - panels.single_starts[panel]
        for at in range(size):
            row, column = panel * LANES + at % LANES, panels.first_columns[panel] + at // LANES
            value = doubles[at] if at < in_double else singles[at - in_double]
            if value != 0 and column <= row and min(places[row], places[column]) >= 0:
                high, low = max(places[row], places[column]), min(places[row], places[column])
                weight = weights[row] * weights[column] * (1 + (owners[row] == owners[column]))
                out[high * (high + 1) // 2 + low] = weight * value
