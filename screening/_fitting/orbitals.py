"""A density as a sum of products of thin matrices, since K costs in proportion to their width.

The factors come from the density itself. The orbitals that PySCF attaches to one can be stale, and
response theory attaches none, although its densities are of low rank too.
"""

from typing import Final, NamedTuple

import numpy as np
import scipy.linalg
from numpy.typing import NDArray

MOST_ORBITALS: Final = 96
"""The widest term, which bounds the work space."""

# What is left of a density is rounding: below this share of its largest element,
_ELEMENT_NOISE: Final = 2.0**-46
# or this share of its largest singular value.
_SPECTRAL_NOISE: Final = 2.0**-49


class Term(NamedTuple):
    """`sign * left @ right.T`. Where `right` is `left`, half of the work is saved."""

    sign: int
    left: NDArray[np.float64]
    right: NDArray[np.float64]


def factorise(density: NDArray[np.float64]) -> list[Term]:
    """Terms that add up to a real matrix, to rounding."""
    noise = _ELEMENT_NOISE * np.abs(density).max()
    if not noise:
        return []
    if np.abs(density - density.T).max() > noise:
        U, values, Vt = scipy.linalg.svd(density, check_finite=False)
        keep = values > _SPECTRAL_NOISE * values[0]
        return _narrow(1, U[:, keep] * values[keep], Vt[keep].T)
    # For an SCF's density, pivoted Cholesky gives occupied orbitals at a tenth of the cost of eigh.
    lower, pivots, rank, _ = scipy.linalg.lapack.dpstrf(density, tol=noise, lower=True)
    orbitals = np.tril(lower[:, :rank])[np.argsort(pivots)]
    if np.abs(orbitals @ orbitals.T - density).max() <= noise:
        return _narrow(1, orbitals, orbitals)
    values, vectors = np.linalg.eigh(density)
    terms = []
    for sign in 1, -1:
        keep = sign * values > _SPECTRAL_NOISE * np.abs(values).max()
        orbitals = vectors[:, keep] * np.sqrt(sign * values[keep])
        terms += _narrow(sign, orbitals, orbitals)
    return terms


def _narrow(sign: int, left: np.ndarray, right: np.ndarray) -> list[Term]:
    if not (count := -(-left.shape[1] // MOST_ORBITALS)):
        return []
    lefts = np.array_split(left, count, axis=1)
    rights = lefts if right is left else np.array_split(right, count, axis=1)
    return [Term(sign, *pair) for pair in zip(lefts, rights, strict=True)]
