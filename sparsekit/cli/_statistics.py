"""Facts about a matrix, gathered a block of rows at a time so that it need not fit in memory."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse

from sparsekit.kernels.arrays import HostMatrix

from ..files._assemble import Array

_PICTURE_SIDE = 400


@dataclass
class Statistics:
    """The fields are keys of `info`'s report. `longest` and `empty` are along the `axis`."""

    shape: tuple[int, int]
    axis: str = "row"
    nnz: int = 0
    explicit_zeros: int = 0
    non_finite: int = 0
    zero_diagonals: int = 0
    positive_diagonals: int = 0
    bandwidth: tuple[int, int] = (0, 0)  # below the diagonal, and above
    longest: int = 0
    empty: int = 0
    frobenius_norm: float = 0.0

    def __post_init__(self) -> None:
        self.zero_diagonals, self.empty = min(self.shape), self.shape[self.axis == "column"]
        # The number of entries in each cell of a coarse grid.
        self.picture = np.zeros([min(extent, _PICTURE_SIDE) for extent in self.shape], np.int64)

    def add(self, entries: HostMatrix, first: int = 0) -> None:
        """Count a sorted COO block without duplicates, whose rows lie along the `axis`."""
        if not entries.nnz:
            return
        values, majors = entries.data, entries.row.astype(np.int64) + first
        rows, columns = (majors, entries.col) if self.axis == "row" else (entries.col, majors)
        self.nnz += len(values)
        self.explicit_zeros += int((values == 0).sum())
        self.non_finite += int((~np.isfinite(values)).sum())

        lengths = np.diff(np.flatnonzero(np.diff(majors, prepend=-1, append=-1)))
        self.empty -= len(lengths)
        self.longest = max(self.longest, int(lengths.max()))

        offsets, (below, above) = columns - rows, self.bandwidth
        self.bandwidth = max(below, -int(offsets.min())), max(above, int(offsets.max()))
        diagonal = values[offsets == 0]
        self.zero_diagonals -= int(np.count_nonzero(diagonal))
        self.positive_diagonals += int(((diagonal.real > 0) & (diagonal.imag == 0)).sum())

        # BLAS scales as it sums, so values beyond 1e154 do not overflow.
        norm = scipy.linalg.norm(values.astype(np.result_type(values, float)), check_finite=False)
        self.frobenius_norm = float(np.hypot(self.frobenius_norm, norm))
        down, across = map(_cells, (rows, columns), self.shape, self.picture.shape)
        np.add.at(self.picture.reshape(-1), down * self.picture.shape[1] + across, 1)

    def draw(self, axes: Any) -> None:
        """Show the pattern, darker where entries are denser."""
        axes.set(xlabel="column", ylabel="row")
        if not self.nnz:
            return
        (m, n), shade = self.shape, np.ma.masked_equal(np.log1p(self.picture), 0)
        axes.imshow(
            shade,
            cmap="Blues",
            clim=(-shade.max(), shade.max()),  # from below zero, so that a lone entry still shows
            extent=(-0.5, n - 0.5, m - 0.5, -0.5),
            aspect="equal" if m / 4 < n < 4 * m else "auto",
            interpolation="nearest",
        )


def _cells(indices: Array, extent: int, cells: int) -> Array:
    return np.asarray(np.minimum((indices * (cells / extent)).astype(np.intp), cells - 1))


def symmetry(entries: HostMatrix) -> str:
    """The exact symmetry of a COO matrix that has no duplicates, or "none"."""
    if entries.shape[0] != entries.shape[1]:
        return "none"
    rows, columns, size = entries.row, entries.col, entries.shape[0]
    if size > 8 * entries.nnz:  # renumber, or the pointers might not fit
        used, renumbered = np.unique(np.concatenate(entries.coords), return_inverse=True)
        (rows, columns), size = renumbered.reshape(2, -1), len(used)
    matrix = scipy.sparse.csr_array((entries.data, (rows, columns)), shape=(size, size), copy=True)
    matrix.eliminate_zeros()
    mirror = matrix.T.tocsr()
    same_rows = np.array_equal(matrix.indptr, mirror.indptr)
    if not (same_rows and np.array_equal(matrix.indices, mirror.indices)):
        return "none"
    if np.array_equal(matrix.data, mirror.data):
        return "symmetric"
    if np.array_equal(matrix.data, mirror.data.conj()):
        return "hermitian"
    signed = matrix.dtype.kind in "ifc"
    return "skew-symmetric" if signed and np.array_equal(matrix.data, -mirror.data) else "pattern"
