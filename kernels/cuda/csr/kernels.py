"""The Triton kernels for CSR products, on the slices that `layout` describes."""

import triton
import triton.language as tl

from ..arithmetic import blend, fetch, inner, load, plus, store, times, total, zeros
from . import layout

HEIGHT = tl.constexpr(layout.HEIGHT)
NO_OFFSET = tl.constexpr(layout.NO_OFFSET)


@triton.jit
def open_lanes(
    starts: tl.tensor, rows: tl.tensor, tile: tl.tensor, seat: tl.tensor, LANES: tl.constexpr
) -> tl.tuple:
    """For seats in a tile: their lanes, rows and first entries, and the width of their slice."""
    lane = tile * LANES + seat
    row = lane if rows is None else tl.load(rows + lane).to(tl.int64)
    bounds = starts + tile // (HEIGHT // LANES)
    start = tl.load(bounds)
    width = ((tl.load(bounds + 1) - start) // HEIGHT).to(tl.int32)
    return lane, row, start + tile % (HEIGHT // LANES) * LANES + seat, width


@triton.jit
def read_columns(at: tl.tensor, mask: tl.tensor, ONCE: tl.constexpr) -> tl.tensor:
    """Stored columns, with padding where `mask` is false."""
    padding: tl.constexpr = NO_OFFSET if at.dtype.element_ty == tl.int16 else -1
    return tl.load(at, mask, padding, eviction_policy="evict_first" if ONCE else "")


@triton.jit
def locate(stored: tl.tensor, row: tl.tensor) -> tl.tuple:
    """The columns that `read_columns` stand for, and which of them are not padding."""
    if stored.dtype == tl.int16:
        column, live = row + stored, stored != NO_OFFSET
    else:
        column, live = stored.to(tl.int64), stored >= 0
    return column, live


@triton.jit
def _read_ahead(
    lanes: tl.tensor, first: tl.tensor, width: tl.tensor, AHEAD: tl.constexpr, SPLIT: tl.constexpr
) -> tl.tuple:
    """The stored columns of a thread's next `AHEAD` entries."""
    stored: tl.tuple = ()
    for i in tl.static_range(AHEAD):
        j = first + i * SPLIT
        stored += (read_columns(lanes + j * HEIGHT, j < width, True),)
    return stored


@triton.jit(do_not_specialize=["m", "tiles", "piece_lanes"])
def product(
    starts: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    firsts: tl.tensor,
    values: tl.tuple,
    dense: tl.tuple,
    out: tl.tuple,
    alpha: tl.tuple,
    beta: tl.tuple,
    pieces: tl.tuple,
    against: tl.tuple,
    dots: tl.tuple,
    values_stride: tl.int64,
    dense_strides: tl.tuple,
    out_strides: tl.tuple,
    m: tl.int64,
    k: tl.int64,
    tiles: int,
    piece_lanes: int,
    LANES: tl.constexpr,
    PANEL: tl.constexpr,
    AHEAD: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """`out = alpha A dense + beta out` for the whole rows. `fold` finishes those that were cut.

    Shapes
        dense (batch, n, k) and out (batch, m, k), with any strides; pieces (batch, piece_lanes, k).
        With `against`, laid out like `out`, each program leaves its share of `againstᴴ A dense` in
        `dots`, (tiles, k). That needs `PANEL == 1`.
    Layout
        A program sums `LANES` lanes for `PANEL` columns. `SPLIT` threads take a lane's entries in
        turn, and each has `AHEAD` of them in flight. `values` is sliced like `columns`, unless
        `firsts` is given: then it is (batch, stored), in CSR order. Padding reads nothing of
        `dense`, so an infinity there reaches only the rows that refer to it.
    Precision
        Sums are float32 or wider, in a fixed order, and are rounded once.
    """
    program, panels = tl.program_id(0).to(tl.int64), tl.cdiv(k, PANEL)
    if PANEL == 1:  # Vectors share a slice while it is in cache; wide operands share a panel.
        panel, tile = program % panels, program // panels % tiles
    else:
        tile, panel = program % tiles, program // tiles % panels
    item = program // tiles // panels
    seat = tl.arange(0, SPLIT * LANES)[:, None]
    lane, row, entry, width = open_lanes(starts, rows, tile, seat % LANES, LANES)
    across = panel * PANEL + tl.arange(0, PANEL)[None, :]
    source = item * dense_strides[0] + across * dense_strides[2]
    if firsts is not None:
        first = item * values_stride + tl.load(firsts + lane)

    sums = zeros(out, (SPLIT * LANES, PANEL))
    stored = _read_ahead(columns + entry, seat // LANES, width, AHEAD, SPLIT)
    for start in range(0, width, AHEAD * SPLIT):
        # Every load, the next columns included, is issued before any is waited for.
        factors: tl.tuple = ()
        operands: tl.tuple = ()
        for i in tl.static_range(AHEAD):
            j = start + i * SPLIT + seat // LANES
            if firsts is None:
                factors += (load(values, entry + j * HEIGHT, j < width, True),)
            else:
                factors += (load(values, first + j, locate(stored[i], row)[1]),)
        for i in tl.static_range(AHEAD):
            column, live = locate(stored[i], row)
            operands += (load(dense, source + column * dense_strides[1], live & (across < k)),)
        following = start + AHEAD * SPLIT + seat // LANES
        stored = _read_ahead(columns + entry, following, width, AHEAD, SPLIT)
        for i in tl.static_range(AHEAD):
            sums = plus(sums, times(factors[i], operands[i]))
    if SPLIT > 1:
        sums = [tl.sum(part.reshape(SPLIT, LANES, PANEL), 0) for part in sums]
        lane, row, _, _ = open_lanes(starts, rows, tile, tl.arange(0, LANES)[:, None], LANES)

    target = item * out_strides[0] + row * out_strides[1] + across * out_strides[2]
    inside = (row < m) & (across < k)
    if against is not None:
        store(dots, program, inner(load(against, target, inside), sums), None)
    if pieces is not None:
        store(pieces, (item * piece_lanes + lane) * k + across, sums, inside & (lane < piece_lanes))
        inside &= lane >= piece_lanes
    # A vector is usually read again at once. A wide result would only push out the operand.
    blend(out, target, sums, inside, alpha, beta, ONCE=PANEL > 1)


@triton.jit(do_not_specialize=["count", "piece_lanes"])
def fold(
    cut_rows: tl.tensor,
    cut_starts: tl.tensor,
    pieces: tl.tuple,
    out: tl.tuple,
    alpha: tl.tuple,
    beta: tl.tuple,
    out_strides: tl.tuple,
    k: tl.int64,
    count: int,
    piece_lanes: int,
    LANES: tl.constexpr,
    PANEL: tl.constexpr,
) -> None:
    """Sum the pieces of `count` cut rows into `out`, in a fixed order: a program for each panel."""
    program, panels = tl.program_id(0).to(tl.int64), tl.cdiv(k, PANEL)
    cut, panel, item = program % count, program // count % panels, program // count // panels
    across = panel * PANEL + tl.arange(0, PANEL)[None, :]
    last = tl.load(cut_starts + cut + 1)
    sums = zeros(out, (LANES, PANEL))
    for top in range(tl.load(cut_starts + cut), last, LANES):
        lane = top + tl.arange(0, LANES)[:, None]
        at = (item * piece_lanes + lane) * k + across
        sums = plus(sums, load(pieces, at, (lane < last) & (across < k)))
    row = tl.load(cut_rows + cut).to(tl.int64)
    target = item * out_strides[0] + row * out_strides[1] + across * out_strides[2]
    blend(out, target, total(sums, 0), across < k, alpha, beta)


@triton.jit
def rearrange(
    starts: tl.tensor,
    firsts: tl.tensor,
    lengths: tl.tensor,
    plain: tl.tuple,
    sliced: tl.tuple,
    TO_SLICES: tl.constexpr,
) -> None:
    """Copy entries between CSR order and the slices, a program for each. Padding is untouched."""
    tile = tl.program_id(0).to(tl.int64)
    lane, _, entry, width = open_lanes(starts, None, tile, tl.arange(0, HEIGHT), HEIGHT)
    first, length = tl.load(firsts + lane).to(tl.int64), tl.load(lengths + lane)
    for j in range(width):
        if TO_SLICES:
            store(sliced, entry + j * HEIGHT, fetch(plain, first + j, j < length), j < length)
        else:
            store(plain, first + j, fetch(sliced, entry + j * HEIGHT, j < length), j < length)


@triton.jit
def slice_columns(
    starts: tl.tensor,
    rows: tl.tensor,
    firsts: tl.tensor,
    lengths: tl.tensor,
    indices: tl.tensor,
    sliced: tl.tensor,
    overflows: tl.tensor,
) -> None:
    """Fill the slices' columns, padding and all. Raise `overflows` if 16 bits are too few."""
    tile = tl.program_id(0).to(tl.int64)
    lane, row, entry, width = open_lanes(starts, rows, tile, tl.arange(0, HEIGHT), HEIGHT)
    first, length = tl.load(firsts + lane).to(tl.int64), tl.load(lengths + lane)
    reach = tl.full((HEIGHT,), 0, tl.int64)
    for j in range(width):
        column = tl.load(indices + first + j, j < length, -1).to(tl.int64)
        if sliced.dtype.element_ty == tl.int16:
            reach = tl.maximum(reach, tl.where(j < length, tl.abs(column - row), 0))
            column = tl.where(j < length, column - row, NO_OFFSET)
        tl.store(sliced + entry + j * HEIGHT, column.to(sliced.dtype.element_ty))
    if tl.max(reach) >= -NO_OFFSET:
        tl.store(overflows, 1)
