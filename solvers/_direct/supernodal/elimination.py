"""The numerical factorisation: each panel gathers its sources' updates, and is then eliminated.

With `X D Y = Δ` for its diagonal block, a panel stores X above `W = A₂₁ Y`, and leaves the Schur
complement `A₂₂ − W Δ⁻¹ Vᵀ`, where `V = A₁₂ᵀ Xᵀ`. A general matrix has a second *side*, which stores
Yᵀ above V. In a symmetric one they are the first side again, and in a Hermitian one its conjugate.

The products are ours and not BLAS's: they read the factors in place, add straight into scattered
rows, and suit the smallest panel as well as the largest.
"""

from typing import Any, Final

import numpy as np

from sparsekit.kernels.runtime.jit import Arrays, Pointer, inlined
from sparsekit.kernels.runtime.operands import cache_aligned
from sparsekit.kernels.runtime.pool import parallel
from sparsekit.kernels.runtime.simd import (
    REGISTER_BYTES,
    claim,
    lanes_in,
    load,
    outer_fma,
    prefetch,
    raw,
    shift,
    store,
    store_rows,
    subtract_rows,
    tile,
    zeros,
)
from sparsekit.kernels.runtime.team import Work, fork, publish, wait_for

from .panels import WIDTH, Panels
from .pivoting import diagonalise
from .scaling import Scaled
from .tree import inverse

# A tile of so many rows of two vectors leaves registers for its factors.
_ROWS: Final = 8 if REGISTER_BYTES == 64 else 6
_BLOCK: Final = WIDTH * WIDTH
# A tile reads whole rows, up to so far beyond the last that it needs.
_OVERHANG: Final = _ROWS * WIDTH


