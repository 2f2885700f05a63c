"""Splits a matrix into whole diagonals and a remainder, for `dia_product`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...arrays import HostMatrix
from ...indexing import offsets_of, rows_of
from ..csr import layout as csr
from ..hardware import PARTITIONS, PHYSICAL_CORES, dma_seconds, engine_seconds
from ..registry import Keyed
from ..vector.layout import padded_length

TILE_ELEMENTS = 4096
"""The products, of all diagonals and columns, that a partition holds at once."""

_MAX_DIAGONALS = 128
# These keep the layout to grids and bands. Any small matrix has few diagonals.
_LEAST_FILL = 1 / 3
_LEAST_SHARE = 0.9

_CYCLES_PER_PRODUCT = 5  # To multiply, to clear padding, and to add.


def diagonal_seconds(products: int) -> float:
    """The time for so many products in each partition."""
    return engine_seconds("vector", _CYCLES_PER_PRODUCT * products)


@dataclass(frozen=True)
class Plan(Keyed):
    """What the kernel is traced for. `rows` is padded, and `offsets` rise."""

    rows: int
    columns: int
    offsets: tuple[int, ...]
    has_gaps: bool
    """Whether a diagonal lacks an entry inside the matrix."""
    remainder: csr.Plan | None

    @property
    def margin(self) -> int:
        """The zeros before the operand, so that every diagonal has a window on it."""
        return max(0, -self.offsets[0])

    @property
    def operand_rows(self) -> int:
        return self.margin + self.rows + max(0, self.offsets[-1])

    def runs(self, span: int) -> Iterator[range]:
        """The diagonals, in runs whose offsets lie within `span` and so can share a window."""
        start = 0
        for at, offset in enumerate(self.offsets):
            if offset - self.offsets[start] > span:
                yield range(start, at)
                start = at
        yield range(start, len(self.offsets))


class Diagonals(NamedTuple):
    """The diagonals that are worth storing, and how many entries lie off them."""

    shape: tuple[int, int]
    offsets: tuple[int, ...]
    left_over: int

    @classmethod
    def of(cls, matrix: HostMatrix) -> "Diagonals | None":
        """The fullest ones, as many as make a product quickest; or None if it is no band."""
        (m, n), entries = matrix.shape, matrix.data.size
        if not entries or entries > _MAX_DIAGONALS * min(m, n) / _LEAST_SHARE:
            return None
        pattern = csr.numbered_blocks(matrix, 1)
        offsets, counts = np.unique(pattern.indices - rows_of(pattern.indptr), return_counts=True)
        fullest = np.argsort(-counts, kind="stable")[:_MAX_DIAGONALS]
        choices = [
            cls((m, n), tuple(sorted(offsets[fullest[:count]].tolist())), entries - held)
            for count, held in enumerate(np.cumsum(counts[fullest]).tolist(), start=1)
            if held >= max(_LEAST_SHARE * entries, _LEAST_FILL * count * m)
        ]
        return min(choices, key=lambda choice: choice.estimated_seconds(1), default=None)

    @property
    def max_columns(self) -> int:
        return min(TILE_ELEMENTS // len(self.offsets), 512)

    def estimated_seconds(self, columns: int) -> float:
        """A logical core's time for a product. Each row of the remainder takes a scatter."""
        depth = padded_length(self.shape[0]) // (PARTITIONS * PHYSICAL_CORES)
        seconds = diagonal_seconds(len(self.offsets) * depth * columns)
        if self.left_over:
            rows = padded_length(min(self.left_over, self.shape[0]))
            seconds += csr.gather_seconds(padded_length(self.left_over), columns)
            seconds += (rows / (PARTITIONS * PHYSICAL_CORES) + 2) * dma_seconds(0, indirect=True)
        return seconds


class Split:
    """Where each entry of a matrix goes.

    Entry `on[i]` goes to element `slots[i]` of the (diagonals, rows) table. The entries `off` are
    those of a CSR pattern of `indptr` and `indices`, whose rows are the matrix's `targets`. Those
    are padded with spare rows past the last, since a scatter cannot repeat a row.
    """

    def __init__(self, matrix: HostMatrix, offsets: tuple[int, ...]) -> None:
        (m, n), pattern = matrix.shape, csr.numbered_blocks(matrix, 1)
        rows, places, height = rows_of(pattern.indptr), pattern.data - 1, padded_length(m)
        distances, known = pattern.indices - rows, np.array(offsets)
        diagonals = np.searchsorted(known, distances).clip(max=len(known) - 1)
        slots, is_on = diagonals * height + rows, known[diagonals] == distances
        # Repeats of an entry go to the remainder: their sum would treat an Inf differently.
        owners = np.empty(len(known) * height, np.int64)
        owners[slots[is_on]] = places[is_on]
        is_on &= owners[slots] == places

        self.on, self.slots, self.off = places[is_on], slots[is_on], places[~is_on]
        targets, lengths = np.unique(rows[~is_on], return_counts=True)
        spare = height + np.arange(padded_length(len(targets)) - len(targets))
        self.targets = np.append(targets, spare).astype(np.int32)[:, None]
        self.indptr, self.indices = offsets_of(lengths), pattern.indices[~is_on]
        inside = np.minimum(m, n - known) - np.maximum(0, -known)
        self.has_gaps = bool(len(self.on) < inside.sum())
