"""How a rank names the columns of a matrix whose rows are spread, and how it reaches others' rows.

A rank numbers the columns *cyclically*: its own from 0, then those of the later ranks, then those
of the earlier. Its `CsrArrays` have the shape of its own rows and columns, and an index beyond that
is another rank's. So a matrix that is made from local numbers is valid as it stands.
"""

import itertools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from sparsekit.kernels import host
from sparsekit.kernels.algebra import CsrArrays, HostCsr
from sparsekit.kernels.arrays import csr_array
from sparsekit.kernels.indexing import index_dtype, offsets_of

from .._halo import HaloPlan, plan_halo_exchange
from .._ranks import Counts, Ranks


class Numbering:
    """Elements of which this rank has `count`, from the `first`, and all ranks have `whole`."""

    def __init__(self, ranks: Ranks, count: int) -> None:
        self.ranks, self.count = ranks, count
        self.cuts = offsets_of(ranks.all_gather(count))
        self.first, self.whole = int(self.cuts[ranks.rank]), int(self.cuts[-1])

    def to_global(self, indices: np.ndarray) -> np.ndarray:
        return self._rotated(indices, self.whole - self.first)

    def to_cyclic(self, numbers: np.ndarray) -> np.ndarray:
        return self._rotated(numbers, self.first)

    def _rotated(self, numbers: np.ndarray, first: int) -> np.ndarray:
        """`(numbers - first) % whole`, without the divisions."""
        rotated = np.subtract(numbers, first, dtype=index_dtype(self.whole))
        return np.asarray(rotated + (rotated < 0) * rotated.dtype.type(self.whole))


class Halo:
    """The other ranks' columns that a matrix refers to, by global `numbers` in rising order.

    The `entries` that do are in the columns `numbers[places]`. Only `plan` and its users talk.
    """

    def __init__(self, columns: Numbering, A: HostCsr) -> None:
        self.columns, self.entries = columns, np.flatnonzero(A.indices >= columns.count)
        self._cyclic = A.indices[self.entries]
        self.numbers, self.places = host.halo.unique(self._cyclic, columns.to_global)
        self.width = columns.count + len(self.numbers)

    @cached_property
    def plan(self) -> HaloPlan:
        return plan_halo_exchange(self.columns.ranks, self.numbers, self.columns.cuts)

    @contextmanager
    def localised(self, A: HostCsr) -> Iterator[HostCsr]:
        """That matrix as one process can use it, with the halo's columns after its own.

        Its indices are borrowed and put back, since a copy would cost as much as most operations.
        """
        try:
            yield self._localise(A)
        finally:
            A.indices[self.entries] = self._cyclic

    def _localise(self, A: HostCsr) -> HostCsr:
        A.indices[self.entries] = np.add(self.places, self.columns.count, dtype=A.indices.dtype)
        return A._replace(shape=(A.shape[0], self.width))

    def restored(self, A: HostCsr) -> HostCsr:
        """The reverse of `localised`, for any matrix with such columns. It overwrites `A`."""
        count, dtype = self.columns.count, index_dtype(self.columns.whole, len(A.data))
        indices, indptr = (array.astype(dtype, copy=False) for array in A[1:3])
        at = np.flatnonzero(indices >= count)
        indices[at] = self.columns.to_cyclic(self.numbers)[indices[at] - count]
        return CsrArrays(A.data, indices, indptr, (A.shape[0], count))

    def extended(self, values: np.ndarray) -> np.ndarray:
        """A vector with the halo's elements after its own."""
        return np.concatenate([values, self.plan.fetch(self.columns.ranks, values)()])

    def overlapped(self, B: HostCsr, columns: Numbering) -> tuple[HostCsr, "Halo"]:
        """`B` with the halo's rows of it below its own, `localised` by the halo that those have."""
        plan = self.plan
        wanted = csr_array(B[:3], (B.shape[0], columns.whole))[plan.sent]
        wanted = CsrArrays(wanted.data, wanted.indices, wanted.indptr, B.shape)
        data, indices, indptr, _ = send_rows(columns, wanted, plan.sends, plan.receives)
        dtype = index_dtype(columns.whole, len(B.data) + len(data))
        tall = CsrArrays(
            np.concatenate([B.data, data]),
            np.concatenate([B.indices, indices], dtype=dtype),
            np.concatenate([B.indptr, len(B.data) + indptr[1:]], dtype=dtype),
            (self.width, columns.count),
        )
        further = Halo(columns, tall)
        return further._localise(tall), further


class Halos:
    """Finds a pattern's `Halo` once, with its plan, for as long as its indices live."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self._serials = ranks, itertools.count(1)
        self._known: dict[tuple[int, int], tuple[int, Halo]] = {}

    def of(self, A: HostCsr) -> Halo:
        serial, halo = self._known.get(key := (id(A.indices), A.shape[1]), (0, None))
        # Two patterns may share an array on some ranks only.
        if (self.ranks.all_gather(serial) != serial).any() or halo is None:
            halo = Halo(Numbering(self.ranks, A.shape[1]), A)
            self._known[key] = next(self._serials), halo
            weakref.finalize(A.indices, self._known.pop, key, None)
        return halo


def send_rows(columns: Numbering, A: HostCsr, sends: Counts, receives: Counts) -> HostCsr:
    """`Ranks.exchange` for the rows of a matrix."""
    exchange = columns.ranks.exchange
    indptr = offsets_of(exchange(np.diff(A.indptr).astype(np.int64), sends, receives)())
    counts = _entries(A.indptr, sends), _entries(indptr, receives)
    data = exchange(A.data, *counts)()
    indices = columns.to_cyclic(exchange(columns.to_global(A.indices), *counts)())
    return CsrArrays(data, indices, indptr, (len(indptr) - 1, columns.count))


def padded(A: HostCsr, height: int) -> HostCsr:
    """`A` with empty rows below, for a kernel that needs a square."""
    indptr = np.pad(A.indptr, (0, height - A.shape[0]), "edge")
    return A._replace(indptr=indptr, shape=(height, A.shape[1]))


def top(A: HostCsr, height: int) -> HostCsr:
    """The first rows, on the same memory."""
    end = A.indptr[height]
    return CsrArrays(A.data[:end], A.indices[:end], A.indptr[: height + 1], (height, A.shape[1]))


def _entries(indptr: np.ndarray, rows: Counts) -> Counts:
    """How many entries are in each of some runs of rows."""
    return dict(zip(rows, np.diff(indptr[np.cumsum([0, *rows.values()])]).tolist(), strict=True))
