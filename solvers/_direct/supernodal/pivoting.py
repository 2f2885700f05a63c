"""Diagonalising a panel's diagonal block: `X D Y = Δ`, by elimination with rook pivoting.

X and Y take in the exchanges and the inverses of the unit triangles, which pivoting keeps well
conditioned. So all else is matrix products, and no permutation leaves the block. Where a symmetric
matrix would need a 2 × 2 pivot, one row and column are added to another, and Δ stays diagonal.
"""

from typing import Final

from sparsekit.kernels.runtime.jit import Pointer, inlined
from sparsekit.kernels.runtime.simd import fma, lanes_in, load, shift, store, zero, zeros

from .scaling import magnitude

# The least that a pivot may be, beside the rest of its row and column.
_THRESHOLD: Final = 0.1
# In a matrix whose rows peak near 1, a smaller pivot is rounding error.
_NOISE: Final = 1e-13
STAND_IN: Final = -1e8
"""The inverse of the pivot that replaces one. At `√ε`, it errs as much as the growth it causes."""


@inlined
def diagonalise(
    D: Pointer,
    X: Pointer,
    Yt: Pointer,
    width: int,
    step: int,
    inverses: Pointer,
    general: bool,
    hermitian: bool,
) -> bool:
    """Use up `D`, turn `X` and `Yt` from I into X and Yᵀ, and write the `inverses` of Δ.

    Rows lie `step` apart, a whole number of vectors. Unless the block is `general`, `Yt` is `X`.
    Returns whether they are still triangular.
    """
    lanes = lanes_in(D, 1)
    like, is_triangular = zeros(D, lanes), True
    for k in range(width):
        row, previous = shift(D, k * step), 0.0
        while True:
            best, largest, is_in_row = k, 0.0, True
            for j in range(k + 1, width):
                if magnitude(row[j]) > largest:
                    best, largest, is_in_row = j, magnitude(row[j]), True
                if general and magnitude(D[j * step + k]) > largest:
                    best, largest, is_in_row = j, magnitude(D[j * step + k]), False
            if not magnitude(row[k]) < _THRESHOLD * largest or previous < 0:
                break
            is_triangular, t = False, zero(D)
            if not general and largest <= previous:  # It is the largest of both its rows.
                t += row[best] * (1 / largest) if hermitian else 1
                cross = 2 * (t.conjugate() * row[best])
                rest = row[k] + D[best * step + best] * (t * t.conjugate())
                t, largest = t if magnitude(rest + cross) > magnitude(rest - cross) else -t, -1.0
            previous = largest
            if not (general and is_in_row):
                _mix(row, shift(D, best * step), 1, width, t)
                _mix(shift(X, k * step), shift(X, best * step), 1, width, t)
            if is_in_row:
                _mix(shift(D, k), shift(D, best), step, width, t.conjugate())
            if is_in_row and general:
                _mix(shift(Yt, k * step), shift(Yt, best * step), 1, width, t)

        pivot = zero(D) + row[k].real if hermitian else row[k]
        if magnitude(pivot) <= _NOISE:
            inverse = zero(D) + STAND_IN
        else:
            inverse = pivot.conjugate() * (1 / (pivot * pivot.conjugate()).real)
        inverses[k], reach = inverse, k + 1 if is_triangular else width
        for i in range(k + 1, width):
            factor = -inverse * D[i * step + k]
            for j in range(k + 1 & -lanes, width, lanes):
                at = i * step + j
                store(
                    D, at, fma(factor, load(row, j, like, lanes), load(D, at, like, lanes)), lanes
                )
            for side in range(1 + general):
                Z, factor = (Yt, -inverse * row[i]) if side else (X, factor)
                for j in range(0, reach, lanes):
                    at, above = i * step + j, load(Z, k * step + j, like, lanes)
                    store(Z, at, fma(factor, above, load(Z, at, like, lanes)), lanes)
    return is_triangular


@inlined
def _mix(first: Pointer, second: Pointer, step: int, count: int, t: complex) -> None:
    """Add `t` times one row or column to the first, or exchange them if `t` is 0."""
    at = 0
    while at < count * step:
        if t:
            first[at] += t * second[at]
        else:
            first[at], second[at] = second[at], first[at]
        at += step
