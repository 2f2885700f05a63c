"""Lays out a CSR pattern for `csr_product`, as a short chain of passes.

A pass gathers rows of its input and sums them in groups of at most 32. Rows of near-equal length
need one pass. Otherwise the first pass takes them in pieces sorted by length, so that little is
padding; further passes add up the pieces of long rows, 32 at a time; and the last restores the
order. It does so by gathering, since one DMA can gather 4,096 rows but scatter only 128.

A matrix of small dense blocks is laid out by those, so that one gathered row serves a whole block.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from math import gcd, lcm
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...arrays import HostMatrix, with_data
from ...indexing import ranges_from
from ..hardware import LOOP_SECONDS, PARTITIONS, PHYSICAL_CORES, UNROLL, dma_seconds, engine_seconds
from ..registry import Keyed
from ..vector.layout import ROW_MULTIPLE, padded_length

MAX_SLOTS = 32
"""Rows that one DMA gathers into a partition: the most that is known to have run on a chip."""

_GATHERED_ELEMENTS = 512
"""So that a partition gathers at most 64 KiB, which is also the most that is known to have run."""

_BLOCK_SIZES = 2, 3, 4, 5, 6
_SAMPLED_ENTRIES = 200_000
_LEAST_FILL = 0.6  # So that blocks take no more memory than entries with their indices.

Integers = NDArray[np.integer]


class Bucket(NamedTuple):
    """So many `batches` of `128 * depth` rows, of `width` slots each. A batch is one gather."""

    width: int
    depth: int
    batches: int


class Pass(NamedTuple):
    """`indices` has the row of the input for each slot, output row by output row."""

    buckets: tuple[Bucket, ...]
    indices: NDArray[np.int32]


@dataclass(frozen=True)
class Plan(Keyed):
    """What the kernel is traced for. Rows and `columns` count blocks of `block`×`block`."""

    passes: tuple[tuple[Bucket, ...], ...]
    columns: int
    block: int
    has_gaps: bool
    """Whether some block is filled up with zeros."""
    batched: bool

    @property
    def rows(self) -> int:
        return rows_in(self.passes[-1])

    @property
    def part_rows(self) -> int:
        """Those of all passes but the last."""
        return sum(map(rows_in, self.passes[:-1]))

    @property
    def max_columns(self) -> int:
        return _GATHERED_ELEMENTS // (1 if self.block == 1 else 2 * self.block)


def plan_of(
    passes: list[Pass], columns: int, batched: bool, block: int = 1, has_gaps: bool = False
) -> tuple[Plan, NDArray[np.int32]]:
    """The plan for some passes, and the table of all their indices."""
    plan = Plan(tuple(each.buckets for each in passes), columns, block, has_gaps, batched)
    table = np.concatenate([each.indices for each in passes])
    if batched:
        buckets = [bucket for each in passes for bucket in each.buckets]
        ends = np.cumsum([slots_in([bucket]) for bucket in buckets])
        for part, bucket in zip(np.split(table, ends[:-1]), buckets, strict=True):
            part[:] = gather_order(part.reshape(bucket.batches, PARTITIONS, -1)).ravel()
    return plan.registered(), table[:, None]


def gather_order(tiles: Integers) -> Integers:
    """Tiles of indices for a batched gather, which reads them by columns but writes by rows."""
    return tiles.reshape(len(tiles), -1, PARTITIONS).swapaxes(1, 2)


def numbered_blocks(matrix: HostMatrix, size: int) -> HostMatrix:
    """The pattern in blocks of `size`, holding each entry's place in `matrix.data`, plus one.

    For a `size` above 1, no entry may be repeated. Gaps in a block hold 0.
    """
    places = np.arange(1, matrix.data.size + 1).reshape(matrix.data.shape)
    numbered = with_data(matrix, places).tocsr()
    return numbered if size == 1 else numbered.tobsr((size, size))


def block_size(matrix: HostMatrix) -> tuple[int, int]:
    """The size of well-filled square blocks that takes the fewest gathers, and about how many."""
    entries = matrix.data.size
    sizes = [size for size in _BLOCK_SIZES if gcd(*matrix.shape) % size == 0]
    if not sizes or not entries:
        return 1, entries
    pattern = with_data(matrix, np.ones(matrix.data.shape, bool)).tocsr()
    # Evenly spaced strips of rows stand for a large matrix.
    strip, rows = lcm(*sizes), np.arange(matrix.shape[0])
    sample = pattern[rows[rows // strip % (1 + entries // _SAMPLED_ENTRIES) == 0]]
    counts = {size: len(sample.tobsr((size, size)).indices) for size in sizes}
    filled = [size for size in sizes if sample.nnz >= _LEAST_FILL * counts[size] * size**2 > 0]
    if not filled:
        return 1, entries
    distinct = pattern.copy()
    distinct.sum_duplicates()
    size = min(filled, key=counts.__getitem__)
    return (size, counts[size] * entries // sample.nnz) if distinct.nnz == entries else (1, entries)


def slice_rows(indptr: Integers, indices: Integers, columns: int) -> tuple[list[Pass], Integers]:
    """The passes of a product, and the slot of each stored entry in the first of them.

    The first pass needs row `columns` of its input to be zero. The last yields the rows in order,
    then zeros, up to at least `padded_length` of their number.
    """
    lengths = np.diff(indptr).astype(np.int64)
    lengths = np.pad(lengths, (0, padded_length(len(lengths)) - len(lengths)))
    pieces = _Pieces(lengths)
    last_buckets = [_bucket(1, len(lengths))]

    width = max(1, int(lengths.max()))
    if width <= MAX_SLOTS:
        buckets = [_bucket(width, len(lengths))]
        if slots_in(buckets) <= slots_in(pieces.buckets) + slots_in(last_buckets):
            slots = ranges_from(np.arange(len(lengths)) * width, lengths)
            return [_fill(buckets, slots, indices, zero_row=columns)], slots

    entry_slots = pieces.slots()
    passes = [_fill(pieces.buckets, entry_slots, indices, zero_row=columns)]
    zero_row, height = len(pieces.rank), rows_in(pieces.buckets)
    # `rows` are those not yet summed, each in `counts` parts, which lie in the rows `parts_at` of
    # the passes' outputs so far, which follow each other in one tensor.
    sum_at = np.full(len(lengths), zero_row)
    rows, parts_at, counts = np.arange(len(lengths)), pieces.rank, pieces.counts
    while True:
        whole, split = counts == 1, counts > 1
        sum_at[rows[whole]] = parts_at[np.repeat(whole, counts)]
        if not split.any():
            return [*passes, _fill(last_buckets, slice(len(sum_at)), sum_at, zero_row)], entry_slots
        pieces, parts_at = _Pieces(counts[split]), parts_at[np.repeat(split, counts)]
        passes.append(_fill(pieces.buckets, pieces.slots(), parts_at, zero_row))
        rows, parts_at, counts = rows[split], height + pieces.rank, pieces.counts
        height += rows_in(pieces.buckets)


def gather_seconds(slots: float, columns: int, block: int = 1) -> float:
    """A logical core's time for one pass. Up to about 64 columns, the rate of gathers sets it."""
    rows, elements = MAX_SLOTS * PARTITIONS, block * columns
    transfers = dma_seconds(4 * rows * elements, indirect=True, packets=rows) + 2 * dma_seconds(0)
    arithmetic = block * engine_seconds("vector", 3 * MAX_SLOTS * elements)
    return slots / rows / PHYSICAL_CORES * (max(transfers, arithmetic) + LOOP_SECONDS / UNROLL)


