"""Filling a store and contracting it with densities, on the pool's threads and within a budget."""

import math
from collections.abc import Callable
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from sparsekit.kernels.indexing import offsets_of, rows_of
from sparsekit.kernels.runtime.operands import cache_aligned
from sparsekit.kernels.runtime.pool import get_num_threads

from .._basis import Basis, Evaluator
from .._bounds import block_sizes
from .._kernels import integrals, staircase
from .._kernels.integrals import LANES
from .._kernels.staircase import Panels
from .._staircase import Layout, Pairs
from .._threads import thread_count

DENSITY_MARGIN: Final = 1e-2
"""Recomputed quartets are screened at this fraction of the threshold. An SCF passes differences of
densities, so what is dropped in each iteration adds up."""

# Below this the cutoff falls with the density. A fixed one would keep an SCF's energy jittering
# however small its steps became.
_SMALL_DENSITY: Final = 1e-4
# libcint's estimate of a primitive quartet is no bound, and a shell quartet has thousands of them.
_PRIMITIVE_MARGIN: Final = 5e-8
# Quartets for a thread between two returns to Python, which shows progress and sees Ctrl-C.
_QUARTETS_A_STEP: Final = 1 << 17
# A turn's sums are cleared and added up, which must cost little beside the turn's own work: so many
# recomputed quartets, or so many stored values for each sum.
_QUARTETS_A_TURN: Final = 1 << 14
_VALUES_A_SUM: Final = 64
_MOST_TURNS: Final = 256
# Matrices that NumPy holds for each density while it is split, packed and put together again.
_TEMPORARIES: Final = 8
# The threads' work space gets a quarter of a budget, but at least this: no core idles to save it.
_ALWAYS_AFFORDED: Final = 16e6


