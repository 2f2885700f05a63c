"""Two-electron integrals from libcint, evaluated on the pool's threads without the GIL.

libcint writes the shell quartet (ij|kl) in column-major order. With `a` numbering the products of
functions of the shell pair ij, i fastest, and `b` those of kl, element (a, b) lies at `a + rows b`.

Only the pairs p >= q are evaluated, and a pair (i, j) stands for (j, i) too. Each of the three
coincidences i = j, k = l and p = q therefore halves an integral, which is exact.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from sparsekit.kernels.runtime.emit import I32, I64, Emitter, Kind, Typed, operation
from sparsekit.kernels.runtime.jit import Arrays, Buffer, Pointer, compiled, inlined
from sparsekit.kernels.runtime.pool import parallel
from sparsekit.kernels.runtime.simd import claim, raw, shift
from sparsekit.kernels.runtime.team import Work, fork

LANES = 8
"""Rows in a panel of a store. Saved files depend on it."""

HEADER = 8
"""Doubles at the start of a task's scratch, which hold the four shell numbers."""

EXPONENT_CUTOFF = 0
"""The place in `env` of c, such that libcint leaves out primitives that it estimates below e⁻ᶜ."""


class Library(NamedTuple):
    """The addresses of an integral's function and of its optimiser, and the molecule's tables.

    A task's scratch is `HEADER` doubles, `block` for one quartet, and then libcint's work space.
    """

    function: int
    optimizer: int
    atm: NDArray[np.int32]
    bas: NDArray[np.int32]
    env: NDArray[np.float64]
    block: int


class PairTable(NamedTuple):
    """Shell pairs by falling bound. Pair p's products of functions start at `offsets[p]`."""

    shells: NDArray[np.int32]
    bounds: NDArray[np.float64]
    offsets: NDArray[np.int64]


@operation(lambda library, scratch, quartet: types.boolean)
def evaluate(e: Emitter, kind: Kind, library: Typed, scratch: Typed, quartet: Typed) -> Any:
    """Put the integrals of four shells at `scratch[HEADER:]`, and return False if all are zero.

    A three-centre function ignores the last shell. The C function's arguments are
    `(out, dims, shls, atm, natm, bas, nbas, env, opt, cache)`.
    """
    builder = e.builder
    function, optimizer, *tables, block = (builder.extract_value(library[1], i) for i in range(6))
    atm, bas, env = (
        e.context.make_array(table_type)(e.context, builder, table)
        for table_type, table in zip(library[0].types[2:5], tables, strict=True)
    )
    natm, nbas = (builder.trunc(builder.extract_value(t.shape, 0), I32) for t in (atm, bas))
    shells = builder.bitcast(scratch[1], I32.as_pointer())
    for at in range(4):
        shell = builder.extract_value(quartet[1], at)
        shell = e.context.cast(builder, shell, quartet[0][at], types.int32)
        builder.store(shell, builder.gep(shells, [I64(at)]))
    out = builder.gep(scratch[1], [I64(HEADER)])
    optimizer, cache = builder.inttoptr(optimizer, out.type), builder.gep(out, [block])
    dims = shells.type(None)
    arguments = [out, dims, shells, atm.data, natm, bas.data, nbas, env.data, optimizer, cache]
    prototype = ir.FunctionType(I32, [argument.type for argument in arguments])
    found = builder.call(builder.inttoptr(function, prototype.as_pointer()), arguments)
    return builder.icmp_signed("!=", found, I32(0))


@inlined
def _evaluate(library: Library, scratch: Pointer, bra: Pointer, ket: Pointer) -> Any:
    """`evaluate`, where `bra` and `ket` point at two shell numbers each."""
    return evaluate(library, scratch, (bra[0], bra[1], ket[0], ket[1]))


@inlined
def share_of(shells: Pointer, p: int, q: int) -> float:
    """One over the number of ways in which the quartet coincides with its own permutations."""
    bra = 0.5 if shells[2 * p] == shells[2 * p + 1] else 1.0
    ket = 0.5 if shells[2 * q] == shells[2 * q + 1] else 1.0
    return bra * ket * (0.5 if p == q else 1.0)


@parallel
def diagonal(
    work: Work,
    library: Library,
    scratch: Buffer,
    shells: Buffer,
    sizes: Buffer,
    axes: int,
    out: Buffer,
) -> None:
    """`out[p]` = the largest |(ab|ab)| of the pair `shells[p]`, which has `sizes[p]` products.

    With `axes` 3, the integral has a gradient on each side, and the same axis is taken on both.
    """
    task, tasks = fork(work)
    mine = shift(raw(scratch), task * scratch.shape[1])
    for p in range(task, len(out), tasks):
        pair, largest = shift(raw(shells), 2 * p), 0.0
        if _evaluate(library, mine, pair, pair):
            for axis in range(axes):
                block = shift(mine, HEADER + axis * (axes + 1) * sizes[p] ** 2)
                for a in range(sizes[p]):
                    value = abs(block[a * (sizes[p] + 1)])
                    if value > largest or value != value:  # noqa: PLR0124
                        largest = value
        out[p] = largest


