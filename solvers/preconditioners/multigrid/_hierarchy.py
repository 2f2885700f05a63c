"""The levels of multigrid: Galerkin products in double precision, packed with unit diagonals.

Scaling takes the units out, so that single precision can hold a level whatever the contrast, and
it spares the smoother a vector.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Final, NamedTuple, Self

import numpy as np
import scipy.linalg
import scipy.sparse

from sparsekit._core.dense import cast
from sparsekit.kernels.algebra import CsrArrays, algebra_of
from sparsekit.kernels.arrays import Array, HostMatrix, dtype_of
from sparsekit.kernels.interface import Backend, Packed

from ..._methods.spectrum import SAFETY, estimate_spectrum
from ..._rows import is_on_host, namespace, reciprocal, square_roots
from ..._scaling import largest, norm, scale_by, taming_exponent
from ._coarsening import Coarsening, adjoint, coarsen
from ._near_null_space import relaxed_vector
from ._prolongation import Aggregates, FineLevel, NearNullSpace

# A level this small is inverted outright. From 100 rows on, OpenBLAS wakes threads for that, which
# then spin on our cores. A larger one is inverted if coarsening ends early, and on a GPU, where
# even the smallest level takes hundreds of launches to build.
_COARSEST, _MOST_INVERTED = 96, 500
_MOST_LEVELS: Final = 25
_LANCZOS_STEPS: Final = 10


class Level(NamedTuple):
    """A matrix, a bound on its spectrum, and the transfers to and from the next level, if any."""

    A: Packed
    radius: float
    unknowns: int
    entries: int
    R: Packed | None = None
    P: Packed | None = None


@dataclass(frozen=True)
class Hierarchy:
    """`levels[0].A` is `2**power diag(left) A diag(right)`, for the caller's `A`."""

    backend: Backend
    dtype: np.dtype
    levels: list[Level]
    inverse_norm: float | None
    """If there is one, the last level holds the inverse of its matrix, whose norm this is."""
    left: Array
    right: Array
    power: int
    aggregates: list[Aggregates]

    def repacked(self, backend: Backend, repack: Callable[[Packed, bool], Packed]) -> Self:
        """On another device, by `repack(packed, is_finest)`."""

        def move(packed: Packed | None, is_finest: bool = False) -> Any:
            return packed and repack(packed, is_finest)

        levels = [
            level._replace(A=move(level.A, not depth), R=move(level.R), P=move(level.P))
            for depth, level in enumerate(self.levels)
        ]
        left, right = map(self.backend.to_host, (self.left, self.right))
        return replace(self, backend=backend, levels=levels, left=left, right=right)

    def adjoint(self) -> Self:
        """The hierarchy whose cycle is the conjugate transpose of this one's."""
        algebra, dtype = algebra_of(self.backend), dtype_of(self.left)

        def flip(packed: Packed | None) -> Any:
            return packed and algebra.pack(adjoint(algebra, algebra.put(as_csr(packed))))

        levels = [
            level._replace(A=flip(level.A), R=flip(level.P), P=flip(level.R))
            for level in self.levels
        ]
        left, right = (cast(side.conj(), dtype, copy=True) for side in (self.right, self.left))
        return replace(self, levels=levels, left=left, right=right)


class _Scaling(NamedTuple):
    """The factors that give a matrix a unit diagonal, with zeros where it has a zero."""

    left: Array
    right: Array

    @classmethod
    def of(cls, diagonal: Array) -> "_Scaling":
        right = square_roots(diagonal, is_inverse=True)
        is_positive = dtype_of(diagonal).kind == "f" and bool((diagonal >= 0).all())
        return cls(right if is_positive else reciprocal(diagonal * right), right)


