"""Three-centre integrals, and the products of a fitted tensor with densities and orbitals.

The tensor has a row for each of the m products of two basis functions that survive, and is cut into
blocks of `WIDTH` auxiliary functions. A block is `doubles`, its first rows in float64, and
`singles`, the rest in float32. All arithmetic is in float64.

These kernels are serial and release the GIL: their callers give a block or some rows to a thread.
"""

from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparsekit.kernels.runtime.emit import Vector
from sparsekit.kernels.runtime.jit import Buffer, Pointer, compiled, inlined
from sparsekit.kernels.runtime.simd import (
    REGISTER_BYTES,
    fma,
    lanes_in,
    load,
    outer_fma,
    prefetch,
    raw,
    rows_fma,
    shift,
    store,
    tile,
    times,
    total,
    zeros,
)

from .integrals import HEADER, Library, evaluate

WIDTH: Final = 32
"""Auxiliary functions in a block. One function's rows of it then stay near the L1 cache."""

TILE: Final = 6
"""Orbitals that are transformed at once. With two registers of sums each, they fill AVX2's."""

SPARE_ROWS: Final = 5
"""Rows beyond its operands' last that `add_products` reads, and ignores."""

# A tile of dot products is `_ROWS` by four. With its operands, that fills the registers.
_ROWS: Final = 6 if REGISTER_BYTES == 64 else 3
# So many columns of `_ROWS` rows stay in the L1 cache, and those of `_BAND` rows in L2.
_DEPTH: Final = 512
_BAND: Final = 96
# How many rows ahead of a gathering the block is prefetched.
_AHEAD: Final = 8


class Partners(NamedTuple):
    """For function a, from `starts[a]` on: each b whose product with it survives, and its row."""

    starts: NDArray[np.int64]
    functions: NDArray[np.int32]
    rows: NDArray[np.int32]


@compiled
def three_centre(
    library: Library,
    scratch: Buffer,
    starts: Buffer,
    pairs: Buffer,
    rows: Buffer,
    first_row: int,
    out: Buffer,
) -> None:
    """`out[rows[a, b] - first_row, P] = (ab|P)` for the shell pairs `pairs`. `out` is zeroed.

    `starts` numbers the functions of the library's shells, the auxiliary ones after all others.
    """
    mine, n, count = raw(scratch), len(rows), out.shape[1]
    first_auxiliary = len(starts) - 1
    while starts[first_auxiliary] > n:
        first_auxiliary -= 1
    for p in range(len(pairs)):
        i, j = pairs[p, 0], pairs[p, 1]
        for k in range(first_auxiliary, len(starts) - 1):
            if not evaluate(library, mine, (i, j, k, 0)):
                continue
            at = HEADER
            for P in range(starts[k] - n, starts[k + 1] - n):
                for b in range(starts[j], starts[j + 1]):
                    for a in range(starts[i], starts[i + 1]):
                        raw(out)[(raw(rows)[b * n + a] - first_row) * count + P] = mine[at]
                        at += 1


@inlined
def _project(block: Buffer, d: Pointer, rho: Vector) -> Any:
    for row in range(len(block)):
        rho = fma(d[row], load(raw(block), row * WIDTH, rho, WIDTH), rho)
    return rho


@inlined
def _spread(block: Buffer, rho: Vector, J: Pointer) -> None:
    for row in range(len(block)):
        J[row] = total(times(load(raw(block), row * WIDTH, rho, WIDTH), rho))


@compiled
def coulomb(doubles: Buffer, singles: Buffer, packed: Buffer, out: Buffer) -> None:
    """`out = packed B Bᵀ` for one block B, where both are (count, m)."""
    m = packed.shape[1]
    for which in range(len(packed)):
        d, J = shift(raw(packed), which * m), shift(raw(out), which * m)
        rho = _project(doubles, d, zeros(J, WIDTH))
        rho = _project(singles, shift(d, len(doubles)), rho)
        _spread(doubles, rho, J)
        _spread(singles, rho, shift(J, len(doubles)))


