"""The attention kernels: an online softmax between two products, and its derivative.

Shapes
    Arrays are contiguous, (heads of the whole batch, tokens, dim), with any dim. Only the forward
    kernels' keys and values are `Strided`, so that a call reads no more of them than it keeps.
Layout
    In `forward` and `backward`, a unit of work is one block of one head's tokens, and is the only
    writer of its rows of the result. It transposes its own tokens into panels, (dim, lanes), with a
    token to each SIMD lane. The tokens that they meet are read one broadcast number at a time. So
    scores come as (others, lanes), a softmax never sums across lanes, and `_product` is the only
    micro-kernel. A few queries would leave most lanes idle, so `decode` puts features in them.
Precision
    All arithmetic has the queries' type, float32 or float64. Masking selects, and does no
    arithmetic. `backward` repeats `forward`'s scores bit for bit, so no probability comes out above
    1. Those of `decode` are summed in another order.

The disk cache sees edits to this file and to `simd`, which is why the helpers are here too.
"""

import math
from typing import Any, Final, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from sparsekit.kernels.cpu.emit import I32, Emitter, Vector, operation
from sparsekit.kernels.cpu.jit import inlined
from sparsekit.kernels.cpu.pool import parallel
from sparsekit.kernels.cpu.simd import (
    REGISTER_BYTES,
    fma,
    lane,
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
from sparsekit.kernels.cpu.team import fork

PANEL_REGISTERS: Final = 2

DECODING_KEYS: Final = 32
"""How many keys `decode` takes at a time: they stay in L1, and their mask is one `_word`."""


class Tiles(NamedTuple):
    """A `TiledMask` whose rows are the units' own tokens.

    A row of `bits[kind]` has a bit for each lane of the scores: the tile is transposed for panels,
    and as it was for `decode`. `bits` is flat, and ends in four spare bytes.
    """

    size: int
    planes: int
    indptr: NDArray[np.int64]
    columns: NDArray[np.int32]
    kinds: NDArray[np.int32]
    bits: NDArray[np.uint8]


class Strided(NamedTuple):
    """A tensor, (batch, heads, tokens, dim), where it lies. Its features are adjacent."""

    address: int
    shape: tuple[int, int, int, int]
    byte_strides: tuple[int, int, int]
    is_bfloat16: bool
    """If not, it has the queries' type."""


@parallel
def forward(
    work: Any,
    cuts: Any,
    scratch: Any,
    tiles: Any,
    heads: int,
    scale: float,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
) -> None:
    """Write `out` and `lse`. A task takes the units `cuts[task] : cuts[task + 1]`."""
    task, _ = fork(work)
    (_, queries, dim), (_, kv_heads, length, value_dim), size = q.shape, v.shape, tiles.size
    like = zeros(raw(q), lanes_in(raw(q), PANEL_REGISTERS))
    lanes, blocks = lanes_in(raw(q), PANEL_REGISTERS), -(-queries // size)
    width = -(-size // lanes) * lanes
    panels = shift(raw(scratch), task * scratch.shape[1])
    sums = shift(panels, width * dim)
    peaks = shift(sums, width * value_dim)
    totals, scores = shift(peaks, width), shift(peaks, 2 * width)
    spare_keys = shift(scores, width * lanes)
    spare_values = shift(spare_keys, width * dim)

    for unit in range(raw(cuts)[task], raw(cuts)[task + 1]):
        head, block = unit // blocks, unit % blocks
        first, count = head * queries + block * size, min(size, queries - block * size)
        _to_panels(shift(raw(q), first * dim), count, dim, panels)
        _fill(sums, width * value_dim, like)
        _fill(totals, width, like)
        # Finite, so that a query that has seen no key yet subtracts no infinity from another.
        _fill(peaks, width, _lowest(like))

        line, key_head = _plane(tiles, head, heads) * blocks + block, head * kv_heads // heads
        for at in range(raw(tiles.indptr)[line], raw(tiles.indptr)[line + 1]):
            kind, left = raw(tiles.kinds)[at], raw(tiles.columns)[at] * size
            present = min(size, length - left)
            keys = _tokens(k, key_head, left, present, spare_keys, False)
            values = _tokens(v, key_head, left, present, spare_values, kind >= 0)
            if kind >= 0:
                _clear_unkept(tiles, kind, values, present, value_dim)
            for own in range(0, count, lanes):
                start, stop = _span(tiles, kind, own, min(lanes, count - own), present)
                if start == stop:
                    continue
                seen, panel = stop - start, shift(panels, own * dim)
                _product(scores, False, like, shift(keys, start * dim), dim, 1, seen, dim, panel)

                peak = earlier = load(peaks, own, like, lanes)
                for j in range(seen):
                    score = times(scale, load(scores, j * lanes, like, lanes))
                    if kind >= 0:
                        score = _where(_kept(tiles, kind, own, start + j), score, -np.inf)
                    store(scores, j * lanes, score, lanes)
                    peak = _larger(score, peak)
                added = like
                for j in range(seen):
                    weight = _exp(fma(-1, peak, load(scores, j * lanes, like, lanes)))
                    store(scores, j * lanes, weight, lanes)
                    added = fma(1, weight, added)
                carry = _exp(fma(-1, peak, earlier))
                store(peaks, own, peak, lanes)
                store(totals, own, fma(carry, load(totals, own, like, lanes), added), lanes)

                source, target = shift(values, start * value_dim), shift(sums, own * value_dim)
                _product(target, True, carry, source, 1, value_dim, value_dim, seen, scores)

        for i in range(count):
            raw(lse)[first + i] = peaks[i] + math.log(totals[i])
            if totals[i]:
                totals[i] = 1 / totals[i]
            else:  # Weights of 0 do not make a sum 0 if a neighbour's key has a NaN for its value.
                for j in range(value_dim):
                    _column(sums, i, value_dim)[j * lanes] = 0
        _from_panels(sums, totals, count, value_dim, shift(raw(out), first * value_dim))


@parallel
def decode(
    work: Any,
    scratch: Any,
    tiles: Any,
    heads: int,
    scale: float,
    q: Any,
    k: Any,
    v: Any,
    sums: Any,
    peaks: Any,
    totals: Any,
) -> None:
    """Attention for one block row of a few queries, in parts that the caller merges.

    `q` is (groups, heads of a group, queries, dim), and a group has one plane and one key head. A
    unit is one part of a group's tiles. For each of its queries it raises `peaks` to the largest
    score, and adds the weights `exp(score - peak)` to `totals` and the weighted values to `sums`.
    Those three begin with the axes (groups, parts).
    """
    task, tasks = fork(work)
    (groups, members, queries, dim), (_, kv_heads, length, value_dim) = q.shape, v.shape
    parts, rows = peaks.shape[1], members * queries
    weights = shift(raw(scratch), task * scratch.shape[1])
    spare_keys = shift(weights, DECODING_KEYS)
    spare_values = shift(spare_keys, DECODING_KEYS * dim)

    for unit in range(task * groups * parts // tasks, (task + 1) * groups * parts // tasks):
        group, part = unit // parts, unit % parts
        line, key_head = _plane(tiles, group * members, heads), group * members * kv_heads // heads
        first = raw(tiles.indptr)[line]
        listed = raw(tiles.indptr)[line + 1] - first
        for at in range(first + part * listed // parts, first + (part + 1) * listed // parts):
            kind, left = raw(tiles.kinds)[at], raw(tiles.columns)[at] * tiles.size
            present = min(tiles.size, length - left)
            for start in range(0, present, DECODING_KEYS):
                count = min(DECODING_KEYS, present - start)
                keys = _tokens(k, key_head, left + start, count, spare_keys, False)
                values = _tokens(v, key_head, left + start, count, spare_values, False)
                for row in range(rows):
                    kept = (1 << count) - 1
                    if kind >= 0:
                        kept &= _kept(tiles, kind, start, row % queries)
                    if not kept:
                        continue
                    query, result = shift(raw(q), (group * rows + row) * dim), unit * rows + row
                    peak, target = shift(raw(peaks), result), shift(raw(sums), result * value_dim)
                    _dots(weights, query, keys, count, dim)
                    carry, added = _softmax_step(weights, kept, scale, peak)
                    raw(totals)[result] = carry * raw(totals)[result] + added
                    _add_weighted(target, carry, weights, kept, values, count, value_dim)


@parallel
def backward(
    work: Any,
    cuts: Any,
    scratch: Any,
    tiles: Any,
    heads: int,
    scale: float,
    by_keys: bool,
    mine: Any,
    theirs: Any,
    lse: Any,
    delta: Any,
    grads: Any,
) -> None:
    """One of the two passes, which mirror each other.

    By queries, `mine` is `(q, grad_out)` and `theirs` is `(k, v)`, and `grads[0]` becomes dq.
    `by_keys` they change places, `tiles` is transposed, and `grads` becomes `(dk, dv)`.
    """
    task, _ = fork(work)
    (_, tokens, dim), (_, others, value_dim), size = mine[0].shape, theirs[1].shape, tiles.size
    (my_qk, my_v), (their_qk, their_v) = raw(mine), raw(theirs)
    like = zeros(my_qk, lanes_in(my_qk, PANEL_REGISTERS))
    lanes, blocks = lanes_in(my_qk, PANEL_REGISTERS), -(-tokens // size)
    width, one = -(-size // lanes) * lanes, _repeated(1, like)
    qk_panels = shift(raw(scratch), task * scratch.shape[1])
    v_panels = shift(qk_panels, width * dim)
    qk_sums = shift(v_panels, width * value_dim)
    v_sums = shift(qk_sums, width * dim)
    factors = shift(v_sums, width * value_dim)
    weights, slopes = shift(factors, width), shift(factors, width + size * lanes)

    for unit in range(raw(cuts)[task], raw(cuts)[task + 1]):
        head, block = unit // blocks, unit % blocks
        first, count = head * tokens + block * size, min(size, tokens - block * size)
        _to_panels(shift(my_qk, first * dim), count, dim, qk_panels)
        _to_panels(shift(my_v, first * value_dim), count, value_dim, v_panels)
        _fill(qk_sums, width * (dim + value_dim), like)

        # A query head meets one key head, and a key head meets its whole group.
        first_met = head * len(theirs[0]) // len(mine[0])
        for met in range(first_met, first_met + max(len(theirs[0]) // len(mine[0]), 1)):
            line = _plane(tiles, met if by_keys else head, heads) * blocks + block
            for at in range(raw(tiles.indptr)[line], raw(tiles.indptr)[line + 1]):
                kind, left = raw(tiles.kinds)[at], raw(tiles.columns)[at] * size
                for own in range(0, count, lanes):
                    start, stop = _span(tiles, kind, own, min(lanes, count - own), others - left)
                    if start == stop:
                        continue
                    other, seen = met * others + left + start, stop - start
                    qk, v = shift(their_qk, other * dim), shift(their_v, other * value_dim)
                    _product(
                        weights, False, one, qk, dim, 1, seen, dim, shift(qk_panels, own * dim)
                    )
                    panel = shift(v_panels, own * value_dim)
                    _product(slopes, False, one, v, value_dim, 1, seen, value_dim, panel)

                    offset = mean = like
                    if not by_keys:
                        offset = load(raw(lse), first + own, like, count - own)
                        mean = load(raw(delta), first + own, like, count - own)
                    for j in range(seen):
                        if by_keys:
                            offset = _repeated(raw(lse)[other + j], like)
                            mean = _repeated(raw(delta)[other + j], like)
                        score = times(scale, load(weights, j * lanes, like, lanes))
                        weight = _exp(fma(-1, offset, score))
                        slope = times(weight, fma(-1, mean, load(slopes, j * lanes, like, lanes)))
                        if kind >= 0:
                            kept = _kept(tiles, kind, own, start + j)
                            weight, slope = _where(kept, weight, 0), _where(kept, slope, 0)
                        store(weights, j * lanes, weight, lanes)
                        store(slopes, j * lanes, slope, lanes)

                    _product(shift(qk_sums, own * dim), True, one, qk, 1, dim, dim, seen, slopes)
                    if by_keys:
                        target = shift(v_sums, own * value_dim)
                        _product(target, True, one, v, 1, value_dim, value_dim, seen, weights)

        _fill(factors, width, times(scale, one))
        _from_panels(qk_sums, factors, count, dim, shift(raw(grads[0]), first * dim))
        if by_keys:
            _fill(factors, width, one)
            _from_panels(v_sums, factors, count, value_dim, shift(raw(grads[1]), first * value_dim))


@inlined
def _product(
    out: Any,
    adds: bool,
    carry: Any,
    matrix: Any,
    row_step: int,
    column_step: int,
    rows: int,
    columns: int,
    panel: Any,
) -> None:
    """`out = matrix @ panel`, plus `carry * out` if it `adds`. Both are panels."""
    like, lanes = zeros(out, lanes_in(out, PANEL_REGISTERS)), lanes_in(out, PANEL_REGISTERS)
    steps = row_step, column_step, columns
    while rows:
        # Six rows of sums fill the registers, and four still hide the latency of an FMA.
        if rows >= 6 and rows != 8:
            done = _tile_product(tile(like, 6), out, adds, carry, matrix, steps, panel)
        elif rows >= 4:
            done = _tile_product(tile(like, 4), out, adds, carry, matrix, steps, panel)
        else:
            done = _tile_product(tile(like, 1), out, adds, carry, matrix, steps, panel)
        out, matrix, rows = shift(out, done * lanes), shift(matrix, done * row_step), rows - done


@inlined
def _tile_product(
    sums: Any, out: Any, adds: bool, carry: Any, matrix: Any, steps: Any, panel: Any
) -> int:
    (row_step, column_step, columns), lanes = steps, lanes_in(out, PANEL_REGISTERS)
    for j in range(columns):
        part = load(panel, j * lanes, carry, lanes)
        sums = outer_fma(matrix, j * column_step, row_step, part, sums)
    for i in range(len(sums)):
        row = fma(carry, load(out, i * lanes, carry, lanes), sums[i]) if adds else sums[i]
        store(out, i * lanes, row, lanes)
    return len(sums)


@inlined
def _dots(out: Any, query: Any, keys: Any, count: int, dim: int) -> None:
    """`out[j] = query · keys[j]`, four keys at a time for as long as there are four."""
    like, j = zeros(out, lanes_in(out, PANEL_REGISTERS)), 0
    while j < count:
        if count - j >= 4:
            j += _tile_dots(tile(like, 4), shift(out, j), query, shift(keys, j * dim), dim)
        else:
            j += _tile_dots(tile(like, 1), shift(out, j), query, shift(keys, j * dim), dim)


@inlined
def _tile_dots(sums: Any, out: Any, query: Any, keys: Any, dim: int) -> int:
    like, lanes = sums[0], lanes_in(out, PANEL_REGISTERS)
    whole = dim - dim % lanes
    for at in range(0, whole, lanes):
        sums = rows_fma(keys, at, dim, lanes, load(query, at, like, lanes), sums)
    if whole < dim:
        sums = rows_fma(keys, whole, dim, dim - whole, load(query, whole, like, dim - whole), sums)
    for i in range(len(sums)):
        out[i] = total(sums[i])
    return len(sums)


@inlined
def _softmax_step(dots: Any, kept: int, scale: float, peak: Any) -> tuple[Any, Any]:
    """Turn one query's `dots` into weights, and raise `peak[0]` to their largest score.

    Returns the factor by which the earlier weights shrink, and the sum of the new ones.
    """
    like, lanes = zeros(dots, lanes_in(dots, PANEL_REGISTERS)), lanes_in(dots, PANEL_REGISTERS)
    largest = earlier = _repeated(peak[0], like)
    for at in range(0, DECODING_KEYS, lanes):
        scores = _where(kept >> at, times(scale, load(dots, at, like, lanes)), -np.inf)
        store(dots, at, scores, lanes)
        largest = _larger(scores, largest)
    peak[0], added = _largest(largest), like
    for at in range(0, DECODING_KEYS, lanes):
        weights = _exp(fma(-1, peak[0], load(dots, at, like, lanes)))
        store(dots, at, weights, lanes)
        added = fma(1, weights, added)
    return lane(_exp(fma(-1, peak[0], earlier)), 0), total(added)


@inlined
def _add_weighted(
    out: Any, carry: Any, weights: Any, kept: int, values: Any, count: int, dim: int
) -> None:
    """`out = carry * out + Σ weights[j] values[j]`, over the bits `j` that are set in `kept`."""
    # Eight registers of sums hide the latency of an FMA.
    like, lanes = zeros(out, lanes_in(out, 8)), lanes_in(out, 8)
    for at in range(0, dim, lanes):
        sums = like
        for j in range(count):
            if kept >> j & 1:
                sums = fma(weights[j], load(values, j * dim + at, like, dim - at), sums)
        store(out, at, fma(carry, load(out, at, like, dim - at), sums), dim - at)


@inlined
def _tokens(tensor: Any, head: int, first: int, count: int, spare: Any, copies: bool) -> Any:
    """`count` tokens of a `Strided`, contiguous and in the type of `spare`.

    They are copied to `spare` if they do not lie so, or if it `copies` in any case.
    """
    (_, heads, _, dim), (by_item, by_head, by_token) = tensor.shape, tensor.byte_strides
    address = tensor.address + head // heads * by_item + head % heads * by_head + first * by_token
    like, lanes = zeros(spare, lanes_in(spare, 1)), lanes_in(spare, 1)
    if not (copies or tensor.is_bfloat16) and by_token * lanes == dim * REGISTER_BYTES:
        return _pointer(address, spare)
    for i in range(count):
        source, target = address + i * by_token, shift(spare, i * dim)
        # The hardware does not foresee tokens that lie a page apart.
        ahead = _pointer(source + 8 * by_token, spare)
        for at in range(0, dim >> tensor.is_bfloat16, lanes):
            prefetch(ahead, at, lanes)
        if tensor.is_bfloat16:
            for j in range(dim):
                target[j] = _bfloat16(source, j)
        else:
            for at in range(0, dim, lanes):
                store(target, at, load(_pointer(source, spare), at, like, dim - at), dim - at)
    return spare


@inlined
def _clear_unkept(tiles: Any, kind: int, values: Any, count: int, dim: int) -> None:
    """Zero the values of the keys that no query of a tile keeps, since 0 × NaN is NaN."""
    row_bytes = (tiles.size + 7) >> 3
    for key in range(count):
        row, kept = shift(raw(tiles.bits), (kind * tiles.size + key) * row_bytes), 0
        for at in range(row_bytes):
            kept |= row[at]
        if not kept:
            for j in range(dim):
                values[key * dim + j] = 0


@inlined
def _to_panels(rows: Any, count: int, dim: int, panels: Any) -> None:
    """Transpose `count` rows into panels. The last one's spare lanes are zero."""
    lanes = lanes_in(panels, PANEL_REGISTERS)
    _fill(shift(panels, (count - 1) // lanes * lanes * dim), lanes * dim, zeros(panels, lanes))
    for i in range(count):
        column = _column(panels, i, dim)
        for j in range(dim):
            column[j * lanes] = rows[i * dim + j]


@inlined
def _from_panels(panels: Any, factors: Any, count: int, dim: int, rows: Any) -> None:
    """The inverse of `_to_panels`, with a factor for each row."""
    lanes = lanes_in(panels, PANEL_REGISTERS)
    for i in range(count):
        column, factor = _column(panels, i, dim), factors[i]
        for j in range(dim):
            rows[i * dim + j] = column[j * lanes] * factor


@inlined
def _column(panels: Any, token: int, dim: int) -> Any:
    """Where a token's lane starts."""
    place = token % lanes_in(panels, PANEL_REGISTERS)
    return shift(panels, (token - place) * dim + place)


@inlined
def _fill(target: Any, count: int, vector: Any) -> None:
    lanes = lanes_in(target, PANEL_REGISTERS)
    for at in range(0, count, lanes):
        store(target, at, vector, lanes)


@inlined
def _plane(tiles: Any, head: int, heads: int) -> Any:
    """The plane of a query head, which is counted through the whole batch."""
    return head % heads * tiles.planes // heads


@inlined
def _span(tiles: Any, kind: int, own: int, count: int, others: int) -> tuple[int, int]:
    """The range of a tile's other tokens outside which `count` own ones keep nothing."""
    start, stop, wanted = 0, min(tiles.size, others), (1 << count) - 1
    if kind >= 0:
        while start < stop and not _kept(tiles, kind, own, start) & wanted:
            start += 1
        while start < stop and not _kept(tiles, kind, own, stop - 1) & wanted:
            stop -= 1
    return start, stop


@inlined
def _kept(tiles: Any, kind: int, first: int, row: int) -> Any:
    """A row of a partial tile's bits, from the `first` on: one for each lane."""
    start = (kind * tiles.size + row) * ((tiles.size + 7) >> 3)
    return _word(raw(tiles.bits), start + (first >> 3)) >> (first & 7)


@operation(lambda address, like: like)
def _pointer(e: Emitter, kind: Any, address: Any, like: Any) -> Any:
    """An address as a pointer of the same type as `like`."""
    return e.builder.inttoptr(e.index(address), like[1].type)


@operation(lambda address, at: types.float32)
def _bfloat16(e: Emitter, kind: Any, address: Any, at: Any) -> Any:
    """Element `at` of an array of bfloat16, which is the upper half of a float32."""
    halves = e.builder.inttoptr(e.index(address), ir.IntType(16).as_pointer())
    half = e.builder.load(e.builder.gep(halves, [e.index(at)]))
    return e.builder.bitcast(e.builder.shl(e.builder.zext(half, I32), I32(16)), ir.FloatType())


@operation(lambda pointer, at: types.int64)
def _word(e: Emitter, kind: Any, pointer: Any, at: Any) -> Any:
    """Four bytes, the first of them lowest."""
    address = e.builder.bitcast(e.address(pointer, at), I32.as_pointer())
    return e.index((types.uint32, e.builder.load(address, align=1)))


@operation(lambda bits, vector, other: vector)
def _where(e: Emitter, kind: Vector, bits: Any, vector: Any, other: Any) -> Any:
    """Lane `i` of `vector` if bit `i` is set, and else the number `other`."""
    flags = e.builder.trunc(e.index(bits), ir.IntType(kind.lanes))
    chosen = e.builder.bitcast(flags, ir.VectorType(ir.IntType(1), kind.lanes))
    return e.builder.select(chosen, vector[1], e.fit(other, kind))


@operation(lambda a, b: b)
def _larger(e: Emitter, kind: Vector, a: Any, b: Any) -> Any:
    """The greater in each lane, or `b` if either is NaN."""
    return e.builder.select(e.builder.fcmp_ordered(">", a[1], b[1]), a[1], b[1])


@operation(lambda vector: vector.dtype)
def _largest(e: Emitter, kind: Any, vector: Any) -> Any:
    """The greatest of the lanes."""
    name = f"llvm.vector.reduce.fmax.v{vector[0].size}f{kind.bitwidth}"
    return e.call(name, vector[0].llvm.element, vector[1])


@operation(lambda number, like: like)
def _repeated(e: Emitter, kind: Vector, number: Any, like: Any) -> Any:
    """`number` in every lane."""
    return e.fit(number, kind)


@operation(lambda like: like)
def _lowest(e: Emitter, kind: Vector, like: Any) -> Any:
    """The most negative finite number, in every lane."""
    return kind.llvm(float(np.finfo(kind.real.name).min))


@operation(lambda x: x)
def _exp(e: Emitter, kind: Vector, x: Any) -> Any:
    """`exp(x)` for `x <= 0`, within two roundings. It is 0 where it would be subnormal.

    With `x = n ln 2 + r`, Taylor's series gives `exp(r)`, and `2ⁿ` is built from its bits.
    """
    builder, number, info = e.builder, kind.llvm, np.finfo(kind.real.name)
    integer = ir.VectorType(ir.IntType(info.bits), kind.lanes)
    # Adding this rounds to an integer, and leaves the biased exponent of 2ⁿ in the lowest bits.
    rounder = number(1.5 * 2.0**info.nmant + info.maxexp - 1)
    biased = e.fma(x[1], number(1 / math.log(2)), rounder, kind)
    n, r = builder.fsub(biased, rounder), x[1]
    for part in 355 / 512, -2.1219444005469058e-4:  # ln 2, with a first part that n times is exact.
        r = e.fma(n, number(-part), r, kind)
    degree = 7 if info.bits == 32 else 13
    series = number(1 / math.factorial(degree))
    for power in reversed(range(degree)):
        series = e.fma(series, r, number(1 / math.factorial(power)), kind)
    exponent = builder.shl(builder.bitcast(biased, integer), integer(info.nmant))
    result = builder.fmul(series, builder.bitcast(exponent, number))
    vanishes = builder.fcmp_ordered("<", x[1], number(float(math.ceil(math.log(info.tiny)))))
    return builder.select(vanishes, number(None), result)
