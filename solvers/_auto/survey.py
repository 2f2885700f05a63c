"""What `"auto"` knows about a matrix. Each fact is found when it is first asked for."""

from contextlib import suppress
from functools import cached_property, partial
from typing import Final

import numpy as np
from scipy.sparse.csgraph import connected_components

from sparsekit.kernels.interface import Backend, Speeds

from .._direct import Analysis, Cost, analyse_if_small
from .._direct.cost import predicted
from .._direct.memory import fits
from .._direct.supernodal.solver import SupernodalAnalysis
from .._scaling import norm
from .._systems.base import System
from .._systems.sample import Profile
from .._systems.sparse import sharing_indices
from .equilibration import EQUILIBRATION

# Beyond so many, a sample of the rows is a quicker way to choose than a pass over them all.
_MOST_SMALL_ROWS: Final = 10_000


class Survey:
    """Size, symmetry, diagonal and fill of a system. `max_bytes` is the caller's `max_memory`."""

    may_factor = True

    def __init__(self, system: System, max_bytes: float | None) -> None:
        self.system, self.n, self.max_bytes = system, system.n, max_bytes
        self.analysis: Analysis | None = None

    def has_room_for(self, nbytes: float) -> bool:
        """Whether factors of this size are within the budget."""
        return fits(nbytes, self.max_bytes)

    @cached_property
    def hermitian(self) -> bool:
        return self.system.is_hermitian()

    @cached_property
    def has_one_sign(self) -> bool:
        """Whether the real parts of the diagonal have, or are not known."""
        if (diagonal := self.system.diagonal) is None:
            return True
        everywhere = self.system.everywhere
        return everywhere((diagonal.real > 0).all()) or everywhere((diagonal.real < 0).all())

    @cached_property
    def may_be_saddle_point(self) -> bool:
        """Whether the diagonal has zeros or both signs, and is not all zeros."""
        if self.has_one_sign or (diagonal := self.system.diagonal) is None:
            return False
        return self.system.anywhere(diagonal.any())

    @property
    def may_be_definite(self) -> bool:
        """Whether it is Hermitian with a diagonal of one sign, as a definite matrix must be."""
        return self.has_one_sign and self.hermitian

    @cached_property
    def diagonal_scaling(self) -> str | None:
        """The preconditioner that needs only the diagonal, if that can be had."""
        if (diagonal := self.system.diagonal) is None:
            return None
        is_full = self.has_one_sign or self.system.everywhere(diagonal.all())
        return "jacobi" if is_full else EQUILIBRATION

    @cached_property
    def profile(self) -> Profile:
        home = self.system.home
        return Profile.of(home, self.system.entries_on(home))

    def speeds(self, backend: Backend) -> Speeds:
        """Those by which to estimate costs on a device."""
        return backend.speeds

    @property
    def factor_cost(self) -> Cost:
        """By the analysis if there is one, and otherwise by an estimate."""
        analysis = self.analysis or self._small
        return analysis.cost if analysis else self._estimate

    def is_factored_within(self, seconds: float) -> bool:
        """Whether the matrix is so small that its factors fit, and take no longer than this."""
        if not self.may_factor or self.n > _MOST_SMALL_ROWS:
            return False
        self.analysis = self.analysis or self._small
        cost = self.analysis.cost if self.analysis else None
        return cost is not None and cost.seconds <= seconds and self.has_room_for(cost.bytes)

    def analyse(self) -> bool:
        """Make the `analysis`, and tell whether there was room for it."""
        with suppress(MemoryError):
            if self.analysis is None:
                self.analysis = self._small or SupernodalAnalysis(self.system.entries())
        return self.analysis is not None

    @cached_property
    def _small(self) -> Analysis | None:
        return analyse_if_small(self.system.entries())

    @cached_property
    def _estimate(self) -> Cost:
        return predicted(self.system.entries(), self.hermitian)

    def least_residual(self, b: np.ndarray, dtype: np.dtype) -> float:
        """A lower bound on `‖b − A x‖` for any `x`, taking what `dtype` rounds away for zero.

        It comes from rows of zeros, and from the parts of `A` whose columns sum to zero: pure
        Neumann problems, graph Laplacians and Markov chains. The entries of `A x` there sum to zero
        too, so the mean of `b` is out of reach.
        """
        if not self.system.has_entries:
            return 0.0
        empty, imbalance = self._sums
        leaks, bound = imbalance > np.finfo(dtype).eps, norm(b[empty])
        if leaks.all():
            return bound
        parts = self._parts
        totals = np.zeros(parts.max() + 1, np.promote_types(b.dtype, float))
        np.add.at(totals, parts, b)
        means = totals / np.sqrt(np.bincount(parts))
        return max(bound, norm(means[np.bincount(parts, leaks) == 0]))

    @cached_property
    def _sums(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows of zeros, and the ε from which rounding explains the sum of each column."""
        matrix = self.system.entries()
        values, column_sums = matrix.data, partial(np.bincount, matrix.indices, minlength=self.n)
        terms, sizes, sums = column_sums(), column_sums(np.abs(values)), column_sums(values.real)
        if values.dtype.kind == "c":
            sums = np.hypot(sums, column_sums(values.imag))
        # A graph's hubs have thousands of terms. Allow the worst case for our own sum in double
        # precision, where equal weights all round one way, and the usual case for the caller's.
        excess = np.abs(sums) / (sizes + (sizes == 0)) - terms * np.finfo(float).eps / 2
        kept_before = matrix.indptr - np.searchsorted(np.flatnonzero(values == 0), matrix.indptr)
        return np.flatnonzero(np.diff(kept_before) == 0), excess / (2 + np.sqrt(terms))

    @cached_property
    def _parts(self) -> np.ndarray:
        """For each unknown, the number of the connected part that it is in."""
        matrix = self.system.entries()
        graph = sharing_indices(matrix, np.ones(matrix.nnz)) if matrix.data.all() else matrix != 0
        return np.asarray(connected_components(graph, connection="weak")[1])