@dataclass(frozen=True)
class Builder:
    """Coarsens matrices on `backend`, and packs their levels as `dtype`."""

    backend: Backend
    dtype: np.dtype
    threshold: float
    hermitian: bool
    singular_below: float
    """Singular values of the coarsest level this far below its largest count as zero."""
    has_own_units: bool
    """Whether a scalar problem's smoothest vector is no constant, and must be found."""

    def build(
        self, A: CsrArrays, diagonal: Array, space: NearNullSpace, earlier: list[Aggregates]
    ) -> Hierarchy:
        """With the `earlier` aggregates, down to the first level that they no longer suit."""
        algebra, aggregates, inverse_norm = algebra_of(self.backend), [], None
        levels: list[Level] = []
        top = algebra.maximum(np.full(1, largest(diagonal)))
        half_power = -taming_exponent(top, np.dtype(np.float32)) // 2
        finest = scaling = _Scaling.of(diagonal)
        for depth in range(_MOST_LEVELS):
            if algebra.total(A.shape[0]) <= (_COARSEST if is_on_host(diagonal) else _MOST_INVERTED):
                break
            level = self._level(A, diagonal, scaling)
            if not levels and self.has_own_units and space.vectors is None:
                ones = namespace(diagonal).ones_like(diagonal)  # This start ignores all units.
                vector = relaxed_vector(level.A, ones, level.radius) * scaling.right
                space = NearNullSpace(1, vector[None])
            kept = earlier[depth] if depth < len(earlier) else None
            step = self._coarsen(
                FineLevel(algebra, A, diagonal, space, level.radius, self.threshold, kept)
            )
            if step is None:
                break
            if step.aggregates is not kept:  # The next level has other unknowns.
                earlier = []
            right = square_roots(diagonal)
            left = right if scaling.left is scaling.right else reciprocal(scaling.left)
            A, diagonal, space = step.A, step.diagonal, step.space
            scaling = _Scaling.of(diagonal)
            R, P = self._pack(step.R, scaling.left, left), self._pack(step.P, right, scaling.right)
            levels.append(level._replace(R=R, P=P))
            aggregates.append(step.aggregates)
            del step, left, right
        if algebra.total(A.shape[0]) > _MOST_INVERTED:
            levels.append(self._level(A, diagonal, scaling))
        else:
            dense = algebra.get(algebra.scale(A, *scaling, dtype_of(diagonal))).toarray()
            inverse = _pseudo_inverse(dense, self.singular_below)
            own = inverse[algebra.own_rows(A.shape[0])].astype(self.dtype)
            packed = algebra.pack(algebra.put(scipy.sparse.csr_array(own)))
            levels.append(Level(packed, 1.0, len(dense), algebra.total(len(A.data))))
            inverse_norm = norm(inverse.ravel())
        right = scale_by(finest.right, half_power)
        left = right if finest.left is right else scale_by(finest.left, half_power)
        return Hierarchy(
            self.backend, self.dtype, levels, inverse_norm, left, right, -2 * half_power, aggregates
        )

    def _coarsen(self, fine: FineLevel) -> Coarsening | None:
        return coarsen(fine)

    def _level(self, A: CsrArrays, diagonal: Array, scaling: _Scaling) -> Level:
        packed, total = self._pack(A, *scaling), algebra_of(self.backend).total
        radius = _radius(self.backend, A, packed, diagonal, self.hermitian)
        return Level(packed, radius, total(A.shape[0]), total(len(A.data)))

    def _pack(self, A: CsrArrays, rows: Array, columns: Array) -> Packed:
        algebra = algebra_of(self.backend)
        return algebra.pack(algebra.scale(A, rows, columns, self.dtype))


def _radius(
    backend: Backend, A: CsrArrays, scaled: Packed, diagonal: Array, hermitian: bool
) -> float:
    """A bound on the spectrum of `D⁻¹ A`: by Lanczos where that is real, or else by Gershgorin."""
    algebra, real = algebra_of(backend), diagonal.real
    everywhere = algebra.everywhere
    if hermitian and (everywhere((real >= 0).all()) or everywhere((real <= 0).all())):
        rows = algebra.own_rows(A.shape[0])
        far = estimate_spectrum(backend, scaled, None, rows, scaled.dtype, _LANCZOS_STEPS)[1]
        return SAFETY * abs(far)
    sizes = algebra.pack(A._replace(data=abs(A.data)))
    inverse = reciprocal(abs(diagonal))
    root = inverse**0.5
    bounds = inverse * sizes.multiply(namespace(root).ones_like(root)), root * sizes.multiply(root)
    return SAFETY * min(map(algebra.maximum, bounds)) or 1.0


def as_csr(packed: Packed) -> HostMatrix:
    """A copy on the host, with sorted rows."""
    return packed.unpack().tocsr().sorted_indices()


def _pseudo_inverse(dense: np.ndarray, cutoff: float) -> np.ndarray:
    """The inverse, leaving out a null space such as a Neumann problem's."""
    if not np.isfinite(dense).all():
        raise ValueError("multigrid's coarse levels overflow, so A does not suit it; use 'ilu'")
    # The SVD is left for singular matrices: its BLAS threads take seconds on a busy machine.
    with suppress(np.linalg.LinAlgError):
        inverse = np.linalg.inv(dense)
        if norm(dense.ravel()) * norm(inverse.ravel()) * cutoff < 1:
            return inverse
    return np.asarray(scipy.linalg.pinv(dense, rtol=cutoff))
