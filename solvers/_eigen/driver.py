"""Running a method until the true residuals pass, and no wanted eigenvalue is missing."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Final, NamedTuple

import numpy as np

from sparsekit.kernels.arrays import Array

from .._monitor import Monitor
from .._result import Status
from .._scaling import rounding_for
from .space import EPS, SearchError, Space
from .wanted import Wanted

Counter = Callable[[float], int | None]
"""How many eigenvalues lie below a point, if that can be known."""

AIM: Final = 16 * EPS
"""The part of a pair's size at which a method stops, if the tolerance asks for less."""
# Eigenvalues within so many tolerances may pass for one that is repeated.
_CLUSTER: Final = 100


class Pairs(NamedTuple):
    """Approximate eigenpairs. `residuals` are in the units of the `values`."""

    values: np.ndarray
    vectors: Array
    residuals: np.ndarray
    sizes: np.ndarray
    """Those of the terms of each residual, to which its rounding error is proportional."""
    partners: np.ndarray | None = None
    """The longer side's singular vectors, on the host."""


class Problem(ABC):
    """A Hermitian eigenproblem on a `space`.

    `asymmetry` is what rounding has left in its products. `rounding` is the part of a pair's size
    that passes, once a method has done all that it can.
    """

    def __init__(self, space: Space, asymmetry: float) -> None:
        self.space, self.asymmetry, self.rounding = space, asymmetry, rounding_for(asymmetry)

    @abstractmethod
    def extract(self, vectors: Array, wanted: Wanted) -> Pairs:
        """The best wanted pairs in the span of `vectors`, which it may change, measured."""

    def targets(self, pairs: Pairs, rtol: float) -> np.ndarray:
        """The largest residuals that pass."""
        return np.asarray(np.maximum(rtol * abs(pairs.values), self.rounding * pairs.sizes))

    def relative_residuals(self, pairs: Pairs) -> np.ndarray:
        """As the caller is told them."""
        values = abs(pairs.values)
        sizes = np.where(values > self.rounding * pairs.sizes, values, pairs.sizes)
        return np.asarray(pairs.residuals / np.where(sizes > 0, sizes, 1))


def resolution(values: np.ndarray, rtol: float) -> float:
    """The residual that leaves an error of `rtol` times the spread of these Ritz values.

    In a spectrum that is crowded far from zero, any mixture of vectors meets `rtol` itself.
    """
    return float(rtol**0.5 * np.ptp(abs(values)))


class Method(ABC):
    """A way to find the `wanted` eigenvectors."""

    name: str
    wanted: Wanted
    width: float = np.inf
    """The most copies of a repeated eigenvalue that one run is sure to find."""
    count_below: Counter | None = None

    @abstractmethod
    def run(self, locked: Pairs, rtol: float, monitor: Monitor) -> tuple[Array, bool]:
        """Vectors that the `locked` ones lack, and whether its own estimates have converged."""


def search(problem: Problem, method: Method, monitor: Monitor) -> tuple[Pairs, Status]:
    """Run `method`, lock the pairs that pass, and run it again for any that fail or are missing.

    A later run works beside the locked vectors. So it finds further copies of an eigenvalue, and
    small ones that rounding hid while large ones were in play.
    """
    space, rtol = problem.space, monitor.rtol
    pairs = locked = Pairs(np.empty(0), space.empty(0), np.empty(0), np.empty(0))
    while True:
        try:
            found, has_converged = method.run(locked, rtol, monitor)
            if len(found):
                vectors = space.join(locked.vectors, found) if len(locked.values) else found
                pairs = problem.extract(vectors, method.wanted)
        except SearchError as error:
            return pairs, error.status
        if not has_converged:
            return pairs, Status.ITERATION_LIMIT if monitor.is_spent else Status.STAGNATED
        targets = problem.targets(pairs, monitor.rtol)
        passed = np.flatnonzero(pairs.residuals <= targets)
        has_gained = len(passed) > len(locked.values)
        if len(passed) == method.wanted.k:
            has_gained = has_gained or _differ(pairs.values, locked.values, targets)
            is_short = _is_short(method, pairs.values, targets)
            if is_short is None:
                is_short = has_gained and _may_be_short(pairs.values, targets, method.width)
            if not (is_short and has_gained):
                return pairs, Status.STAGNATED if is_short else Status.CONVERGED
        elif not has_gained:
            if rtol < EPS:
                return pairs, Status.STAGNATED
            rtol *= 1e-4  # The method's estimates were too kind.
        values, vectors, residuals, sizes, _ = pairs
        locked = Pairs(
            values[passed], space.take(vectors, passed), residuals[passed], sizes[passed]
        )


def _differ(new: np.ndarray, old: np.ndarray, targets: np.ndarray) -> bool:
    """Whether a value has given way to a better one, and not to its equal or its negative."""
    order = abs(new).argsort()
    return bool((abs(abs(new[order]) - np.sort(abs(old))) > 2 * targets[order]).any())


def _is_short(method: Method, values: np.ndarray, targets: np.ndarray) -> bool | None:
    """Whether the wanted range holds more eigenvalues than these, if they can be counted."""
    if not (count := method.count_below):
        return None
    # The pivots of a shift that is any nearer to an eigenvalue may have the wrong signs.
    distances = np.minimum(abs(values - method.wanted.sigma), np.ptp(values))
    margins = np.maximum(4 * targets, 1e-6 * distances)
    for low, high in method.wanted.intervals(values, margins):
        if low < high:
            if (below := count(low)) is None or (under := count(high)) is None:
                return None
            if under - below > ((low < values + margins / 2) & (values - margins / 2 < high)).sum():
                return True
    return False


def _may_be_short(values: np.ndarray, targets: np.ndarray, width: float) -> bool:
    """Whether a value is repeated as often as the method can see. More of the last are no loss."""
    together = abs(values - values[:, None]) <= _CLUSTER * targets
    is_last = abs(values - values[-1]) <= targets
    return bool((together.sum(0)[~is_last] >= width).any())
