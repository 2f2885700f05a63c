"""Attention for a few queries, which would leave most of a panel's lanes idle.

Shapes
    As in `kernels`. All operands are `Strided`, so a call reads no more of them than it keeps.
Layout
    The SIMD lanes run along the features, and the keys are shared out among the tasks.
Precision
    That of the queries, float32 or float64. Scores are summed in another order than in `kernels`.
"""

import math
from typing import Any, Final

import numpy as np

from ...runtime.jit import Buffer, Pointer, compiled, inlined
from ...runtime.lanewise import broadcast, exp, largest_lane, lowest_finite, maximum, select
from ...runtime.pool import parallel
from ...runtime.simd import (
    REGISTER_BYTES,
    fma,
    lane,
    lanes_in,
    load,
    raw,
    rows_fma,
    shift,
    store,
    tile,
    times,
    total,
    zeros,
)
from ...runtime.team import Work, fork
from .operands import Tiles, kept_bits, plane_of, pointer_at, read_tokens

DECODING_KEYS: Final = 32
"""How many keys `decode` takes at a time: they stay in L1, and `kept_bits` gives their mask."""

_REGISTERS: Final = 2
# Enough to hide the latency of an FMA, and no more than a head of 64 fills.
_SUM_REGISTERS: Final = min(256 // REGISTER_BYTES, 8)


@parallel
def decode(work: Work, scratch: Buffer, tiles: Any, scale: float, numbers: tuple[int, ...]) -> None:
    """Attention for one block row of a few queries, under `tiles`, or if that is None a `band`.

    A group is `members` query heads, with one plane and one key head, and a unit is one of the
    `parts` of a group's keys. `scratch` has room for each unit's `_partial`, and then a share for
    each task. With more than one part, it is `merge` that writes `out` and `lse`. All the
    integers and addresses come in one tuple, which Numba takes fastest.
    """
    task, tasks = fork(work)
    band, (members, parts) = numbers[:2], numbers[2:4]
    out, lse = pointer_at(numbers[4], raw(scratch)), pointer_at(numbers[5], raw(scratch))
    q, k, v = numbers[6:16], numbers[16:26], numbers[26:]
    (batch, heads, queries, dim), (_, kv_heads, length, value_dim) = q[:4], v[:4]
    rows, units = members * queries, batch * heads // members * parts
    shared = units * rows * (value_dim + 2)
    weights = shift(raw(scratch), shared + task * ((len(scratch) - shared) // tasks))
    spare_keys = shift(weights, DECODING_KEYS)
    spare_values = shift(spare_keys, DECODING_KEYS * dim)
    own = shift(spare_values, DECODING_KEYS * value_dim)

    for unit in range(task * units // tasks, (task + 1) * units // tasks):
        head, part = unit // parts * members, unit % parts
        sums, peaks, totals = _partial(scratch, unit, rows, value_dim)
        for member in range(members):
            read_tokens(q, head + member, 0, queries, shift(own, member * queries * dim), True)
        for at in range(rows * value_dim):
            sums[at] = 0
        for row in range(rows):
            peaks[row], totals[row] = lane(lowest_finite(zeros(sums, lanes_in(sums, 1))), 0), 0

        key_head = head * kv_heads // heads
        first, listed = _line(tiles, band, head, heads, queries, length)
        for at in range(first + part * listed // parts, first + (part + 1) * listed // parts):
            left, present = _tile(tiles, at, length)
            for start in range(0, present, DECODING_KEYS):
                count = min(DECODING_KEYS, present - start)
                keys = read_tokens(k, key_head, left + start, count, spare_keys, False)
                values = read_tokens(v, key_head, left + start, count, spare_values, False)
                for row in range(rows):
                    kept = _kept(tiles, band, at, start, row % queries) & ((1 << count) - 1)
                    if not kept:
                        continue
                    _dots(weights, shift(own, row * dim), keys, count, dim)
                    carry, added = _softmax_step(weights, kept, scale, shift(peaks, row))
                    totals[row] = carry * totals[row] + added
                    target = shift(sums, row * value_dim)
                    _add_weighted(target, carry, weights, kept, values, count, value_dim)
        if parts == 1:
            _merge_group(scratch, unit, 1, rows, value_dim, out, lse)


@compiled
def merge(scratch: Buffer, members: int, parts: int, out: Buffer, lse: Buffer) -> None:
    """Write `out` and `lse` from the parts that `decode` has left in `scratch`."""
    batch, heads, queries, value_dim = out.shape
    for group in range(batch * heads // members):
        _merge_group(scratch, group, parts, members * queries, value_dim, raw(out), raw(lse))


@inlined
def _partial(scratch: Buffer, unit: int, rows: int, value_dim: int) -> tuple[Any, Any, Any]:
    """For each query of a unit: its weighted values, its largest score, and its total weight."""
    sums = shift(raw(scratch), unit * rows * (value_dim + 2))
    return sums, shift(sums, rows * value_dim), shift(sums, rows * (value_dim + 1))


@inlined
def _merge_group(
    scratch: Buffer, group: int, parts: int, rows: int, value_dim: int, out: Buffer, lse: Buffer
) -> None:
    for row in range(rows):
        sums, peaks, totals = _partial(scratch, group * parts, rows, value_dim)
        for unit in range(group * parts + 1, (group + 1) * parts):
            more_sums, more_peaks, more_totals = _partial(scratch, unit, rows, value_dim)
            peak = max(peaks[row], more_peaks[row])
            carry, weight = math.exp(peaks[row] - peak), math.exp(more_peaks[row] - peak)
            peaks[row], totals[row] = peak, carry * totals[row] + weight * more_totals[row]
            for at in range(row * value_dim, (row + 1) * value_dim):
                sums[at] = carry * sums[at] + weight * more_sums[at]
        lse[group * rows + row] = peaks[row] + math.log(totals[row])
        if not totals[row]:
            totals[row] = 1
        divisor, target = totals[row], shift(out, group * rows * value_dim)
        for at in range(row * value_dim, (row + 1) * value_dim):
            target[at] = sums[at] / divisor


@inlined
def _line(
    tiles: Tiles, band: Any, head: int, heads: int, queries: int, length: int
) -> tuple[int, int]:
    """A head's first tile, and how many it has. A band's tiles are `DECODING_KEYS` wide."""
    if tiles is None:
        first, stop = max(band[0], 0) // DECODING_KEYS, min(band[1] + queries - 1, length)
        return first, -(-stop // DECODING_KEYS) - first
    line = plane_of(tiles, head, heads)
    return raw(tiles.indptr)[line], raw(tiles.indptr)[line + 1] - raw(tiles.indptr)[line]


@inlined
def _tile(tiles: Tiles, at: int, length: int) -> tuple[int, int]:
    """A tile's first key, and how many it has."""
    if tiles is None:
        return at * DECODING_KEYS, min(DECODING_KEYS, length - at * DECODING_KEYS)
    left = raw(tiles.columns)[at] * tiles.size
    return left, min(tiles.size, length - left)


@inlined
def _kept(tiles: Tiles, band: Any, at: int, start: int, query: int) -> Any:
    """A bit for each key of a tile that a query keeps, from the key `start` on."""
    if tiles is None:
        low = min(max(band[0] + query - at * DECODING_KEYS, 0), DECODING_KEYS)
        high = min(max(band[1] + query - at * DECODING_KEYS, 0), DECODING_KEYS)
        return (1 << high) - (1 << low)
    kind = raw(tiles.kinds)[at]
    return kept_bits(tiles, kind, start, query) if kind >= 0 else -1


@inlined
def _dots(out: Pointer, query: Pointer, keys: Pointer, count: int, dim: int) -> None:
    """`out[j] = query · keys[j]`, four keys at a time for as long as there are four."""
    like, j = zeros(out, lanes_in(out, _REGISTERS)), 0
    while j < count:
        if count - j >= 4:
            j += _tile_dots(tile(like, 4), shift(out, j), query, shift(keys, j * dim), dim)
        else:
            j += _tile_dots(tile(like, 1), shift(out, j), query, shift(keys, j * dim), dim)


@inlined
def _tile_dots(sums: Any, out: Pointer, query: Pointer, keys: Pointer, dim: int) -> int:
    like, lanes = sums[0], lanes_in(out, _REGISTERS)
    whole = dim - dim % lanes
    for at in range(0, whole, lanes):
        sums = rows_fma(keys, at, dim, lanes, load(query, at, like, lanes), sums)
    if whole < dim:
        sums = rows_fma(keys, whole, dim, dim - whole, load(query, whole, like, dim - whole), sums)
    for i in range(len(sums)):
        out[i] = total(sums[i])
    return len(sums)


@inlined
def _softmax_step(dots: Pointer, kept: int, scale: float, peak: Pointer) -> tuple[Any, Any]:
    """Turn one query's `dots` into weights, and raise `peak[0]` to their largest score.

    Returns the factor by which the earlier weights shrink, and the sum of the new ones.
    """
    like, lanes = zeros(dots, lanes_in(dots, _REGISTERS)), lanes_in(dots, _REGISTERS)
    largest = earlier = broadcast(peak[0], like)
    for at in range(0, DECODING_KEYS, lanes):
        scores = select(kept >> at, times(scale, load(dots, at, like, lanes)), -np.inf)
        store(dots, at, scores, lanes)
        largest = maximum(scores, largest)
    peak[0], added = largest_lane(largest), like
    for at in range(0, DECODING_KEYS, lanes):
        weights = exp(fma(-1, peak[0], load(dots, at, like, lanes)))
        store(dots, at, weights, lanes)
        added = fma(1, weights, added)
    return lane(exp(fma(-1, peak[0], earlier)), 0), total(added)


@inlined
def _add_weighted(
    out: Pointer, carry: Pointer, weights: Pointer, kept: int, values: Pointer, count: int, dim: int
) -> None:
    """`out = carry * out + Σ weights[j] values[j]`, over the bits `j` that are set in `kept`."""
    like, lanes = zeros(out, lanes_in(out, _SUM_REGISTERS)), lanes_in(out, _SUM_REGISTERS)
    for at in range(0, dim, lanes):
        sums = like
        if dim - at >= lanes and kept == (1 << count) - 1:  # As is usual, nothing needs a mask.
            for j in range(count):
                sums = fma(weights[j], load(values, j * dim + at, like, lanes), sums)
            store(out, at, fma(carry, load(out, at, like, lanes), sums), lanes)
            continue
        for j in range(count):
            if kept >> j & 1:
                sums = fma(weights[j], load(values, j * dim + at, like, dim - at), sums)
        store(out, at, fma(carry, load(out, at, like, dim - at), sums), dim - at)
