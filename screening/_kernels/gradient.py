"""The two-electron part of a nuclear gradient, from derivative integrals that are never stored.

The energy is `Σ Γ[a, b, c, d] (ab|cd)`, over all functions, with

    Γ = coulomb T[a, b] T[c, d] - exchange Σ_s (D_s[a, c] D_s[b, d] + D_s[a, d] D_s[b, c]).

Γ has the integrals' eightfold symmetry, so each distinct quartet is visited once. Moving all of its
atoms together changes nothing, so the derivatives of one atom follow from those of the others.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparsekit.kernels.runtime.jit import Buffer, Pointer, inlined
from sparsekit.kernels.runtime.pool import parallel
from sparsekit.kernels.runtime.simd import claim, raw, shift
from sparsekit.kernels.runtime.team import Work, fork

from .integrals import EXPONENT_CUTOFF, HEADER, Library, evaluate, share_of


class Shells(NamedTuple):
    """Each shell's first function and atom, and the bounds `Q` and `R` of each pair."""

    starts: NDArray[np.int64]
    atoms: NDArray[np.int64]
    bounds: NDArray[np.float64]
    derivative_bounds: NDArray[np.float64]


class Densities(NamedTuple):
    """The terms of Γ, and the largest magnitudes in their blocks, (shells, shells)."""

    coulomb: float
    total: NDArray[np.float64]
    largest_total: NDArray[np.float64]
    exchange: float
    spins: NDArray[np.float64]
    largest_spin: NDArray[np.float64]


@inlined
def _weight(D: Densities, quartet: tuple[int, ...]) -> Any:
    """A bound on Γ in the quartet."""
    (p, q, r, s), T, S = quartet, D.largest_total, D.largest_spin
    exchange = abs(D.exchange) * len(D.spins) * (S[p, r] * S[q, s] + S[p, s] * S[q, r])
    return D.coulomb * T[p, q] * T[r, s] + exchange


@inlined
def _turned(quartet: tuple[int, ...], first: int) -> Any:
    """The same quartet with its shell number `first` in front, where libcint differentiates."""
    return quartet[first], quartet[first ^ 1], quartet[first ^ 2], quartet[first ^ 3]


@inlined
def _bound(shells: Shells, quartet: tuple[int, ...]) -> Any:
    return shells.derivative_bounds[quartet[0], quartet[1]] * shells.bounds[quartet[2], quartet[3]]


@inlined
def _contract(
    block: Pointer, starts: Buffer, quartet: tuple[int, ...], D: Densities
) -> tuple[float, float, float]:
    """Σ Γ (∇a b|cd)."""
    p, q, r, s = quartet
    n, T, size = len(D.total), raw(D.total), 1
    for shell in quartet:
        size *= starts[shell + 1] - starts[shell]
    at, x, y, z = 0, 0.0, 0.0, 0.0
    for d in range(starts[s], starts[s + 1]):
        for c in range(starts[r], starts[r + 1]):
            ket = D.coulomb * T[d * n + c]
            for b in range(starts[q], starts[q + 1]):
                for a in range(starts[p], starts[p + 1]):
                    crossed = 0.0
                    for spin in range(len(D.spins)):
                        S = shift(raw(D.spins), spin * n * n)
                        crossed += S[c * n + a] * S[d * n + b] + S[d * n + a] * S[c * n + b]
                    gamma = ket * T[b * n + a] - D.exchange * crossed
                    x += gamma * block[at]
                    y += gamma * block[size + at]
                    z += gamma * block[2 * size + at]
                    at += 1
    return x, y, z


@inlined
def _inferred_atom(shells: Shells, quartet: tuple[int, ...], weight: float, cutoff: float) -> int:
    """The atom with the most derivatives above `cutoff`, or -1 if none has any."""
    best, most = -1, 0
    for shell in quartet:
        atom, count = shells.atoms[shell], 0
        for first in range(4):
            if shells.atoms[quartet[first]] == atom:
                count += weight * _bound(shells, _turned(quartet, first)) > cutoff
        if count > most:
            best, most = atom, count
    return best


@parallel
def accumulate(
    work: Work,
    shared: Library,
    scratch: Buffer,
    envs: Buffer,
    pairs: Buffer,
    cuts: Buffer,
    shells: Shells,
    D: Densities,
    cutoff: float,
    negligible: float,
    rows: Buffer,
    out: Buffer,
) -> None:
    """Add to `out[p - rows[1] + len(out)]`, (atoms, 3), the part of the quartets (p, q < cuts[p]).

    A derivative is skipped if its bound times Γ's is at most `cutoff`, and a primitive if libcint's
    estimate of it times Γ's bound is below `negligible`. For that, each task has its own row of
    `envs`. Tasks take p from the counter `rows[0]` until it reaches `rows[1]`.
    """
    task = fork(work)[0]
    mine, ends = shift(raw(scratch), task * scratch.shape[1]), raw(pairs)
    library = Library(shared[0], shared[1], shared.atm, shared.bas, envs[task], shared.block)
    for _ in range(len(out)):
        p = claim(raw(rows))
        if p >= rows[1]:
            break
        sums = shift(raw(out), (p - rows[1] + len(out)) * 3 * out.shape[1])
        for q in range(cuts[p]):
            quartet = ends[2 * p], ends[2 * p + 1], ends[2 * q], ends[2 * q + 1]
            weight = _weight(D, quartet)
            inferred = _inferred_atom(shells, quartet, weight, cutoff)
            if inferred < 0:
                continue
            library.env[EXPONENT_CUTOFF] = math.log(weight / negligible)
            # Moving a nucleus is moving its functions the other way.
            factor = -8 * share_of(ends, p, q)
            for first in range(4):
                turned = _turned(quartet, first)
                atom = shells.atoms[turned[0]]
                if atom == inferred or weight * _bound(shells, turned) <= cutoff:
                    continue
                if evaluate(library, mine, turned):
                    force = _contract(shift(mine, HEADER), shells.starts, turned, D)
                    for axis in range(3):
                        sums[3 * atom + axis] += factor * force[axis]
                        sums[3 * inferred + axis] -= factor * force[axis]
