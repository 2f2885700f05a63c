"""Scalings that take the units out of a system before a method iterates on it."""

from dataclasses import replace
from typing import Any, Final

import numpy as np

from sparsekit._core.dense import cast
from sparsekit.kernels.arrays import Vectors, dtype_of

from .._driver.run import Setup
from .._methods.diagonal import Diagonal
from .._rows import Rows, beside, double_of, namespace, reciprocal, sizes_of
from .._scaling import exponent, scale_by
from .._systems.base import Action, System

EQUILIBRATION: Final = "equilibration"
"""Stands in for Jacobi where the diagonal has a zero, or is not known."""

# Rows that differ in size by less than this are left as they are.
ALIKE: Final = 1e4


def inverse_scales(system: System) -> Rows:
    """Jacobi's entries for a diagonal with zeros, positive if the matrix is Hermitian.

    A zero gives way to about the diagonal of the Schur complement, `Σ |a_ij|² / |a_jj|`. As a
    preconditioner, this is the symmetric scaling that brings the blocks of a saddle point to size
    1, whatever the units of its fields.
    """
    diagonal = np.zeros(system.n) if system.diagonal is None else system.diagonal
    xp, sizes = namespace(diagonal), sizes_of(diagonal)
    roots = reciprocal(xp.sqrt(sizes))
    scales = sizes if system.is_hermitian() else cast(diagonal, double_of(dtype_of(diagonal)))
    for stand_in in system.magnitudes(roots) ** 2, system.row_sizes, 1:
        scales = xp.where(scales == 0, stand_in, scales)
    most, least = system.maximum(abs(scales)), 1 / system.maximum(1 / abs(scales))
    return 1 / scale_by(scales, -(exponent(most) + exponent(least)) // 2)


def with_rows_scaled(setup: Setup, system: System) -> Setup:
    """`setup` for `W A`, whose rows are alike in size, if those of `A` are not.

    A method that minimises the residual would otherwise attend to the largest rows alone. Rows that
    dwarf their own diagonal entry owe their size to the units of the columns, which a
    preconditioner on the right undoes, so such a matrix is left as it is. So is a preconditioned
    Hermitian one with a full diagonal, where the large rows are mostly good conductors: scaled
    down, they would hide how little flows in and out of them.
    """
    if not system.has_entries or system.diagonal is None:
        return setup
    sizes, diagonal = system.row_sizes, abs(system.diagonal)
    most = system.maximum(sizes)
    is_uneven = system.anywhere(((sizes > 0) & (sizes < most / ALIKE)).any())
    if not is_uneven or system.anywhere(((diagonal > 0) & (diagonal < sizes / ALIKE)).any()):
        return setup
    if setup.M and system.everywhere(diagonal.all()) and system.is_hermitian():
        return setup
    xp = namespace(sizes)
    powers = xp.where(sizes > 0, exponent(most) - xp.frexp(sizes)[1], 0)
    powers = powers.clip(max=np.finfo(setup.dtype).maxexp * 7 // 8)
    weights = xp.exp2(cast(powers, np.dtype(np.float64)))
    backend, dtype, M = setup.backend, setup.dtype, setup.M
    W, inverse = Diagonal(backend, weights, dtype), Diagonal(backend, 1 / weights, dtype)
    return replace(
        setup,
        A=_Product(W, setup.A),
        M=M and (lambda k: _Product(M(k), inverse, backend.zeros(k, len(weights), dtype))),
        left=lambda rows: rows * beside(rows, weights),
    )


class _Product:
    """`left right`, through a `spare` vector unless `left` can work in place."""

    def __init__(self, left: Action, right: Any, spare: Vectors | None = None) -> None:
        self._left, self._right, self._spare = left, right, spare

    @property
    def power(self) -> int:
        return int(self._right.power)

    def apply(self, x: Vectors, out: Vectors, against: Vectors | None = None) -> Any:
        between = out if self._spare is None else self._spare
        self._right.apply(x, between)
        return self._left.apply(between, out, against)
