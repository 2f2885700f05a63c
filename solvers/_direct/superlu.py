"""SuperLU, for small matrices and for those that need its pivoting. It takes one thread."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Final

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import spilu, splu

from sparsekit.kernels.arrays import HostMatrix
from sparsekit.kernels.indexing import rows_of

from .interface import Factors
from .matching import assign, can_fill_diagonal
from .memory import calling_superlu

# Tried in turn on the diagonal of a matrix whose entries are at most 1, until it can be factored.
_SHIFTS: Final = (0.0, 1e-10, 1e-6, 1e-2)
# A solution this much larger than one that is known has run off along a null vector.
_BLOWN_UP: Final = 1e4
# The root of ε: with less, rounding errors would be magnified into the null space.
_DAMPING: Final = 1e-8
_MOST_SCALING_ROUNDS: Final = 12
_LONGEST_ROW: Final = 1000
# The dense columns that it works on at a time. Its own 20 take a small matrix up to half as long
# again, gain a tenth on a large solid, and for 10⁷ rows would take over 3 GB.
_PANEL: Final = 4


@dataclass
class _ScaledFactors(Factors):
    """`lu` factors `(R A C)[order]`, where the diagonals R and C are the two `scales`."""

    lu: Any
    scales: np.ndarray
    perturbed: bool
    is_real: bool
    order: np.ndarray | slice

    def _substitute(self, b: np.ndarray, transposed: bool) -> np.ndarray:
        R, C = self.scales
        with calling_superlu():
            if not transposed:
                return np.asarray(C * self.lu.solve((R * b)[:, self.order].T).T)
            x = self.lu.solve((C * b).T, "T").T
        x[:, self.order] = x.copy()
        return np.asarray(R * x)


def complete_factors(matrix: HostMatrix, singular: bool = False) -> Factors:
    """LU with threshold pivoting. The factors of a singular matrix are those of one nearby.

    Rounding can leave tiny pivots in place of zero ones. `singular` shifts in any case.
    """
    scaled, scales = _equilibrate(matrix)
    # Where the pivots are likely to stay on the diagonal, an order of `A + Aᵀ` fills in less.
    is_unsuited = _has_weak_diagonal(scaled) or has_dense_row(matrix) or has_dense_row(scaled)
    factor = _lu if is_unsuited else _symmetric_lu
    return _factor_or_shift(scaled, scales, factor, _singular_lu, _SHIFTS[singular:])


def checked_factors(matrix: HostMatrix) -> Factors:
    """The `complete_factors`, shifted only if they would otherwise blow a solution up."""
    return _factor_or_shift(*_equilibrate(matrix), _steady_lu, _singular_lu)


def incomplete_factors(matrix: HostMatrix, drop_tol: float, fill_factor: float) -> Factors:
    """Threshold ILU, after matching large entries onto a diagonal that has small ones."""
    scaled, scales = _equilibrate(matrix)
    order: np.ndarray | slice = slice(None)
    if _has_weak_diagonal(scaled):
        scaled = scaled[order := assign(matrix)[0]]
    options = {"diag_pivot_thresh": 0.01, "panel_size": _PANEL}
    ilu = partial(spilu, drop_tol=drop_tol, fill_factor=fill_factor, **options)
    factors = _factor_or_shift(scaled, scales, ilu, lambda A, shift: ilu(A + shift))
    return replace(factors, perturbed=True, order=order)


def _factor_or_shift(
    columns: HostMatrix,
    scales: np.ndarray,
    factor: Callable[[Any], Any],
    factor_shifted: Callable[[Any, Any], Any],
    shifts: tuple[float, ...] = _SHIFTS,
) -> _ScaledFactors:
    """The factors of a scaled CSC matrix, with the first shift that gives any."""
    diagonal, is_real = columns.diagonal(), columns.dtype.kind != "c"
    signs = np.where(diagonal.real < 0, -1.0, 1.0)
    for shift in shifts:
        # SuperLU reads out of bounds, and may crash, when a column has no row left to pivot on.
        if not (shift or diagonal.all() or can_fill_diagonal(columns)):
            continue
        with suppress(RuntimeError), calling_superlu():
            if shift:
                lu = factor_shifted(columns, scipy.sparse.diags_array(shift * signs))
            else:
                lu = factor(columns)
            if np.isfinite(lu.solve(signs.astype(columns.dtype))).all():
                return _ScaledFactors(lu, scales, bool(shift), is_real, slice(None))
    raise ValueError("A is singular, and has no factors even after a shift of its diagonal")


def has_dense_row(matrix: HostMatrix) -> bool:
    """Whether a CSR row or CSC column is too long for a band, and for SciPy's quadratic orders."""
    return bool(np.diff(matrix.indptr).max() > _LONGEST_ROW)


