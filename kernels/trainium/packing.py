"""Chooses the type and the layout in which a logical core holds a matrix."""

from collections.abc import Callable
from functools import cached_property
from math import inf

import numpy as np

from ..arrays import HostMatrix
from ..interchange import BFLOAT16, FLOAT32
from .bsr.launch import BlockMatrix, ReorderedMatrix
from .bsr.layout import BLOCK, Blocking, Reordering, block_seconds
from .csr.launch import SlicedMatrix
from .csr.layout import MAX_SLOTS, block_size, gather_seconds
from .device import LogicalCore
from .dia.launch import DiagonalMatrix
from .dia.layout import Diagonals
from .hardware import BANK_COLUMNS, HBM_BYTES, LAUNCH_SECONDS
from .matrix import Fallback, NeuronMatrix
from .vector.layout import ROW_MULTIPLE

_FEW_COLUMNS = 4
_LEAST_GATHERED = MAX_SLOTS * ROW_MULTIPLE  # A gather on each core takes no less for fewer rows.


def pack(
    core: LogicalCore, matrix: HostMatrix, dtype: np.dtype | None, layout: str
) -> NeuronMatrix:
    check_real(core, matrix.dtype)
    if dtype is None and matrix.dtype != FLOAT32:
        raise TypeError(
            f"the matrix is {matrix.dtype}, and {core.name} holds float32 or bfloat16. Pass "
            "dtype='float32' to round it, or call solve(), which refines to float64 accuracy"
        )
    dtype = FLOAT32 if dtype is None else dtype
    if dtype not in (FLOAT32, BFLOAT16):
        raise TypeError(f"dtype={dtype} is not held by {core.name}; use float32 or bfloat16")

    # The copy also drops spare room in the arrays, and any stale note that they have no duplicates.
    matrix = matrix.copy()
    if layout == "csr":
        return SlicedMatrix(core, matrix, dtype, block_size(matrix)[0])

    options = _Options(matrix, dtype.itemsize)
    if layout == "bsr":
        return _in_blocks(core, matrix, dtype, options)
    general, diagonals = options.general_layout, options.diagonals
    # Diagonals and small blocks are for narrow operands. A wide one gets the general layout.
    gathered_seconds, general_seconds = options.by_gathers(1), options.general_seconds(1)
    if diagonals and diagonals.estimated_seconds(1) < min(gathered_seconds, general_seconds):
        widest = options.widest(diagonals.estimated_seconds, diagonals.max_columns)
        return DiagonalMatrix(core, matrix, dtype, diagonals, Fallback(widest, general, pack))
    if general == "csr":
        return SlicedMatrix(core, matrix, dtype, options.block)
    if options.block > 1 and gathered_seconds < general_seconds:
        fallback = Fallback(options.widest(options.by_gathers, BANK_COLUMNS), general, pack)
        return SlicedMatrix(core, matrix, dtype, options.block, fallback)
    return _in_blocks(core, matrix, dtype, options)


def _in_blocks(
    core: LogicalCore, matrix: HostMatrix, dtype: np.dtype, options: "_Options"
) -> NeuronMatrix:
    reordering = options.reordering(options.in_blocks(options.blocking, _FEW_COLUMNS))
    blocking = reordering or options.blocking
    if (size := len(blocking) * BLOCK**2 * dtype.itemsize) > HBM_BYTES:
        raise ValueError(
            f"layout='bsr' would need {len(blocking):,} blocks of 128×128, which take "
            f"{size / 2**30:,.0f} GiB; {core.name} has {HBM_BYTES >> 30}. Use layout='csr'"
        )
    if reordering:
        return ReorderedMatrix(core, matrix, dtype, reordering)
    return BlockMatrix(core, matrix, dtype, blocking)


def check_real(core: LogicalCore, dtype: np.dtype) -> None:
    if dtype.kind == "c":
        raise TypeError(
            f"the data is {dtype}, and {core.name} has no complex type; expected real values. "
            "Use device='cpu'"
        )


