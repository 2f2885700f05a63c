"""Products of a few long vectors, the rows of C-ordered arrays, with each other or a small matrix.

They are ours and not BLAS's, whose threads would spin on the cores that the next sparse product
needs. Both work on strips that stay in the cache, and sum a tile of results in registers.
"""

from typing import Final

from ...runtime.jit import Buffer
from ...runtime.pool import parallel
from ...runtime.ranges import elements_of
from ...runtime.simd import (
    REGISTER_BYTES,
    conj,
    lanes_in,
    load,
    outer_fma,
    raw,
    rows_fma,
    shift,
    store,
    tile,
    total,
    zeros,
)
from ...runtime.team import Work, fork

TILE: Final = 4
STRIP: Final = 512
# Only AVX-512 has the 32 registers for a tile of 4 × 4.
_REGISTERS: Final = 4 if REGISTER_BYTES == 64 else 2


@parallel
def gram(work: Work, x: Buffer, y: Buffer, sums: Buffer) -> None:
    """`sums[task, i, j] += x[i]ᴴ y[j]`. `sums` has room for whole tiles of `y`."""
    task, tasks = fork(work)
    (p, n), last, room = x.shape, len(y) - 1, sums.shape[2]
    start, stop = elements_of(task, tasks, n)
    lanes = lanes_in(raw(x), 1)
    like = zeros(raw(x), lanes)
    for strip in range(start, stop, 4 * STRIP):
        i = 0
        while i < p:
            # The last few go one by one, as a tile whose rows all read the same vector.
            taken, step = (TILE, n) if i + TILE <= p else (1, 0)
            rows = shift(raw(x), i * n)
            for j in range(0, room, TILE):
                y0, y1 = shift(raw(y), j * n), shift(raw(y), min(j + 1, last) * n)
                y2, y3 = shift(raw(y), min(j + 2, last) * n), shift(raw(y), min(j + 3, last) * n)
                a = b = c = d = tile(like, TILE)
                for at in range(strip, min(strip + 4 * STRIP, stop), lanes):
                    left = stop - at
                    a = rows_fma(rows, at, step, left, conj(load(y0, at, like, left)), a)
                    b = rows_fma(rows, at, step, left, conj(load(y1, at, like, left)), b)
                    c = rows_fma(rows, at, step, left, conj(load(y2, at, like, left)), c)
                    d = rows_fma(rows, at, step, left, conj(load(y3, at, like, left)), d)
                for row in range(taken):
                    cells = shift(raw(sums), (task * p + i + row) * room + j)
                    cells[0] += total(conj(a[row]))
                    cells[1] += total(conj(b[row]))
                    cells[2] += total(conj(c[row]))
                    cells[3] += total(conj(d[row]))
            i += taken


@parallel
def combine(work: Work, out: Buffer, x: Buffer, weights: Buffer, scratch: Buffer) -> None:
    """`out[j] = Σ weights[i, j] x[i]`. `weights` is padded to whole tiles of `out`.

    Each strip of `x` is first copied to `scratch[task]`, so `out` may be some of its rows.
    """
    task, tasks = fork(work)
    (p, n), q, room = x.shape, len(out), weights.shape[1]
    start, stop = elements_of(task, tasks, n)
    lanes = lanes_in(raw(x), _REGISTERS)
    like, copy = zeros(raw(x), lanes), shift(raw(scratch), task * p * STRIP)
    for strip in range(start, stop, STRIP):
        length = min(STRIP, stop - strip)
        for i in range(p):
            for at in range(0, length, lanes):
                piece = load(raw(x), i * n + strip + at, like, length - at)
                store(copy, at * p + i * lanes, piece, lanes)
        for j in range(0, q, TILE):
            for at in range(0, length, lanes):
                sums = tile(like, TILE)
                for i in range(p):
                    piece = load(copy, at * p + i * lanes, like, lanes)
                    sums = outer_fma(raw(weights), i * room + j, 1, piece, sums)
                for row in range(min(TILE, q - j)):
                    store(raw(out), (j + row) * n + strip + at, sums[row], length - at)
