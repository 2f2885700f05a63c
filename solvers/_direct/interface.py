"""What a direct solver offers: the analysis of a pattern, and the factors of values on it."""

from abc import ABC, abstractmethod
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from sparsekit.kernels.arrays import HostMatrix

Trans: TypeAlias = Literal["N", "T", "H"]


class Cost(NamedTuple):
    """What is still to be spent on a factorisation. Times are for the current thread count."""

    flops: float
    bytes: float
    factor_seconds: float
    solve_seconds: float
    """For one right-hand side."""
    analysis_seconds: float = 0.0

    @property
    def seconds(self) -> float:
        """Until the first solution."""
        return self.analysis_seconds + self.factor_seconds + self.solve_seconds


class Inertia(NamedTuple):
    """How many eigenvalues of a Hermitian matrix have each sign, by the signs of its pivots."""

    positive: int
    negative: int
    zero: int
    """The pivots that were too small to tell, and were perturbed."""


class Factors(ABC):
    """The factors of `A`. Several threads may solve with them at once."""

    is_real: bool
    perturbed: bool
    """Whether they are those of a matrix near `A`, so that a solution needs refinement."""
    inertia: Inertia | None = None
    """Known for a Hermitian matrix that was analysed with `needs_inertia`, unless it defeats
    static pivoting."""
    analysis: "Analysis | None" = None
    """The one that they follow, if any. It is new where the earlier one did not suit the values."""

    def solve(self, b: np.ndarray, trans: Trans = "N") -> np.ndarray:
        """New rows in double precision: the `x` of `A x = b`, `Aᵀ x = b` or `Aᴴ x = b` for each.

        `b` is one vector, or k of them as the rows of a (k, n) array.
        """
        rows = np.atleast_2d(b)
        if self.is_real and rows.dtype.kind == "c":
            real, imaginary = np.split(self.solve(np.concatenate([rows.real, rows.imag]), trans), 2)
            x = real + 1j * imaginary
        elif trans == "H" and not self.is_real:
            x = self._substitute(rows.conj(), transposed=True).conj()
        else:
            x = self._substitute(rows, transposed=trans != "N")
        return np.reshape(x, b.shape)

    @abstractmethod
    def _substitute(self, b: np.ndarray, transposed: bool) -> np.ndarray:
        """`solve` for (k, n) rows, which are real if the factors are."""


class Transposed(Factors):
    """The factors of `Aᵀ`, or of its `conjugate`, on the memory of those of `A`."""

    def __init__(self, factors: Factors, conjugate: bool) -> None:
        self._factors, self.is_real, self.perturbed = factors, factors.is_real, factors.perturbed
        self._conjugate = conjugate

    def _substitute(self, b: np.ndarray, transposed: bool) -> np.ndarray:
        if self._conjugate:
            return self._factors._substitute(b.conj(), not transposed).conj()
        return self._factors._substitute(b, not transposed)


class Analysis(ABC):
    """All the work that depends on the pattern alone, or only loosely on the values."""

    @property
    @abstractmethod
    def cost(self) -> Cost:
        """That of factoring the matrix that was analysed."""

    @abstractmethod
    def factor(
        self, matrix: HostMatrix, max_bytes: float | None = None, singular: bool = False
    ) -> Factors:
        """The factors of the matrix that was analysed, or of other values on its pattern.

        Those of a singular matrix are `perturbed`, unless rounding hides that it is one. `singular`
        is for when they have failed, and gives others, which may be slower. Raises `MemoryError` if
        they would take more than the `memory.budget` for `max_bytes`, and `ValueError` if there are
        none.
        """
