"""Solving with the panels that `elimination` describes, on the schedule that made them.

Going up the tree, a panel finds `z = Δ⁻¹ X (b − Σ W z)` over its sources. Coming down, it finds
`x = Y (z − Δ⁻¹ Vᵀ x)` over its rows. The transposed system just exchanges the two sides. For a
Hermitian matrix, the way down finds the conjugate of x, which the stored side gives as it is.

Within a small subtree, which no other thread writes, a panel hands its `W z` on at once instead.
That reads the factors in order.
"""

from typing import Any, Final

from sparsekit.kernels.runtime.jit import Arrays, Pointer, inlined
from sparsekit.kernels.runtime.pool import parallel
from sparsekit.kernels.runtime.simd import (
    claim,
    fma,
    lanes_in,
    load,
    prefetch,
    raw,
    shift,
    store,
    total,
    zeros,
)
from sparsekit.kernels.runtime.team import Work, fork, publish, wait_for

from .panels import WIDTH

_UP, _DOWN = 1, 2
# Entries that stay in the nearest cache, for all the right-hand sides to use.
_CHUNK: Final = 512
# Sources lie scattered in memory, so each is fetched so many turns before its use.
_AHEAD: Final = 4


@parallel
def substitute(
    work: Work, panels: Arrays, factors: Arrays, ends: Arrays, state: Arrays, hermitian: bool
) -> None:
    """`ends` holds the rows of `b` and of `x`, each with an order, and scales in that order."""
    thread, _ = fork(work)
    first_column, first_value, first_row, height, rows, owner = raw(panels)[:6]
    first_source, sources, skipped, first_turn, sequence, subtree_end = raw(panels)[6:]
    lower, upper, inverses = raw(factors)
    b, b_order, b_scales, x, x_order, x_scales = raw(ends)
    unknowns, done, claims, scratch = raw(state)
    (count, n), tasks = ends[0].shape, len(panels[9]) - 1
    sums = shift(scratch, thread * (count + 1) * WIDTH)
    spare, lanes = shift(sums, count * WIDTH), lanes_in(sums, 1)
    like = zeros(sums, lanes)

    while True:
        task = claim(claims)
        if task >= 2 * tasks:
            return
        if task < tasks:
            for turn in range(first_turn[task], first_turn[task + 1]):
                panel = sequence[turn]
                first = first_column[panel]
                width, end = first_column[panel + 1] - first, subtree_end[panel]
                for c in range(count):
                    for j in range(width):
                        row = b_order[first + j]
                        given = b[c * n + row] * b_scales[first + j]
                        sums[c * WIDTH + j] = given - unknowns[c * n + first + j]
                for update in range(first_source[panel], 0 if end else first_source[panel + 1]):
                    source = sources[update]
                    if update + _AHEAD < first_source[panel + 1]:
                        later, skip = sources[update + _AHEAD], skipped[update + _AHEAD]
                        depth = first_column[later + 1] - first_column[later]
                        prefetch(lower, first_value[later] + (depth + skip) * depth, 16)
                        prefetch(rows, first_row[later] + skip, 1)
                    depth = first_column[source + 1] - first_column[source]
                    theirs, W = shift(rows, first_row[source]), shift(lower, first_value[source])
                    wait_for(work, done, source, _UP)
                    for c in range(count):
                        z, i = shift(unknowns, c * n + first_column[source]), skipped[update]
                        while i < height[source] and theirs[i] < first + width:
                            j = theirs[i] - first
                            sums[c * WIDTH + j] -= _dot(W, (depth + i) * depth, z, depth)
                            i += 1
                X, own = shift(lower, first_value[panel]), shift(rows, first_row[panel])
                for c in range(count):
                    z, i = shift(unknowns, c * n), 0
                    for j in range(width):
                        product = _dot(X, j * width, shift(sums, c * WIDTH), width)
                        z[first + j] = inverses[first + j] * product
                    while i < height[panel] and own[i] < end:
                        z[own[i]] += _dot(X, (width + i) * width, shift(z, first), width)
                        i += 1
                publish(done, panel, _UP)
            continue

        task = 2 * tasks - 1 - task
        for turn in range(first_turn[task + 1] - 1, first_turn[task] - 1, -1):
            panel = sequence[turn]
            first, own = first_column[panel], shift(rows, first_row[panel])
            width, Yt = first_column[panel + 1] - first, shift(upper, first_value[panel])
            for c in range(count):
                for j in range(0, width, lanes):
                    store(sums, c * WIDTH + j, like, lanes)
            # From the last row, whose unknown was the first to be found, a few at a time.
            stop, known, most = height[panel], n, WIDTH if width <= 8 else _CHUNK // width
            while stop:
                start = stop - most if stop > most else 0
                for c in range(count):
                    for i in range(stop - 1, start - 1, -1):
                        if (own[i] < known) & (own[i] >= subtree_end[panel]):
                            known = first_column[owner[own[i]]]
                            wait_for(work, done, owner[own[i]], _DOWN)
                        spare[i - start] = unknowns[c * n + own[i]]
                    V = shift(Yt, (width + start) * width)
                    _accumulate(shift(sums, c * WIDTH), V, width, spare, stop - start)
                stop = start
            wait_for(work, done, panel, _UP)
            for c in range(count):
                z, found = shift(unknowns, c * n + first), shift(sums, c * WIDTH)
                for j in range(width):
                    given = z[j].conjugate() if hermitian else z[j]
                    spare[j], found[j] = given - inverses[first + j] * found[j], 0
                _accumulate(found, Yt, width, spare, width)
                for j in range(width):
                    row, z[j] = x_order[first + j], found[j]
                    value = found[j].conjugate() if hermitian else found[j]
                    x[c * n + row] = value * x_scales[first + j]
            publish(done, panel, _DOWN)


@inlined
def _dot(matrix: Pointer, at: int, vector: Pointer, width: int) -> Any:
    lanes = lanes_in(matrix, 1)
    sums = zeros(matrix, lanes)
    for j in range(0, width, lanes):
        prefetch(matrix, at + j + _CHUNK // 2, 1)
        sums = fma(load(matrix, at + j, sums, width - j), load(vector, j, sums, width - j), sums)
    return total(sums)


@inlined
def _accumulate(sums: Pointer, matrix: Pointer, width: int, factors: Pointer, height: int) -> None:
    """Add `factors matrix` to `sums`, which has room for whole vectors."""
    lanes = lanes_in(matrix, 1)
    like = zeros(matrix, lanes)
    for j in range(0, width, lanes):
        vector = load(sums, j, like, lanes)
        for i in range(height):
            prefetch(matrix, i * width + j - 2 * _CHUNK, 1)
            vector = fma(factors[i], load(matrix, i * width + j, like, width - j), vector)
        store(sums, j, vector, lanes)
