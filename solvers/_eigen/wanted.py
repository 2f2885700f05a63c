"""Which eigenvalues are asked for, in SciPy's terms."""

from typing import Final, NamedTuple

import numpy as np

WHICH: Final = "LM", "SM", "LA", "SA", "BE"


class Wanted(NamedTuple):
    """The `k` that `which` picks among the values `λ − sigma`, or among their `inverted` ones.

    `which` is never "SM", since the smallest in size are the largest once inverted.
    """

    k: int
    which: str
    sigma: float = 0.0
    inverted: bool = False

    @classmethod
    def of(cls, k: int, which: str, sigma: float | None) -> "Wanted":
        """From `eigsh`'s arguments."""
        is_smallest = which == "SM"
        return cls(k, "LM" if is_smallest else which, sigma or 0.0, is_smallest == (sigma is None))

    def order(self, values: np.ndarray) -> np.ndarray:
        """The positions of `values`, from the most wanted to the least."""
        keys = 1 / (values - self.sigma) if self.inverted else values - self.sigma
        if self.which == "BE":
            rising = keys.argsort(kind="stable")
            return np.column_stack([rising[::-1], rising]).ravel()[: len(values)]
        return np.argsort({"LM": -abs(keys), "LA": -keys, "SA": keys}[self.which], kind="stable")

    def best(self, values: np.ndarray) -> np.ndarray:
        """The first `k` of that `order`."""
        return self.order(values)[: self.k]

    def is_end(self, sign: int) -> bool:
        """Whether these are the eigenvalues nearest to zero, if all of them have this `sign`."""
        lowest, highest = ("SA", "LA")[::sign]
        if self.inverted:
            return self.which in ("LM", highest) and sign * self.sigma <= 0
        return self.which == lowest

    def intervals(self, values: np.ndarray, margins: np.ndarray) -> list[tuple[float, float]]:
        """Where there is no other eigenvalue if `values` are the wanted ones, in their `order`.

        They end a margin short of the last value, since that one may be repeated.
        """
        if self.which == "BE":
            ends = enumerate(self._replace(which=which) for which in ("LA", "SA")[: len(values)])
            return [each for i, end in ends for each in end.intervals(values[i::2], margins[i::2])]
        last, margin, sigma = values[-1], margins[-1], self.sigma
        if self.which == "LM":
            reach = abs(last - sigma)
            if self.inverted:
                return [(sigma - reach + margin, sigma + reach - margin)]
            return [(-np.inf, sigma - reach - margin), (sigma + reach + margin, np.inf)]
        is_high = self.which == "LA"
        if not self.inverted:
            return [(last + margin, np.inf) if is_high else (-np.inf, last - margin)]
        low, high = (sigma, last - margin) if is_high else (last + margin, sigma)
        # With too few values on its own side of sigma, the range goes on through infinity.
        return [(low, high)] if (last > sigma) == is_high else [(low, np.inf), (-np.inf, high)]
