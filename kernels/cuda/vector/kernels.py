"""The Triton kernels for the solvers' vector steps.

Shapes
    Vectors are the rows of a (k, n) array, a basis is (size, k, n), and scalars are (k,).
Layout
    A program takes `CHUNK` elements of one vector, and leaves its share of each inner product in
    `sums`, whose last axis runs over the chunks. Adding those up in a second launch, rather than
    atomically, gives the same bits on every run.
Precision
    That of the vectors.
"""

import triton
import triton.language as tl

from ..arithmetic import inner, load, plus, quotient, squares, store, times, total


@triton.jit
def _open_chunk(program: tl.tensor, n: tl.int64, CHUNK: tl.constexpr) -> tl.tuple:
    """A program's vector, its elements' places in that vector and in all, and which ones exist."""
    chunks = tl.cdiv(n, CHUNK).to(tl.int32)
    vector = (program // chunks).to(tl.int64)
    element = (program % chunks).to(tl.int64) * CHUNK + tl.arange(0, CHUNK)
    return vector, element, vector * n + element, element < n


@triton.jit
def _scaled(scalars: tl.tuple, vector: tl.tensor, number: tl.tuple, mask: tl.tensor) -> tl.tuple:
    """`scalars[vector] * number`. No `scalars` means 1."""
    if scalars is not None:
        number = times([tl.load(part + len(scalars) * vector) for part in scalars], number)
        number = [tl.where(mask, part, 0.0) for part in number]
    return number


@triton.jit
def ratio(top: tl.tensor, bottom: tl.tensor, out: tl.tensor) -> None:
    """Real scalars, a program for each. No `top` means 1."""
    at = tl.program_id(0)
    dividend = 1.0 if top is None else tl.load(top + at)
    tl.store(out + at, quotient(dividend, tl.load(bottom + at)))


@triton.jit(do_not_specialize=["count"])
def sum_partials(partials: tl.tuple, sums: tl.tuple, count: int, CHUNK: tl.constexpr) -> None:
    """The sums of the rows of `partials`, which have `count` elements: a program for each."""
    first, at = tl.program_id(0).to(tl.int64) * count, tl.arange(0, CHUNK)
    running = load(partials, first + at, at < count)
    for start in range(CHUNK, count, CHUNK):
        running = plus(running, load(partials, first + start + at, start + at < count))
    store(sums, tl.program_id(0), [tl.sum(part) for part in running], None)


@triton.jit
def dot(x: tl.tuple, y: tl.tuple, sums: tl.tuple, n: tl.int64, CHUNK: tl.constexpr) -> None:
    _, _, at, mask = _open_chunk(tl.program_id(0), n, CHUNK)
    store(sums, tl.program_id(0), inner(load(x, at, mask), load(y, at, mask)), None)


@triton.jit
def axpby(
    sums: tl.tensor,
    out: tl.tuple,
    a: tl.tuple,
    x: tl.tuple,
    b: tl.tuple,
    y: tl.tuple,
    c: tl.tuple,
    z: tl.tuple,
    n: tl.int64,
    CHUNK: tl.constexpr,
) -> None:
    """`out = a x + b y + c z`, without the terms whose vectors are None."""
    vector, _, at, mask = _open_chunk(tl.program_id(0), n, CHUNK)
    result = _scaled(a, vector, load(x, at, mask), mask)
    if y is not None:
        result = plus(result, _scaled(b, vector, load(y, at, mask), mask))
    if z is not None:
        result = plus(result, _scaled(c, vector, load(z, at, mask), mask))
    store(out, at, result, mask)
    if sums is not None:
        tl.store(sums + tl.program_id(0), tl.sum(squares(result)))


@triton.jit
def scale_rows(
    x: tl.tuple,
    diagonal: tl.tuple,
    out: tl.tuple,
    against: tl.tuple,
    sums: tl.tuple,
    n: tl.int64,
    CHUNK: tl.constexpr,
) -> None:
    _, element, at, mask = _open_chunk(tl.program_id(0), n, CHUNK)
    result = times(load(diagonal, element, mask), load(x, at, mask))
    if against is not None:
        store(sums, tl.program_id(0), inner(load(against, at, mask), result), None)
    store(out, at, result, mask)


@triton.jit
def cg_residual(
    sums: tl.tensor,
    r: tl.tuple,
    q: tl.tuple,
    alpha: tl.tuple,
    diagonal: tl.tuple,
    n: tl.int64,
    CHUNK: tl.constexpr,
) -> None:
    """`sums` is (1, k, chunks), or (2, k, chunks) with a `diagonal`."""
    vector, element, at, mask = _open_chunk(tl.program_id(0), n, CHUNK)
    step = _scaled(alpha, vector, load(q, at, mask), mask)
    result = plus(load(r, at, mask), [-part for part in step])
    sizes = squares(result)
    if diagonal is not None:
        weighted = tl.sum(load(diagonal, element, mask)[0] * sizes)
        tl.store(sums + tl.num_programs(0) + tl.program_id(0), weighted)
    store(r, at, result, mask)
    tl.store(sums + tl.program_id(0), tl.sum(sizes))


@triton.jit
def cg_direction(
    x: tl.tuple,
    p: tl.tuple,
    z: tl.tuple,
    alpha: tl.tuple,
    beta: tl.tuple,
    diagonal: tl.tuple,
    n: tl.int64,
    CHUNK: tl.constexpr,
) -> None:
    vector, element, at, mask = _open_chunk(tl.program_id(0), n, CHUNK)
    direction, fresh = load(p, at, mask), load(z, at, mask)
    if diagonal is not None:
        fresh = times(load(diagonal, element, mask), fresh)
    store(x, at, plus(load(x, at, mask), _scaled(alpha, vector, direction, mask)), mask)
    store(p, at, plus(fresh, _scaled(beta, vector, direction, mask)), mask)


@triton.jit(do_not_specialize=["room", "share"])
def project(
    counter: tl.tensor,
    basis: tl.tuple,
    new: tl.tuple,
    sums: tl.tuple,
    stride: tl.int64,
    room: int,
    share: int,
    n: tl.int64,
    CHUNK: tl.constexpr,
) -> None:
    """`sums` is (k, room, 2, chunks). A program takes `share` of the basis's members."""
    count = room if counter is None else tl.load(counter) + 1
    groups, chunks = tl.cdiv(room, share), tl.cdiv(n, CHUNK).to(tl.int32)
    program, first = tl.program_id(0) // groups, tl.program_id(0) % groups * share
    if first >= count:
        return
    vector, _, at, mask = _open_chunk(program, n, CHUNK)
    last = load(basis, at + tl.cast(count - 1, tl.int64) * stride, mask)
    fresh = load(new, at, mask)
    for j in range(first, tl.minimum(first + share, count)):
        member = load(basis, at + tl.cast(j, tl.int64) * stride, mask)
        target = (vector * room + j) * 2 * chunks + program % chunks
        store(sums, target, inner(member, last), None)
        store(sums, target + chunks, inner(member, fresh), None)


@triton.jit(do_not_specialize=["room", "size"])
def substitute(
    counter: tl.tensor,
    inverse: tl.tuple,
    products: tl.tuple,
    out: tl.tuple,
    room: int,
    size: int,
    SIDE: tl.constexpr,
) -> None:
    """`inverse` is (k, size, size), `products` (k, room, 2) and `out` (k, room)."""
    count = room if counter is None else tl.load(counter) + 1
    vector, j = tl.program_id(0).to(tl.int64), count - 1
    down, across = tl.arange(0, SIDE)[:, None], tl.arange(0, SIDE)[None, :]
    known = load(inverse, (vector * size + down) * size + across, (down < j) & (across < j))
    overlaps = load(products, (vector * room + down) * 2, down < j)
    projections = load(products, (vector * room + across) * 2 + 1, across < count)
    last = load(products, (vector * room + down) * 2 + 1, down == j)
    minus_conjugate = [-overlaps[0], overlaps[1]] if len(overlaps) == 2 else [-overlaps[0]]
    row = total(times(minus_conjugate, known), 0)
    store(inverse, (vector * size + j) * size + across, row, across < j)

    grown = plus(known, [tl.where(down == j, part, 0.0) for part in row])
    earlier = total(times(grown, projections), 1)
    store(out, vector * room + down, plus(earlier, last), down < count)
    if counter is not None:
        tl.store(counter, count)


@triton.jit(do_not_specialize=["room"])
def accumulate(
    counter: tl.tensor,
    sums: tl.tensor,
    out: tl.tuple,
    basis: tl.tuple,
    weights: tl.tuple,
    stride: tl.int64,
    room: int,
    SIGN: tl.constexpr,
    n: tl.int64,
    CHUNK: tl.constexpr,
) -> None:
    """`weights` is (k, room). The last members go first, since `project` left those in cache."""
    count = room if counter is None else tl.load(counter)
    vector, _, at, mask = _open_chunk(tl.program_id(0), n, CHUNK)
    result = load(out, at, mask)
    for taken in tl.range(count, loop_unroll_factor=4):
        j = count - 1 - taken
        member = load(basis, at + tl.cast(j, tl.int64) * stride, mask)
        term = _scaled(weights, vector * room + j, member, mask)
        result = plus(result, [SIGN * part for part in term])
    store(out, at, result, mask)
    tl.store(sums + tl.program_id(0), tl.sum(squares(result)))
