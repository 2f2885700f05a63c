"""`plan`: which shell quartets survive, and what they cost, before any of them is evaluated."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Final

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sparsekit.kernels.indexing import offsets_of

from . import _thresholds
from ._arguments import (
    bounds_array,
    budget_in_bytes,
    count,
    density_stack,
    non_negative,
    shell_starts,
)
from ._basis import Basis, is_molecule
from ._bounds import block_sizes, bounds_of, check_options, square
from ._errors import ErrorBounds
from ._kernels import integrals
from ._staircase import Layout, Pairs
from ._store.store import Store, evaluate

_CHUNK: Final = 1 << 18


def plan(
    source: Any,
    threshold: float | None = None,
    density: ArrayLike | None = None,
    *,
    omega: float | None = None,
    shell_sizes: ArrayLike | None = None,
) -> "Plan":
    """Decide which shell quartets matter: (ij|kl) goes only if ``Q[i, j] * Q[k, l] <= threshold``.

    Parameters
    ----------
    source : pyscf.gto.Mole or array_like
        A molecule, of which a snapshot is taken, or the matrix `Q` from `schwarz_bounds`.
    threshold : float, optional
        The largest integral that may be dropped, in hartree. By default 1e-10, and lower for a
        molecule whose basis is nearly dependent, as in `accelerate`.
    density : array_like, optional
        A density matrix or a stack of them. A quartet then goes only if its bound, times the
        largest element that it meets in J or in K, is at most `threshold`.
    omega : float, optional
        For a molecule: the range of the operator, as in `schwarz_bounds`.
    shell_sizes : array_like of int, optional
        For `Q`: the number of functions in each shell, by default 1.

    Returns
    -------
    Plan
        The counts and bytes, for which only the bounds have been evaluated.

    Raises
    ------
    ValueError
        If `Q` is not square, symmetric and non-negative, or an option does not fit `source`.
    NotImplementedError
        For a periodic cell.

    Examples
    --------
    >>> from sparsekit import screening
    >>> screening.plan([[1.0, 1e-6], [1e-6, 1.0]], threshold=1e-10)
    <Plan: 5 of 6 shell quartets at threshold 1e-10, 0.0 MB>
    """
    check_options(source, omega, shell_sizes)
    if threshold is None:
        threshold = _thresholds.for_basis(source) if is_molecule(source) else _thresholds.DEFAULT
    threshold = non_negative("threshold", threshold)
    if is_molecule(source):
        basis = Basis.of(source, omega)
        return Plan(bounds_of(basis), basis.starts, threshold, density, basis)
    bounds = square(bounds_array("source", source), "Schwarz bounds")
    starts = np.arange(len(bounds) + 1) if shell_sizes is None else shell_starts(shell_sizes)
    if len(starts) != len(bounds) + 1:
        raise ValueError(
            f"shell_sizes has {len(starts) - 1} entries; expected {len(bounds)}, one for each row "
            "of the bounds"
        )
    return Plan(bounds, starts, threshold, density, None)


class Plan:
    """The shell quartets that survive a threshold. Make one with `plan`.

    Counts are of distinct quartets: each stands for its permutations, of which there are up to 8.

    Examples
    --------
    >>> import numpy as np
    >>> from sparsekit import screening
    >>> plan = screening.plan([[1.0, 1e-6], [1e-6, 1e-5]], threshold=1e-8)
    >>> next(plan.quartets()).tolist()
    [[0, 0, 0, 0], [1, 1, 0, 0], [1, 0, 0, 0]]
    >>> plan.error_bound(np.eye(2)) < 1e-9
    True
    """

    def __init__(
        self,
        bounds: NDArray[np.float64],
        starts: np.ndarray,
        threshold: float,
        density: ArrayLike | None,
        basis: Basis | None,
    ) -> None:
        self._bounds, self._threshold, self._basis = bounds, threshold, basis
        bounds.flags.writeable = False
        self._is_weighted, self._weights = density is not None, np.ones_like(bounds)
        # No quartet at or below this level survives. The margin covers the quotient's rounding.
        self._level = threshold
        if density is not None:
            density = density_stack("density", density, starts[-1])
            self._weights = block_sizes(np.maximum, density, starts)
            heaviest = float(self._weights.max())
            self._level = threshold / heaviest * (1 - 1e-15) if heaviest else math.inf
        self._pairs = Pairs(bounds, starts, min(threshold, self._level))
        self._cuts = self._pairs.cuts(self._level)

    @property
    def threshold(self) -> float:
        """The largest integral, or with a density the largest term of J or K, that is dropped."""
        return self._threshold

    @property
    def bounds(self) -> NDArray[np.float64]:
        """The Schwarz bounds `Q`, read-only."""
        return self._bounds

    @property
    def pairs(self) -> NDArray[np.int32]:
        """The shell pairs (i >= j) that may have a surviving quartet, by falling bound."""
        return self._pairs.shells.copy()

    @property
    def n_candidates(self) -> int:
        """How many quartets `nbytes` stands for: `n_quartets`, or with a density a bound on that.

        A candidate would survive if it met the density's largest element. None is visited.
        """
        return int(self._cuts.sum())

    @cached_property
    def n_quartets(self) -> int:
        """How many quartets survive. With a density, this takes a pass over the candidates."""
        return sum(map(len, self.quartets())) if self._is_weighted else self.n_candidates

    @property
    def n_unscreened(self) -> int:
        """How many quartets there are in all."""
        return math.comb(math.comb(len(self._bounds) + 1, 2) + 1, 2)

    @cached_property
    def nbytes(self) -> int:
        """The bytes of the integrals that `build` stores when memory allows."""
        return Layout(self._pairs, self._level).nbytes

    def quartets(self, chunk_size: int = _CHUNK) -> Iterator[NDArray[np.int32]]:
        """Yield the surviving quartets, as arrays of at most `chunk_size` rows (i, j, k, l).

        Each has ``i >= j`` and ``k >= l``, and the pair with the smaller bound comes first.
        """
        return self._candidates(count("chunk_size", chunk_size), surviving=True)

    def error_bound(self, dm: ArrayLike) -> float:
        """Return a bound on the error of every element of J and of K for `dm`, or for a stack.

        It covers the dropped quartets, and the rounding of those that a store keeps in float32.
        """
        return self._error_bounds(dm).largest()

    def energy_error_bound(self, dm: ArrayLike) -> float:
        """Return a bound on the error of ``tr(dm J) / 2 - tr(dm K) / 4``, in hartree.

        For two densities, alpha and beta, the bound is on their unrestricted energy.
        """
        dm = density_stack("dm", dm, self._pairs.starts[-1])
        # Two spins give four terms of J, and two of K with twice the factor.
        return self._error_bounds(dm).in_energy() * (4 if dm.shape[-3:-2] == (2,) else 1)

    def build(self, max_memory: float | None = None, *, progress: bool | None = None) -> Store:
        """Evaluate the integrals and return them as a `Store`, which serves any density.

        Parameters
        ----------
        max_memory : float, optional
            MB for the integrals and the work space of ``get_jk``, never more than most of the
            memory that is available. Integrals that do not fit are recomputed in each call.
        progress : bool, optional
            Whether to show a progress bar. By default a terminal gets one after a second.

        Raises
        ------
        ValueError
            If the plan was made from an array of bounds, and so knows no molecule.
        """
        budget = budget_in_bytes(max_memory)
        if self._basis is None:
            raise ValueError(
                "this plan was made from an array of bounds, so it cannot evaluate integrals; make "
                "it from a molecule, or hand quartets() to your own integral code"
            )
        return evaluate(self._basis, self._pairs, self._level, budget, progress)

    def __repr__(self) -> str:
        at_most = "at most " if self._is_weighted else ""
        return (
            f"<Plan: {at_most}{self.n_candidates:,} of {self.n_unscreened:,} shell quartets at "
            f"threshold {self.threshold:g}, {self.nbytes / 1e6:,.1f} MB>"
        )

    def _candidates(self, chunk_size: int, *, surviving: bool) -> Iterator[NDArray[np.int32]]:
        starts = offsets_of(self._cuts)
        rule = self._pairs.table, self._cuts, self._weights, self._threshold, surviving
        for first in range(0, starts[-1], chunk_size):
            bra = np.searchsorted(starts, first, side="right") - 1
            chunk = np.empty((min(chunk_size, starts[-1] - first), 4), np.int32)
            if found := integrals.select(*rule, (int(bra), int(first - starts[bra])), chunk):
                yield chunk[:found]

    def _error_bounds(self, dm: ArrayLike) -> ErrorBounds:
        starts = self._pairs.starts
        errors = ErrorBounds(self._bounds, starts, density_stack("dm", dm, starts[-1]))
        errors.add_rounding(self._pairs.threshold)
        errors.add_below(self._level)
        if self._is_weighted:
            errors.add_quartets(self._candidates(_CHUNK, surviving=False))
        return errors
