"""A few thousand rows, from which to guess at a matrix's nature without a pass over it."""

from typing import Final, NamedTuple

import numpy as np
import scipy.sparse

from sparsekit.kernels.algebra import CsrArrays
from sparsekit.kernels.arrays import HostMatrix
from sparsekit.kernels.indexing import offsets_of, ranges_from, rows_of
from sparsekit.kernels.interface import Backend

# A run of so many rows holds whole nodes of 2 to 6 unknowns.
_RUN, _RUNS = 60, 40
_MOST_ENTRIES: Final = 1 << 18
_GOLDEN: Final = (5**0.5 - 1) / 2


class Sample(NamedTuple):
    """The numbers of some `rows`, and those rows on the host."""

    rows: np.ndarray
    matrix: HostMatrix

    @staticmethod
    def choose(n: int, entries: int) -> np.ndarray:
        """Runs of rows, spread over a matrix of this size, but not in step with a grid's planes."""
        runs = min(_RUNS, 1 + _MOST_ENTRIES * n // (_RUN * entries + 1))
        places = np.arange(runs) + (0.5 + _GOLDEN * np.arange(runs)) % 1
        tops = _RUN * np.unique((places * n / runs // _RUN).astype(int))
        rows = (tops[:, None] + np.arange(_RUN)).ravel()
        return np.asarray(rows[rows < n])

    @classmethod
    def of(cls, backend: Backend, A: CsrArrays) -> "Sample":
        rows = cls.choose(A.shape[0], len(A.data))
        starts, stops = backend.to_host(A.indptr[backend.to_device(np.stack([rows, rows + 1]))])
        at = backend.to_device(ranges_from(starts, lengths := stops - starts))
        arrays = backend.to_host(A.data[at]), backend.to_host(A.indices[at]), offsets_of(lengths)
        return cls(rows, scipy.sparse.csr_array(arrays, (len(rows), A.shape[1])))

    def unknowns_per_node(self) -> int:
        """The size of the nearly full square blocks that the pattern consists of, or 1.

        A system such as elasticity couples all the unknowns of two nodes, short of chance zeros.
        Grids and meshes with one unknown to a node fill about half of each block that they touch.
        """
        matrix, (m, n) = self.matrix, self.matrix.shape
        # Without the runs of columns that are empty, since SciPy's scratch is as long as a row.
        runs, places = np.unique(matrix.indices // _RUN, return_inverse=True)
        arrays = matrix.data, _RUN * places + matrix.indices % _RUN, matrix.indptr
        matrix = scipy.sparse.csr_array(arrays, (m, _RUN * len(runs)))
        fills = {
            size: matrix.nnz / matrix.tobsr((size, size)).nnz
            for size in (6, 5, 4, 3, 2)
            if n % size == 0 and n >= 8 * size and matrix.nnz > size * m
        }
        # Blocks that straddle nodes can be well filled too, so none may cut one that is full.
        full = next((size for size in fills if fills[size] > 0.99), 1)
        return next((size for size in fills if fills[size] >= 0.6 and size % full == 0), 1)


class Profile(NamedTuple):
    """What the cost of a solve depends on."""

    n: float
    entries: float
    value_bytes: float
    bandwidth: float
    """The median distance from the diagonal to a row's farthest entry."""
    row_sum: float
    """The median, over the diagonal entry. It stands for the least eigenvalue of `D⁻¹ A`."""
    wrong_sign: float
    """The mean share of a row's other entries that has the diagonal's sign, as in no M-matrix."""
    hollow: float
    """The share of the rows whose diagonal entry is zero."""
    share: float = 1.0
    """The part of the entries that the busiest process holds, which sets the pace."""

    @classmethod
    def of(cls, backend: Backend, A: CsrArrays) -> "Profile":
        return cls.of_sample(Sample.of(backend, A), len(A.data))

    @classmethod
    def of_sample(cls, sample: Sample, entries: int) -> "Profile":
        matrix, count, owners = sample.matrix, len(sample.rows), rows_of(sample.matrix.indptr)
        offsets, farthest = np.abs(matrix.indices - sample.rows[owners]), np.zeros(count, int)
        np.maximum.at(farthest, owners, offsets)
        diagonal = np.zeros(count, matrix.dtype)
        diagonal[owners[offsets == 0]] = matrix.data[offsets == 0]
        with np.errstate(all="ignore"):
            ratios = np.nan_to_num((matrix.data / diagonal[owners]).real, posinf=0, neginf=0)
            wrong, right = (
                np.bincount(owners, side.clip(0, 1e100) * (offsets > 0), count)
                for side in (ratios, -ratios)
            )
        is_coupled = wrong + right > 0
        wrong_shares = wrong[is_coupled] / (wrong + right)[is_coupled]
        return cls(
            matrix.shape[1],
            entries,
            matrix.dtype.itemsize,
            float(np.median(farthest)),
            float(np.median((diagonal != 0) + wrong - right)),
            float(wrong_shares.mean()) if wrong_shares.size else 0.0,
            float((diagonal == 0).mean()),
        )
