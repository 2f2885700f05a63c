"""The attention kernels: an online softmax between two products, and its derivative.

Shapes
    Arrays are contiguous, (heads of the whole batch, tokens, dim), with any dim. Only `forward`'s
    keys and values are `Strided`, so that a call reads no more of them than it keeps.
Layout
    A unit of work is one block of one head's tokens, and is the only writer of its rows of the
    result. It transposes its own tokens into panels, (dim, lanes), with a token to each SIMD lane.
    The tokens that they meet are read one broadcast number at a time. So scores come as (others,
    lanes), a softmax never sums across lanes, and `_product` is the only micro-kernel.
Precision
    All arithmetic has the queries' type, float32 or float64. Masking selects, and does no
    arithmetic. `backward` repeats `forward`'s scores bit for bit, so no probability exceeds 1.
"""

import math
from typing import Any, Final

import numpy as np

from ...runtime.emit import Vector
from ...runtime.jit import Arrays, Buffer, Pointer, inlined
from ...runtime.lanewise import broadcast, exp, lowest_finite, maximum, select
from ...runtime.pool import parallel
from ...runtime.simd import fma, lanes_in, load, outer_fma, raw, shift, store, tile, times, zeros
from ...runtime.team import Work, fork
from .operands import Tiles, clear_unkept, kept_bits, kept_span, plane_of, read_tokens

PANEL_REGISTERS: Final = 2


@parallel
def forward(
    work: Work,
    cuts: Buffer,
    scratch: Buffer,
    tiles: Tiles,
    heads: int,
    scale: float,
    q: Buffer,
    k: Any,
    v: Any,
    out: Buffer,
    lse: Buffer,
) -> None:
    """Write `out` and `lse`. A task takes the units `cuts[task] : cuts[task + 1]`."""
    task, _ = fork(work)
    (_, queries, dim), (_, kv_heads, length, value_dim), size = q.shape, v[:4], tiles.size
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
        _fill(peaks, width, lowest_finite(like))

        line, key_head = plane_of(tiles, head, heads) * blocks + block, head * kv_heads // heads
        for at in range(raw(tiles.indptr)[line], raw(tiles.indptr)[line + 1]):
            kind, left = raw(tiles.kinds)[at], raw(tiles.columns)[at] * size
            present = min(size, length - left)
            keys = read_tokens(k, key_head, left, present, spare_keys, False)
            values = read_tokens(v, key_head, left, present, spare_values, kind >= 0)
            if kind >= 0:
                clear_unkept(tiles, kind, values, present, value_dim)
            for own in range(0, count, lanes):
                start, stop = kept_span(tiles, kind, own, min(lanes, count - own), present)
                if start == stop:
                    continue
                seen, panel = stop - start, shift(panels, own * dim)
                _product(scores, False, like, shift(keys, start * dim), dim, 1, seen, dim, panel)

                peak = earlier = load(peaks, own, like, lanes)
                for j in range(seen):
                    score = times(scale, load(scores, j * lanes, like, lanes))
                    if kind >= 0:
                        score = select(kept_bits(tiles, kind, own, start + j), score, -np.inf)
                    store(scores, j * lanes, score, lanes)
                    peak = maximum(score, peak)
                added = like
                for j in range(seen):
                    weight = exp(fma(-1, peak, load(scores, j * lanes, like, lanes)))
                    store(scores, j * lanes, weight, lanes)
                    added = fma(1, weight, added)
                carry = exp(fma(-1, peak, earlier))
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
def backward(
    work: Work,
    cuts: Buffer,
    scratch: Buffer,
    tiles: Tiles,
    heads: int,
    scale: float,
    by_keys: bool,
    mine: Arrays,
    theirs: Arrays,
    lse: Buffer,
    delta: Buffer,
    grads: Arrays,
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
    width, one = -(-size // lanes) * lanes, broadcast(1, like)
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
            line = plane_of(tiles, met if by_keys else head, heads) * blocks + block
            for at in range(raw(tiles.indptr)[line], raw(tiles.indptr)[line + 1]):
                kind, left = raw(tiles.kinds)[at], raw(tiles.columns)[at] * size
                for own in range(0, count, lanes):
                    start, stop = kept_span(
                        tiles, kind, own, min(lanes, count - own), others - left
                    )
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
                            offset = broadcast(raw(lse)[other + j], like)
                            mean = broadcast(raw(delta)[other + j], like)
                        score = times(scale, load(weights, j * lanes, like, lanes))
                        weight = exp(fma(-1, offset, score))
                        slope = times(weight, fma(-1, mean, load(slopes, j * lanes, like, lanes)))
                        if kind >= 0:
                            kept = kept_bits(tiles, kind, own, start + j)
                            weight, slope = select(kept, weight, 0), select(kept, slope, 0)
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
    out: Pointer,
    adds: bool,
    carry: Pointer,
    matrix: Pointer,
    row_step: int,
    column_step: int,
    rows: int,
    columns: int,
    panel: Pointer,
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
    sums: Any, out: Pointer, adds: bool, carry: Pointer, matrix: Pointer, steps: Any, panel: Pointer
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
def _to_panels(rows: Pointer, count: int, dim: int, panels: Pointer) -> None:
    """Transpose `count` rows into panels. The last one's spare lanes are zero."""
    lanes = lanes_in(panels, PANEL_REGISTERS)
    _fill(shift(panels, (count - 1) // lanes * lanes * dim), lanes * dim, zeros(panels, lanes))
    for i in range(count):
        column = _column(panels, i, dim)
        for j in range(dim):
            column[j * lanes] = rows[i * dim + j]


@inlined
def _from_panels(panels: Pointer, factors: Pointer, count: int, dim: int, rows: Pointer) -> None:
    """The inverse of `_to_panels`, with a factor for each row."""
    lanes = lanes_in(panels, PANEL_REGISTERS)
    for i in range(count):
        column, factor = _column(panels, i, dim), factors[i]
        for j in range(dim):
            rows[i * dim + j] = column[j * lanes] * factor


@inlined
def _column(panels: Pointer, token: int, dim: int) -> Any:
    """Where a token's lane starts."""
    place = token % lanes_in(panels, PANEL_REGISTERS)
    return shift(panels, (token - place) * dim + place)


@inlined
def _fill(target: Pointer, count: int, vector: Vector) -> None:
    lanes = lanes_in(target, PANEL_REGISTERS)
    for at in range(0, count, lanes):
        store(target, at, vector, lanes)