class _Pieces:
    """Rows cut into `counts` pieces that fit a gather. `rank` sorts the pieces, longest first."""

    def __init__(self, row_lengths: Integers) -> None:
        self.counts = -(-row_lengths // MAX_SLOTS)
        self._lengths = np.full(self.counts.sum(), MAX_SLOTS, np.int8)
        stored = row_lengths > 0
        last_pieces = np.cumsum(self.counts)[stored] - 1
        self._lengths[last_pieces] = (row_lengths[stored] - 1) % MAX_SLOTS + 1

        order = np.argsort(-self._lengths, kind="stable")
        self.rank: Integers = np.empty_like(order)
        self.rank[order] = np.arange(len(order))
        # One piece more, all padding, leaves a row of zeros for later passes to gather.
        widths = np.append(self._lengths[order], 1)
        self.buckets: list[Bucket] = []
        while (done := rows_in(self.buckets)) < len(widths):
            rest = widths[done:]
            self.buckets.append(_bucket(int(rest[0]), np.count_nonzero(rest == rest[0])))

    def slots(self) -> Integers:
        """The slot of each entry."""
        heights = [rows_in([bucket]) for bucket in self.buckets]
        widths = np.repeat([width for width, _, _ in self.buckets], heights)
        return ranges_from((np.cumsum(widths) - widths)[self.rank], self._lengths)


def _bucket(width: int, rows: int | np.integer) -> Bucket:
    """A bucket for at least `rows` rows, with as many batches for one core as for the other."""
    slices = -(-int(rows) // ROW_MULTIPLE)
    trips = -(-slices // (MAX_SLOTS // width))
    return Bucket(width, -(-slices // trips), trips * PHYSICAL_CORES)


def rows_in(buckets: Iterable[Bucket]) -> int:
    return sum(PARTITIONS * depth * batches for _, depth, batches in buckets)


def slots_in(buckets: Iterable[Bucket]) -> int:
    return sum(PARTITIONS * depth * batches * width for width, depth, batches in buckets)


def _fill(buckets: list[Bucket], slots: Integers | slice, indices: Integers, zero_row: int) -> Pass:
    table = np.full(slots_in(buckets), zero_row, np.int32)
    table[slots] = indices
    return Pass(tuple(buckets), table)