def factor(
    scaled: Scaled, offset: float, order: np.ndarray, panels: Panels, threads: int, rounds: int
) -> tuple[np.ndarray, np.ndarray]:
    """The panels of each side, and Δ⁻¹. Ctrl-C is heard between `rounds`.

    `offset` moves each diagonal entry away from zero first.
    """
    n, dtype, sides = len(order), scaled.sides[0].dtype, len(scaled.sides)
    # The rows of both are whole cache lines.
    values = cache_aligned((sides, panels.first_value[-1] + _OVERHANG), dtype, np.empty)
    front_size = (WIDTH + panels.height.max()) * WIDTH + _OVERHANG
    scratch = cache_aligned((threads, sides * front_size + 4 * _BLOCK), dtype, np.empty)
    places = np.empty((threads, n + 2 * WIDTH), np.int32)
    inverses, done = np.empty(n, dtype), np.zeros(len(panels.height), np.int64)
    # The first side is made of columns, which are the rows of the last.
    lines = [(A.data, A.indices, A.indptr) for A in (scaled.sides[-1], scaled.sides[0])]
    matrix = *lines, (order, inverse(order), scaled.scales[::-1].copy()), scaled.is_hermitian
    tasks = len(panels.first_turn) - 1
    for k in range(rounds):
        claims = np.array([tasks * k // rounds, tasks * (k + 1) // rounds])
        state = values, inverses, done, claims, scratch, places
        _factor_tasks(threads, tuple(panels), matrix, state, front_size, offset)
    return values, inverses


@parallel
def _factor_tasks(
    work: Work, panels: Arrays, matrix: Any, state: Arrays, front_size: int, offset: float
) -> None:
    thread, _ = fork(work)
    first_column, first_value, first_row, height, rows, _ = raw(panels)[:6]
    first_source, sources, skipped, first_turn, sequence, _ = raw(panels)[6:]
    values, inverses, done, claims, scratch, places = raw(state)
    (sides, side_size), n, hermitian = state[0].shape, len(state[1]), matrix[3]
    unknown, position, scales = raw(matrix[2])
    lanes = lanes_in(values, 1)
    like = zeros(values, lanes)
    packed = shift(scratch, thread * state[4].shape[1])
    transforms, fronts = shift(packed, 2 * _BLOCK), shift(packed, 4 * _BLOCK)
    place = shift(places, thread * state[5].shape[1])
    spare = shift(place, n)

    while True:
        task = claim(claims)
        if task >= claims[1]:
            return
        for turn in range(first_turn[task], first_turn[task + 1]):
            panel = sequence[turn]
            first, below = first_column[panel], height[panel]
            width = first_column[panel + 1] - first
            step = width + lanes - 1 & -lanes
            end = (width + below) * step
            for i in range(width):
                place[first + i] = i * step
            for i in range(below):
                place[rows[first_row[panel] + i]] = (width + i) * step

            for side in range(sides):
                front, transform = (
                    shift(fronts, side * front_size),
                    shift(transforms, side * _BLOCK),
                )
                for at in range(0, end + step, lanes):
                    store(front, at, like, lanes)
                for at in range(0, width * step, lanes):
                    store(transform, at, like, lanes)
                entries, indices, starts = raw(matrix[1] if side else matrix[0])
                own, others = shift(scales, side * n), shift(scales, (sides - 1 - side) * n)
                for j in range(width):
                    line, transform[j * step + j] = unknown[first + j], 1
                    for entry in range(starts[line], starts[line + 1]):
                        i = position[indices[entry]]
                        if i >= first:
                            value = entries[entry] * own[line] * others[indices[entry]]
                            front[place[i] + j] = value.conjugate() if hermitian else value
                    front[j * step + j] += offset if front[j * step + j].real > 0 else -offset

            for update in range(first_source[panel], first_source[panel + 1]):
                source, skip = sources[update], skipped[update]
                depth = first_column[source + 1] - first_column[source]
                theirs = shift(rows, first_row[source] + skip), height[source] - skip
                stored = shift(values, first_value[source] + (depth + skip) * depth)
                weights = shift(inverses, first_column[source])
                wait_for(work, done, source, 1)
                for side in range(sides):
                    left = shift(stored, side * side_size)
                    right = shift(stored, (sides - 1 - side) * side_size)
                    target = shift(fronts, side * front_size), first, width, place, end
                    _update(target, left, right, weights, depth, theirs, hermitian, packed, spare)

            last = shift(transforms, (sides - 1) * _BLOCK)
            pivots = shift(inverses, first)
            triangular = diagonalise(
                fronts, transforms, last, width, step, pivots, sides == 2, hermitian
            )
            for side in range(sides):
                out = shift(values, side * side_size + first_value[panel])
                front = shift(fronts, side * front_size + width * step)
                mine = shift(transforms, side * _BLOCK)
                other = shift(transforms, (sides - 1 - side) * _BLOCK)
                _store(out, mine, front, other, (below, width, step), triangular, hermitian, packed)
            publish(done, panel, 1)


@inlined
def _update(
    target: Any,
    left: Pointer,
    right: Pointer,
    weights: Pointer,
    depth: int,
    theirs: Any,
    conjugate: bool,
    packed: Pointer,
    spare: Pointer,
) -> None:
    """Subtract `left diag(weights) rightᵀ` from a front. Both have `depth` columns.

    `theirs` numbers their rows, of which those that the target owns make its columns too. These are
    packed into whole vectors, with zeros for the gaps, so that no sum has to be scattered.
    """
    front, first, width, place, nowhere = target
    rows, height = theirs
    lanes = lanes_in(front, 1)
    like, groups, count, j = zeros(front, lanes), shift(spare, _ROWS), 0, 0
    while j < height and rows[j] < first + width:
        column = rows[j] - first
        if not count or column >= groups[count - 1] + lanes:
            groups[count] = column & -lanes
            for k in range(count * depth, (count + 1) * depth):
                store(packed, k * lanes, like, lanes)
            count += 1
        lane = shift(packed, (count - 1) * depth * lanes + (column & lanes - 1))
        for k in range(depth):
            value = right[j * depth + k]
            lane[k * lanes] = weights[k] * (value.conjugate() if conjugate else value)
        j += 1

    for i in range(0, height, _ROWS):
        for r in range(_ROWS):
            spare[r] = place[rows[i + r]] if i + r < height else nowhere
        block = shift(left, i * depth)
        for group in range(0, count, 2):
            vectors = shift(packed, group * depth * lanes)
            sums = more = tile(like, _ROWS)
            if group + 1 < count:
                for r in range(_ROWS):
                    prefetch(front, spare[r] + groups[group], 1)
                    prefetch(front, spare[r] + groups[group + 1], 1)
                for k in range(depth):
                    prefetch(block, (depth + k) * _ROWS, 1)  # The rows of the next tile.
                    sums = outer_fma(block, k, depth, load(vectors, k * lanes, like, lanes), sums)
                    second = load(vectors, (depth + k) * lanes, like, lanes)
                    more = outer_fma(block, k, depth, second, more)
                subtract_rows(shift(front, groups[group + 1]), spare, more)
            else:
                for k in range(depth):
                    sums = outer_fma(block, k, depth, load(vectors, k * lanes, like, lanes), sums)
            subtract_rows(shift(front, groups[group]), spare, sums)


@inlined
def _store(
    out: Pointer,
    top: Pointer,
    front: Pointer,
    other: Pointer,
    shape: tuple[int, int, int],
    triangular: bool,
    conjugate: bool,
    packed: Pointer,
) -> None:
    """Write the block `top`, and then `front otherᵀ`, without the padding that their rows have."""
    height, width, step = shape
    lanes = lanes_in(front, 1)
    like, staged = zeros(front, lanes), shift(packed, _BLOCK)
    for k in range(width):
        for j in range(0, width, lanes):
            store(out, k * width + j, load(top, k * step + j, like, lanes), lanes)
        store(packed, (k + 1) * step - lanes, like, lanes)
        for j in range(width):
            value = other[j * step + k]
            packed[k * step + j] = value.conjugate() if conjugate else value
    for i in range(0, height, _ROWS):
        for j in range(0, width, lanes):
            sums = tile(like, _ROWS)
            for k in range(j + lanes if triangular and j + lanes < width else width):
                vector = load(packed, k * step + j, like, lanes)
                sums = outer_fma(front, i * step + k, step, vector, sums)
            store_rows(shift(staged, j), step, sums)
        for r in range(_ROWS if i + _ROWS < height else height - i):
            for j in range(0, width, lanes):
                vector = load(staged, r * step + j, like, lanes)
                store(out, (width + i + r) * width + j, vector, lanes)
