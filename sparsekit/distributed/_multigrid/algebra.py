"""Sparse matrices whose rows are spread over the ranks' hosts, in cyclic `numbering`.

Each operation fetches what it needs of the halo, and leaves the arithmetic to the CPU's algebra.
"""

from typing import Any, TypeVar

import numpy as np

from sparsekit.kernels import get_backend, host
from sparsekit.kernels.algebra import CsrArrays, HostCsr, SparseAlgebra, algebra_of
from sparsekit.kernels.arrays import HostMatrix
from sparsekit.kernels.indexing import rows_of
from sparsekit.kernels.interface import Packed

from .._backend import DistributedBackend
from .._halo import DistributedPacked, Split, gather_entries, split
from .._ranks import Ranks
from .aggregation import DistributedAggregator
from .numbering import Halos, Numbering, padded, send_rows, top

_Number = TypeVar("_Number", int, float)


class Hosts(DistributedBackend):
    """The CPUs of all ranks as one device with an `algebra`."""

    algebra: "DistributedAlgebra"

    def __init__(self, ranks: Ranks) -> None:
        super().__init__(ranks, get_backend("cpu"))
        self.algebra = DistributedAlgebra(ranks)


class DistributedAlgebra(SparseAlgebra[Any]):
    """Every operation is collective."""

    _local: SparseAlgebra[Any]

    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self._local = ranks, algebra_of(get_backend("cpu"))
        halos = Halos(ranks)
        self._halo, self.aggregator = halos.of, DistributedAggregator(halos)

    def own_rows(self, n: int) -> range:
        first = Numbering(self.ranks, n).first
        return range(first, first + n)

    def total(self, part: _Number) -> _Number:
        return type(part)(self.ranks.total(part))

    def maximum(self, sizes: np.ndarray) -> float:
        return float(self.ranks.all_gather(float(sizes.max(initial=0))).max())

    def put(self, matrix: HostMatrix) -> HostCsr:
        """From this rank's rows of a square matrix."""
        A, n = self._local.put(matrix), matrix.shape[0]
        return A._replace(indices=Numbering(self.ranks, n).to_cyclic(A.indices), shape=(n, n))

    def join(self, parts: Split, dtype: np.dtype) -> HostCsr:
        """The reverse of `split`, with repeats summed in `dtype`."""
        block, rest = (host.canonical(part, dtype) for part in (parts.block, parts.off_diagonal))
        indices = Numbering(self.ranks, block.shape[1]).to_cyclic(parts.halo)[rest.indices]
        added = CsrArrays(rest.data, indices, rest.indptr, rest.shape)
        return host.halo.appended(self._local.put(block), parts.boundary, added)

    def get(self, A: HostCsr) -> HostMatrix:
        """The whole of a small matrix, on every rank."""
        rows, columns = (Numbering(self.ranks, count) for count in A.shape)
        own = rows.first + rows_of(A.indptr)
        entries = A.data, own, columns.to_global(A.indices)
        return gather_entries(self.ranks, *entries, (rows.whole, columns.whole))

    def pack(self, A: HostCsr) -> Packed:
        halo = self._halo(A)
        parts = split(A, range(A.shape[1]), halo.entries, halo.numbers, halo.places)
        hosts = DistributedBackend(self.ranks, get_backend("cpu"))
        return DistributedPacked(hosts, halo.plan, parts, A.data.dtype)

    def unpack(self, packed: Packed, dtype: np.dtype) -> HostCsr:
        return self.put(host.canonical(packed.unpack(), dtype))

    def multiply(self, A: HostCsr, B: HostCsr, pattern: HostCsr | None = None) -> HostCsr:
        """The product is found afresh, whatever the `pattern`."""
        halo = self._halo(A)
        B, further = halo.overlapped(B, Numbering(self.ranks, B.shape[1]))
        with halo.localised(A) as local:
            return further.restored(self._local.multiply(local, B))

    def galerkin(self, R: HostCsr, A: HostCsr, P: HostCsr, most: int) -> HostCsr | None:
        """`most` is for this rank's rows."""
        first = self._halo(R)
        A, second = first.overlapped(A, first.columns)
        P, third = second.overlapped(P, Numbering(self.ranks, P.shape[1]))
        side = max(A.shape)
        with first.localised(R) as local:
            tall = padded(local, third.width)._replace(shape=(third.width, side))
            coarse = self._local.galerkin(tall, padded(A, side), P, most)
        if not self.everywhere(coarse is not None) or coarse is None:
            return None
        return third.restored(top(coarse, R.shape[0]))

    def transpose(self, A: HostCsr) -> HostCsr:
        """Each rank transposes its rows, and sends the halo's part to the owners, unsorted."""
        halo, rows, height = self._halo(A), Numbering(self.ranks, A.shape[0]), A.shape[1]
        with halo.localised(A) as local:
            transposed = self._local.transpose(local)
        plan, own = halo.plan, top(transposed, height)
        data, indices, end = *transposed[:2], len(own.data)
        theirs = CsrArrays(data[end:], indices[end:], transposed.indptr[height:] - end, own.shape)
        return host.halo.appended(
            own, plan.sent, send_rows(rows, theirs, plan.receives, plan.sends)
        )

    def diagonal(self, A: HostCsr) -> np.ndarray:
        return np.asarray(self._local.diagonal(A))

    def scale(self, A: HostCsr, rows: np.ndarray, columns: np.ndarray, dtype: np.dtype) -> HostCsr:
        halo = self._halo(A)
        with halo.localised(A) as local:
            scaled = self._local.scale(local, rows, halo.extended(columns), dtype)
        return A._replace(data=scaled.data)
