"""An attention mask in square tiles, on the host: what every back end builds its schedule from."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Final, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

from .indexing import expand_ranges, offsets_of, rows_of

Integers: TypeAlias = NDArray[np.integer]
Bits: TypeAlias = NDArray[np.uint8]

Coordinates: TypeAlias = tuple[Integers, Integers, Integers]
"""The plane, block row and block column of each of some tiles."""

FULL: Final = -1
"""The kind of a tile whose elements are all kept."""

EMPTY: Final = -2
"""The kind of a tile that is not listed."""

# Temporary arrays of this size stay in the cache.
_BATCH_BYTES: Final = 1 << 20


@dataclass(frozen=True, eq=False)
class TiledMask:
    """The kept tiles of one or more planes, as CSR over `planes * block_rows` lines.

    Line `plane * block_rows + row` lists its tiles in `indptr[line] : indptr[line + 1]`, by
    ascending block column. No listed tile is empty. A `FULL` tile lies wholly inside the mask: one
    that overhangs an edge is partial, with nothing kept beyond the edge. The arrays are read-only.
    """

    shape: tuple[int, int]
    """Queries and keys."""

    block_size: int

    planes: int
    """Of `heads` query heads, a multiple of this, head `h` uses plane `h * planes // heads`."""

    indptr: NDArray[np.int64]

    columns: NDArray[np.int32]

    kinds: NDArray[np.int32]
    """For each tile, `FULL` or its place in `bits`."""

    bits: Bits
    """The distinct partial tiles, (count, query, key), with eight keys a byte, lowest bit first."""

    def __post_init__(self) -> None:
        for array in self.indptr, self.columns, self.kinds, self.bits:
            array.flags.writeable = False

    def __reduce__(self) -> tuple[Any, ...]:
        return TiledMask, tuple(getattr(self, field.name) for field in fields(self))

    @cached_property
    def grid(self) -> tuple[int, int]:
        """Block rows and block columns of a plane."""
        return grid_of(self.shape, self.block_size)

    @property
    def is_empty(self) -> bool:
        """Whether no element is kept."""
        return not len(self.kinds)

    @property
    def kept_per_row(self) -> NDArray[np.int64]:
        """How many tiles each block row keeps: (planes, block rows)."""
        return np.diff(self.indptr).reshape(self.planes, self.grid[0])

    def coordinates(self) -> Coordinates:
        """The plane, block row and block column of each tile."""
        lines = rows_of(self.indptr)
        planes, rows = np.divmod(lines, max(self.grid[0], 1))
        return planes, rows, self.columns

    def partial_tiles(self) -> NDArray[np.bool_]:
        """`bits` with a byte for each element: (count, block_size, block_size)."""
        return unpack(self.bits, self.block_size)

    def kinds_at(self, planes: ArrayLike, rows: ArrayLike, columns: ArrayLike) -> Integers:
        """The kinds at coordinates that broadcast together. Beyond the grid they are `EMPTY`."""
        inside = np.less(rows, self.grid[0]) & np.less(columns, self.grid[1])
        wanted = np.where(inside, _linear_index(self.grid, planes, rows, columns), -1)
        listed = np.append(_linear_index(self.grid, *self.coordinates()), np.iinfo(np.int64).max)
        at = np.searchsorted(listed, wanted)
        return np.where(listed[at] == wanted, np.append(self.kinds, EMPTY)[at], EMPTY)

    def table(self) -> Bits:
        """`bits`, extended so that `EMPTY` and `FULL` index it too."""
        return _table(self.bits)

    def usage(self, axis: int) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Which queries (axis 0) or keys (axis 1) lie in a kept tile, and which keep an element.

        Both are (planes, tokens).
        """
        size, count, (planes, *corners) = self.block_size, self.grid[axis], self.coordinates()
        table, lines = self.table(), planes * count + corners[axis]
        by_kind = np.bitwise_or.reduce(table, 1) if axis else pack(table.any(2))
        pairs = np.unique(lines * len(table) + self.kinds % len(table))
        used = np.zeros((self.planes * count, table.shape[2]), np.uint8)
        np.bitwise_or.at(used, pairs // len(table), by_kind[pairs % len(table)])
        flags = unpack(used, size)
        covered = flags.any(1).repeat(size).reshape(self.planes, -1)
        return covered[:, : self.shape[axis]], flags.reshape(self.planes, -1)[:, : self.shape[axis]]

    @cached_property
    def T(self) -> "TiledMask":
        """Keys by queries. Each partial tile is transposed, and keeps its place in `bits`."""
        planes, rows, columns = self.coordinates()
        where, bits = (planes, columns, rows), transposed(self.bits)
        return _sorted(self.shape[::-1], self.block_size, self.planes, where, self.kinds, bits)

    def select(self, planes: ArrayLike | None = None, rows: ArrayLike | None = None) -> "TiledMask":
        """The given planes and block rows, in the given order. A short block row must come last."""
        size, height = self.block_size, self.grid[0]
        planes = np.arange(self.planes) if planes is None else np.asarray(planes, np.int64)
        rows = np.arange(height) if rows is None else np.asarray(rows, np.int64)
        lines = (planes[:, None] * height + rows).ravel()
        line, at = expand_ranges(self.indptr[lines], self.indptr[lines + 1])
        shape = int(np.minimum(self.shape[0] - rows * size, size).sum()), self.shape[1]
        where = *np.divmod(line, max(len(rows), 1)), self.columns[at]
        return assemble(shape, size, len(planes), where, self.kinds[at], self.bits)

    def retiled(self, size: int) -> "TiledMask":
        """The same elements in tiles of another size."""
        if size == self.block_size:
            return self
        return self._resampled(size) if self.block_size % size else self._split(size)

    def to_dense(self) -> NDArray[np.bool_]:
        """Every element: (planes, queries, keys)."""
        size, (height, width) = self.block_size, self.grid
        planes, rows, columns = self.coordinates()
        dense = np.zeros((self.planes, height, size, width, size), bool)
        dense[planes, rows, :, columns] = unpack(self.table(), size)[self.kinds]
        padded = dense.reshape(self.planes, height * size, width * size)
        return padded[:, : self.shape[0], : self.shape[1]]

    def _split(self, size: int) -> "TiledMask":
        """`retiled`, where `size` divides the block size, so that each kind is cut up once."""
        old, table = self.block_size, self.table()
        parts = old // size
        pieces = np.empty((len(table), parts, parts, size, -(-size // 8)), np.uint8)
        for batch in _batches(len(table), old * old):
            elements = unpack(table[batch], old).reshape(-1, parts, size, parts, size)
            pieces[batch] = pack(elements).swapaxes(2, 3)
        owners, down, across = np.nonzero(pieces.any((3, 4)))
        first = np.searchsorted(owners, np.arange(len(table) + 1))
        tile, piece = expand_ranges(first[:-1][self.kinds], first[1:][self.kinds])
        planes, rows, columns = (axis[tile] for axis in self.coordinates())
        where = planes, rows * parts + down[piece], columns * parts + across[piece]
        return assemble(self.shape, size, self.planes, where, piece, pieces[owners, down, across])

    def _resampled(self, size: int) -> "TiledMask":
        """`retiled`, for any `size`."""
        old, grid = self.block_size, grid_of(self.shape, size)
        planes, *corners = self.coordinates()
        for axis in 0, 1:
            start = corners[axis].astype(np.int64) * old
            stop = np.minimum(start + old, self.shape[axis])
            source, corners[axis] = expand_ranges(start // size, -(-stop // size))
            planes, corners[1 - axis] = planes[source], corners[1 - axis][source]
        _, once = np.unique(_linear_index(grid, planes, *corners), return_index=True)
        planes, rows, columns = planes[once], corners[0][once], corners[1][once]

        # A new tile is fixed by its offset in the old ones that it overlaps, and by their kinds.
        (top, down), (left, across) = np.divmod(rows * size, old), np.divmod(columns * size, old)
        span = (int(max(down.max(initial=0), across.max(initial=0))) + size - 1) // old + 1
        below, beside = np.divmod(np.arange(span * span), span)
        under = self.kinds_at(planes[:, None], top[:, None] + below, left[:, None] + beside)
        kinds, mixed = np.full(len(rows), FULL), (under != FULL).any(1)
        signatures, kinds[mixed] = unique_rows(
            np.column_stack([down[mixed], across[mixed], under[mixed]])
        )
        table = self.table()

        def rasterise(batch: Integers) -> Bits:
            each, old_kinds = np.arange(len(batch)), batch[:, 2:].reshape(-1, span, span)
            tile_i, i = np.divmod(batch[:, :1] + np.arange(size), old)
            old_rows = table[old_kinds[each[:, None], tile_i], i[:, :, None]]
            wide = unpack(old_rows, old).reshape(len(batch), size, span * old)
            return pack(sliding_window_view(wide, size, 2)[each, :, batch[:, 1]])

        bits = in_batches(signatures, rasterise, size, size * span * old)
        return assemble(self.shape, size, self.planes, (planes, rows, columns), kinds, bits)


class BandMask(TiledMask):
    """One plane, in which query `i` keeps the keys `i + start : i + stop`.

    Decoding makes one for each token, and a kernel may need no more than the bounds. So the tiles
    are built when they are first asked for.
    """

    start: int
    stop: int

    def __init__(self, shape: tuple[int, int], block_size: int, start: int, stop: int) -> None:
        self.__dict__.update(shape=shape, block_size=block_size, planes=1, start=start, stop=stop)

    def __getattr__(self, name: str) -> Any:
        if name not in ("indptr", "columns", "kinds", "bits"):
            raise AttributeError(name)
        own = np.arange(self.shape[0])
        tiled = from_intervals(self.shape, self.block_size, own + self.start, own + self.stop)
        self.__dict__.update(vars(tiled))
        return getattr(tiled, name)

    @property
    def is_empty(self) -> bool:
        queries, keys = self.shape
        return not (queries and keys and max(self.start, 1 - queries) < min(self.stop, keys))

    def retiled(self, size: int) -> TiledMask:
        is_same = size == self.block_size
        return self if is_same else BandMask(self.shape, size, self.start, self.stop)


def assemble(
    shape: tuple[int, int], size: int, planes: int, where: Coordinates, kinds: Integers, bits: Bits
) -> TiledMask:
    """A mask from tiles at distinct (plane, block row, block column), in any order.

    `bits` may hold tiles that are repeated, unused, empty or full, or that pass the mask's edge.
    """
    kinds, bits = _merged(*_cut_at_edges(shape, size, where, kinds, bits))
    kept = kinds != EMPTY
    plane, row, column = (axis[kept] for axis in where)
    return _sorted(shape, size, planes, (plane, row, column), kinds[kept], bits)


def from_elements(elements: NDArray[np.bool_], size: int) -> TiledMask:
    """A mask from every element, (planes..., queries, keys), read one block row at a time."""
    *leading, queries, keys = elements.shape
    planes = math.prod(leading)
    height, width = grid_of((queries, keys), size)
    kinds = np.full((planes, height, width), EMPTY, np.int32)
    bits, count = [pack(np.zeros((0, size, size), bool))], 0
    for plane, row in np.ndindex(planes, height):
        strip = np.zeros((size, width * size), bool)
        source = elements[np.unravel_index(plane, leading)]
        strip[: queries - row * size, :keys] = source[row * size : (row + 1) * size]
        kept = strip.sum(0, dtype=np.int32).reshape(width, size).sum(1)
        partial = np.flatnonzero((kept > 0) & (kept < size * size))
        kinds[plane, row, kept > 0] = FULL
        kinds[plane, row, partial] = count + np.arange(len(partial))
        bits.append(pack(strip.reshape(size, width, size).swapaxes(0, 1)[partial]))
        count += len(partial)
    plane_of, row_of, column_of = np.nonzero(kinds != EMPTY)
    where = plane_of, row_of, column_of
    return assemble((queries, keys), size, planes, where, kinds[where], np.concatenate(bits))


def from_intervals(
    shape: tuple[int, int], size: int, starts: Integers, stops: Integers
) -> TiledMask:
    """Query `i` keeps the keys `starts[i] : stops[i]`. Neither bound may fall as `i` rises."""
    starts, stops = (_by_block(bound.clip(0, shape[1]), size) for bound in (starts, stops))
    rows, columns = expand_ranges(starts[:, 0] // size, -(-stops[:, -1] // size))
    left = columns * size
    partial = np.flatnonzero((starts[rows, -1] > left) | (stops[rows, 0] < left + size))
    bounds = np.stack([starts[rows[partial]], stops[rows[partial]]], 1) - left[partial, None, None]
    kinds = np.full(len(rows), FULL)
    signatures, kinds[partial] = unique_rows(bounds.clip(0, size))
    prefixes = pack(np.tri(size + 1, size, -1, bool))
    bits = prefixes[signatures[:, 1]] & ~prefixes[signatures[:, 0]]
    return assemble(shape, size, 1, (np.zeros_like(rows), rows, columns), kinds, bits)


def grid_of(shape: tuple[int, int], size: int) -> tuple[int, int]:
    """How many tiles of `size` cover each axis."""
    return -(-shape[0] // size), -(-shape[1] // size)


def pack(elements: Any) -> Bits:
    """Eight elements of the last axis to a byte."""
    return np.packbits(elements, axis=-1, bitorder="little")


def unpack(bits: Bits, count: int) -> NDArray[np.bool_]:
    """The inverse of `pack`, for a last axis of `count` elements."""
    return np.unpackbits(bits, axis=-1, count=count, bitorder="little").view(bool)


def transposed(bits: Bits) -> Bits:
    """Each tile, transposed."""
    size = bits.shape[1]
    return in_batches(bits, lambda batch: pack(unpack(batch, size).mT.copy()), size, size * size)


def in_batches(
    signatures: np.ndarray, rasterise: Callable[[np.ndarray], Bits], size: int, bytes_each: int
) -> Bits:
    """The tile that `rasterise` makes of each signature, in batches that fit the cache."""
    bits = np.empty((len(signatures), size, -(-size // 8)), np.uint8)
    for batch in _batches(len(signatures), bytes_each):
        bits[batch] = rasterise(signatures[batch])
    return bits


def unique_rows(items: np.ndarray) -> tuple[np.ndarray, Integers]:
    """The distinct items along the first axis, sorted by their bytes, and which each item is."""
    if not len(items):
        return items, np.zeros(0, np.int64)
    # `np.unique` would copy the items several times over, and they may be a hundred megabytes.
    flat = np.ascontiguousarray(items).reshape(len(items), -1).view(np.uint8)
    order = flat.view(np.dtype((np.void, flat.shape[1]))).ravel().argsort(kind="stable")
    is_new = np.ones(len(items), bool)
    for batch in _batches(len(items), flat.shape[1]):
        run = flat[order[batch.start : batch.stop + 1]]
        is_new[1:][batch] = (run[1:] != run[:-1]).any(1)
    which = np.empty_like(order)
    which[order] = is_new.cumsum() - 1
    return items[order[is_new]], which


def _linear_index(grid: tuple[int, int], planes: Any, rows: Any, columns: Any) -> Integers:
    """Where tiles come in the order of storage."""
    return np.asarray((np.asarray(planes, np.int64) * grid[0] + rows) * grid[1] + columns)


def _by_block(values: np.ndarray, size: int) -> np.ndarray:
    """A row for each block, the last one filled up with its last value."""
    return np.append(values, values[-1:].repeat(-len(values) % size)).reshape(-1, size)


def _table(bits: Bits) -> Bits:
    full = pack(np.ones((1, bits.shape[1], bits.shape[1]), bool))
    return np.concatenate([bits, np.zeros_like(full), full])


def _batches(count: int, bytes_each: int) -> list[slice]:
    step = max(_BATCH_BYTES // bytes_each, 1)
    return [slice(start, start + step) for start in range(0, count, step)]


def _cut_at_edges(
    shape: tuple[int, int], size: int, where: Coordinates, kinds: Integers, bits: Bits
) -> tuple[Integers, Bits]:
    """`kinds` and `bits`, with a new kind for each tile that overhangs the mask."""
    _, rows, columns = where
    at = np.flatnonzero((rows >= shape[0] // size) | (columns >= shape[1] // size))
    if not len(at):
        return kinds, bits
    heights = np.minimum(shape[0] - rows[at] * np.int64(size), size)
    widths = np.minimum(shape[1] - columns[at] * np.int64(size), size)
    cuts, which = unique_rows(np.column_stack([kinds[at], heights, widths]))
    inside = np.arange(size) < cuts[:, 1:, None]
    cut = _table(bits)[cuts[:, 0]] * inside[:, 0, :, None] & pack(inside[:, 1, None, :])
    kinds = kinds.copy()
    kinds[at] = len(bits) + which
    return kinds, np.concatenate([bits, cut])


def _merged(kinds: Integers, bits: Bits) -> tuple[Integers, Bits]:
    """`kinds` and `bits`, without the tiles that are unused, repeated, empty or full."""
    used = np.flatnonzero(np.bincount(kinds[kinds >= 0], minlength=len(bits)))
    tiles, which = unique_rows(bits if len(used) == len(bits) else bits[used])
    # Sorted by their bytes, only the first can be empty, and only the last full.
    start = int(len(tiles) and not tiles[0].any())
    stop = len(tiles) - int(len(tiles) and unpack(tiles[-1], bits.shape[1]).all())
    renamed = np.empty(len(bits) + 2, np.int32)
    renamed[used] = np.where(which < start, EMPTY, np.where(which < stop, which - start, FULL))
    renamed[EMPTY], renamed[FULL] = EMPTY, FULL
    return renamed[kinds], tiles[start:stop]


def _sorted(
    shape: tuple[int, int], size: int, planes: int, where: Coordinates, kinds: Integers, bits: Bits
) -> TiledMask:
    grid, (plane, row, column) = grid_of(shape, size), where
    order = np.argsort(_linear_index(grid, *where), kind="stable")
    counts = np.bincount(plane * grid[0] + row, minlength=planes * grid[0])
    columns, kinds = column[order].astype(np.int32), kinds[order].astype(np.int32)
    return TiledMask(shape, size, planes, offsets_of(counts), columns, kinds, bits)
