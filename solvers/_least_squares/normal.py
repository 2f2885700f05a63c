"""Factors of the normal equations, as a preconditioner.

They square the condition number, but only steer: the residuals come from `A` itself. With one step
to a run, that is refinement by the corrected seminormal equations.
"""

from contextlib import suppress
from functools import cached_property
from typing import Any, Final

import numpy as np
import scipy.linalg
import scipy.sparse

from sparsekit.kernels import host
from sparsekit.kernels.arrays import Array, HostMatrix, csr_array

from .._direct import Cost, Factors, analyse, estimate
from .._direct.memory import fits
from .._rows import adopted
from .._systems.rectangular import Rectangular, SparseRectangular

# This part of the diagonal keeps a singular matrix definite, and rounding out of its null space.
_SHIFT: Final = 1e-12
# The terms of a sparse product that take as long as a product with a vector takes for one entry.
_TERM_COST: Final = 6


class NormalEquations:
    """`Aᴴ A + damp² I`, whose diagonal is about `squares`.

    For a wide `A` with no damping it is `A Aᴴ`, which keeps `x` out of the null space. A `gram`
    matrix is factored at once, in its own memory.
    """

    def __init__(self, A: Rectangular, damp: float, squares: np.ndarray) -> None:
        self._A, self._shift = A, max(_SHIFT, A.noise)
        self._diagonal = damp**2 + self._shift * squares
        self.is_wide = A.is_wide and not damp
        self.gain = 1 if self.is_wide else self._shift**-0.5
        """By how much the factors' norm may magnify the rounding of `Aᴴ r`."""
        self.factors: Factors | None = None
        if A.gram is not None and A.is_wide == self.is_wide:
            gram, A.gram = A.gram, None
            np.fill_diagonal(gram, gram.diagonal() + self._added(gram.diagonal()))
            with suppress(np.linalg.LinAlgError):
                self.factors = _Cholesky(gram)

    def costs_under(self, seconds: float) -> bool:
        """Whether the factors can be made, and in less time."""
        return False

    def factor(self) -> bool:
        """Make the factors, and tell whether there was room for them."""
        return self.factors is not None

    def apply(self, x: Any, out: Any, against: Any = None) -> Any:
        A, backend, factors = self._A, self._A.backend, self.factors
        assert factors
        if self.is_wide:  # (Aᴴ A)⁺ = Aᴴ (A Aᴴ)⁻² A
            solved = factors.solve(backend.to_host(A.multiply(x[0])))
            out[...] = self.shortest(backend.adopt(solved[None]))
        else:
            out[...] = adopted(backend, solved := factors.solve(backend.fetch(x)), solved.dtype)
        return None if against is None else backend.dot(against, out)

    def shortest(self, b: Array) -> Array:
        """`Aᴴ (A Aᴴ)⁻¹ b`, for a wide `A`."""
        assert self.factors
        solved = self.factors.solve(self._A.backend.fetch(b)[0])
        return self._A.multiply_adjoint(self._A.backend.to_device(solved))[None]

    def _added(self, diagonal: np.ndarray) -> np.ndarray:
        """To the `diagonal` of the product."""
        if not self.is_wide:
            return np.asarray(self._diagonal)
        return np.asarray(self._shift * np.where(diagonal.real, diagonal.real, 1))


class _Cholesky(Factors):
    def __init__(self, lower: np.ndarray) -> None:
        self._factor = scipy.linalg.cho_factor(lower, True, overwrite_a=True, check_finite=False)
        self.is_real, self.perturbed = lower.dtype.kind != "c", False

    def _substitute(self, b: np.ndarray, transposed: bool) -> np.ndarray:
        assert not transposed
        return np.ascontiguousarray(scipy.linalg.cho_solve(self._factor, b.T, check_finite=False).T)


class SparseEquations(NormalEquations):
    """Formed and factored when that pays."""

    def __init__(self, A: Rectangular, damp: float, squares: np.ndarray) -> None:
        assert isinstance(A, SparseRectangular)
        super().__init__(A, damp, squares)
        self._algebra, self._has_room = A.algebra, True
        self._sides = (A.adjoint_entries, A.entries)[:: -1 if self.is_wide else 1]

    def costs_under(self, seconds: float) -> bool:
        """By ever dearer estimates, each made only if the last one leaves hope."""
        n, speeds = self._sides[0].shape[0], self._A.backend.speeds
        forming = _TERM_COST * 12 * self._terms / speeds.bytes_per_second + 5e-7 * n
        if forming > seconds or not fits(40 * min(self._terms, n**2)):
            return False
        return self._cost.seconds < seconds and fits(self._cost.bytes / 3)

    def factor(self) -> bool:
        if not self.factors and self._has_room and self.costs_under(np.inf):
            try:
                self.factors = analyse(self._matrix).factor(self._matrix)
            except MemoryError:
                self._has_room = False
        return super().factor()

    @cached_property
    def _terms(self) -> float:
        lengths = np.diff(self._A.backend.to_host(self._sides[1].indptr)).astype(float)
        return float((lengths**2).sum())

    @cached_property
    def _matrix(self) -> HostMatrix:
        algebra = self._algebra
        product = host.canonical(algebra.get(algebra.multiply(*self._sides)), self._A.dtype)
        diagonal = self._added(product.diagonal())
        return product + csr_array(scipy.sparse.diags_array(diagonal))

    @cached_property
    def _cost(self) -> Cost:
        return estimate(self._matrix, symmetric=True)
