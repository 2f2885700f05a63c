"""Incomplete factorisation, triangular solves and fill counts: serial, on trusted, sorted CSR."""

from ...runtime.jit import Arrays, Buffer, compiled
from ...runtime.simd import raw, shift


@compiled
def factor_in_place(
    data: Buffer,
    indices: Buffer,
    indptr: Buffer,
    pivots: Buffer,
    where: Buffer,
    least: float,
    definite: bool,
) -> bool:
    """Overwrite a matrix with L and U on its own pattern, L having an unstored unit diagonal.

    `pivots` holds the place of each diagonal entry, and `where` is n scratch integers, all -1.
    Returns False as soon as a pivot falls to `least` times its diagonal entry: in size, or, if the
    matrix is `definite`, with its sign.
    """
    values, columns, starts, diagonal, place = raw((data, indices, indptr, pivots, where))
    for row in range(len(pivots)):
        original = values[diagonal[row]]
        for entry in range(starts[row], starts[row + 1]):
            place[columns[entry]] = entry
        for entry in range(starts[row], diagonal[row]):
            above = columns[entry]
            values[entry] /= values[diagonal[above]]
            for other in range(diagonal[above] + 1, starts[above + 1]):
                # Places left by earlier rows lie before this row's start.
                if place[columns[other]] >= starts[row]:
                    values[place[columns[other]]] -= values[entry] * values[other]
        kept = values[diagonal[row]] / original
        if not (kept.real if definite else abs(kept)) > least:
            return False
    return True


@compiled
def substitute(
    lower: Arrays, inverse_diagonal: Buffer, upper: Arrays, b: Buffer, x: Buffer
) -> None:
    """Solve `(I + L) D (I + U) x = b` for each row of `b` (k, n), which may be `x` itself.

    `lower` and `upper` are the `(data, indices, indptr)` of the strict triangles L and U. Each
    row's nearest unknown, the one just computed, is used last, so the rest need not wait for it.
    """
    n = b.shape[1]
    for j in range(len(b)):
        given, found = shift(raw(b), j * n), shift(raw(x), j * n)
        values, columns, starts = raw(lower)
        for row in range(n):
            rest = given[row]
            for entry in range(starts[row], starts[row + 1]):
                rest -= values[entry] * found[columns[entry]]
            found[row] = rest
        values, columns, starts = raw(upper)
        for row in range(n - 1, -1, -1):
            rest = found[row] * raw(inverse_diagonal)[row]
            for entry in range(starts[row + 1] - 1, starts[row] - 1, -1):
                rest -= values[entry] * found[columns[entry]]
            found[row] = rest
