"""The Triton kernels for block-sparse attention: one forward, and two backward.

Shapes
    q and grad_out (batch, heads, queries, dim); k and v (batch, heads / group, keys, dim). They
    come as tensor descriptors, which read zeros beyond the length and the head size. Results are
    contiguous. `order`, `bounds`, `columns`, `kinds` and `words` are those of `launch.Schedule`.
Layout
    A program owns `OWN` tokens of one head, is the only writer of their results, and walks the kept
    tiles of their line, `STEP` tokens at a time. Both divide `BLOCK`. A line's full tiles come
    before its partial ones, in one loop, since a second would have to fill its pipeline anew.
    `MASKED` says whether there are any partial ones.
Precision
    Scores, statistics and sums are float32. Probabilities and their gradients are rounded to the
    operands' type for the tensor cores. Exponentials are to base 2, which the hardware has.
    Backward's probabilities are off by about 2e-7 `|lse|` of themselves, or NaN if that is large.
"""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)
_LARGEST_SHIFT = tl.constexpr(2.0**21)
_SIZES = ["length", "height", "heads", "group", "heads_per_plane"]


@triton.jit(do_not_specialize=_SIZES)
def forward(
    order: tl.tensor,
    bounds: tl.tensor,
    columns: tl.tensor,
    kinds: tl.tensor,
    words: tl.tensor,
    queries: tl.tensor_descriptor,
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    out: tl.tensor,
    lse: tl.tensor,
    scale: float,
    length: int,
    height: int,
    heads: int,
    group: int,
    heads_per_plane: int,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
    HELD: tl.constexpr,
    MASKED: tl.constexpr,
    FACTORS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Online softmax along a block row. `scale` is positive."""
    item, head, row, offset = _open(order, height, heads, BLOCK, OWN)
    line = bounds + 2 * (head // heads_per_plane * height + row)
    first, middle, last = _steps(line, BLOCK // STEP)
    column = tl.load(columns + first // (BLOCK // STEP))
    q = _fetch(queries, item, head, row * BLOCK + offset, FACTORS)
    q = _held(q, HELD > 0)
    scale = tl.cast(scale * _LOG2_E, tl.float32)

    peak = tl.full((OWN,), -float("inf"), tl.float32)
    total = tl.zeros((OWN,), tl.float32)
    sums = tl.full((OWN, values.block_shape[3]), 0.0, tl.float32)
    for step in range(first, last):
        start, column = _advance(columns, column, step, BLOCK, STEP)
        k = _fetch(keys, item, head // group, start, FACTORS)
        scores = tl.dot(q, k.T, input_precision=PRECISION)
        if MASKED and step >= middle:
            scores = _masked(scores, -float("inf"), kinds, words, step, offset, BLOCK, STEP)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        # While a query has met no key, this keeps -inf - -inf out of the exponent.
        shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)
        # Scaled first, a huge peak's own exponent would be its rounding error, and overflow.
        weights = tl.exp2((scores - shift[:, None]) * scale)
        decay = tl.exp2((peak - shift) * scale)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        v = _fetch(values, item, head // group, start, FACTORS)
        sums = tl.dot(weights.to(FACTORS), v, sums * decay[:, None], PRECISION)

    at, inside = _tokens(item * heads + head, length, row * BLOCK + offset, OWN)
    tl.store(lse + at, (peak * scale + tl.log2(total)) / _LOG2_E, inside)
    _put(out, at, inside, sums * tl.where(total == 0, 0.0, 1 / total)[:, None], VALUE_DIM)


@triton.jit(do_not_specialize=_SIZES)
def query_gradients(
    order: tl.tensor,
    bounds: tl.tensor,
    columns: tl.tensor,
    kinds: tl.tensor,
    words: tl.tensor,
    queries: tl.tensor_descriptor,
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    grads: tl.tensor_descriptor,
    out: tl.tensor,
    lse: tl.tensor,
    grad_lse: tl.tensor,
    statistics: tl.tensor,
    dq: tl.tensor,
    scale: float,
    length: int,
    height: int,
    heads: int,
    group: int,
    heads_per_plane: int,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
    HELD: tl.constexpr,
    MASKED: tl.constexpr,
    FACTORS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """`dq` along a block row. It leaves `key_gradients` two numbers for each query.

    A head has two rows of `statistics`, padded to whole blocks: `lse` to base 2, and `delta`.
    """
    item, head, row, offset = _open(order, height, heads, BLOCK, OWN)
    line, own = bounds + 2 * (head // heads_per_plane * height + row), row * BLOCK + offset
    first, middle, last = _steps(line, BLOCK // STEP)
    column = tl.load(columns + first // (BLOCK // STEP))
    at, inside = _tokens(item * heads + head, length, own, OWN)
    shift = tl.load(lse + at, inside, 0.0) * _LOG2_E
    # So large a shift has rounded the weights away, and NaN beats gradients that look right.
    shift = tl.where(tl.abs(shift) > _LARGEST_SHIFT, float("nan"), shift)
    # A plain load goes on while the copy engine is waited for.
    pointers, exist = _features(out, at, inside, tl.constexpr(grads.block_shape[3]), VALUE_DIM)
    result = tl.load(pointers, exist, 0.0)
    q, grad = _fetch(queries, item, head, own, FACTORS), _fetch(grads, item, head, own, FACTORS)
    delta = tl.sum(grad.to(tl.float32) * result.to(tl.float32), 1)
    if grad_lse is not None:
        delta -= tl.load(grad_lse + at, inside, 0.0)
    padded, _ = _tokens(2 * (item * heads + head), height * BLOCK, own, OWN)
    tl.store(statistics + padded, shift)
    tl.store(statistics + height * BLOCK + padded, delta)

    q, grad = _held(q, HELD > 0), _held(grad, HELD > 1)
    sums = tl.zeros(q.shape, tl.float32)
    for step in range(first, last):
        start, column = _advance(columns, column, step, BLOCK, STEP)
        k = _fetch(keys, item, head // group, start, FACTORS)
        v = _fetch(values, item, head // group, start, FACTORS)
        scores = tl.dot(q, k.T, input_precision=PRECISION)
        pulls = tl.dot(grad, v.T, input_precision=PRECISION)
        weights = tl.exp2(scores * (scale * _LOG2_E) - shift[:, None])
        if MASKED and step >= middle:
            weights = _masked(weights, 0.0, kinds, words, step, offset, BLOCK, STEP)
        sums = tl.dot((weights * (pulls - delta[:, None])).to(FACTORS), k, sums, PRECISION)
    _put(dq, at, inside, sums * scale, DIM)


@triton.jit(do_not_specialize=[*_SIZES, "width"])
def key_gradients(
    order: tl.tensor,
    bounds: tl.tensor,
    columns: tl.tensor,
    kinds: tl.tensor,
    words: tl.tensor,
    queries: tl.tensor_descriptor,
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    grads: tl.tensor_descriptor,
    statistics: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    width: int,
    scale: float,
    length: int,
    height: int,
    heads: int,
    group: int,
    heads_per_plane: int,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
    HELD: tl.constexpr,
    MASKED: tl.constexpr,
    FACTORS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """`dk` and `dv` along a row of the transposed mask, for each query head of a group in turn.

    Scores are keys by queries here, so no product needs a transpose of what lies in registers.
    """
    item, key_head, row, offset = _open(order, height, heads // group, BLOCK, OWN)
    k = _fetch(keys, item, key_head, row * BLOCK + offset, FACTORS)
    v = _fetch(values, item, key_head, row * BLOCK + offset, FACTORS)
    k, v = _held(k, HELD > 0), _held(v, HELD > 1)
    key_sums, value_sums = tl.zeros(k.shape, tl.float32), tl.zeros(v.shape, tl.float32)
    for head in range(key_head * group, (key_head + 1) * group):
        line = bounds + 2 * (head // heads_per_plane * height + row)
        first, middle, last = _steps(line, BLOCK // STEP)
        column = tl.load(columns + first // (BLOCK // STEP))
        padded, _ = _tokens(2 * (item * heads + head), width * BLOCK, 0, STEP)
        for step in range(first, last):
            start, column = _advance(columns, column, step, BLOCK, STEP)
            q = _fetch(queries, item, head, start, FACTORS)
            grad = _fetch(grads, item, head, start, FACTORS)
            shift = tl.load(statistics + padded + start)
            delta = tl.load(statistics + width * BLOCK + padded + start)
            scores = tl.dot(k, q.T, input_precision=PRECISION)
            pulls = tl.dot(v, grad.T, input_precision=PRECISION)
            weights = tl.exp2(scores * (scale * _LOG2_E) - shift[None, :])
            if MASKED and step >= middle:
                weights = _masked(weights, 0.0, kinds, words, step, offset, BLOCK, STEP)
            value_sums = tl.dot(weights.to(FACTORS), grad, value_sums, PRECISION)
            slopes = weights * (pulls - delta[None, :])
            key_sums = tl.dot(slopes.to(FACTORS), q, key_sums, PRECISION)
    at, inside = _tokens(item * (heads // group) + key_head, length, row * BLOCK + offset, OWN)
    _put(dk, at, inside, key_sums * scale, DIM)
    _put(dv, at, inside, value_sums, VALUE_DIM)


@triton.jit
def _open(
    order: tl.tensor, height: int, heads: int, BLOCK: tl.constexpr, OWN: tl.constexpr
) -> tl.tuple:
    """This program's batch item, head and block row, and where in the block its tokens start."""
    program = tl.program_id(0)
    job = tl.load(order + program // (BLOCK // OWN))
    return (
        job // height // heads,
        job // height % heads,
        job % height,
        program % (BLOCK // OWN) * OWN,
    )


@triton.jit
def _steps(line: tl.tensor, STEPS: tl.constexpr) -> tl.tuple:
    """The steps at which a line starts, comes to its partial tiles, and ends."""
    return tl.load(line) * STEPS, tl.load(line + 1) * STEPS, tl.load(line + 2) * STEPS


@triton.jit
def _advance(
    columns: tl.tensor, column: tl.tensor, step: int, BLOCK: tl.constexpr, STEP: tl.constexpr
) -> tl.tuple:
    """The first token of this step, and the block column of the next.

    Read in its own step, the column would cost half of the stages that fetch operands ahead.
    """
    start = column * BLOCK + step % (BLOCK // STEP) * STEP
    return tl.multiple_of(start, STEP), tl.load(columns + (step + 1) // (BLOCK // STEP))


@triton.jit
def _masked(
    tile: tl.tensor,
    fill: tl.constexpr,
    kinds: tl.tensor,
    words: tl.tensor,
    step: int,
    offset: int,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """A step's part of a partial tile, with `fill` in place of what is not kept."""
    kind, left = tl.load(kinds + step // (BLOCK // STEP)), step % (BLOCK // STEP) * STEP
    words += (kind.to(tl.int64) * ((BLOCK + 31) // 32) + left // 32) * BLOCK + offset
    down, across = tl.arange(0, tile.shape[0]), tl.arange(0, STEP)[None, :]
    word = tl.load(words + down)[:, None]
    if STEP < 32:
        word >>= left % 32
    for index in tl.static_range(1, STEP // 32):
        word = tl.where(across // 32 == index, tl.load(words + index * BLOCK + down)[:, None], word)
    return tl.where((word & 1 << across % 32) != 0, tile, fill)


@triton.jit
def _fetch(
    source: tl.tensor_descriptor, item: int, head: int, start: int, DTYPE: tl.constexpr
) -> tl.tensor:
    tile = source.load([item, head, start, 0])
    return tile.reshape(tile.shape[2], tile.shape[3]).to(DTYPE)


@triton.jit
def _held(tile: tl.tensor, WANTED: tl.constexpr) -> tl.tensor:
    """Triton keeps a left factor in registers if arithmetic made it, even such as this."""
    return tile + tl.zeros_like(tile) if WANTED else tile


@triton.jit
def _tokens(sequence: tl.tensor, length: int, start: int, COUNT: tl.constexpr) -> tl.tuple:
    """Where tokens lie among those of all the sequences, and which of them exist."""
    tokens = start + tl.arange(0, COUNT)
    return sequence.to(tl.int64) * length + tokens, tokens < length


@triton.jit
def _features(
    base: tl.tensor, at: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr, DIM: tl.constexpr
) -> tl.tuple:
    """Pointers to a tile of a contiguous tensor, and which of them exist."""
    across = tl.arange(0, WIDTH)[None, :]
    return base + at[:, None] * DIM + across, inside[:, None] & (across < DIM)


@triton.jit
def _put(
    target: tl.tensor, at: tl.tensor, inside: tl.tensor, tile: tl.tensor, DIM: tl.constexpr
) -> None:
    pointers, exist = _features(target, at, inside, tile.shape[1], DIM)
    tl.store(pointers, tile, exist)
