"""The order in which block rows are worked through, and stacks of low blocks.

A program reads a panel of the operand once for each block, so with low blocks the L2 cache sets
the pace and the tensor cores idle. Several block rows can share those reads if they are *stacked*:
taken as one row of tall blocks, with zeros wherever one of them has no block.
"""

from dataclasses import dataclass

import numpy as np

from ...indexing import rows_of


@dataclass(frozen=True)
class Blocks:
    """Where the blocks of a BSR matrix lie."""

    shape: tuple[int, int]
    blocksize: tuple[int, int]
    indices: np.ndarray
    indptr: np.ndarray

    def schedule(self) -> np.ndarray:
        """`(block row, first block, end)` for each block row. The longest go first."""
        order = (-np.diff(self.indptr).astype(np.int64)).argsort(stable=True)
        return np.stack([order, self.indptr[order], self.indptr[order + 1]], axis=1)

    def transposed(self) -> tuple["Blocks", np.ndarray]:
        """The transpose, and which of these blocks each of its own is."""
        places = self.indices.argsort(stable=True)
        indptr = np.searchsorted(self.indices[places], np.arange(self._across + 1))
        return Blocks(
            self.shape[::-1], self.blocksize[::-1], rows_of(self.indptr)[places], indptr
        ), places

    def stacked(self, count: int) -> tuple["Blocks", np.ndarray] | None:
        """Stacks of `count` block rows, and the blocks of each tall one, with -1 for a gap.

        None if blocks repeat, since summing them first would round twice.
        """
        stacks, levels = np.divmod(rows_of(self.indptr), count)
        keys, tall = np.unique(stacks * self._across + self.indices, return_inverse=True)
        sources = np.full((len(keys), count), -1)
        sources[tall, levels] = np.arange(len(self.indices))
        if (sources >= 0).sum() < len(self.indices):
            return None
        tops = np.arange(-(-(len(self.indptr) - 1) // count) + 1) * self._across
        blocksize = count * self.blocksize[0], self.blocksize[1]
        return Blocks(self.shape, blocksize, keys % self._across, keys.searchsorted(tops)), sources

    @property
    def _across(self) -> int:
        return self.shape[1] // self.blocksize[1]
