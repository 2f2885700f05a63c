"""What a factorisation needs to know of the values: their symmetry, and scales that level them."""

from typing import Any, Final, NamedTuple

import numpy as np

from sparsekit.kernels.arrays import HostMatrix
from sparsekit.kernels.runtime.jit import Arrays, Buffer, inlined
from sparsekit.kernels.runtime.pool import parallel, task_count
from sparsekit.kernels.runtime.simd import raw, zero
from sparsekit.kernels.runtime.team import Work, fork

from ..matching import assign

# Assembly in another order leaves mirrored entries about this far apart.
_ROUNDING: Final = 1e-14
# How far from 1 the peak of a row may be.
_SPREAD: Final = 30


class Scaled(NamedTuple):
    """A matrix, with scales under which each row and column peaks near 1."""

    sides: tuple[HostMatrix, ...]
    """The matrix, and then its transpose unless it is symmetric or Hermitian."""
    scales: np.ndarray
    """For the rows of each side."""
    diagonal: np.ndarray
    """The sizes of the diagonal entries, once scaled."""
    is_hermitian: bool
    has_symmetric_pattern: bool
    matching: np.ndarray | None = None
    """A row for each column, if finding the scales took one."""


def scale(matrix: HostMatrix, earlier: np.ndarray | None = None) -> Scaled:
    """Scale to a unit diagonal, which no choice of units affects, and then level the constraints.

    Where that leaves large entries, take the `earlier` scales if they still serve, or else those of
    a matching.
    """
    diagonal = np.abs(matrix.diagonal())
    roots = np.sqrt(diagonal)
    in_pattern, symmetric, hermitian = _symmetries(matrix, roots)
    sides = (matrix,) if symmetric or hermitian else (matrix, matrix.T.tocsr())

    def peaks(scales: np.ndarray) -> np.ndarray:
        return np.array([_row_peaks(A, s) for A, s in zip(sides, scales[::-1], strict=True)])

    def are_level(scales: np.ndarray) -> bool:
        levels = scales * peaks(scales)
        return bool(levels.min() > 1 / _SPREAD and levels.max() < _SPREAD)

    scales, matching = np.tile(np.where(roots > 0, 1 / roots, 0), (len(sides), 1)), None
    if not roots.all():
        scales = np.where(roots > 0, scales, 1 / peaks(scales))
    if not are_level(scales):
        if earlier is not None and len(earlier) == len(sides) and are_level(earlier):
            scales = earlier
        else:
            matching, scales = assign(matrix)
            if len(sides) == 1:
                scales = np.sqrt(scales).prod(axis=0, keepdims=True)
    return Scaled(sides, scales, scales[0] * diagonal * scales[-1], hermitian, in_pattern, matching)


@inlined
def magnitude(number: complex) -> Any:
    """The modulus, to within √2."""
    return abs(number.real) + abs(number.imag)


def _arrays(matrix: HostMatrix) -> tuple[np.ndarray, ...]:
    return matrix.data, matrix.indices, matrix.indptr


def _row_peaks(matrix: HostMatrix, scales: np.ndarray) -> np.ndarray:
    """The largest `|aᵢⱼ| scales[j]` of each row."""
    peaks = np.empty_like(scales)
    _find_peaks(task_count(matrix.nnz), _arrays(matrix), scales, peaks)
    return peaks


@parallel
def _find_peaks(work: Work, matrix: Arrays, scales: Buffer, peaks: Buffer) -> None:
    task, tasks = fork(work)
    values, columns, starts = raw(matrix)
    factor, peak = raw((scales, peaks))
    for row in range(len(peaks) * task // tasks, len(peaks) * (task + 1) // tasks):
        most = 0.0
        for entry in range(starts[row], starts[row + 1]):
            size = magnitude(values[entry]) * factor[columns[entry]]
            most = size if size > most else most
        peak[row] = most


def _symmetries(matrix: HostMatrix, roots: np.ndarray) -> tuple[bool, bool, bool]:
    """Whether the pattern is symmetric, and whether the values are symmetric, or Hermitian."""
    tallies = np.zeros((task_count(matrix.nnz), 3), np.int64)
    _compare_mirrors(len(tallies), _arrays(matrix), roots, False, tallies)
    in_pattern = bool(tallies[:, 0].sum() == matrix.nnz)
    # Entries below the diagonal that have no mirror have not been seen yet.
    if not (in_pattern or tallies[:, 1:].any(axis=0).all()):
        _compare_mirrors(len(tallies), _arrays(matrix), roots, True, tallies)
    return in_pattern, not tallies[:, 1].any(), not tallies[:, 2].any()


@parallel
def _compare_mirrors(
    work: Work, matrix: Arrays, roots: Buffer, lower_too: bool, tallies: Buffer
) -> None:
    """Count the entries that have a mirror, that differ from it, and from its conjugate."""
    task, tasks = fork(work)
    values, columns, starts = raw(matrix)
    root, tally = raw((roots, tallies))
    mirrored = unlike = unlike_conjugate = 0
    for row in range(len(roots) * task // tasks, len(roots) * (task + 1) // tasks):
        for entry in range(starts[row + 1] - 1, starts[row] - 1, -1):
            column, mirror = columns[entry], zero(values)
            if column < row and not lower_too:
                break
            at, count = starts[column], starts[column + 1] - starts[column]
            while count > 1:
                at += (count >> 1) * (columns[at + (count >> 1)] <= row)
                count -= count >> 1
            if count and columns[at] == row:
                mirror = values[at]
                mirrored += 1 + (column != row)
            slack = _ROUNDING * (root[row] * root[column] + magnitude(mirror))
            unlike += magnitude(values[entry] - mirror) > slack
            unlike_conjugate += magnitude(values[entry] - mirror.conjugate()) > slack
    tally[3 * task], tally[3 * task + 1], tally[3 * task + 2] = mirrored, unlike, unlike_conjugate