def product_seconds(matrix: HostMatrix, itemsize: int, columns: int) -> float:
    """A logical core's time for a product, in whichever layout is the quickest."""
    options = _Options(matrix, itemsize)
    in_blocks = block_seconds(len(options.blocking), itemsize, columns)
    seconds = min(options.by_gathers(columns), in_blocks)
    if options.diagonals and columns <= options.diagonals.max_columns:
        return min(seconds, options.diagonals.estimated_seconds(columns))
    return seconds


class _Options:
    """A matrix's possible layouts, and the estimated time of a product in each."""

    def __init__(self, matrix: HostMatrix, itemsize: int) -> None:
        self._matrix, self._itemsize = matrix, itemsize
        self.blocking = Blocking(matrix)

    @cached_property
    def diagonals(self) -> Diagonals | None:
        return Diagonals.of(self._matrix)

    @property
    def block(self) -> int:
        return self._small_blocks[0]

    def by_gathers(self, columns: int) -> float:
        size, count = self._small_blocks
        return gather_seconds(max(count, _LEAST_GATHERED), columns, size)

    def in_blocks(self, blocking: Blocking, columns: int) -> float:
        if len(blocking) * BLOCK**2 * self._itemsize > HBM_BYTES:
            return inf
        return block_seconds(len(blocking), self._itemsize, columns)

    @property
    def general_layout(self) -> str:
        """Which of "csr" and "bsr" serves operands of any width."""
        return "csr" if self._paying_blocks is None else "bsr"

    def general_seconds(self, columns: int) -> float:
        if (blocking := self._paying_blocks) is None:
            return self.by_gathers(columns)
        permuting = 0 if blocking is self.blocking else self._permuting_seconds(columns)
        return self.in_blocks(blocking, columns) + permuting + self._filling_seconds

    def widest(self, seconds: Callable[[int], float], most: int) -> int:
        """Up to how many columns a second copy in the general layout would not save a launch."""
        widths = range(2, most + 1)
        beaten = (k for k in widths if seconds(k) > self.general_seconds(k) + LAUNCH_SECONDS)
        return next(beaten, most + 1) - 1

    def reordering(self, budget: float) -> Reordering | None:
        """The matrix reordered, if a product with a few columns then takes under `budget`."""
        (n, width), budget = self._matrix.shape, budget - self._permuting_seconds(_FEW_COLUMNS)
        # At best it is a band, with three blocks in a block row.
        fewest = max(3 * n / BLOCK, self._matrix.nnz / BLOCK**2)
        is_hopeless = block_seconds(fewest, self._itemsize, _FEW_COLUMNS) >= budget
        if n != width or not self.blocking.adds_zeros or is_hopeless:
            return None
        return self._reordered if self.in_blocks(self._reordered, _FEW_COLUMNS) < budget else None

    @cached_property
    def _paying_blocks(self) -> Blocking | None:
        """The blocks, in either order, if they beat gathering the entries."""
        entries = max(self._matrix.data.size, _LEAST_GATHERED)
        budget = gather_seconds(entries, _FEW_COLUMNS) - self._filling_seconds
        as_given = self.in_blocks(self.blocking, _FEW_COLUMNS)
        # A grid or a band is in a good order already.
        if not self.diagonals and (reordering := self.reordering(min(budget, as_given))):
            return reordering
        return self.blocking if as_given < budget else None

    @property
    def _filling_seconds(self) -> float:
        """Blocks that are filled up with zeros need a look at each operand for Inf and NaN."""
        return LAUNCH_SECONDS if self._matrix.nnz < len(self.blocking) * BLOCK**2 else 0

    def _permuting_seconds(self, columns: int) -> float:
        """The operand and the result are each gathered, in a launch of their own."""
        return 2 * (LAUNCH_SECONDS + gather_seconds(self._matrix.shape[0], columns))

    @cached_property
    def _reordered(self) -> Reordering:
        return Reordering(self._matrix)

    @cached_property
    def _small_blocks(self) -> tuple[int, int]:
        is_dense = not self.blocking.adds_zeros  # Then large blocks win, and the search is long.
        return (1, self._matrix.data.size) if is_dense else block_size(self._matrix)
