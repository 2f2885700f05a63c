"""The test matrices: float64 CSR with 32-bit indices, of several million entries each.

Stencils flatter any layout, so there are also a mesh, a matrix of small blocks and a graph.
"""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from scipy.sparse.csgraph import laplacian, reverse_cuthill_mckee
from scipy.spatial import Delaunay


def poisson(*sizes: int) -> Any:
    """Second differences with constant coefficients on a grid."""
    lines = [sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(n, n)) for n in sizes]
    total = lines[0]
    for line in lines[1:]:
        total = sp.kronsum(total, line, format="csr")
    return _canonical(total)


def diffusion(*sizes: int) -> Any:
    """The same grid with a different coefficient on every edge."""
    return _weighted(sp.triu(poisson(*sizes), 1))


def mesh(points: int, dimensions: int = 2) -> Any:
    """Variable coefficients on a Delaunay mesh of random points, renumbered as meshers do."""
    cells = Delaunay(np.random.default_rng(1).random((points, dimensions))).simplices
    first, second = np.triu_indices(dimensions + 1, 1)
    ends = cells[:, first].ravel(), cells[:, second].ravel()
    graph = sp.coo_array((np.ones(len(ends[0])), ends), (points, points)).tocsr()
    graph = graph + graph.T
    order = reverse_cuthill_mckee(graph, symmetric_mode=True)
    return _weighted(sp.triu(graph[order][:, order], 1))


def blocks(points: int) -> Any:
    """Three coupled unknowns at each node of a 3-D mesh, as in elasticity, stored as plain CSR."""
    coupling = np.array([[4.0, 1.1, 0.7], [1.1, 3.0, 0.9], [0.7, 0.9, 5.0]])
    return _canonical(sp.kron(mesh(points, 3), coupling, format="bsr"))


def power_law(nodes: int, edges: int) -> Any:
    """A weighted graph whose degrees fall off with exponent 2.5, its nodes in random order."""
    rng = np.random.default_rng(2)
    ends = rng.permutation(nodes)[(nodes * rng.random((2, edges)) ** 3).astype(int)]
    graph = sp.coo_array((np.ones(edges), tuple(ends)), (nodes, nodes)).tocsr()
    return _weighted(sp.triu(graph + graph.T, 1))


_SUITE: dict[str, Callable[[], Any]] = {
    "Poisson 100³": lambda: poisson(100, 100, 100),
    "diffusion 1000²": lambda: diffusion(1000, 1000),
    "triangle mesh": lambda: mesh(1_000_000),
    "3×3 blocks": lambda: blocks(50_000),
    "power-law graph": lambda: power_law(1_000_000, 3_000_000),
}


@cache
def suite() -> dict[str, Any]:
    """The matrices by name. All are symmetric positive definite."""
    return {name: make() for name, make in _SUITE.items()}


def as_tensor(matrix: Any) -> Any:
    """A torch CSR or BSR tensor on the same arrays, whose CPU products are MKL's."""
    arrays = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
    layout = getattr(torch, f"sparse_{matrix.format}")
    with warnings.catch_warnings(action="ignore"):
        return torch.sparse_compressed_tensor(*arrays, matrix.shape, layout=layout)


def _weighted(upper: Any) -> Any:
    """The Laplacian of a graph with random weights on its edges, made definite by a small shift."""
    upper = sp.csr_array(upper)
    upper.data = 10 ** np.random.default_rng(3).uniform(-1, 1, upper.nnz)
    return _canonical(laplacian(upper + upper.T) + 1e-4 * sp.eye_array(upper.shape[0]))


def _canonical(matrix: Any) -> Any:
    matrix = sp.csr_array(matrix)
    matrix.sum_duplicates()
    pattern = matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)
    return sp.csr_array((matrix.data.copy(), *pattern), matrix.shape)