@parallel
def fill(
    work: Work,
    library: Library,
    scratch: Buffer,
    pairs: PairTable,
    band: Arrays,
    panels: Any,
    rows: Buffer,
) -> None:
    """Write the quartets (p, band[0][p] <= q < band[1][p]) into zeroed `staircase.Panels`.

    Tasks take p from the counter `rows[0]` until it reaches `rows[1]`.
    """
    task = fork(work)[0]
    mine = shift(raw(scratch), task * scratch.shape[1])
    shells, offsets, doubles, singles = raw(
        (pairs.shells, pairs.offsets, panels.doubles, panels.singles)
    )
    double_starts, single_starts = raw((panels.double_starts, panels.single_starts))
    for _ in range(rows[1]):
        p = claim(raw(rows))
        if p >= rows[1]:
            break
        height = offsets[p + 1] - offsets[p]
        for q in range(band[0][p], band[1][p]):
            if not _evaluate(library, mine, shift(shells, 2 * p), shift(shells, 2 * q)):
                continue
            share = share_of(shells, p, q)
            for a in range(height):
                panel, lane = divmod(offsets[p] + a, LANES)
                in_double = double_starts[panel + 1] - double_starts[panel]
                for b in range(offsets[q + 1] - offsets[q]):
                    value = share * mine[HEADER + a + height * b]
                    place = (offsets[q] + b - panels.first_columns[panel]) * LANES + lane
                    if place < in_double:
                        doubles[double_starts[panel] + place] = value
                    else:
                        singles[single_starts[panel] + place - in_double] = value


@inlined
def _weight(largest: Buffer, bra: Pointer, ket: Pointer, with_j: bool, with_k: bool) -> float:
    """The largest element of a density that the quartet multiplies."""
    count, weights = len(largest), raw(largest)
    first, second = shift(weights, bra[0] * count), shift(weights, bra[1] * count)
    weight = max(first[bra[1]], weights[ket[0] * count + ket[1]]) if with_j else 0.0
    if with_k:
        weight = max(weight, first[ket[0]], first[ket[1]], second[ket[0]], second[ket[1]])
    return weight


@compiled
def select(
    pairs: PairTable,
    cuts: Buffer,
    largest: Buffer,
    cutoff: float,
    above: bool,
    first: tuple[int, int],
    out: Buffer,
) -> int:
    """Of `len(out)` quartets (p, q < cuts[p]) from `first` on, list some and return their number.

    They are those `above` the cutoff in J or K, by the rule of `contract`, or else the others.
    """
    shells, bounds = raw((pairs.shells, pairs.bounds))
    (p, q), found = first, 0
    for _ in range(len(out)):
        while q == cuts[p]:
            p, q = p + 1, 0
        bra, ket = shift(shells, 2 * p), shift(shells, 2 * q)
        if (bounds[p] * bounds[q] * _weight(largest, bra, ket, True, True) > cutoff) == above:
            out[found, 0], out[found, 1] = bra[0], bra[1]
            out[found, 2], out[found, 3] = ket[0], ket[1]
            found += 1
        q += 1
    return found


@inlined
def _add_coulomb(
    block: Pointer,
    share: float,
    rows: tuple[int, int],
    columns: tuple[int, int],
    d: Pointer,
    J: Pointer,
) -> None:
    at = 0
    for column in range(columns[0], columns[1]):
        down, across = share * d[column], 0.0
        for row in range(rows[0], rows[1]):
            J[row] += block[at] * down
            across += block[at] * d[row]
            at += 1
        J[column] += share * across


@inlined
def _add_exchange(
    block: Pointer,
    share: float,
    rows: tuple[int, int],
    columns: tuple[int, int],
    ends: Pointer,
    n: int,
    D: Pointer,
    K: Pointer,
) -> None:
    at = 0
    for column in range(columns[0], columns[1]):
        c, d = ends[2 * column], ends[2 * column + 1]
        for row in range(rows[0], rows[1]):
            a, b, value = ends[2 * row] * n, ends[2 * row + 1] * n, share * block[at]
            K[a + c] += value * D[b + d]
            K[a + d] += value * D[b + c]
            K[b + c] += value * D[a + d]
            K[b + d] += value * D[a + c]
            at += 1


@parallel
def contract(
    work: Work,
    first_turn: int,
    sums: Buffer,
    turns: int,
    library: Library,
    scratch: Buffer,
    pairs: PairTable,
    band: Arrays,
    cuts: Buffer,
    functions: Buffer,
    densities: Buffer,
    packed: Buffer,
    largest: Buffer,
    cutoff: float,
    with_j: bool,
    with_k: bool,
) -> None:
    """What `staircase.contract` sums, for the quartets (p, q < cuts[p]) outside `band`.

    They are evaluated here, unless their bound times the elements of `largest`, (shells, shells),
    that they meet is at most `cutoff`. `densities` is (count, n, n), `packed` (count, m) and `sums`
    (tasks, count, m + n²). A task takes every `turns`-th p, from `first_turn + task`.
    """
    task = fork(work)[0]
    mine = shift(raw(scratch), task * scratch.shape[1])
    shells, bounds, offsets, ends = raw((pairs.shells, pairs.bounds, pairs.offsets, functions))
    (count, m), n = packed.shape, densities.shape[1]
    for p in range(first_turn + task, len(cuts), turns):
        bra, rows = shift(shells, 2 * p), (offsets[p], offsets[p + 1])
        for q in range(cuts[p]):
            if band[0][p] <= q < band[1][p]:
                continue
            ket, columns = shift(shells, 2 * q), (offsets[q], offsets[q + 1])
            if bounds[p] * bounds[q] * _weight(largest, bra, ket, with_j, with_k) <= cutoff:
                continue
            if not _evaluate(library, mine, bra, ket):
                continue
            block, share = shift(mine, HEADER), share_of(shells, p, q)
            for which in range(count):
                J = shift(raw(sums), (task * count + which) * (m + n * n))
                _add_coulomb(block, share, rows, columns, shift(raw(packed), which * m), J)
                if with_k:
                    D = shift(raw(densities), which * n * n)
                    _add_exchange(block, share, rows, columns, ends, n, D, shift(J, m))
