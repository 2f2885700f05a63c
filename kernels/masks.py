"""An attention mask in square tiles, on the host: what every back end builds its schedule from."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Final, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Integers: TypeAlias = NDArray[np.integer[Any]]
Bits: TypeAlias = NDArray[np.uint8]

FULL: Final = -1
"""The kind of a tile whose elements are all kept."""

EMPTY: Final = -2
"""The kind of a tile that is not listed."""

_ELEMENTS_AT_ONCE: Final = 1 << 22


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
    def kept_per_row(self) -> NDArray[np.int64]:
        """How many tiles each block row keeps: (planes, block rows)."""
        return np.diff(self.indptr).reshape(self.planes, self.grid[0])

    def coordinates(self) -> tuple[Integers, Integers, Integers]:
        """The plane, block row and block column of each tile."""
        lines = np.repeat(np.arange(len(self.indptr) - 1), np.diff(self.indptr))
        planes, rows = np.divmod(lines, max(self.grid[0], 1))
        return planes, rows, self.columns

    def partial_tiles(self) -> NDArray[np.bool_]:
        """`bits` with a byte for each element: (count, block_size, block_size)."""
        return unpack(self.bits)

    def kinds_at(self, planes: ArrayLike, rows: ArrayLike, columns: ArrayLike) -> Integers:
        """The kinds at coordinates that broadcast together. Beyond the grid they are `EMPTY`."""
        inside = np.less(rows, self.grid[0]) & np.less(columns, self.grid[1])
        wanted = np.where(inside, _ranks(self.grid, planes, rows, columns), -1)
        listed = np.append(_ranks(self.grid, *self.coordinates()), np.iinfo(np.int64).max)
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
        flags = np.unpackbits(used, axis=1, count=size, bitorder="little").view(bool)
        covered = flags.any(1).repeat(size).reshape(self.planes, -1)
        return covered[:, : self.shape[axis]], flags.reshape(self.planes, -1)[:, : self.shape[axis]]

    @cached_property
    def T(self) -> "TiledMask":
        """Keys by queries. Each partial tile is transposed, and keeps its place in `bits`."""
        planes, rows, columns = self.coordinates()
        shape, bits = self.shape[::-1], in_batches(self.bits, _transposed, self.block_size)
        return _sorted(shape, self.block_size, self.planes, planes, columns, rows, self.kinds, bits)

    def select(self, planes: ArrayLike | None = None, rows: ArrayLike | None = None) -> "TiledMask":
        """The given planes and block rows, in the given order. A short block row must come last."""
        size, height = self.block_size, self.grid[0]
        planes = np.arange(self.planes) if planes is None else np.asarray(planes, np.int64)
        rows = np.arange(height) if rows is None else np.asarray(rows, np.int64)
        lines = (planes[:, None] * height + rows).ravel()
        line, at = spread(self.indptr[lines], self.indptr[lines + 1])
        shape = int(np.minimum(self.shape[0] - rows * size, size).sum()), self.shape[1]
        where = *np.divmod(line, max(len(rows), 1)), self.columns[at]
        return assemble(shape, size, len(planes), where, self.kinds[at], self.bits)

    def retiled(self, size: int) -> "TiledMask":
        """The same elements in tiles of another size."""
        if size == (old := self.block_size):
            return self
        grid, (planes, *corners) = grid_of(self.shape, size), self.coordinates()
        for axis in 0, 1:
            start = corners[axis].astype(np.int64) * old
            stop = np.minimum(start + old, self.shape[axis])
            source, corners[axis] = spread(start // size, -(-stop // size))
            planes, corners[1 - axis] = planes[source], corners[1 - axis][source]
        _, once = np.unique(_ranks(grid, planes, *corners), return_index=True)
        planes, rows, columns = planes[once], corners[0][once], corners[1][once]

        # A new tile is fixed by its offset in the old ones that it overlaps, and by their kinds.
        (top, down), (left, across) = np.divmod(rows * size, old), np.divmod(columns * size, old)
        span = (int(max(down.max(initial=0), across.max(initial=0))) + size - 1) // old + 1
        below, beside = np.divmod(np.arange(span * span), span)
        under = self.kinds_at(planes[:, None], top[:, None] + below, left[:, None] + beside)
        recipes, kinds = distinct(np.column_stack([down, across, under]))
        table = self.table()

        def draw(batch: Integers) -> Bits:
            tile_i, i = np.divmod(batch[:, 0, None, None] + np.arange(size)[:, None], old)
            tile_j, j = np.divmod(batch[:, 1, None, None] + np.arange(size), old)
            kind = batch[np.arange(len(batch))[:, None, None], 2 + tile_i * span + tile_j]
            return pack(table[kind, i, j >> 3] >> (j & 7) & 1)

        bits = in_batches(recipes, draw, size)
        return assemble(self.shape, size, self.planes, (planes, rows, columns), kinds, bits)

    def to_dense(self) -> NDArray[np.bool_]:
        """Every element: (planes, queries, keys)."""
        size, (height, width) = self.block_size, self.grid
        planes, rows, columns = self.coordinates()
        dense = np.zeros((self.planes, height, size, width, size), bool)
        dense[planes, rows, :, columns] = unpack(self.table())[self.kinds]
        padded = dense.reshape(self.planes, height * size, width * size)
        return padded[:, : self.shape[0], : self.shape[1]]


def assemble(
    shape: tuple[int, int],
    size: int,
    planes: int,
    where: tuple[Integers, Integers, Integers],
    kinds: Integers,
    bits: Bits,
) -> TiledMask:
    """A mask from tiles at distinct (plane, block row, block column), in any order.

    `bits` may hold tiles that are repeated, unused, empty or full, or that pass the mask's edge.
    """
    table, kinds = _table(bits), kinds % (len(bits) + 2)
    heights, widths = (
        np.minimum(n - at * np.int64(size), size) for n, at in zip(shape, where[1:], strict=True)
    )
    if (overhangs := (heights < size) | (widths < size)).any():
        cuts, which = distinct(np.column_stack([kinds, heights, widths])[overhangs])
        inside = np.arange(size) < cuts[:, 1:, None]
        cut = table[cuts[:, 0]] * inside[:, 0, :, None] & pack(inside[:, 1, None, :])
        kinds[overhangs], table = len(table) + which, np.concatenate([table, cut])

    used = np.flatnonzero(np.bincount(kinds, minlength=len(table)))
    tiles, which = distinct(table[used])
    counts = np.bitwise_count(tiles).sum((1, 2))
    is_partial = (counts > 0) & (counts < size * size)
    renamed = np.empty(len(table), np.int32)
    renamed[used] = np.select([is_partial, counts > 0], [is_partial.cumsum() - 1, FULL], EMPTY)[
        which
    ]
    kinds = renamed[kinds]
    kept = kinds != EMPTY
    plane, row, column = (axis[kept] for axis in where)
    return _sorted(shape, size, planes, plane, row, column, kinds[kept], tiles[is_partial])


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
    where = plane_of, row_of, column_of = np.nonzero(kinds != EMPTY)
    return assemble(
        (queries, keys),
        size,
        planes,
        (plane_of, row_of, column_of),
        kinds[where],
        np.concatenate(bits),
    )


def grid_of(shape: tuple[int, int], size: int) -> tuple[int, int]:
    """How many tiles of `size` cover each axis."""
    return -(-shape[0] // size), -(-shape[1] // size)


def pack(elements: Any) -> Bits:
    """Eight elements of the last axis to a byte."""
    return np.packbits(elements, axis=-1, bitorder="little")


def unpack(bits: Bits) -> NDArray[np.bool_]:
    """The inverse of `pack`, for square tiles."""
    return np.unpackbits(bits, axis=-1, count=bits.shape[-2], bitorder="little").view(bool)


def in_batches(recipes: NDArray[Any], draw: Callable[[NDArray[Any]], Bits], size: int) -> Bits:
    """The tile that `draw` makes of each recipe, a few at a time, so that few lie unpacked."""
    bits = np.empty((len(recipes), size, -(-size // 8)), np.uint8)
    step = max(_ELEMENTS_AT_ONCE // size**2, 1)
    for start in range(0, len(recipes), step):
        bits[start : start + step] = draw(recipes[start : start + step])
    return bits


def distinct(items: NDArray[Any]) -> tuple[NDArray[Any], Integers]:
    """The distinct items along the first axis, and which of them each item is."""
    if not len(items):
        return items, np.zeros(0, np.int64)
    # As strings of bytes they sort many times faster than by `np.unique(axis=0)`.
    flat = np.ascontiguousarray(items).reshape(len(items), -1)
    strings = flat.view(np.dtype((np.void, flat[0].nbytes))).ravel()
    _, first, which = np.unique(strings, return_index=True, return_inverse=True)
    return items[first], which


def spread(starts: Integers, stops: Integers) -> tuple[Integers, Integers]:
    """For every member of the ranges `starts[i] : stops[i]`, its `i` and its value."""
    counts = np.maximum(stops - starts, 0)
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) + (starts - counts.cumsum() + counts)[owners]


def _ranks(grid: tuple[int, int], planes: Any, rows: Any, columns: Any) -> Integers:
    """Where tiles come in the order of storage."""
    return np.asarray((np.asarray(planes, np.int64) * grid[0] + rows) * grid[1] + columns)


def _table(bits: Bits) -> Bits:
    full = pack(np.ones((1, bits.shape[1], bits.shape[1]), bool))
    return np.concatenate([bits, np.zeros_like(full), full])


def _transposed(bits: Bits) -> Bits:
    return pack(np.ascontiguousarray(unpack(bits).mT))


def _sorted(
    shape: tuple[int, int],
    size: int,
    planes: int,
    plane: Integers,
    row: Integers,
    column: Integers,
    kinds: Integers,
    bits: Bits,
) -> TiledMask:
    grid = grid_of(shape, size)
    order = np.argsort(_ranks(grid, plane, row, column), kind="stable")
    counts = np.bincount(plane * grid[0] + row, minlength=planes * grid[0])
    columns, kinds = column[order].astype(np.int32), kinds[order].astype(np.int32)
    return TiledMask(shape, size, planes, np.append(0, counts.cumsum()), columns, kinds, bits)