@inlined
def _gather(doubles: Buffer, singles: Buffer, rows: Pointer, count: int, buffer: Pointer) -> None:
    """Copy those rows into panels that are two registers wide, one panel after another."""
    lanes, middle = lanes_in(buffer, 2), len(doubles)
    like = zeros(buffer, lanes)
    for at in range(count):
        row, later = rows[at], rows[min(at + _AHEAD, count - 1)]
        if later < middle:
            prefetch(raw(doubles), later * WIDTH, WIDTH)
        else:
            prefetch(raw(singles), (later - middle) * WIDTH, WIDTH)
        for P in range(0, WIDTH, lanes):
            if row < middle:
                values = load(raw(doubles), row * WIDTH + P, like, lanes)
            else:
                values = load(raw(singles), (row - middle) * WIDTH + P, like, lanes)
            store(buffer, P * count + at * lanes, values, lanes)


@compiled
def half_transform(
    doubles: Buffer,
    singles: Buffer,
    partners: Partners,
    orbitals: Buffer,
    scratch: Buffer,
    out: Buffer,
) -> None:
    """`out[a, i, P] = Σ_b B[ab, P] C[b, i]` for one block B, summed over a's partners only.

    `orbitals` is C in tiles, (tiles, n, TILE). `scratch` has room for (n, WIDTH).
    """
    n, rank = out.shape[0], out.shape[1]
    buffer = raw(scratch)
    lanes = lanes_in(buffer, 2)
    like = zeros(buffer, lanes)
    for a in range(n):
        first, count = partners.starts[a], partners.starts[a + 1] - partners.starts[a]
        functions = shift(raw(partners.functions), first)
        _gather(doubles, singles, shift(raw(partners.rows), first), count, buffer)
        for top in range(0, rank, TILE):
            C, target = shift(raw(orbitals), top * n), shift(raw(out), (a * rank + top) * WIDTH)
            for P in range(0, WIDTH, lanes):
                panel, sums = shift(buffer, P * count), tile(like, TILE)
                for at in range(count):
                    values = load(panel, at * lanes, like, lanes)
                    sums = outer_fma(C, functions[at] * TILE, 1, values, sums)
                for i in range(TILE):
                    if top + i < rank:
                        store(target, i * WIDTH + P, sums[i], lanes)


@inlined
def _add_column(sums: tuple[Vector, ...], sign: int, top: int, b: int, out: Buffer) -> None:
    n = len(out)
    for i in range(len(sums)):
        if max(top + i, b) < n:
            raw(out)[(top + i) * n + b] += sign * total(sums[i])


@compiled
def add_products(left: Buffer, right: Buffer, sign: int, lower_only: bool, out: Buffer) -> None:
    """`out += sign left rightᵀ`. With `lower_only`, what lies above the diagonal is undefined.

    The operands are (n + SPARE_ROWS, a multiple of WIDTH). Their long rows suit dot products as
    they lie, so unlike BLAS this packs nothing.
    """
    n, width = len(out), left.shape[1]
    lanes = lanes_in(raw(left), 1)
    like = zeros(raw(left), lanes)
    for start in range(0, width, _DEPTH):
        depth = min(_DEPTH, width - start)
        for first in range(0, n, _BAND):
            for top in range(first if lower_only else 0, n, _ROWS):
                A = shift(raw(left), top * width + start)
                for b in range(first, min(first + _BAND, top + _ROWS if lower_only else n, n), 4):
                    B = shift(raw(right), b * width + start)
                    s0 = s1 = s2 = s3 = tile(like, _ROWS)
                    for k in range(0, depth, lanes):
                        s0 = rows_fma(A, k, width, lanes, load(B, k, like, lanes), s0)
                        s1 = rows_fma(A, k, width, lanes, load(B, k + width, like, lanes), s1)
                        s2 = rows_fma(A, k, width, lanes, load(B, k + 2 * width, like, lanes), s2)
                        s3 = rows_fma(A, k, width, lanes, load(B, k + 3 * width, like, lanes), s3)
                    _add_column(s0, sign, top, b, out)
                    _add_column(s1, sign, top, b + 1, out)
                    _add_column(s2, sign, top, b + 2, out)
                    _add_column(s3, sign, top, b + 3, out)
