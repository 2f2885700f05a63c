"""Matching rows to columns, so that reordering the rows fills the diagonal.

SciPy's `maximum_bipartite_matching` can take minutes on a small grid whose rows are shuffled, and
cannot be interrupted. Its maximum flow has no such cases.
"""

from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from scipy.sparse.csgraph import maximum_flow, min_weight_full_bipartite_matching

from sparsekit.kernels.interface import HostMatrix


def can_fill_diagonal(matrix: HostMatrix) -> bool:
    """Whether some order of a CSR matrix's rows fills the diagonal; if not, it is singular."""
    return bool(matrix.diagonal().all() or _matched_rows(matrix).min() >= 0)


def _matched_rows(matrix: HostMatrix) -> NDArray[Any]:
    """For each column of a square CSR matrix a row of its own with an entry there, or else -1."""
    n = matrix.shape[0]
    # The nodes are the rows, the columns, a source that feeds each row, and a sink.
    source, sink = 2 * n, 2 * n + 1
    heads = np.concatenate([matrix.indices + n, np.full(n, sink), np.arange(n)])
    lengths = np.concatenate([[0], np.diff(matrix.indptr), np.ones(n, int), [n, 0]])
    arrays = np.ones(len(heads), np.int32), heads.astype(np.int32), lengths.cumsum(dtype=np.int32)
    network = scipy.sparse.csr_array(arrays, (sink + 1, sink + 1))
    flow = maximum_flow(network, source, sink, method="dinic").flow[:n].tocoo()
    rows, used = np.full(n, -1), flow.data > 0
    rows[flow.col[used] - n] = flow.row[used]
    return rows


def cheapest_rows(costs: HostMatrix) -> NDArray[Any] | None:
    """The full matching with the least sum of positive `costs`, or None if there is none."""
    rows = _matched_rows(costs)
    if rows.min() < 0:
        return None
    # SciPy first runs its slow matching, which ends at once if each row lists a partner first.
    owners = np.repeat(np.arange(len(rows)), np.diff(costs.indptr))
    order = np.argsort(2 * owners + (rows[costs.indices] != owners), kind="stable")
    arrays = costs.data[order], costs.indices[order], costs.indptr
    rows, columns = min_weight_full_bipartite_matching(scipy.sparse.csr_array(arrays, costs.shape))
    return np.asarray(rows[np.argsort(columns)])
