"""The nuclear gradient of the Coulomb and exchange energy, screened by both of its densities."""

from dataclasses import replace
from typing import Final

import numpy as np
from numpy.typing import NDArray

from ._basis import DERIVATIVE, Basis, Evaluator
from ._bounds import block_sizes, bounds_of, derivative_bounds
from ._kernels import gradient
from ._staircase import Pairs
from ._threads import thread_count

# libcint keeps every primitive above e⁻⁴⁰, whatever it is asked. So it is given functions that are
# smaller by this power of two, which changes no digit.
_SHRINKAGE: Final = 2.0**-14
_SMALLEST_CUTOFF: Final = 1e-30
# Bra pairs for a thread between two returns to Python, which sees Ctrl-C.
_PAIRS_A_STEP: Final = 32


def two_electron_gradient(
    basis: Basis,
    atoms: np.ndarray,
    spins: NDArray[np.float64],
    coulomb: float,
    exchange: float,
    threshold: float,
) -> NDArray[np.float64]:
    """The gradient of `coulomb tr(D J) / 2 - exchange Σ_s tr(D_s K_s) / 2`, (atoms, 3).

    `spins` holds the symmetric densities D_s of the two spins, or one that stands for both, and
    `atoms` the atom of each shell. No derivative of a shell quartet that is left out has a term
    above `threshold`. Within the others, primitives go by libcint's estimate of the same.
    """
    repeats = 2 / len(spins)
    total, spins = repeats * spins.sum(0), np.ascontiguousarray(spins if exchange else spins[:0])
    densities = gradient.Densities(
        coulomb / 2,
        total,
        block_sizes(np.maximum, total, basis.starts),
        repeats * exchange / 4,
        spins,
        block_sizes(np.maximum, spins, basis.starts),
    )
    Q, R = bounds_of(basis), derivative_bounds(basis)
    shells = gradient.Shells(basis.starts, atoms.astype(np.int64), Q, R)
    heaviest = coulomb / 2 * densities.largest_total.max() ** 2
    heaviest += abs(exchange) * densities.largest_spin.max() ** 2
    result = np.zeros((atoms.max() + 1, 3))
    if not heaviest:
        return result
    # A distinct quartet stands for up to eight.
    cutoff = max(threshold / 8, _SMALLEST_CUTOFF)
    # Only quartets that could matter beside the largest Γ are visited.
    pairs = Pairs(np.maximum(Q, np.maximum(R, R.T)), basis.starts, cutoff / heaviest)
    tasks = thread_count()
    negligible = cutoff * _SHRINKAGE**4
    shrunk = replace(basis, coefficients=basis.coefficients * _SHRINKAGE)
    evaluator = Evaluator(shrunk, negligible / heaviest, DERIVATIVE)
    envs = np.tile(evaluator.library.env, (tasks, 1))
    libcint = evaluator.library, evaluator.scratch(tasks), envs
    tables = *libcint, pairs.shells, pairs.cuts(pairs.threshold), shells, densities
    for start in range(0, len(pairs), _PAIRS_A_STEP * tasks):
        stop = min(start + _PAIRS_A_STEP * tasks, len(pairs))
        by_pair = np.zeros((stop - start, *result.shape))
        gradient.accumulate(tasks, *tables, cutoff, negligible, np.array([start, stop]), by_pair)
        # One at a time, so that the sum does not depend on the number of threads.
        for part in by_pair:
            result += part
    return result / _SHRINKAGE**4
