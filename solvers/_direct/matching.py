"""The matching of rows to columns with the largest product, and the scales that prove it so.

I. Duff and J. Koster, SIAM J. Matrix Anal. Appl. 22 (2001), 973-996. The scales bring the matched
entries to 1 and no other above, whatever the units. SciPy's matching does not give them.
"""

import math
from typing import Final

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import maximum_flow

from sparsekit.kernels.arrays import HostMatrix
from sparsekit.kernels.indexing import rows_of
from sparsekit.kernels.runtime.jit import Arrays, compiled
from sparsekit.kernels.runtime.simd import raw

_LARGEST_POWER: Final = 500
# The mark of a column from which no path leads to a free one.
_DEAD: Final = 1 << 62
_ROWS_PER_CALL: Final = 4096  # Ctrl-C is heard between calls.


def can_fill_diagonal(matrix: HostMatrix) -> bool:
    """Whether reordering a CSR or CSC matrix can fill its diagonal. If not, it is singular.

    By a flow from a source, through the rows and the columns, to a sink, which compiles nothing.
    SciPy's `maximum_bipartite_matching` can take minutes on a small grid whose rows are shuffled.
    """
    n = matrix.shape[0]
    source, sink = 2 * n, 2 * n + 1
    heads = np.concatenate([matrix.indices + n, np.full(n, sink), np.arange(n)])
    lengths = np.concatenate([[0], np.diff(matrix.indptr), np.ones(n, int), [n, 0]])
    arrays = np.ones(len(heads), np.int32), heads.astype(np.int32), lengths.cumsum(dtype=np.int32)
    network = scipy.sparse.csr_array(arrays, (sink + 1, sink + 1))
    return bool(maximum_flow(network, source, sink, method="dinic").flow_value == n)


def assign(matrix: HostMatrix) -> tuple[np.ndarray, np.ndarray]:
    """The row for each column, and the (2, n) scales of the rows and the columns.

    Where the pattern is singular, the rows and columns that are left over are paired as they come.
    """
    n, columns, starts = matrix.shape[0], matrix.indices, matrix.indptr
    rows = rows_of(starts)
    # In quarters of a binary digit, sums are exact, and ties end most searches at once.
    costs = np.round(-4 * np.log2(np.abs(matrix.data))) / 4
    duals, slack = np.full((2, n), np.inf), costs
    for dual, lines in zip(duals, (rows, columns), strict=True):
        np.minimum.at(dual, lines, slack)
        dual[dual == np.inf] = 0
        slack = slack - dual[lines]
    row_of, column_of, via, settled, marks = np.full((5, n), -1)
    kept = rows[(rows == columns) & (slack == 0)]
    row_of[kept] = column_of[kept] = kept
    heap = np.empty(matrix.nnz + 1), np.empty(matrix.nnz + 1, np.int64)
    state = *duals, np.empty(n), row_of, column_of, via, settled, marks, *heap
    for first in range(0, n, _ROWS_PER_CALL):
        _augment((costs, columns, starts), state, first, min(first + _ROWS_PER_CALL, n))
    row_of[row_of < 0] = np.flatnonzero(column_of < 0)
    return row_of.astype(np.int32), np.exp2(duals.clip(-_LARGEST_POWER, _LARGEST_POWER))


@compiled
def _augment(graph: Arrays, state: Arrays, first: int, stop: int) -> None:
    """Match each free row of a range, along the shortest path to a free column, by Dijkstra."""
    cost, columns, starts = raw(graph)
    u, v, distance, row_of, column_of, via, settled, mark, keys, heap = raw(state)
    for root in range(first, stop):
        if column_of[root] >= 0:
            continue
        reached, done = 2 * root, 2 * root + 1
        row, base, best, sink, size, count = root, 0.0, math.inf, -1, 0, 0
        while row >= 0:
            for entry in range(starts[row], starts[row + 1]):
                j = columns[entry]
                length = base + cost[entry] - u[row] - v[j]
                if length < best and mark[j] < done and (mark[j] < reached or length < distance[j]):
                    distance[j], mark[j], via[j] = length, reached, row
                    if row_of[j] < 0:
                        best, sink = length, j
                        continue
                    at = size = size + 1
                    while at > 1 and keys[at >> 1] > length:
                        keys[at], heap[at], at = keys[at >> 1], heap[at >> 1], at >> 1
                    keys[at], heap[at] = length, j
            row = -1
            while row < 0 and size and keys[1] < best:
                j, base, at = heap[1], keys[1], 1
                while 2 * at < size:
                    child = 2 * at + (keys[2 * at + 1] < keys[2 * at])
                    if keys[child] >= keys[size]:
                        break
                    keys[at], heap[at], at = keys[child], heap[child], child
                keys[at], heap[at], size = keys[size], heap[size], size - 1
                if mark[j] == reached:
                    row, mark[j], settled[count], count = row_of[j], done, j, count + 1

        for k in range(count):
            j = settled[k]
            if sink < 0:
                mark[j] = _DEAD
            else:
                v[j] -= best - distance[j]
                u[row_of[j]] += best - distance[j]
        if sink >= 0:
            u[root] += best
        while sink >= 0:
            row = via[sink]
            row_of[sink], column_of[row], sink = row, sink, column_of[row]