def _has_weak_diagonal(scaled: HostMatrix) -> bool:
    """Whether an entry is within ten times the 0.01 at which a pivot leaves the diagonal."""
    return bool(np.abs(scaled.diagonal()).min() < 0.1)


def _lu(columns: HostMatrix) -> Any:
    return splu(columns, diag_pivot_thresh=0.1, panel_size=_PANEL)


def _symmetric_lu(columns: HostMatrix) -> Any:
    mode = {"SymmetricMode": True}
    return splu(columns, "MMD_AT_PLUS_A", diag_pivot_thresh=0.01, panel_size=_PANEL, options=mode)


def _steady_lu(columns: HostMatrix, shift: HostMatrix | None = None) -> Any:
    """Raises `RuntimeError`, as a zero pivot does, if a solution runs off along a null vector."""
    factors = _lu(columns if shift is None else columns + shift)
    image = columns @ np.random.default_rng(0).random(columns.shape[0])
    if not np.abs(factors.solve(image)).max() < _BLOWN_UP:
        raise RuntimeError("the factors are those of a singular matrix")
    return factors


def _singular_lu(columns: HostMatrix, shift: HostMatrix) -> Any:
    """Factors to stand in for those that `columns` does not have."""
    # A shift serves unless the eigenvalue 0 is defective, as only an asymmetric matrix's can be.
    with suppress(RuntimeError), calling_superlu():
        return _steady_lu(columns, shift)
    return _DampedLeastSquares(columns)


class _DampedLeastSquares:
    """Solves as SuperLU's factors do, but for the `x` with the least `‖b − A x‖² + δ² ‖x‖²`.

    It factors `[[δ I, A], [Aᴴ, −δ I]]`, whose condition number is about `1 / δ` at any rank.
    """

    def __init__(self, A: HostMatrix) -> None:
        damping = _DAMPING * scipy.sparse.eye_array(A.shape[0])
        blocks = [[damping, A], [A.T.conj(), -damping]]
        self._lu = _lu(scipy.sparse.block_array(blocks, format="csc"))

    def solve(self, b: np.ndarray, trans: str = "N") -> np.ndarray:
        if trans == "N":
            return np.asarray(self._lu.solve(np.concatenate([b, np.zeros_like(b)]))[len(b) :])
        both = self._lu.solve(np.concatenate([np.zeros_like(b), b.conj()]))
        return np.asarray(both[: len(b)].conj())


def _equilibrate(matrix: HostMatrix) -> tuple[HostMatrix, np.ndarray]:
    """`R A C` as CSC with no stored zeros, and R and C, such that each row and column peaks near 1.

    This is the iteration of D. Ruiz, report RAL-TR-2001-034, which keeps symmetry. It runs on the
    binary exponents of the entries.
    """
    scaled, n = matrix.tocsc(), matrix.shape[0]
    if not scaled.data.all():
        scaled.eliminate_zeros()
    places = scaled.indices.astype(np.intp), rows_of(scaled.indptr)
    sizes, powers = np.frexp(np.abs(scaled.data))[1], np.zeros((2, n), np.int32)
    empty = -(1 << 31)
    for _ in range(_MOST_SCALING_ROUNDS):
        steps = np.full((2, n), empty, np.int32)
        for peaks, place in zip(steps, places, strict=True):
            np.maximum.at(peaks, place, sizes)
        steps[steps == empty] = 0
        steps >>= 1
        if not steps.any():
            break
        powers -= steps
        for step, place in zip(steps, places, strict=True):
            sizes -= step[place]
    scales = np.ldexp(1.0, powers)
    for scale, place in zip(scales, places, strict=True):
        scaled.data *= scale[place]
    return scaled, scales
