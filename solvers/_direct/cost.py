"""What a factorisation costs, from its size, and that size from a glance at the graph.

The rates were measured on a Zen 5 core with AVX-512.
"""

from typing import Final, NamedTuple

import numpy as np
from scipy.sparse.csgraph import reverse_cuthill_mckee

from sparsekit.kernels.arrays import HostMatrix, csr_array
from sparsekit.kernels.indexing import rows_of
from sparsekit.kernels.runtime.jit import Buffer, compiled
from sparsekit.kernels.runtime.pool import get_num_threads
from sparsekit.kernels.runtime.simd import raw

from .interface import Cost

# Rows this many times longer than the mean are hubs. They are ordered late, and join no parts.
_HUB: Final = 5


class Size(NamedTuple):
    """The size of the Cholesky factor of a pattern. LU has two such triangles."""

    flops: float
    """The sum of the squares of the lengths of its columns. Sizes compare by it."""
    entries: float
    scattered: float = 0.0
    """The sum of the squares of the heights of its supernodes, if they are known.

    Each scatters so large an update, however narrow it is. In a network, that is most of the work.
    """


def envelope(matrix: HostMatrix, reordered: bool = False) -> Size:
    """The size if all between a row's ends fills in, as given or in reverse Cuthill-McKee order."""
    rows = np.flatnonzero(np.diff(matrix.indptr))
    starts, columns = matrix.indptr[rows], matrix.indices
    if reordered:
        positions = np.argsort(reverse_cuthill_mckee(matrix))
        rows, columns = positions[rows], positions.take(columns)
        first, last = np.minimum.reduceat(columns, starts), np.maximum.reduceat(columns, starts)
    else:
        first, last = columns[starts], columns[matrix.indptr[rows + 1] - 1]
    lengths = np.maximum(rows - first, last - rows) + 1.0
    return Size(float((lengths**2).sum()), float(lengths.sum()))


def worst_case(matrix: HostMatrix, symmetric: bool = False) -> Size:
    """About the most that so few entries can fill in: a dense core as large as the treewidth.

    That is below a fifth of the edges, and a third of those that close a cycle.
    """
    n = matrix.shape[0]
    edges = max(matrix.nnz - n, 0) / 2 if symmetric else matrix.nnz / 2
    core = min(n, edges / 5, max(edges - n, 0) / 3 if symmetric else n)
    return Size(10 * (n + edges) + core**3 / 3, 3 * (n + edges) + core**2 / 2)


def predicted(matrix: HostMatrix, symmetric: bool) -> Cost:
    """The cost of the supernodal solver, before any analysis."""
    n, sides = matrix.shape[0], 1 if symmetric else 2
    graph = matrix if symmetric else _after_matching(matrix)
    size = min(dissected(graph), worst_case(matrix, symmetric))
    price = supernodal_cost(n, size, matrix.dtype, sides)
    return price._replace(analysis_seconds=6e-7 * n + 4e-8 * matrix.nnz + price.factor_seconds / 2)


def _after_matching(matrix: HostMatrix) -> HostMatrix:
    """About the graph that is factored, if rows must first be exchanged to fill the diagonal.

    Each row goes to the column of its largest entry, which is much quicker than a matching.
    """
    n = matrix.shape[0]
    if 2 * np.count_nonzero(matrix.diagonal()) >= n or not matrix.nnz:
        return matrix
    owners, sizes = rows_of(matrix.indptr), np.abs(matrix.data)
    peaks, places = np.zeros(n), np.zeros(n, matrix.indices.dtype)
    np.maximum.at(peaks, owners, sizes)
    is_peak = sizes == peaks[owners]
    places[owners[is_peak]] = matrix.indices[is_peak]
    edges = np.ones(matrix.nnz, bool), (places[owners], matrix.indices)
    graph = csr_array(edges, matrix.shape)
    return graph + graph.T


def supernodal_cost(n: int, size: Size, dtype: np.dtype, sides: int) -> Cost:
    """With one side for a symmetric or Hermitian matrix, and two for any other."""
    words, speed_up = dtype.itemsize // 8, get_num_threads() ** 0.8
    flops, nbytes = sides * words**2 * size.flops, sides * dtype.itemsize * size.entries
    scattering = 3e-10 * sides * words * size.scattered
    factoring = (flops / 7e10 + scattering + nbytes / 1.2e9 + 2e-7 * n) / speed_up
    solving = (nbytes / 8e9 + 5e-8 * n) / speed_up**0.7  # Memory bounds it.
    return Cost(flops, nbytes + 100 * n, factoring, solving)


def superlu_cost(matrix: HostMatrix, size: Size) -> Cost:
    """From the size of one of its triangles."""
    words = matrix.dtype.itemsize // 8
    flops, nbytes = 2 * size.flops * words**2, 2 * size.entries * (8 * words + 4)
    return Cost(flops, nbytes, 1e-4 + 4e-7 * matrix.shape[0] + flops / 5e9, 1e-5 + nbytes / 1e10)


def dissected(matrix: HostMatrix) -> Size:
    """About the size that the supernodal solver stores, from one breadth-first search.

    A level is a separator, of `s` vertices. The levels grow by `t` at a time, which is constant on
    a surface and as `√s` in a solid. Theory makes the work about `n s t`. The powers here were
    fitted to 25 meshes and networks, and give the entries of most to a factor of 2.
    """
    n, degree = matrix.shape[0], matrix.nnz / matrix.shape[0]
    levels, queue, widths, depths = np.zeros((4, n + 1), np.int32)
    _search(matrix.indices, matrix.indptr, int(_HUB * degree) + 10, levels, queue, widths, depths)
    used = slice(levels.max() + 1)
    s = max((widths[used].astype(float) ** 2).sum() / max(widths[used].sum(), 1), 1)
    t = s / (1 + depths[np.argmax(widths[used] >= s)])
    entries = max(12 * degree**0.2 * s**0.15 * t**0.4, degree / 2)
    return Size(n * max(22 * degree**0.25 * s**0.88 * t**0.58, entries**2), n * entries)


@compiled
def _search(
    indices: Buffer,
    indptr: Buffer,
    longest: int,
    levels: Buffer,
    queue: Buffer,
    widths: Buffer,
    depths: Buffer,
) -> None:
    """Number the `levels` from 1, one component after another.

    Each gets its depth in its component, and its width: the count of vertices that lead onward.
    """
    columns, starts, level, waiting = raw((indices, indptr, levels, queue))
    width, depth = raw((widths, depths))
    head = tail = last = 0
    for seed in range(len(indptr) - 1):
        first = last + 1
        if not level[seed]:
            level[seed], waiting[tail] = first, seed
            tail += 1
        while head < tail:
            row, leads_on = waiting[head], False
            head, last = head + 1, level[row]
            if starts[row + 1] - starts[row] > longest:
                continue
            for entry in range(starts[row], starts[row + 1]):
                other = columns[entry]
                if not level[other]:
                    level[other], waiting[tail] = last + 1, other
                    tail += 1
                leads_on |= level[other] > last
            width[last] += leads_on
            depth[last] = last - first


def repays_metis(vertices: int, edges: int, flops: float) -> bool:
    """Whether METIS takes less time than it saves, if it halves the `flops` on two cores.

    The thread count plays no part, or the results would depend on it.
    """
    return flops / 1e11 > 5e-6 * vertices + 2.5e-7 * edges
