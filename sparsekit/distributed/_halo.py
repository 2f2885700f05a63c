"""A rank's rows, split by whose columns they refer to, and their product with a distributed vector.

The diagonal `block` has the entries in this rank's own columns. The `halo` is the elements of other
ranks that the rest refer to, and the `off_diagonal` block has those entries: a column for each
element of the halo, and a row for each row of the `boundary`, which lists the rows that have any.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from sparsekit.kernels import host
from sparsekit.kernels.algebra import HostCsr
from sparsekit.kernels.arrays import Array, HostMatrix, Vectors, csr_array
from sparsekit.kernels.interface import Backend, Packed, Scalars
from sparsekit.solvers.preconditioners.multigrid._hierarchy import as_csr

from ._backend import DistributedBackend, distributed_backend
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

    def fetch(self, by: Ranks | DistributedBackend, dense: Any) -> Callable[[], Any]:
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


class DistributedPacked(Packed):
    """This rank's rows of a matrix of any shape. Its `shape` is that of their diagonal block.

    The block, which may have been packed already, is multiplied while the halo is on its way.
    """

    def __init__(
        self,
        backend: DistributedBackend,
        plan: HaloPlan,
        parts: Split,
        dtype: np.dtype,
        block: Packed | None = None,
    ) -> None:
        local, rest = backend.local, parts.off_diagonal
        self._backend, self._host_plan, self._rest = backend, plan, parts[1:]
        self._block = block or local.pack(parts.block, dtype, "auto")
        self._off_diagonal = local.pack(rest, dtype, "auto") if len(parts.halo) else None
        self._plan = plan._replace(sent=local.positions(plan.sent))
        self._boundary = local.positions(parts.boundary)
        self.shape, self.dtype, self.layout = parts.block.shape, dtype, self._block.layout

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self._block, self._off_diagonal) if part)

    def on(self, device: Backend, dtype: np.dtype) -> "DistributedPacked":
        """The same on another of this rank's devices, which takes no message."""
        if device is self._backend.local:
            return self
        backend = distributed_backend(self._backend.ranks, device)
        parts = Split(as_csr(self._block), *self._rest)
        return DistributedPacked(backend, self._host_plan, parts, dtype)

    def multiply(
        self, dense: Array, out: Array | None = None, alpha: complex = 1, beta: complex = 0
    ) -> Array:
        wait = self._plan.fetch(self._backend, dense)
        product: Array = self._block.multiply(dense)
        self._add_off_diagonal(wait(), product)
        product = product if alpha == 1 else alpha * product
        if out is None:
            return product
        out[...] = product + beta * out if beta else product
        return out

    def apply(self, x: Vectors, out: Vectors, against: Vectors | None = None) -> Scalars | None:
        wait = self._plan.fetch(self._backend, self._columns(x))
        part = self._block.apply(x, out, against)
        added = self._add_off_diagonal(wait(), self._columns(out))
        if against is not None and added is not None:
            part = (self._columns(against)[self._boundary].conj() * added).sum(0) + part
        return self._backend.sum(part)

    def with_values(self, values: np.ndarray) -> NoReturn:
        self.unpack()

    def unpack(self) -> NoReturn:
        raise TypeError("no rank holds the entries of a matrix that is packed across ranks")

    def _add_off_diagonal(self, halo: Array, out: Array) -> Array | None:
        if self._off_diagonal is None:
            return None
        added = self._off_diagonal.multiply(halo)
        out[self._boundary] += added
        return added

    def _columns(self, vectors: Vectors) -> Array:
        """A single vector has one axis, along which NumPy gathers several times as fast."""
        columns = self._backend.local.columns(vectors)
        return columns[:, 0] if columns.shape[1] == 1 else columns
