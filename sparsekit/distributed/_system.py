"""A matrix spread over the ranks, as the solvers' outer loop and `"auto"` see it."""

import math
from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any, Final

import numpy as np

from sparsekit.kernels import host
from sparsekit.kernels.algebra import CsrArrays
from sparsekit.kernels.arrays import Array, HostMatrix, csr_array, with_data
from sparsekit.kernels.interface import Backend, Speeds
from sparsekit.solvers._auto.survey import Survey
from sparsekit.solvers._rows import double_of
from sparsekit.solvers._scaling import largest, norm, scale_by
from sparsekit.solvers._systems.base import System, stack
from sparsekit.solvers._systems.sample import Profile, Sample
from sparsekit.solvers._systems.sparse import ScaledMatrix, SparseSystem, absolute_product

from .._core.multiply import host_product
from ._backend import DistributedBackend, distributed_backend
from ._halo import DistributedPacked, gather_entries, plan_halo_exchange, split
from ._ranks import Ranks

# A halo exchange or a reduction, with the Python around it, between ranks that are close.
_MESSAGE_SECONDS: Final = 1e-4


class DistributedSystem(System):
    """Its vectors are this rank's `rows` of them, and its norms and sums are those of the whole."""

    serial = ""
    """By which the ranks check that they mean the same matrix."""

    def __init__(self, ranks: Ranks, matrix: HostMatrix, cuts: np.ndarray) -> None:
        """From this rank's rows. Rank i has those from `cuts[i]` to `cuts[i + 1]`."""
        super().__init__("A", (cuts[-1], cuts[-1]), matrix.dtype)
        self.ranks, self.rows = ranks, range(*cuts[ranks.rank : ranks.rank + 2])
        arrays = CsrArrays(matrix.data, matrix.indices, matrix.indptr, matrix.shape)
        far = np.flatnonzero(
            (matrix.indices < self.rows.start) | (matrix.indices >= self.rows.stop)
        )
        self.split = split(arrays, self.rows, far, *host.halo.unique(matrix.indices[far]))
        self.plan = plan_halo_exchange(ranks, self.split.halo, cuts)
        # The rows that reach the halo, whole and in their own order, on the columns they have.
        whole = matrix[self.split.boundary]
        columns, places = host.halo.unique(whole.indices)
        self._boundary_rows = csr_array(
            (whole.data, places, whole.indptr), (whole.shape[0], len(columns))
        )
        self._before, after = np.searchsorted(columns, [self.rows.start, self.rows.stop])
        self._near = columns[self._before : after] - cuts[ranks.rank]
        self.entry_counts = ranks.all_gather(matrix.nnz)
        self.largest_entry = ranks.all_gather(float(largest(matrix.data))).max()
        self.block = SparseSystem("this rank's block of A", self.split.block)
        self.block.largest_entry = self.largest_entry  # On a device it takes the whole's scale.
        self.distributed_backend: Callable[[Backend], DistributedBackend]
        self.distributed_backend = cache(partial(distributed_backend, ranks))
        """One for each device, so that sums of products and of vector steps travel together."""

    @property
    def where(self) -> str:
        """For `Ranks.together`, when an error may number the rows from this rank's first."""
        return f", whose rows count from {self.rows.start}" if self.rows.start else ""

    @cached_property
    def sample(self) -> Sample:
        """The one that a single process would take of the whole, on every rank."""
        split, first = self.split, self.rows.start
        chosen = Sample.choose(self.n, int(self.entry_counts.sum()))
        own = chosen[(first <= chosen) & (chosen < self.rows.stop)] - first
        at = np.flatnonzero(np.isin(split.boundary, own))
        block, rest = split.block[own].tocoo(), split.off_diagonal[at].tocoo()
        data = np.concatenate([block.data, rest.data], dtype=double_of(self.dtype))
        places = np.concatenate([own[block.row], split.boundary[at][rest.row]])
        rows = np.searchsorted(chosen, first + places)
        columns = np.r_[block.col + np.int64(first), split.halo[rest.col]]
        shape = len(chosen), self.n
        return Sample(chosen, gather_entries(self.ranks, data, rows, columns, shape))

    def norm(self, vector: Array) -> float:
        return math.hypot(*self.ranks.all_gather(norm(vector)))

    def total(self, part: Any) -> Any:
        return self.ranks.total(part).item()

    def maximum(self, sizes: Array) -> float:
        return float(self.ranks.all_gather(super().maximum(sizes)).max())

    def multiply(self, dense: np.ndarray) -> np.ndarray:
        """The product on the host, for an operand of the result's type."""
        return self._multiply(host_product, dense)

    def product(self, rows: np.ndarray) -> np.ndarray:
        rows = rows.astype(np.promote_types(rows.dtype, self.dtype), copy=False)
        return stack([self.multiply(row) for row in rows])

    def magnitudes(self, x: Array) -> Array:
        return self._multiply(absolute_product, np.abs(x).astype(float, copy=False))

    def _find_diagonal(self) -> Array | None:
        return self.block.diagonal

    def _place(self, backend: Backend, dtype: np.dtype) -> ScaledMatrix:
        block: Any = self.block.on(backend, dtype)
        rest = self.split.off_diagonal
        values = scale_by(rest.data.astype(np.result_type(self.dtype, dtype)), block.power)
        parts = self.split._replace(off_diagonal=with_data(rest, values))
        devices = self.distributed_backend(backend)
        packed = DistributedPacked(devices, self.plan, parts, dtype, block.packed)
        return ScaledMatrix(packed, block.power)

    def _multiply(self, product: Callable[..., np.ndarray], dense: np.ndarray) -> np.ndarray:
        """Each row is summed in SciPy's order, which near the rounding level decides a verdict."""
        wait = self.plan.fetch(self.ranks, dense)
        out, halo = product(self.split.block, dense), wait()
        if len(halo):
            near = np.concatenate([halo[: self._before], dense[self._near], halo[self._before :]])
            out[self.split.boundary] = product(self._boundary_rows, near)
        return out


class DistributedSurvey(Survey):
    """The facts about the whole matrix that a few reductions give. It is never factored."""

    system: DistributedSystem
    may_factor = False

    @cached_property
    def profile(self) -> Profile:
        counts = self.system.entry_counts
        whole = Profile.of_sample(self.system.sample, int(counts.sum()))
        return whole._replace(share=float(counts.max() / max(counts.sum(), 1)))

    def speeds(self, backend: Backend) -> Speeds:
        """The slowest rank's, which sets the pace."""
        ranks = self.system.ranks
        own = backend.speeds._replace(message_seconds=_MESSAGE_SECONDS * (ranks.size > 1))
        return min(map(Speeds._make, ranks.all_gather(own).tolist()))

    def least_residual(self, b: np.ndarray, dtype: np.dtype) -> float:
        """From rows of zeros, and from the mean of `b` if `A` is Hermitian and annihilates it."""
        system, ones = self.system, np.ones(len(b))
        sizes, sums = system.row_sizes, system.product(ones[None])[0]
        bound = system.norm(b[sizes == 0])
        leaks = system.anywhere((np.abs(sums) > 4 * np.finfo(dtype).eps * sizes).any())
        if leaks or not self.hermitian:
            return bound
        total = system.total(b.sum(dtype=np.promote_types(b.dtype, float)))
        return max(bound, float(abs(total)) / math.sqrt(self.n))
