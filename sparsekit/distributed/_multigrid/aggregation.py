"""Aggregation across ranks: greedy within each one's rows, and then together for what that leaves.

With neighbours numbered close, nothing is left. Otherwise the rest choose roots that are at least
three links apart (N. Bell, S. Dalton and L. Olson, SIAM J. Sci. Comput. 34 (2012), C123-C152), and
an aggregate may have members on several ranks. It belongs to the rank of its root.
"""

from typing import Any, Final

import numpy as np

from sparsekit.kernels import host
from sparsekit.kernels.algebra import JOINING_ROUNDS, MUTUAL, WEAK, HostCsr, Strength
from sparsekit.kernels.indexing import expand_ranges

from .numbering import Halo, Halos, Numbering, padded

# Odd, so that multiplying by it shuffles the 64-bit numbers.
_SHUFFLE: Final = np.uint64(0x9E3779B97F4A7C15)


class DistributedAggregator(host.CpuAggregator):
    """Aggregates are numbered cyclically, like columns. The roots returned are this rank's."""

    def __init__(self, halos: Halos) -> None:
        self._ranks, self._halo_of = halos.ranks, halos.of

    def strength(
        self, A: HostCsr, diagonal: np.ndarray, threshold: float, *_: Any
    ) -> Strength[np.ndarray]:
        with (halo := self._halo_of(A)).localised(A) as local:
            return super().strength(local, diagonal, threshold, halo.extended)

    def aggregate(self, A: HostCsr, grades: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        halo, n = self._halo_of(A), A.shape[0]
        with halo.localised(A) as local:
            square = padded(local, halo.width)
            owners, roots = super().aggregate(square, host.halo.within(A, halo.entries, grades))
            links = _Links(local, grades, halo, np.flatnonzero((owners := owners[:n]) < 0))
        if not self._ranks.total(len(links.rows)):
            return owners, roots
        is_new = links.choose_roots(owners < 0)
        roots, earlier = np.union1d(roots, np.flatnonzero(is_new)), roots
        coarse, numbers = Numbering(self._ranks, len(roots)), np.full(n, -1)
        numbers[roots] = coarse.first + np.arange(len(roots))
        numbers[owners >= 0] = numbers[earlier[owners[owners >= 0]]]
        links.join(numbers, np.where(is_new, numbers, -1))
        for _ in range(JOINING_ROUNDS):
            if not self._ranks.total(links.join(numbers, numbers)):
                break
        return np.where(numbers < 0, -1, coarse.to_cyclic(numbers)), roots


class _Links:
    """The entries of some rows that are neither weak nor on the diagonal, the smallest first."""

    def __init__(self, A: HostCsr, grades: np.ndarray, halo: Halo, rows: np.ndarray) -> None:
        which, at = expand_ranges(A.indptr[rows], A.indptr[rows + 1])
        rows = rows[which]
        kept = np.flatnonzero((grades[at] != WEAK) & (A.indices[at] != rows))
        kept = kept[np.argsort(np.abs(A.data[at[kept]]), kind="stable")]
        self.rows, self._columns, self._halo = rows[kept], A.indices[at[kept]], halo
        self._is_mutual = grades[at[kept]] == MUTUAL

    def choose_roots(self, is_free: np.ndarray) -> np.ndarray:
        """Rows that are free with all their mutual neighbours, and share none of those."""
        own, is_root = self._halo.columns, np.zeros_like(is_free)
        priorities = (np.arange(own.count, dtype=np.uint64) + (own.first + 1)) * _SHUFFLE
        may_be_root = np.bincount(self.rows[self._is_mutual], minlength=own.count) > 0
        while True:
            may_be_root &= ~self._largest_nearby(~is_free)
            if not own.ranks.total(int(may_be_root.sum())):
                return is_root
            bids = priorities * may_be_root
            is_root |= may_be_root & (bids == self._largest_nearby(self._largest_nearby(bids)))
            is_free = is_free & ~self._largest_nearby(is_root)

    def join(self, owners: np.ndarray, offers: np.ndarray) -> int:
        """Give rows with no owner the offer at the end of their largest link. Returns how many."""
        offered = self._halo.extended(offers)[self._columns]
        usable = np.flatnonzero((offered >= 0) & (owners[self.rows] < 0))[::-1]
        rows, largest = np.unique(self.rows[usable], return_index=True)
        owners[rows] = offered[usable[largest]]
        return len(rows)

    def _largest_nearby(self, values: np.ndarray) -> np.ndarray:
        """Over each row and its mutual neighbours."""
        theirs, values = self._halo.extended(values)[self._columns[self._is_mutual]], values.copy()
        np.maximum.at(values, self.rows[self._is_mutual], theirs)
        return values
