"""The solvers' fused vector steps.

Vectors are the rows of a C-ordered (k, n) array, and scalars have shape (k,), or are plain
numbers when k is 1. Each task sums in the vectors' type, in many SIMD lanes, and the tasks' sums
are added in a fixed order.
"""

from typing import Any

import numpy as np

from ...runtime.jit import Buffer
from ...runtime.pool import parallel
from ...runtime.ranges import elements_of, inner
from ...runtime.simd import (
    conj,
    fma,
    item,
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

# A basis is read in strips, so that the other operands stay in the L2 cache, and four vectors at a
# time, which measured twice as fast as all at once: prefetchers follow only so many streams.
_STRIP = 8192
_STREAMS = 4


def sum_tasks(sums: np.ndarray) -> Any:
    """Add up what each task left in `sums[task]`. A single sum comes as a plain number."""
    if sums.size == 1:
        return sums[0, 0]
    totals = np.add.reduce(sums)
    return totals[0] if totals.size == 1 else totals


@parallel
def dot(work: Work, x: Buffer, y: Buffer, sums: Buffer) -> None:
    """`sums[task] = xᴴ y`."""
    task, tasks = fork(work)
    k, n = x.shape
    start, stop = elements_of(task, tasks, n)
    for j in range(k):
        raw(sums)[task * k + j] = inner(raw(x), raw(y), j * n + start, j * n + stop)


@parallel
def axpby(
    work: Work,
    out: Buffer,
    sums: Buffer,
    terms: int,
    a: Any,
    x: Buffer,
    b: Any,
    y: Buffer,
    c: Any,
    z: Buffer,
) -> None:
    """`out = a x + b y + c z`, or only the first `terms` of those; `sums[task] = ‖out‖²`."""
    task, tasks = fork(work)
    k, n = out.shape
    start, stop = elements_of(task, tasks, n)
    lanes = lanes_in(raw(out), 2)
    for j in range(k):
        a_j, b_j, c_j = item(a, j), item(b, j), item(c, j)
        norm = zeros(raw(out), lanes)
        for i in range(j * n + start, j * n + stop, lanes):
            left = j * n + stop - i
            result = times(a_j, load(raw(x), i, norm, left))
            if terms > 1:
                result = fma(b_j, load(raw(y), i, norm, left), result)
            if terms > 2:
                result = fma(c_j, load(raw(z), i, norm, left), result)
            store(raw(out), i, result, left)
            norm = fma(conj(result), result, norm)
        raw(sums)[task * k + j] = total(norm)


@parallel
def scale_rows(
    work: Work, diagonal: Buffer, x: Buffer, out: Buffer, against: Buffer, sums: Buffer
) -> None:
    """`out = D x`; `sums[task] = againstᴴ out`."""
    task, tasks = fork(work)
    k, n = x.shape
    start, stop = elements_of(task, tasks, n)
    lanes = lanes_in(raw(out), 2)
    for j in range(k):
        product = zeros(raw(out), lanes)
        for i in range(start, stop, lanes):
            at, left = j * n + i, stop - i
            result = times(load(raw(diagonal), i, product, left), load(raw(x), at, product, left))
            store(raw(out), at, result, left)
            product = fma(conj(load(raw(against), at, product, left)), result, product)
        raw(sums)[task * k + j] = total(product)


@parallel
def cg_residual(
    work: Work, r: Buffer, q: Buffer, alpha: Any, diagonal: Buffer, squares: Buffer, rhos: Buffer
) -> None:
    """`r -= alpha q`; `squares[task] = ‖r‖²`; `rhos[task] = rᴴ D r`. An empty D is the identity."""
    task, tasks = fork(work)
    k, n = r.shape
    start, stop = elements_of(task, tasks, n)
    lanes = lanes_in(raw(r), 2)
    for j in range(k):
        step = -item(alpha, j)
        norm = rho = zeros(raw(r), lanes)
        for i in range(start, stop, lanes):
            at, left = j * n + i, stop - i
            z = residual = fma(step, load(raw(q), at, norm, left), load(raw(r), at, norm, left))
            store(raw(r), at, residual, left)
            if len(diagonal):
                z = times(load(raw(diagonal), i, norm, left), residual)
            norm = fma(conj(residual), residual, norm)
            rho = fma(conj(residual), z, rho)
        raw(squares)[task * k + j] = total(norm)
        raw(rhos)[task * k + j] = total(rho)


@parallel
def cg_direction(
    work: Work, x: Buffer, p: Buffer, z: Buffer, alpha: Any, beta: Any, diagonal: Buffer
) -> None:
    """`x += alpha p`; `p = D z + beta p`. An empty diagonal is the identity."""
    task, tasks = fork(work)
    k, n = x.shape
    start, stop = elements_of(task, tasks, n)
    lanes = lanes_in(raw(x), 2)
    like = zeros(raw(x), lanes)
    for j in range(k):
        step, carry = item(alpha, j), item(beta, j)
        for i in range(start, stop, lanes):
            at, left = j * n + i, stop - i
            direction, fresh = load(raw(p), at, like, left), load(raw(z), at, like, left)
            if len(diagonal):
                fresh = times(load(raw(diagonal), i, like, left), fresh)
            store(raw(x), at, fma(step, direction, load(raw(x), at, like, left)), left)
            store(raw(p), at, fma(carry, direction, fresh), left)


@parallel
def project(work: Work, basis: Buffer, sums: Buffer) -> None:
    """`basis` is (count + 1, k, n). `sums[task, j, v] += basis[v, j]ᴴ basis[-2:, j]`, v < count."""
    task, tasks = fork(work)
    count, k, n = len(basis) - 1, basis.shape[1], basis.shape[2]
    start, stop = elements_of(task, tasks, n)
    lanes = lanes_in(raw(basis), 1)
    like = zeros(raw(basis), lanes)
    for j in range(k):
        newest = shift(raw(basis), ((count - 1) * k + j) * n)
        products = shift(raw(sums), (task * k + j) * count * 2)
        for strip in range(start, stop, _STRIP):
            v = 0
            while v < count:
                # The last few go one by one, as a tile whose rows all read the same vector.
                taken, step = (_STREAMS, k * n) if v + _STREAMS <= count else (1, 0)
                vectors = shift(raw(basis), (v * k + j) * n)
                overlaps = components = tile(like, _STREAMS)
                for i in range(strip, min(strip + _STRIP, stop), lanes):
                    left = stop - i
                    part = conj(load(newest, i, like, left))
                    overlaps = rows_fma(vectors, i, step, left, part, overlaps)
                    part = conj(load(newest, k * n + i, like, left))
                    components = rows_fma(vectors, i, step, left, part, components)
                for row in range(taken):
                    products[2 * (v + row)] += total(conj(overlaps[row]))
                    products[2 * (v + row) + 1] += total(conj(components[row]))
                v += taken


@parallel
def accumulate(work: Work, out: Buffer, basis: Buffer, weights: Buffer, sums: Buffer) -> None:
    """`out[j] += Σ weights[j, v] basis[v, j]`; `sums[task] += ‖out‖²`."""
    task, tasks = fork(work)
    (k, n), count = out.shape, weights.shape[1]
    start, stop = elements_of(task, tasks, n)
    lanes = lanes_in(raw(out), 4)
    like = zeros(raw(out), lanes)
    for j in range(k):
        target = shift(raw(out), j * n)
        for strip in range(start, stop, _STRIP):
            end = min(strip + _STRIP, stop)
            for first in range(0, count, _STREAMS):
                for i in range(strip, end, lanes):
                    result = load(target, i, like, end - i)
                    for v in range(first, min(first + _STREAMS, count)):
                        part = load(raw(basis), (v * k + j) * n + i, like, end - i)
                        result = fma(raw(weights)[j * count + v], part, result)
                    store(target, i, result, end - i)
            raw(sums)[task * k + j] += inner(target, target, strip, end)
