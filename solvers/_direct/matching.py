"""Matching rows to columns, so that reordering the rows fills the diagonal.

SciPy's `maximum_bipartite_matching` can take minutes on a small grid whose rows are shuffled, and
cannot be interrupted. Its maximum flow has no such cases.
"""

from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import maximum_flow, min_weight_full_bipartite_matching

from sparsekit.kernels.arrays import HostMatrix, with_data
from sparsekit.kernels.indexing import rows_of


def can_fill_diagonal(matrix: HostMatrix) -> bool:
    """Whether reordering a CSR or CSC matrix can fill its diagonal. If not, it is singular."""
    return bool(_largest_matching(matrix).flow_value == matrix.shape[0])


def match_large_entries(matrix: HostMatrix) -> np.ndarray | None:
    """The order of rows that gives the diagonal its largest product, if any order fills it.

    `matrix` has no stored zero, and no entry much above 1.
    """
    # Whole-numbered costs: the matching can cycle on rounding errors in fractional ones.
    costs = with_data(matrix, np.round(16 * (3 - np.log2(np.abs(matrix.data)))))
    return cheapest_rows(costs.tocsr())


def cheapest_rows(costs: HostMatrix) -> np.ndarray | None:
    """A row for each column, with the least sum of the positive CSR `costs`, or else None."""
    n, matching = costs.shape[0], _largest_matching(costs)
    if matching.flow_value < n:
        return None
    flow, rows = matching.flow[:n].tocoo(), np.empty(n, int)
    rows[flow.col[flow.data > 0] - n] = flow.row[flow.data > 0]
    # SciPy first runs its slow matching, which ends at once if each row lists a partner first.
    owners = rows_of(costs.indptr)
    order = np.argsort(2 * owners + (rows[costs.indices] != owners), kind="stable")
    arrays = costs.data[order], costs.indices[order], costs.indptr
    rows, columns = min_weight_full_bipartite_matching(scipy.sparse.csr_array(arrays, costs.shape))
    return np.asarray(rows[np.argsort(columns)])


def _largest_matching(matrix: HostMatrix) -> Any:
    """As SciPy's maximum flow, whose nodes are the n rows, the n columns, a source and a sink."""
    n = matrix.shape[0]
    source, sink = 2 * n, 2 * n + 1
    heads = np.concatenate([matrix.indices + n, np.full(n, sink), np.arange(n)])
    lengths = np.concatenate([[0], np.diff(matrix.indptr), np.ones(n, int), [n, 0]])
    arrays = np.ones(len(heads), np.int32), heads.astype(np.int32), lengths.cumsum(dtype=np.int32)
    network = scipy.sparse.csr_array(arrays, (sink + 1, sink + 1))
    return maximum_flow(network, source, sink, method="dinic")
