"""Orders that keep the factors sparse, found on a graph with one vertex for each node of a mesh."""

import math
from importlib.util import find_spec
from typing import Final

import numpy as np

from sparsekit.kernels.arrays import HostMatrix
from sparsekit.kernels.indexing import offsets_of, ranges_from
from sparsekit.kernels.runtime.jit import Arrays, Buffer, compiled
from sparsekit.kernels.runtime.simd import raw

from .minimum_degree import minimum_degree

HAS_METIS: Final = find_spec("pymetis") is not None

# Successive rows that share this much of their patterns are taken for the unknowns of one node.
# They are seldom identical, since assembly drops the entries that cancel.
_OVERLAP: Final = 0.85
_MOST_UNKNOWNS_PER_NODE: Final = 8


class Graph:
    """The graph of a symmetric pattern, with like rows merged and dense ones set aside."""

    def __init__(self, pattern: HostMatrix) -> None:
        n = pattern.shape[0]
        longest = int(max(10 * math.sqrt(n), 3 * pattern.nnz / n))
        self._vertex_of, marks = np.empty(n, np.int32), np.full(n, -1, np.int32)
        indptr, weights = np.zeros(n + 1, np.int64), np.zeros(n, np.int32)
        indices = np.empty(pattern.nnz, np.int32)
        graph = indptr, indices, weights
        count = _compress(pattern.indices, pattern.indptr, longest, self._vertex_of, marks, graph)
        self.indptr, self.weights = indptr[: count + 1], weights[:count]
        self.indices = indices[: indptr[count]]

    def minimum_degree(self) -> np.ndarray:
        """A quick order, which suits networks and surfaces."""
        return self._expand(minimum_degree(self.indptr, self.indices, self.weights))

    def metis(self) -> np.ndarray:
        """Multilevel nested dissection, which takes several times as long and suits solids."""
        import pymetis

        if not len(self.indices):  # METIS needs an edge.
            return self.minimum_degree()
        integer = pymetis.zero_copy_dtype()
        graph = pymetis.CSRAdjacency(self.indptr.astype(integer), self.indices.astype(integer))
        # More than one pass of refinement for each level takes longer, and gains nothing.
        options = pymetis.Options(niter=1)
        weights = self.weights.astype(integer)
        order, _ = pymetis.nested_dissection(graph, vweights=weights, options=options)
        return self._expand(np.asarray(order))

    def _expand(self, vertices: np.ndarray) -> np.ndarray:
        """The rows of each of `vertices` in turn, and then the dense ones."""
        counts, is_dense = self.weights[vertices], self._vertex_of < 0
        rows = np.flatnonzero(~is_dense)[ranges_from(offsets_of(self.weights)[vertices], counts)]
        return np.append(rows, np.flatnonzero(is_dense)).astype(np.int32)


@compiled
def _compress(
    indices: Buffer, indptr: Buffer, longest: int, vertices: Buffer, marks: Buffer, graph: Arrays
) -> int:
    """Fill in the `graph` and the vertex of each row, or -1, and return the number of vertices."""
    columns, starts, vertex_of, mark = raw((indices, indptr, vertices, marks))
    first_edge, neighbour, weight = raw(graph)
    n, vertex, leading = len(vertices), -1, 0
    for row in range(n):
        length, shared = starts[row + 1] - starts[row], 0
        if length > longest:
            vertex_of[row] = -1
            continue
        if vertex >= 0 and length > _OVERLAP * leading and weight[vertex] < _MOST_UNKNOWNS_PER_NODE:
            for entry in range(starts[row], starts[row + 1]):
                shared += mark[columns[entry]] == vertex
        if shared <= _OVERLAP * length or shared <= _OVERLAP * leading:
            vertex, leading = vertex + 1, length
            for entry in range(starts[row], starts[row + 1]):
                mark[columns[entry]] = vertex
        vertex_of[row] = vertex
        weight[vertex] += 1
    edges = 0
    for row in range(n):
        own = vertex_of[row]
        if own >= 0:
            mark[own] = seen = -2 - own
            for entry in range(starts[row], starts[row + 1]):
                other = vertex_of[columns[entry]]
                if other >= 0 and mark[other] != seen:
                    mark[other], neighbour[edges] = seen, other
                    edges += 1
            first_edge[own + 1] = edges
    return vertex + 1
