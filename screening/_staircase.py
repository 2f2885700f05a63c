"""Which quartets lie above a level, and where a store keeps them. Nothing here needs integrals.

With shell pairs sorted by falling bound, the quartets of pair p whose bound is above a level are
its first few. The pair × pair matrix of survivors is then a staircase, described by one cut a row.
"""

import math
from functools import cached_property
from typing import Final

import numpy as np
from numpy.typing import NDArray

from sparsekit.kernels.indexing import offsets_of, rows_of

from ._kernels.integrals import LANES, PairTable

SINGLE_ROUNDING: Final = 2.0**-24
"""The largest relative error of rounding to float32."""

# Beneath this, float32's rounding is absolute, and no longer relative.
_SMALLEST_SINGLE: Final = float(np.finfo(np.float32).smallest_subnormal)
# A partial store grows from the largest integrals in float32, but from no lower than this: at a
# tight threshold, those are so small that a density would screen them away.
_LOWEST_PIVOT: Final = 1e-3


class Pairs:
    """The shell pairs (i >= j) with a quartet above `threshold`, by falling bound.

    `bounds` has one for each of them, and `matrix` is the whole of `Q`.
    """

    def __init__(self, bounds: NDArray[np.float64], starts: np.ndarray, threshold: float) -> None:
        first, second = np.nonzero(np.tril(bounds * bounds.max() > threshold))
        order = np.argsort(-bounds[first, second], kind="stable")
        first, second, sizes = first[order], second[order], np.diff(starts)
        self.matrix, self.starts, self.threshold = bounds, starts, threshold
        self.shells = np.column_stack([first, second]).astype(np.int32)
        self.bounds: NDArray[np.float64] = bounds[first, second]
        self.offsets = offsets_of(sizes[first] * sizes[second])

    def __len__(self) -> int:
        return len(self.bounds)

    @property
    def table(self) -> PairTable:
        return PairTable(self.shells, self.bounds, self.offsets)

    @property
    def n_panels(self) -> int:
        return -(-int(self.offsets[-1]) // LANES)

    def cuts(self, level: float) -> NDArray[np.int64]:
        """For each pair p, how many pairs q <= p have `bounds[p] * bounds[q] > level`."""
        return np.minimum(count_above(self.bounds, self.bounds, level), np.arange(1, len(self) + 1))

    @cached_property
    def functions(self) -> NDArray[np.int32]:
        """(rows, 2): the two functions of each product, the first varying fastest.

        The rows that fill up the last panel name function 0, and hold only zeros.
        """
        pair = rows_of(self.offsets)
        first, second = self.shells[pair].T
        slow, fast = np.divmod(
            np.arange(len(pair)) - self.offsets[pair], np.diff(self.starts)[first]
        )
        functions = np.zeros((self.n_panels * LANES, 2), np.int32)
        functions[: len(pair), 0] = self.starts[first] + fast
        functions[: len(pair), 1] = self.starts[second] + slow
        return functions

    def row_lengths(self, cuts: NDArray[np.int64]) -> NDArray[np.int64]:
        """(panels, LANES): the columns that each row has under `cuts`."""
        lengths = np.zeros(self.n_panels * LANES, np.int64)
        lengths[: self.offsets[-1]] = np.repeat(self.offsets[cuts], np.diff(self.offsets))
        return lengths.reshape(-1, LANES)

    def pack(self, densities: np.ndarray) -> np.ndarray:
        """(..., n, n) to (..., rows): what each product of two functions multiplies in J."""
        i, j = self.functions.T
        return np.ascontiguousarray(densities[..., i, j] + densities[..., j, i])

    def unpack(self, sums: np.ndarray) -> np.ndarray:
        """(..., rows) to (..., n, n): J from its sums for each product."""
        n, rows = self.starts[-1], self.offsets[-1]
        i, j = self.functions[:rows].T
        half = np.zeros((*sums.shape[:-1], n, n), sums.dtype)
        half[..., i, j] = sums[..., :rows]
        whole: np.ndarray = half + half.mT
        return whole


class Layout:
    """The panels of a store that holds the quartets with `level < bound <= ceiling`.

    For pair p, those are with the pairs from `band[0][p]` up to `band[1][p]`.
    """

    def __init__(self, pairs: Pairs, level: float, ceiling: float = math.inf) -> None:
        self.level, self.ceiling = level, ceiling
        self.band = skips, cuts = pairs.cuts(ceiling), pairs.cuts(level)
        self.counts = cuts - skips
        in_double = pairs.cuts(max(level, single_level(pairs.threshold)))
        # Rows that hold nothing must not stretch their panel.
        stops = pairs.row_lengths(cuts * (self.counts > 0))
        last = stops.max(1)
        first = np.where(stops > 0, pairs.row_lengths(skips), last[:, None]).min(1)
        middle = np.maximum(pairs.row_lengths(in_double * (self.counts > 0)).max(1), first)
        self.first_columns = first
        self.double_starts = offsets_of(LANES * (middle - first))
        self.single_starts = offsets_of(LANES * (last - middle))
        self.nbytes = int(8 * self.double_starts[-1] + 4 * self.single_starts[-1])

    def within(self, pairs: Pairs, budget: float) -> "Layout":
        """The part of this layout that saves the most time in `budget` bytes.

        That is a band of middling integrals. The largest take twice the room, being in float64,
        and the smallest are those that a density screens away. The band grows downwards first.
        """
        if self.nbytes <= max(budget, 0):
            return self
        pivot = min(max(single_level(pairs.threshold), _LOWEST_PIVOT, self.level), self.ceiling)
        best = Layout(pairs, self.level, pivot)
        if upwards := best.nbytes <= budget:
            fits, overflows = pivot, min(self.ceiling, pairs.bounds[0] ** 2)
        else:
            best, fits, overflows = Layout(pairs, pivot, pivot), pivot, max(self.level, 1e-100)
        while budget > 0 and abs(math.log(fits / overflows)) > 1e-3:
            edge = math.sqrt(fits * overflows)
            trial = Layout(pairs, self.level, edge) if upwards else Layout(pairs, edge, pivot)
            if trial.nbytes <= budget:
                best, fits = trial, edge
            else:
                overflows = edge
        return best


def single_level(threshold: float) -> float:
    """The bound up to which rounding to float32 changes an integral by at most `threshold`."""
    return threshold / SINGLE_ROUNDING if threshold > 8 * _SMALLEST_SINGLE else 0.0


def count_above(
    factors: NDArray[np.float64], falling: NDArray[np.float64], level: float
) -> NDArray[np.int64]:
    """For each factor, how many of `falling` give a product above `level`.

    This bisects on the products themselves, since a quotient rounds differently at a tie.
    """
    counts = np.zeros(len(factors), np.int64)
    for bit in reversed(range(len(falling).bit_length())):
        trial = np.minimum(counts + (1 << bit), len(falling))
        counts = np.where(factors * falling[trial - 1] > level, trial, counts)
    return counts
