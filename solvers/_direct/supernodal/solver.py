"""The steps of the supernodal solver, and SuperLU for a matrix that defeats its static pivoting."""

import math
from functools import cached_property
from typing import Any, Final

import numpy as np

from sparsekit._core.multiply import host_product
from sparsekit.kernels.arrays import HostMatrix, with_data
from sparsekit.kernels.runtime.pool import get_num_threads

from .. import cost
from ..interface import Analysis, Cost, Factors, Inertia
from ..matching import assign
from ..memory import check_budget
from ..superlu import checked_factors
from . import elimination
from .ordering import HAS_METIS, Graph
from .panels import WIDTH, Panels, lay_out, stored_size
from .pivoting import STAND_IN
from .pivots import WeakRows, find_weak_rows, postpone
from .scaling import Scaled, scale
from .substitution import substitute
from .tree import Tree

# A pivot outside this range may mean that the entries have grown, so the factors are tried out.
_LEAST_PIVOT, _LARGEST_PIVOT = 1e-7, 1e4
# They pass if so many steps of refinement lower a residual so far.
_TRIAL_STEPS, _TRIAL_GAIN = 3, 1e-5
_SHIFT: Final = 1e-10
_ROUND_SECONDS: Final = 0.25


class SupernodalAnalysis(Analysis):
    """The order and the panels of a matrix, after an `exchange` of its rows if it needs one."""

    def __init__(self, matrix: HostMatrix) -> None:
        self.exchange: np.ndarray | None = None
        with np.errstate(all="ignore"):
            scaled = scale(matrix)
            weak = find_weak_rows(scaled)
            if weak.need_exchange:
                known = scaled.matching, scaled.scales
                self.exchange, scales = assign(matrix) if scaled.matching is None else known
                scales = np.stack([scales[0][self.exchange], scales[1]])
                scaled = scale(matrix[self.exchange], scales)
                weak = find_weak_rows(scaled)
        self._kind, self._scales = (matrix.dtype, len(scaled.sides)), scaled.scales
        # The caller can edit the matrix, and the kernels trust the analysis.
        self._pattern = self._graph = matrix.indices.copy(), matrix.indptr.copy()
        pattern = scaled.sides[0]
        if self.exchange is not None or not scaled.has_symmetric_pattern:
            pattern = with_data(pattern, np.ones(pattern.nnz, bool))
            pattern = pattern + pattern.T
            self._graph = pattern.indices, pattern.indptr
        tree, pairs = self._best_tree(pattern, weak)
        self._supernodes = tree.supernodes(weak.rows, pairs)
        self.order, self._size = self._supernodes.order, stored_size(self._supernodes)
        self._unused = {id(matrix): (matrix, scaled)}
        """The first factorisation need not scale the matrix again."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_unused": {}}

    @cached_property
    def panels(self) -> Panels:
        """Made only for factors that fit, since they take memory in proportion."""
        return lay_out(self._graph, self._supernodes)

    @property
    def cost(self) -> Cost:
        return cost.supernodal_cost(len(self.order), self._size, *self._kind)

    def factor(
        self, matrix: HostMatrix, max_bytes: float | None = None, singular: bool = False
    ) -> Factors:
        unused, self._unused = self._unused, {}
        is_fresh = id(matrix) in unused
        if not all(map(np.array_equal, self._pattern, (matrix.indices, matrix.indptr))):
            return SupernodalAnalysis(matrix).factor(matrix, max_bytes, singular)
        with np.errstate(all="ignore"):
            if is_fresh:
                _, scaled = unused.pop(id(matrix))
            else:
                rows = matrix if self.exchange is None else matrix[self.exchange]
                scaled = scale(rows, self._scales)
            if scaled.is_hermitian or not singular:
                kind = matrix.dtype, len(scaled.sides)
                price = cost.supernodal_cost(len(self.order), self._size, *kind)
                check_budget(price.bytes, max_bytes)
                factors = SupernodalFactors(scaled, self, price, _SHIFT if singular else 0.0)
                # Only in a definite matrix can a failure not have been for want of pivoting.
                if factors.is_definite or (not singular and factors.can_be_refined(matrix)):
                    return factors
                del factors
        del scaled
        if not (is_fresh or singular):
            return SupernodalAnalysis(matrix).factor(matrix, max_bytes)
        check_budget(cost.superlu_cost(matrix, self._size).bytes, max_bytes)
        return checked_factors(matrix)

    def _best_tree(self, pattern: HostMatrix, weak: WeakRows) -> tuple[Tree, np.ndarray]:
        """By minimum degree, or by METIS if that leaves so much work that it may pay."""
        graph = Graph(pattern)
        order, pairs = postpone(weak, graph.minimum_degree())
        tree = Tree(pattern, order)
        flops = cost.supernodal_cost(len(order), tree.size, *self._kind).flops
        if HAS_METIS and cost.repays_metis(len(graph.weights), len(graph.indices), flops):
            order, other_pairs = postpone(weak, graph.metis())
            if (other := Tree(pattern, order)).size.flops < tree.size.flops:
                return other, other_pairs
        return tree, pairs


class SupernodalFactors(Factors):
    """The factors of `scaled`, with a `shift` of each diagonal entry away from zero."""

    def __init__(
        self, scaled: Scaled, analysis: SupernodalAnalysis, price: Cost, shift: float
    ) -> None:
        order, exchange = analysis.order, analysis.exchange
        self.analysis, self._panels = analysis, analysis.panels
        rounds = math.ceil(price.factor_seconds / _ROUND_SECONDS)
        self._values, self._inverses = elimination.factor(
            scaled, shift, order, self._panels, self._threads(), rounds
        )
        self.is_real, self._is_hermitian = self._values.dtype.kind != "c", scaled.is_hermitian
        self._rows = order if exchange is None else exchange[order], scaled.scales[0][order]
        self._columns = order, scaled.scales[-1][order]

        replaced = int((self._inverses == STAND_IN).sum())
        negative = int((self._inverses.real < 0).sum()) - replaced
        inertia = Inertia(len(order) - negative - replaced, negative, replaced)
        self.perturbed = bool(replaced or shift)
        self.inertia = inertia if scaled.is_hermitian and exchange is None else None
        is_finite = bool(np.isfinite(self._inverses).all())
        self.is_definite = is_finite and scaled.is_hermitian and 0 in inertia[:2]

    def can_be_refined(self, matrix: HostMatrix) -> bool:
        """Judge by the pivots, or else by a right-hand side in the range of their `matrix`."""
        sizes = np.abs(self._inverses)
        if sizes.min() > 1 / _LARGEST_PIVOT and sizes.max() < 1 / _LEAST_PIVOT:
            return True
        (rows, row_scales), (columns, column_scales) = self._rows, self._columns
        x = np.empty(len(rows), matrix.dtype)
        x[columns] = column_scales * np.random.default_rng(0).uniform(-1, 1, len(rows))
        r = host_product(matrix, x)
        goal = _TRIAL_GAIN * np.abs(row_scales * r[rows]).max()
        for _ in range(_TRIAL_STEPS):
            r -= host_product(matrix, self.solve(r))
            if np.abs(row_scales * r[rows]).max() <= goal:
                return True
        return False

    def _threads(self) -> int:
        return min(get_num_threads(), len(self._panels.first_turn) - 1)

    def _substitute(self, b: np.ndarray, transposed: bool) -> np.ndarray:
        conjugates = transposed and self._is_hermitian and not self.is_real
        b = b.conj() if conjugates else b
        dtype, threads, way = self._values.dtype, self._threads(), -1 if transposed else 1
        b, x = np.require(b, dtype, ["C", "A", "W"]), np.empty(b.shape, dtype)
        given, found = (self._rows, self._columns)[::way]
        factors = *(self._values[0], self._values[-1])[::way], self._inverses
        flags = np.zeros(len(self._panels.height), np.int64), np.zeros(1, np.int64)
        state = np.zeros(b.shape, dtype), *flags, np.empty(threads * (len(b) + 1) * WIDTH, dtype)
        ends = b, *given, x, *found
        substitute(threads, tuple(self._panels), factors, ends, state, self._is_hermitian)
        return x.conj() if conjugates else x