class Engine:
    """The kernels' tables and work space for one basis and threshold.

    A contraction is cut into turns, of which `_slots` run at once. Each turn has its own sums,
    which are added in order. The number of turns depends on the problem alone, so the result does
    not depend on the number of threads.
    """

    def __init__(self, basis: Basis, pairs: Pairs, budget: float) -> None:
        self.basis, self.pairs = basis, pairs
        self.cuts = pairs.cuts(pairs.threshold)
        self._n, self._rows = int(basis.starts[-1]), pairs.n_panels * LANES
        self._scratch_nbytes = 8 * (basis.scratch_size() + staircase.scratch_size(self._n))
        sums_nbytes = 8 * (self._rows + self._n**2)
        self._slots = _affordable_slots(budget, self._scratch_nbytes + 2 * sums_nbytes)
        self._density_nbytes = (self._slots + _TEMPORARIES) * sums_nbytes
        # Recomputed integrals serve many densities at once, where a sixteenth of the budget allows.
        self.batch = int(min(max(budget / 16 / self._density_nbytes, 2), 64))

    def workspace(self, *, recomputes: bool) -> int:
        """A bound on the bytes needed beside the integrals and the caller's densities, J and K."""
        # Those of `Pairs`, of the layouts tried while fitting the budget, and of the bounds.
        tables = 96 * len(self.pairs) + 64 * self._rows + 32 * len(self.basis.kinds) ** 2
        scratch = self.basis.optimizer_nbytes + self._slots * self._scratch_nbytes
        return tables + scratch + (self.batch if recomputes else 2) * self._density_nbytes

    def fill(self, layout: Layout, advance: Callable[[int], Any]) -> Panels:
        """Evaluate the quartets of `layout`, telling `advance` how many more are done."""
        panels = empty_panels(layout)
        if not layout.nbytes:
            return panels
        evaluator, done = self._evaluator(), offsets_of(layout.counts)
        start, end, tasks = 0, int(np.searchsorted(done, done[-1])), self._tasks
        tables = evaluator.library, evaluator.scratch(tasks), self.pairs.table, layout.band
        while start < end:
            goal = done[start] + _QUARTETS_A_STEP * tasks
            stop = min(max(int(np.searchsorted(done, goal)), start + 8 * tasks), end)
            integrals.fill(tasks, *tables, panels, np.array([start, stop], np.int64))
            advance(int(done[stop] - done[start]))
            start = stop
        return panels

    def contract(
        self, layout: Layout, panels: Panels, parts: NDArray[np.float64], with_j: bool, with_k: bool
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """J and half of K for at most `batch` densities, each symmetric or antisymmetric."""
        n, functions, packed = self._n, self.pairs.functions, self.pairs.pack(parts)
        totals = np.zeros((len(parts), self._rows + n * n))
        if layout.nbytes:
            values = len(panels.doubles) + len(panels.singles)
            turns = _turns(values // (_VALUES_A_SUM * totals.shape[1]))
            strips = cache_aligned((self._slots, staircase.scratch_size(n)), np.float64)
            for total, part, products in zip(totals, parts, packed, strict=True):
                arguments = panels, functions, part, products, strips, with_k
                self._take_turns(staircase.contract, total, turns, *arguments)
        if missing := int((self.cuts - layout.counts).sum()):
            evaluator = self._evaluator()
            largest = block_sizes(np.maximum, parts, self.basis.starts)
            cutoff = self.pairs.threshold * DENSITY_MARGIN * min(largest.max() / _SMALL_DENSITY, 1)
            libcint = evaluator.library, evaluator.scratch(self._slots)
            quartets = self.pairs.table, layout.band, self.cuts
            densities = functions, parts, packed, largest, cutoff, with_j, with_k
            turns = _turns(missing // _QUARTETS_A_TURN)
            self._take_turns(integrals.contract, totals, turns, *libcint, *quartets, *densities)
        return self.pairs.unpack(totals[:, : self._rows]), totals[:, self._rows :].reshape(-1, n, n)

    def expand(self, panels: Panels) -> NDArray[np.float64]:
        """The integrals in `panels` as one array with eightfold symmetry, zero where absent."""
        pairs, products = self.pairs, math.comb(self._n + 1, 2)
        owners = rows_of(pairs.offsets)
        a, b = pairs.functions[: len(owners)].T.astype(np.int64)
        places = np.where(a >= b, a * (a + 1) // 2 + b, -1)
        weights = np.where(np.equal(*pairs.shells.T), 2.0, 1.0)[owners]
        eri = np.zeros(math.comb(products + 1, 2))
        staircase.expand(self._tasks, panels, places, owners, weights, eri)
        return eri

    def _take_turns(
        self, kernel: Callable[..., None], total: NDArray[np.float64], turns: int, *arguments: Any
    ) -> None:
        slots = np.empty((min(self._tasks, turns), *total.shape))
        for first in range(0, turns, len(slots)):
            sums = slots[: turns - first]
            sums.fill(0)
            kernel(len(sums), first, sums, turns, *arguments)
            for turn in sums:
                total += turn

    def _evaluator(self) -> Evaluator:
        negligible = min(max(self.pairs.threshold, 1e-30), 1e-10) * _PRIMITIVE_MARGIN
        return Evaluator(self.basis, negligible)

    @property
    def _tasks(self) -> int:
        """How many are launched at once now. Nothing else keeps some of the pool's threads idle."""
        allowed = thread_count()
        return self._slots if allowed == get_num_threads() else min(self._slots, allowed)


def empty_panels(layout: Layout) -> Panels:
    """Room for the integrals of `layout`, all zero."""
    doubles = cache_aligned((layout.double_starts[-1],), np.float64)
    singles = cache_aligned((layout.single_starts[-1],), np.float32)
    return Panels(
        doubles, singles, layout.double_starts, layout.single_starts, layout.first_columns
    )


def _affordable_slots(budget: float, each: int) -> int:
    """How many tasks of `each` bytes are launched at once: two for a thread, if they have room."""
    threads, fitting = get_num_threads(), max(budget / 4, _ALWAYS_AFFORDED) / each
    return 2 * threads if fitting >= 2 * threads else min(max(int(fitting), 1), threads)


def _turns(wanted: int) -> int:
    """A power of two, which the usual numbers of threads divide."""
    return min(1 << max(wanted.bit_length() - 1, 0), _MOST_TURNS)
