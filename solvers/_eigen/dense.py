"""LAPACK, for a space that a Krylov basis would fill anyway."""

from collections.abc import Callable

import numpy as np
import scipy.linalg

from sparsekit._core.memory import require_memory
from sparsekit.kernels.arrays import Array

from .._monitor import Monitor
from .driver import Method, Pairs
from .lanczos import Transform
from .space import INDEFINITE_M, Space
from .wanted import Wanted


class Dense(Method):
    """The eigenvectors of the matrix that `multiply` applies, or of an `inverse` of it.

    An inverse begins with `M`, so it is known from the `unknowns` that have mass.
    """

    name = "dense"

    def __init__(
        self,
        space: Space,
        multiply: Callable[[Array, Array], object],
        wanted: Wanted,
        inverse: Transform | None = None,
        unknowns: np.ndarray | None = None,
    ) -> None:
        self._space, self._multiply, self.wanted, self._inverse = space, multiply, wanted, inverse
        self._unknowns = np.arange(space.n) if unknowns is None else unknowns

    def run(self, locked: Pairs, rtol: float, monitor: Monitor) -> tuple[Array, bool]:
        space, inverse, known = self._space, self._inverse, len(locked.values)
        nbytes = 6 * len(self._unknowns) * space.n * space.dtype.itemsize
        require_memory(nbytes, f"a dense problem of {space.n:,} unknowns", "ask for a smaller k")
        units = (self._unknowns[:, None] == np.arange(space.n)).astype(space.dtype)
        V = space.backend.adopt(units)
        if space.M:  # Or mixing the vectors would lose the slight masses beside the large.
            masses = abs(space.gram(V, self._weighted(V)).diagonal())
            V = space.combined(V, np.diag(masses**-0.5))
        if known:
            V = space.combined(V, scipy.linalg.qr(space.gram(V, self._weighted(locked.vectors)))[0])
            V = V[known:]
        images, weighted = space.empty(len(V)), self._weighted(V)
        self._multiply(V, images)
        H = space.gram(weighted if inverse else V, images)
        try:
            theta, S = scipy.linalg.eigh(H, space.gram(V, weighted) if space.M else None)
        except np.linalg.LinAlgError as error:
            raise ValueError(INDEFINITE_M) from error
        monitor.step(0)
        wanted = inverse.of_theta if inverse else self.wanted
        others = inverse.theta(locked.values) if inverse else locked.values
        best = wanted.best(np.concatenate([others, theta]))
        # The images of the vectors are one step of inverse iteration better.
        found = space.combined(images if inverse else V, S[:, best[best >= known] - known])
        return found, True

    def _weighted(self, vectors: Array) -> Array:
        return self._space.image(self._space.M, vectors)
