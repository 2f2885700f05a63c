"""How a rank names the columns of a matrix whose rows are spread, and how it reaches others' rows.

A rank numbers the columns *cyclically*: its own from 0, then those of the later ranks, then those
of the earlier. Its `CsrArrays` have the shape of its own rows and columns, and an index beyond that
is another rank's. So a matrix that is made from local numbers is valid as it stands.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsekit.kernels.algebra import CsrArrays, HostCsr
from sparsekit.kernels.arrays import HostMatrix, csr_array

from ...files._assemble import index_dtype
from .._halo import HaloPlan, plan_halo_exchange
from .._ranks import Counts, Ranks


class Numbering:
    """Elements of which this rank has `count`, from the `first`, and all ranks have `whole`."""

    def __init__(self, ranks: Ranks, count: int) -> None:
        self.ranks, self.count = ranks, count
        self.cuts = np.append(0, ranks.all_gather(count).cumsum())
        self.first, self.whole = int(self.cuts[ranks.rank]), int(self.cuts[-1])

    def to_global(self, indices: NDArray[Any]) -> NDArray[Any]:
        return (indices.astype(np.int64) + self.first) % max(self.whole, 1)

    def to_cyclic(self, numbers: NDArray[Any]) -> NDArray[Any]:
        indices = (numbers.astype(np.int64) - self.first) % max(self.whole, 1)
        return indices.astype(index_dtype(self.whole))

    def as_scipy(self, A: HostCsr) -> HostMatrix:
        """A matrix with these columns, at its full width."""
        return csr_array(A[:3], (A.shape[0], self.whole))


class Halo:
    """The other ranks' columns that a matrix refers to, by global `numbers` in rising order.

    `entries` are the places of the indices that do. Only `plan` and what needs it talk to others.
    """

    def __init__(self, columns: Numbering, A: HostCsr) -> None:
        self.columns, self.entries = columns, np.flatnonzero(A.indices >= columns.count)
        foreign = columns.to_global(A.indices[self.entries])
        self.numbers, self._places = np.unique(foreign, return_inverse=True)
        self.width = columns.count + len(self.numbers)

    @cached_property
    def plan(self) -> HaloPlan:
        return plan_halo_exchange(self.columns.ranks, self.numbers, self.columns.cuts)

    @contextmanager
    def localised(self, A: HostCsr) -> Iterator[HostCsr]:
        """That matrix as one process can use it, with the halo's columns after its own.

        Its indices are borrowed and put back, since a copy would cost as much as most operations.
        """
        kept = A.indices[self.entries]
        try:
            yield self._localise(A)
        finally:
            A.indices[self.entries] = kept

    def _localise(self, A: HostCsr) -> HostCsr:
        A.indices[self.entries] = self.columns.count + self._places
        return A._replace(shape=(A.shape[0], self.width))

    def restored(self, A: HostCsr) -> HostCsr:
        """The reverse of `localised`, for any matrix with such columns. It overwrites `A`."""
        count, dtype = self.columns.count, index_dtype(self.columns.whole, len(A.data))
        indices, indptr = (array.astype(dtype, copy=False) for array in A[1:3])
        at = np.flatnonzero(indices >= count)
        indices[at] = self.columns.to_cyclic(self.numbers)[indices[at] - count]
        return CsrArrays(A.data, indices, indptr, (A.shape[0], count))

    def fetch(self, values: NDArray[Any]) -> NDArray[Any]:
        """The halo's elements of a vector."""
        plan = self.plan
        return self.columns.ranks.exchange(values[plan.sent], plan.sends, plan.receives)()

    def extended(self, values: NDArray[Any]) -> NDArray[Any]:
        """A vector with the halo's elements after its own."""
        return np.concatenate([values, self.fetch(values)])

    def overlapped(self, B: HostCsr, columns: Numbering) -> tuple[HostCsr, "Halo"]:
        """`B` with the halo's rows of it below its own, `localised` by the halo that those have."""
        plan = self.plan
        wanted = columns.as_scipy(B)[plan.sent]
        outgoing = wanted.data, columns.to_global(wanted.indices), wanted.indptr
        data, numbers, lengths = send_rows(columns.ranks, outgoing, plan.sends, plan.receives)
        dtype = index_dtype(columns.whole, len(B.data) + len(data))
        tall = CsrArrays(
            np.concatenate([B.data, data]),
            np.concatenate([B.indices, columns.to_cyclic(numbers)], dtype=dtype),
            np.concatenate([B.indptr, len(B.data) + lengths.cumsum()], dtype=dtype),
            (self.width, columns.count),
        )
        further = Halo(columns, tall)
        return further._localise(tall), further


def send_rows(
    ranks: Ranks, arrays: tuple[NDArray[Any], ...], sends: Counts, receives: Counts
) -> tuple[NDArray[Any], ...]:
    """`Ranks.exchange` for the rows of a CSR matrix. Returns values, columns and row lengths."""
    data, numbers, indptr = arrays
    lengths = ranks.exchange(np.diff(indptr).astype(np.int64), sends, receives)()
    counts = _entries(indptr, sends), _entries(np.append(0, lengths.cumsum()), receives)
    return ranks.exchange(data, *counts)(), ranks.exchange(numbers, *counts)(), lengths


def with_entries(
    A: HostCsr, rows: NDArray[Any], indices: NDArray[Any], data: NDArray[Any]
) -> HostCsr:
    """`A` with more entries, at places where it has none."""
    order = np.argsort(rows, kind="stable")
    dtype = np.promote_types(indices.dtype, index_dtype(len(A.data) + len(data)))
    ends, indptr = A.indptr[rows[order] + 1], A.indptr.astype(dtype)
    indptr[1:] += np.bincount(rows, minlength=A.shape[0]).cumsum(dtype=dtype)
    return CsrArrays(
        np.insert(A.data, ends, data[order]),
        np.insert(A.indices.astype(dtype, copy=False), ends, indices[order]),
        indptr,
        A.shape,
    )


def padded(A: HostCsr, height: int) -> HostCsr:
    """`A` with empty rows below, for a kernel that needs a square."""
    indptr = np.pad(A.indptr, (0, height - A.shape[0]), "edge")
    return A._replace(indptr=indptr, shape=(height, A.shape[1]))


def top(A: HostCsr, height: int) -> HostCsr:
    """The first rows, on the same memory."""
    end = A.indptr[height]
    return CsrArrays(A.data[:end], A.indices[:end], A.indptr[: height + 1], (height, A.shape[1]))


def _entries(indptr: NDArray[Any], rows: Counts) -> Counts:
    """How many entries are in each of some runs of rows."""
    return dict(zip(rows, np.diff(indptr[np.cumsum([0, *rows.values()])]).tolist(), strict=True))
