"""A rank's rows, split by whose columns they refer to, and their product with a distributed vector.

The diagonal `block` has the entries in this rank's own columns. The `halo` is the elements of other
ranks that the rest refer to, and the `off_diagonal` block has those entries: a column for each
element of the halo, and a row for each row of the `boundary`, which lists the rows that have any.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sparsekit.kernels import host
from sparsekit.kernels.algebra import HostCsr
from sparsekit.kernels.arrays import Array, HostMatrix, Vectors, csr_array
from sparsekit.kernels.interface import Packed, Scalars

from ._communicators import Communicator
from ._ranks import Counts, Ranks


class Split(NamedTuple):
    """A copy of some rows, in local numbering. `halo` lists global columns in rising order."""

    block: HostMatrix
    off_diagonal: HostMatrix
    boundary: np.ndarray
    halo: np.ndarray


def split(A: HostCsr, own: range, entries: Any, halo: np.ndarray, places: Any) -> Split:
    """Split some rows. The `entries` outside their `own` columns have those of `halo[places]`."""
    block, gone = host.halo.cut(A, entries, own)
    boundary = np.flatnonzero(gone[1:] != gone[:-1])
    rest = A.data[entries], places, np.append(gone[boundary], gone[-1])
    shape = len(boundary), len(halo)
    return Split(csr_array(block[:3], block.shape), csr_array(rest, shape), boundary, halo)


class HaloPlan(NamedTuple):
    """Which of its elements a rank sends, in order, to whom, and from whom its halo comes."""

    sent: Any
    sends: Counts
    receives: Counts

    def fetch(self, by: Ranks | Communicator, dense: Any) -> Callable[[], Any]:
        """Start to exchange the halos of some vectors. The function returned waits for ours."""
        return by.exchange(dense[self.sent], self.sends, self.receives)


def plan_halo_exchange(ranks: Ranks, halo: np.ndarray, cuts: np.ndarray) -> HaloPlan:
    """Tell each rank what is wanted of it. Rank i has the rows from `cuts[i]` to `cuts[i + 1]`."""
    wanted = np.diff(np.searchsorted(halo, cuts))
    receives, sends = (
        {rank: count for rank, count in enumerate(counts.tolist()) if count}
        for counts in (wanted, ranks.all_to_all(wanted))
    )
    requests = ranks.exchange(halo.astype(np.int64), receives, sends)()
    return HaloPlan(requests - cuts[ranks.rank], sends, receives)


def gather_entries(
    ranks: Ranks,
    data: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    shape: tuple[int, int],
) -> HostMatrix:
    """A small matrix on every rank, from the entries that each has."""
    counts = ranks.all_gather(len(data))
    padded = np.zeros(counts.max(), [("data", data.dtype), ("row", "i8"), ("column", "i8")])
    padded[: len(data)] = np.rec.fromarrays([data, rows, columns])
    entries = ranks.all_gather(padded)[np.arange(len(padded)) < counts[:, None]]
    return csr_array((entries["data"], (entries["row"], entries["column"])), shape)


class HaloProduct:
    """This rank's rows of `A x`. The block is multiplied while the halo is on its way."""

    def __init__(
        self,
        communicator: Communicator,
        plan: HaloPlan,
        boundary: np.ndarray,
        block: Packed,
        off_diagonal: Packed | None,
    ) -> None:
        sent, self._boundary = map(communicator.backend.positions, (plan.sent, boundary))
        self._communicator, self._plan = communicator, plan._replace(sent=sent)
        self._block, self._off_diagonal = block, off_diagonal

    def multiply(self, dense: Array) -> Array:
        """As `Packed.multiply`."""
        wait = self._plan.fetch(self._communicator, dense)
        out = self._block.multiply(dense)
        self._add_off_diagonal(wait(), out)
        return out

    def apply(self, x: Vectors, out: Vectors, against: Vectors | None = None) -> Scalars | None:
        """As `Packed.apply`, returning this rank's part of the sum."""
        wait = self._plan.fetch(self._communicator, self._columns(x))
        part = self._block.apply(x, out, against)
        added = self._add_off_diagonal(wait(), self._columns(out))
        if against is None or added is None:
            return part
        more: Array = (self._columns(against)[self._boundary].conj() * added).sum(0)
        return more + part

    def _add_off_diagonal(self, halo: Array, out: Array) -> Array | None:
        if self._off_diagonal is None:
            return None
        added = self._off_diagonal.multiply(halo)
        out[self._boundary] += added
        return added

    def _columns(self, vectors: Vectors) -> Array:
        """A single vector has one axis, along which NumPy gathers several times as fast."""
        columns = self._communicator.backend.columns(vectors)
        return columns[:, 0] if columns.shape[1] == 1 else columns
