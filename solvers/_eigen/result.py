"""What the eigensolvers return, or raise."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Final

import numpy as np

from .._result import Status, Verdict

_ADVICE: Final = {
    Status.CONVERGED: "Every true residual meets the tolerance.",
    Status.ITERATION_LIMIT: (
        "The wanted values lie close to others, or are equal in size to them. Raise maxiter, or "
        "for eigsh pass a sigma near them."
    ),
    Status.STAGNATED: (
        "The residuals have stopped falling, or a value that is known to exist was not found. "
        "Loosen rtol, pass a matrix in place of an operator, or move sigma."
    ),
    Status.NON_FINITE: "An infinity or NaN appeared. Check what the operator returns.",
}


@dataclass(frozen=True, eq=False)
class Spectrum(Verdict, Sequence[Any]):
    """What the results share. Each unpacks as SciPy's."""

    residuals: np.ndarray = field(repr=False)
    status: Status
    iterations: int
    method: str
    _parts: ClassVar[tuple[str, ...]]

    @property
    def residual(self) -> float:
        """The largest of the `residuals`."""
        return float(self.residuals.max()) if len(self.residuals) else np.nan

    def __len__(self) -> int:
        return len(self._parts)

    def __getitem__(self, index: Any) -> Any:
        return tuple(getattr(self, name) for name in self._parts)[index]

    def __str__(self) -> str:
        return (
            f"{self.method}: {self.status} after {self.iterations} iterations, relative residual "
            f"{self.residual:.2e}. {_ADVICE[self.status]}"
        )


@dataclass(frozen=True, eq=False)
class EigenResult(Spectrum):
    """Eigenpairs, and the verdict on them. It unpacks as ``values, vectors``.

    Attributes
    ----------
    values : ndarray
        In rising order.
    vectors : ndarray
        A column for each value. They are orthonormal, in the inner product of `M` if there is one,
        and the largest element of each is positive.
    residuals : ndarray
        ``‖A v − λ M v‖ / ‖λ M v‖``, recomputed in double precision from the caller's matrices.
        Where λ is zero to within rounding, the size of `A` takes its place.
    status : Status
    converged : bool
    iterations : int
        Steps, each of which works on a block of vectors.
    method : str
        What found the pairs.

    Examples
    --------
    >>> import sparsekit as sk
    >>> result = sk.eigsh(sk.from_dense([[3.0, 0.0], [0.0, 1.0]]), 1)
    >>> result.values, result.converged
    (array([3.]), True)
    """

    values: np.ndarray
    vectors: np.ndarray = field(repr=False)
    _parts = "values", "vectors"

    @property
    def eigenvalue(self) -> Any:
        """The value that is largest in size."""
        return self.values[abs(self.values).argmax()].item()

    @property
    def eigenvector(self) -> np.ndarray:
        """The vector of `eigenvalue`."""
        return self.vectors[:, abs(self.values).argmax()]


@dataclass(frozen=True, eq=False)
class SvdResult(Spectrum):
    """Singular triplets, and the verdict on them. It unpacks as ``U, s, Vh``.

    Attributes
    ----------
    U, s, Vh : ndarray
        Of shapes (m, k), (k,) and (k, n). `s` falls.
    mean : ndarray or None
        The means of the columns, if they were subtracted.
    residuals : ndarray
        The larger of ``‖A v − s u‖ / s`` and ``‖Aᴴ u − s v‖ / s``, in double precision. Where `s`
        is zero to within rounding, the size of `A` takes its place.
    status, converged, iterations, method
        As in `EigenResult`.

    Examples
    --------
    >>> import sparsekit as sk
    >>> sk.svds(sk.from_dense([[3.0, 0.0], [0.0, -4.0], [0.0, 0.0]]), 1).s
    array([4.])
    """

    U: np.ndarray = field(repr=False)
    s: np.ndarray
    Vh: np.ndarray = field(repr=False)
    mean: np.ndarray | None = field(repr=False)
    _parts = "U", "s", "Vh"
