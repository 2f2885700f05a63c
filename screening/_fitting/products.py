"""The rows of a fitted tensor: the products of two basis functions that survive a threshold.

Fitting projects a product in the operator's own metric, so its row is no longer than the root of
(ab|ab). Fitted integrals therefore obey the Schwarz bounds of the exact ones.
"""

import numpy as np
from numpy.typing import NDArray

from sparsekit.kernels.indexing import offsets_of

from .._kernels.fitting import Partners
from .._staircase import SINGLE_ROUNDING, Pairs, single_level


class Products:
    """The products a >= b of the surviving shell pairs, by falling bound.

    The shell pair `shells[p]` has the rows from `offsets[p]`. The first `n_doubles` rows need
    float64. `rows[a, b]` is a product's row, or the number of rows if it is dropped.
    """

    def __init__(self, bounds: NDArray[np.float64], starts: np.ndarray, threshold: float) -> None:
        pairs, n = Pairs(bounds, starts, threshold), int(starts[-1])
        self.bounds, self.starts, self.threshold = bounds, starts, threshold
        functions = pairs.functions[: pairs.offsets[-1]]
        is_lower = functions[:, 0] >= functions[:, 1]
        self.shells, self.offsets = pairs.shells, offsets_of(is_lower)[pairs.offsets]
        self._a, self._b = functions[is_lower].T
        self.rows = np.full((n, n), len(self), np.int32)
        self.rows[self._a, self._b] = self.rows[self._b, self._a] = np.arange(len(self))
        # An integral is the product of two rows, and each may be rounded.
        self._double_pairs = np.count_nonzero(
            pairs.bounds * bounds.max() > single_level(threshold) / 2
        )
        self.n_doubles = int(self.offsets[self._double_pairs])

    def __len__(self) -> int:
        return len(self._a)

    def partners(self) -> Partners:
        survives = self.rows < len(self)
        functions = np.nonzero(survives)[1].astype(np.int32)
        return Partners(offsets_of(survives.sum(1)), functions, self.rows[survives])

    def lost_fractions(self) -> NDArray[np.float64]:
        """(shells, shells): how much of each pair's rows is lost to dropping or to rounding."""
        lost, (i, j) = np.ones_like(self.bounds), self.shells.T
        is_single = np.arange(len(i)) >= self._double_pairs
        lost[i, j] = lost[j, i] = is_single * SINGLE_ROUNDING * (1 + SINGLE_ROUNDING)
        return lost

    def pack(self, densities: NDArray[np.float64]) -> NDArray[np.float64]:
        """(count, n, n) to (count, rows): what each product multiplies in J."""
        both = densities[:, self._a, self._b] + densities[:, self._b, self._a]
        return np.ascontiguousarray(both * np.where(self._a == self._b, 0.5, 1))

    def unpack(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """(count, rows) to symmetric matrices, (count, n, n)."""
        return np.pad(values, [(0, 0), (0, 1)]).take(self.rows, axis=1)
