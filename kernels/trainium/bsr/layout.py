"""Lays out a CSR or BSR matrix as 128×128 blocks, for `bsr_product` and for solves in SBUF."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import gcd
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array, get_index_dtype
from scipy.sparse.csgraph import reverse_cuthill_mckee

from ...arrays import HostMatrix, with_data
from .. import hardware
from ..csr.layout import Integers, numbered_blocks
from ..registry import Keyed
from ..vector.layout import padded_length

BLOCK = hardware.PARTITIONS
BLOCKS_PER_DMA = 16

LAUNCH_BUDGET = 8192
"""Blocks and block rows that one launch unrolls, which keeps it under 50,000 instructions."""


class Group(NamedTuple):
    """The `(column, row)` of the blocks of up to 7 block rows, by column, as they are stored."""

    first_block: int
    blocks: tuple[tuple[int, int], ...]


class Share(NamedTuple):
    """The block rows that one physical core writes."""

    groups: tuple[Group, ...]
    empty_rows: tuple[int, ...]


@dataclass(frozen=True)
class Structure(Keyed):
    """What a kernel unrolls. It gets the short `key` instead, so a launch costs the same always."""

    block_rows: int
    shares: tuple[Share, ...]

    def stored(self) -> Iterator[tuple[int, int, int]]:
        """The place, row and column of each block, in the order of storage."""
        for share in self.shares:
            for group in share.groups:
                for place, (column, row) in enumerate(group.blocks, start=group.first_block):
                    yield place, row, column


class Part(NamedTuple):
    """One launch: its first block row, its structure, and its range of the stored blocks."""

    first_row: int
    structure: Structure
    stored: slice


class Blocking:
    """Which blocks a pattern touches, and where each of its values goes.

    The matrix's own blocks are cut into the largest cells that cannot straddle one of ours. For
    CSR a cell is an entry. Unless `adds_zeros`, the cells fill every block that they touch.
    """

    order: Integers | None = None
    """If there is one, the blocks are those of `A[order][:, order]`."""

    def __init__(self, matrix: HostMatrix) -> None:
        self._source = height, width = getattr(matrix, "blocksize", (1, 1))
        self._cell = cell_height, cell_width = gcd(height, BLOCK), gcd(width, BLOCK)
        self._repeats = not matrix.has_canonical_format
        self._block_rows = padded_length(matrix.shape[0]) // BLOCK

        # Every matrix is looked at in this way, and the time goes on memory, so types are narrow.
        stride = matrix.shape[1] // BLOCK + 1
        index = get_index_dtype(maxval=max(*matrix.shape, self._block_rows * stride))
        starts = np.arange(len(matrix.indptr) - 1, dtype=index) * height
        tops, lefts = starts.repeat(np.diff(matrix.indptr)), matrix.indices.astype(index) * width
        rows = tops[:, None, None] + np.arange(0, height, cell_height, dtype=index)[:, None]
        columns = lefts[:, None, None] + np.arange(0, width, cell_width, dtype=index)
        self._cell_blocks = rows // BLOCK * stride + columns // BLOCK
        self._cell_rows = (rows.astype(np.uint8) & (BLOCK - 1)) // cell_height
        self._cell_columns = (columns.astype(np.uint8) & (BLOCK - 1)) // cell_width
        # Not np.unique, whose hashing takes tens of times longer when most blocks hold one cell.
        ordered = np.sort(self._cell_blocks, axis=None)
        later = ordered[1:][ordered[1:] != ordered[:-1]]
        self._blocks = np.append(ordered[:1], later).astype(np.int64)
        self._rows, self._columns = np.divmod(self._blocks, stride)

        # What lies beyond the matrix's edge is never multiplied, or is cut from the result.
        heights = np.minimum(BLOCK, matrix.shape[0] - self._rows * BLOCK)
        widths = np.minimum(BLOCK, matrix.shape[1] - self._columns * BLOCK)
        may_have_gaps = self._repeats or matrix.data.size < heights @ widths
        self.adds_zeros = bool(may_have_gaps) and self._cell != (BLOCK, BLOCK)

    def __len__(self) -> int:
        return len(self._blocks)

    def most_in_a_share(self, cores: int) -> int:
        """The blocks of the fullest core, if each takes an equal run of the rows."""
        return int(np.bincount(self._rows * cores // self._block_rows, minlength=1).max())

    @property
    def fits_one_launch(self) -> bool:
        return len(self) + self._block_rows <= LAUNCH_BUDGET

    @property
    def parts(self) -> list[Part]:
        """One for every row if that fits. If not, parts may share a row or leave out empty ones."""
        return self._layout[0]

    def fill(self, values: np.ndarray, dtype: np.dtype) -> list[np.ndarray]:
        """For each part, its blocks transposed and side by side, holding the float32 `values`."""
        (height, width), (cell_height, cell_width) = self._source, self._cell
        cells = values.reshape(
            -1, height // cell_height, cell_height, width // cell_width, cell_width
        )
        cells = cells.transpose(0, 1, 3, 4, 2)
        # NKI has no empty tensors, so there is a block even for a matrix with none.
        shape = (BLOCK // cell_width, cell_width, len(self) or 1, BLOCK // cell_height, cell_height)
        store = np.zeros(shape, np.float32)
        places: Any = (self._cell_columns, slice(None), self._layout[1], self._cell_rows)
        if self._repeats:
            np.add.at(store, places, cells)
        else:
            store[places] = cells
        blocks = store.reshape(BLOCK, -1, BLOCK)
        return [
            np.ascontiguousarray(blocks[:, part.stored], dtype).reshape(BLOCK, -1)
            for part in self.parts
        ]

    def read(self, parts: list[np.ndarray]) -> np.ndarray:
        """The inverse of `fill`: flat values in the matrix's order. Duplicates are not split."""
        cell_height, cell_width = self._cell
        shape = (BLOCK // cell_width, cell_width, -1, BLOCK // cell_height, cell_height)
        store = np.concatenate(parts, axis=1).reshape(shape)
        cells = store[self._cell_columns, :, self._layout[1], self._cell_rows]
        return cells.transpose(0, 1, 4, 2, 3).ravel()

    @cached_property
    def _layout(self) -> tuple[list[Part], Integers]:
        """The parts, and for each cell the place of its block in storage."""
        if self.fits_one_launch:
            spans = [(0, len(self), 0, self._block_rows)]
        else:
            launch = (np.arange(len(self)) + self._rows) // LAUNCH_BUDGET
            _, starts, sizes = np.unique(launch, return_index=True, return_counts=True)
            spans = [
                (start, stop, int(self._rows[start]), int(self._rows[stop - 1]) + 1)
                for start, stop in zip(starts.tolist(), (starts + sizes).tolist(), strict=True)
            ]
        parts, places = [], np.empty(len(self), np.int64)
        for start, stop, top, bottom in spans:
            # Each core gets a row, if only an empty one, so that neither has an empty device loop.
            height = max(bottom - top, hardware.PHYSICAL_CORES)
            rows, columns = self._rows[start:stop] - top, self._columns[start:stop]
            structure, order = _arrange(height, rows, columns)
            places[start + order] = np.arange(start, stop)
            parts.append(Part(top, structure, slice(start, max(stop, 1))))
        return parts, places[np.searchsorted(self._blocks, self._cell_blocks)]


def block_seconds(blocks: float, itemsize: int, columns: int) -> float:
    """A logical core's time for a product, if no tile of the operand is shared."""
    panels, width = max(1, columns / hardware.BANK_COLUMNS), min(columns, hardware.BANK_COLUMNS)
    strip = hardware.dma_seconds(BLOCKS_PER_DMA * BLOCK * BLOCK * itemsize)
    transfers = strip / BLOCKS_PER_DMA + hardware.dma_seconds(BLOCK * width * itemsize)
    block = max(transfers, hardware.matmul_seconds(BLOCK, width, itemsize))
    return blocks * panels * block / hardware.PHYSICAL_CORES


class Reordering(Blocking):
    """The blocks of a square matrix with its rows and columns in reverse Cuthill-McKee order.

    `fill` takes the values in their given order, and `read` leaves them in the new one.
    """

    order: Integers

    def __init__(self, matrix: HostMatrix) -> None:
        numbered = numbered_blocks(matrix, 1)
        graph = with_data(numbered, np.ones(numbered.nnz, bool), copy=True)
        self.order = reverse_cuthill_mckee(graph)
        rows = numbered[self.order]
        arrays = rows.data, np.argsort(self.order)[rows.indices], rows.indptr
        pattern = csr_array(arrays, matrix.shape)
        pattern.sort_indices()
        self._places = pattern.data - 1
        super().__init__(pattern)

    def fill(self, values: np.ndarray, dtype: np.dtype) -> list[np.ndarray]:
        return super().fill(values[self._places], dtype)


def _arrange(block_rows: int, rows: Integers, columns: Integers) -> tuple[Structure, Integers]:
    """The structure of blocks given in row order, and the order in which it wants them stored."""
    counts = np.bincount(rows, minlength=block_rows)
    owner = deal_rows(counts)
    shares: list[Share] = []
    order: list[int] = []
    for core in range(hardware.PHYSICAL_CORES):
        mine = np.flatnonzero(owner == core)
        filled, groups = mine[counts[mine] > 0], []
        for at in range(0, len(filled), hardware.SAFE_PSUM_BANKS):
            members = np.flatnonzero(np.isin(rows, filled[at : at + hardware.SAFE_PSUM_BANKS]))
            members = members[np.argsort(columns[members], kind="stable")]
            blocks = zip(columns[members].tolist(), rows[members].tolist(), strict=True)
            groups.append(Group(len(order), tuple(blocks)))
            order += members.tolist()
        shares.append(Share(tuple(groups), tuple(mine[counts[mine] == 0].tolist())))
    return Structure(block_rows, tuple(shares)).registered(), np.array(order, np.int64)


def deal_rows(counts: np.ndarray) -> Integers:
    """The core that writes each block row, given how many blocks each has."""
    work = counts + 0.25  # Storing a row is not free either.
    before = np.cumsum(work)[:-1]
    cut = int(np.abs(2 * before - work.sum()).argmin())
    # Neighbours tend to need the same tiles of the operand, so they stay together if that is fair.
    if abs(2 * before[cut] - work.sum()) <= 0.02 * work.sum():
        return (np.arange(len(work)) > cut).astype(np.int64)
    owner, loads = np.empty(len(work), np.int64), [0.0, 0.0]
    for row in np.argsort(-work, kind="stable"):
        owner[row] = core = loads.index(min(loads))
        loads[core] += work[row]
    return owner
