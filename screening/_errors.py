"""Bounds on what screening and float32 storage change in J and K, from Schwarz bounds alone."""

from collections.abc import Iterable
from typing import Final

import numpy as np
from numpy.typing import NDArray

from ._bounds import block_sizes
from ._staircase import SINGLE_ROUNDING, count_above, single_level

# An allowance, not a proof, for libcint's own accuracy and for summing in double precision.
_DOUBLE_ROUNDING: Final = 2.0**-44
# Bounds more than so many powers of two below the largest share one class.
_CLASSES: Final = 96


class ErrorBounds:
    """For each block of two shells, a bound on the error of its elements in J and in K.

    `sums[i, j]` is the sum of the magnitudes of a density's block, or of its transpose's if that
    is more. A lost quartet (ij|kl) then costs at most `Q[i, j] Q[k, l] sums[k, l]` in J[i, j], and
    `Q[i, j] Q[k, l] sums[j, k]` in K[i, l].
    """

    def __init__(self, bounds: NDArray[np.float64], starts: np.ndarray, dms: np.ndarray) -> None:
        self._bounds, self._starts, self.sums = bounds, starts, block_sizes(np.add, dms, starts)
        self.coulomb, self.exchange = np.zeros_like(bounds), np.zeros_like(bounds)
        self._add_all(_DOUBLE_ROUNDING * self.sums)

    def add_whole(self, part: NDArray[np.float64]) -> None:
        """Count as lost all that `part`, a term of the density, contributes."""
        self._add_all(block_sizes(np.add, part, self._starts))

    def add_below(self, level: float, fraction: float = 1.0) -> None:
        """Count as lost so much of each quartet whose bound is at most `level`."""
        self.coulomb += fraction * self._coulomb_below(level)
        self.exchange += fraction * self._exchange_below(level)

    def add_rounding(self, threshold: float) -> None:
        """Count the rounding of the quartets that a store for `threshold` keeps in float32."""
        self.add_below(single_level(threshold), SINGLE_ROUNDING)

    def add_to_each(self, error: float) -> None:
        """Count so much as lost in every element."""
        self.coulomb += error
        self.exchange += error

    def add_pairs(self, fractions: NDArray[np.float64]) -> None:
        """Count as lost, from each quartet, the `fractions` of its bra and of its ket."""
        lost, bounds = fractions * self._bounds, self._bounds
        self.coulomb += lost * (bounds * self.sums).sum() + bounds * (lost * self.sums).sum()
        one_side = lost @ self.sums @ bounds
        self.exchange += one_side + one_side.T

    def add_quartets(self, chunks: Iterable[np.ndarray]) -> None:
        """Count as lost the quartets in (count, 4) arrays, each with its seven permutations."""
        coulomb, exchange = np.zeros_like(self.coulomb), np.zeros_like(self.exchange)
        for chunk in chunks:
            bra, ket = (chunk[:, 0], chunk[:, 1]), (chunk[:, 2], chunk[:, 3])
            sizes = self._bounds[bra] * self._bounds[ket]
            np.add.at(coulomb, bra, 2 * sizes * self.sums[ket])
            np.add.at(coulomb, ket, 2 * sizes * self.sums[bra])
            for a, b in bra, bra[::-1]:
                for c, d in ket, ket[::-1]:
                    np.add.at(exchange, (a, d), sizes * self.sums[b, c])
        self.coulomb += coulomb + coulomb.T
        self.exchange += exchange + exchange.T

    def largest(self) -> float:
        return float(max(self.coulomb.max(), self.exchange.max()))

    def in_energy(self, coulomb: float = 1 / 2, exchange: float = 1 / 4) -> float:
        """A bound on the error of `coulomb tr(D J) - exchange tr(D K)`."""
        return float((self.sums * (coulomb * self.coulomb + abs(exchange) * self.exchange)).sum())

    def _add_all(self, sums: NDArray[np.float64]) -> None:
        self.coulomb += self._bounds * (self._bounds * sums).sum()
        self.exchange += self._bounds @ sums @ self._bounds

    def _coulomb_below(self, level: float) -> NDArray[np.float64]:
        bounds = self._bounds.ravel()
        order = np.argsort(-bounds)
        terms = (bounds * self.sums.ravel())[order]
        tails = np.append(np.cumsum(terms[::-1])[::-1], 0)
        lost: NDArray[np.float64] = bounds * tails[count_above(bounds, bounds[order], level)]
        return lost.reshape(self._bounds.shape)

    def _exchange_below(self, level: float) -> NDArray[np.float64]:
        """Bras within a factor of two are given the kets that the smallest of them loses."""
        bounds, lost = self._bounds, np.zeros_like(self._bounds)
        lowest = np.frexp(bounds.max())[1] - _CLASSES
        # A class costs two matrix products, so the many bras that lose every ket share one.
        loses_all = bounds * bounds.max() <= level
        classes = np.where(loses_all, lowest - 1, np.maximum(np.frexp(bounds)[1], lowest))
        for power in np.unique(classes[bounds > 0]):
            members = (classes == power) & (bounds > 0)
            kets = bounds * (bounds[members].min() * bounds <= level)
            lost += (bounds * members) @ self.sums @ kets
        return lost
