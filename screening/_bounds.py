"""Schwarz bounds: `|(ab|cd)| <= Q[i, j] Q[k, l]` for the functions of the shells i, j, k and l."""

import math
from typing import Any, Final

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._arguments import real, shell_starts
from ._basis import (
    REPULSION,
    TWO_DERIVATIVES,
    Basis,
    Evaluator,
    Integral,
    is_molecule,
    refuse_calculation,
)
from ._kernels import integrals
from ._threads import thread_count

# A bound is a square root, so libcint's usual cutoff of 1e-26 would zero bounds of 1e-13.
_NEGLIGIBLE: Final = 1e-60
# Relative to the largest, so much below zero is taken for rounding.
_ROUNDING: Final = 1e-12


def schwarz_bounds(
    source: Any, *, omega: float | None = None, shell_sizes: ArrayLike | None = None
) -> NDArray[np.float64]:
    """Return the symmetric matrix `Q` for which ``|(ab|cd)| <= Q[i, j] * Q[k, l]``.

    There a, b, c and d are any functions of the shells i, j, k and l.

    Parameters
    ----------
    source : pyscf.gto.Mole or array_like
        A molecule, or the (n, n) matrix of the integrals ``(ab|ab)``, which needs no PySCF.
    omega : float, optional
        For a molecule: the operator is ``erf(ω r) / r`` if positive, ``erfc(-ω r) / r`` if
        negative, and ``1 / r`` if 0. By default it is the molecule's own.
    shell_sizes : array_like of int, optional
        For an array: the number of functions in each shell. By default each function is a shell.

    Returns
    -------
    ndarray
        `Q`, of shape (shells, shells).

    Raises
    ------
    ValueError
        If an array is not square, symmetric and non-negative, or an option does not apply to it.
    NotImplementedError
        For a periodic cell.

    Examples
    --------
    >>> from sparsekit import screening
    >>> screening.schwarz_bounds([[4.0, 0.25], [0.25, 1.0]])
    array([[2. , 0.5],
           [0.5, 1. ]])
    """
    check_options(source, omega, shell_sizes)
    if is_molecule(source):
        return bounds_of(Basis.of(source, omega))
    diagonal = square(real("source", source), "the integrals (ab|ab)")
    if diagonal.min() < -_ROUNDING * diagonal.max():
        raise ValueError(
            f"source holds {diagonal.min()}; expected the integrals (ab|ab), which are never "
            "negative. Check that they are in chemists' notation"
        )
    diagonal = np.abs(diagonal)
    if shell_sizes is not None:
        starts = shell_starts(shell_sizes)
        if starts[-1] != len(diagonal):
            raise ValueError(
                f"shell_sizes add up to {starts[-1]}; expected {len(diagonal)}, the rows of source"
            )
        diagonal = by_shell(np.maximum, diagonal, starts)
    return np.sqrt(diagonal)


def check_options(source: object, omega: object, shell_sizes: ArrayLike | None) -> None:
    """Refuse a calculation as `source`, and the option that its kind would ignore."""
    refuse_calculation("source", source)
    if is_molecule(source) and shell_sizes is not None:
        raise ValueError("shell_sizes is given, but a molecule has its own; leave it out")
    if not is_molecule(source) and omega is not None:
        raise ValueError("omega is given, but an array's operator is already fixed; leave it out")


def square(matrix: NDArray[np.float64], what: str) -> NDArray[np.float64]:
    """A matrix that is symmetric up to rounding, made exactly so."""
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.size:
        raise ValueError(f"source has shape {matrix.shape}; expected a square matrix of {what}")
    # Only a gross difference is a mistake: the larger of two bounds is a bound.
    if np.abs(matrix - matrix.T).max() > 1e-6 * np.abs(matrix).max():
        raise ValueError(f"source is not symmetric; expected both triangles of {what}")
    return np.maximum(matrix, matrix.T)


def bounds_of(basis: Basis) -> NDArray[np.float64]:
    """The Schwarz bounds, (shells, shells)."""
    first, second = np.tril_indices(len(basis.kinds))
    bounds = np.empty((len(basis.kinds),) * 2)
    bounds[first, second] = bounds[second, first] = _roots(basis, REPULSION, first, second)
    return bounds


def derivative_bounds(basis: Basis) -> NDArray[np.float64]:
    """`R`, (shells, shells): no component of (∇a b|cd) exceeds `R[i, j] Q[k, l]`."""
    first, second = np.indices((len(basis.kinds),) * 2)
    return _roots(basis, TWO_DERIVATIVES, first.ravel(), second.ravel()).reshape(first.shape)


def by_shell(combine: np.ufunc, matrix: np.ndarray, starts: np.ndarray) -> NDArray[np.float64]:
    """Reduce each block of two shells to one number."""
    return combine.reduceat(combine.reduceat(matrix, starts[:-1], axis=0), starts[:-1], axis=1)


def block_sizes(combine: np.ufunc, dms: np.ndarray, starts: np.ndarray) -> NDArray[np.float64]:
    """`by_shell` of the largest magnitudes in a stack: a block's or its transpose's, if more."""
    n = starts[-1]
    magnitudes = np.abs(dms.astype(np.result_type(dms, np.float64), copy=False)).reshape(-1, n, n)
    sizes = by_shell(combine, magnitudes.max(0, initial=0), starts)
    return np.maximum(sizes, sizes.T)


def _roots(
    basis: Basis, integral: Integral, first: np.ndarray, second: np.ndarray
) -> NDArray[np.float64]:
    """For each pair of shells, the root of its largest integral with itself."""
    sizes, tasks = np.diff(basis.starts), thread_count()
    shells, largest = np.column_stack([first, second]).astype(np.int32), np.empty(len(first))
    evaluator = Evaluator(basis, _NEGLIGIBLE, integral)
    products, axes = sizes[first] * sizes[second], math.isqrt(integral.components)
    libcint = evaluator.library, evaluator.scratch(tasks)
    integrals.diagonal(tasks, *libcint, shells, products, axes, largest)
    if not np.isfinite(largest).all():
        pair = shells[np.isfinite(largest).argmin()].tolist()
        raise FloatingPointError(f"libcint gives no finite integrals for the shells {pair}")
    return np.sqrt(largest)
