"""From a matrix to the prolongator of its next level, on the device that holds it.

An aggregate of strongly coupled nodes becomes one coarse node. The tentative prolongator cuts the
near null space into pieces along the aggregates, and a step of Jacobi smooths their edges
(P. Vaněk, J. Mandel and M. Brezina, Computing 56 (1996), 179-196).
"""

from functools import partial
from typing import Final, NamedTuple

from sparsekit._core.dense import cast
from sparsekit.kernels.algebra import STRONG, CsrArrays, SparseAlgebra
from sparsekit.kernels.arrays import Array, dtype_of
from sparsekit.kernels.interface import Packed

from ..._rows import namespace, reciprocal

# Jacobi's weight, times the spectral radius. The classic 4/3 is for an exact radius, not a bound.
_DAMPING: Final = 1.5
# A level with more of its parent's unknowns than this would cost more than it gains.
_TOO_FINE: Final = 0.8
# A diagonal entry that the Galerkin product has cancelled this far is that of a null vector.
_CANCELLED: Final = 1e-12
# The same for what orthogonalisation leaves of a vector.
_DEPENDENT: Final = 1e-9
# A coarse node of a system has many unknowns, so its aggregates must be larger.
_NODAL_STRENGTH: Final = 0.4


class Aggregates(NamedTuple):
    """Each node's aggregate, or -1 if the smoother alone will do for it, and their roots."""

    owners: Array
    roots: Array


class NearNullSpace(NamedTuple):
    """The unknowns to a node, and the vectors as rows. No `vectors` means a scalar constant."""

    node: int = 1
    vectors: Array | None = None


class FineLevel(NamedTuple):
    """A matrix to coarsen. `radius` bounds the spectrum of `D⁻¹ A`."""

    algebra: SparseAlgebra
    A: CsrArrays
    diagonal: Array
    space: NearNullSpace
    radius: float
    threshold: float
    kept: Aggregates | None
    """Those found for earlier values."""

    def may_keep(self, is_coupled: Array | bool) -> Aggregates | None:
        """The `kept` aggregates, if they leave out no node that needs a coarse level now.

        The rows of a short time step are dominant and join none, but those of a longer one must.
        """
        if self.kept and self.algebra.everywhere(not ((self.kept.owners < 0) & is_coupled).any()):
            return self.kept
        return None

    def gains_from(self, coarse_rows: int) -> bool:
        return 0 < self.algebra.total(coarse_rows) < _TOO_FINE * self.algebra.total(self.A.shape[0])


class Prolongation(NamedTuple):
    """Two prolongators, and the next level's `space`. Its diagonal is zero up to `noise`."""

    tentative: CsrArrays
    smoothed: CsrArrays
    aggregates: Aggregates
    space: NearNullSpace
    noise: Array | float


def prolong(fine: FineLevel) -> Prolongation | None:
    """The way up from the next level, if the matrix coarsens."""
    algebra, (node, vectors) = fine.algebra, fine.space
    if vectors is None:
        return _for_constants(fine)
    if not (len(vectors) == node == 1 and algebra.everywhere(vectors.all())):
        return _for_vectors(fine, vectors)
    # In these units the vector is a constant.
    (vector,), dtype = vectors, dtype_of(fine.diagonal)
    A = algebra.scale(fine.A, cast(vector.conj(), dtype, copy=True), vector, dtype)
    if not (found := _for_constants(fine._replace(A=A, diagonal=fine.diagonal * abs(vector) ** 2))):
        return None
    ones = namespace(vector).ones_like(vector[: found.smoothed.shape[1]])
    T, P = (algebra.scale(part, vector, ones, dtype) for part in found[:2])
    return Prolongation(T, P, *found[2:])


def _for_constants(fine: FineLevel) -> Prolongation | None:
    """Only strong couplings smooth, so coarse levels stay sparse under anisotropy and contrast."""
    (algebra, A, diagonal), aggregator = fine[:3], fine.algebra.aggregator
    grades, lumped = aggregator.strength(A, diagonal, fine.threshold)
    aggregates = fine.may_keep(lumped != 0) or Aggregates(*aggregator.aggregate(A, grades))
    if not fine.gains_from(len(aggregates.roots)):
        return None
    # The rows that are left are dominant, so 2 bounds their spectrum.
    S = aggregator.jacobi(A, grades, lumped, _DAMPING / 2)
    del grades, lumped
    P = algebra.multiply(S, T := membership(aggregates.owners, len(aggregates.roots), diagonal))
    noise = _CANCELLED * abs(diagonal[aggregates.roots])
    return Prolongation(T, P, aggregates, NearNullSpace(), noise)


def _for_vectors(fine: FineLevel, vectors: Array) -> Prolongation | None:
    algebra, A, diagonal = fine[:3]
    xp, sizes, n = namespace(diagonal), abs(diagonal) ** 0.5, A.shape[0]
    nodes = _nodes(algebra, A, fine.space.node, sizes)
    aggregates = fine.may_keep(True) or _aggregate_nodes(fine, reciprocal(sizes), nodes)
    count, width = len(aggregates.roots), len(vectors)
    if not fine.gains_from(count * width):
        return None
    members = algebra.multiply(nodes, membership(aggregates.owners, count, sizes))
    basis, coarse_vectors = _orthonormalise(algebra, members, vectors * sizes)
    basis *= reciprocal(sizes)
    columns = width * members.indices[:, None] + xp.arange(
        width, dtype=members.indices.dtype, device=sizes.device
    )
    values = basis.T[xp.diff(members.indptr) > 0]
    T = CsrArrays(values.ravel(), columns.ravel(), width * members.indptr, (n, count * width))
    everything = xp.full(A.data.shape, STRONG, dtype=xp.int8, device=sizes.device)
    S = algebra.aggregator.jacobi(A, everything, diagonal, _DAMPING / fine.radius)
    return Prolongation(
        T, algebra.multiply(S, T), aggregates, NearNullSpace(width, coarse_vectors), _CANCELLED
    )


def _nodes(algebra: SparseAlgebra, A: CsrArrays, node: int, like: Array) -> CsrArrays:
    """The `membership` of unknowns in nodes. A node is with the process of its first unknown."""
    rows = algebra.own_rows(A.shape[0])
    first, last = -(-rows.start // node), -(-rows.stop // node)
    numbers = namespace(like).arange(
        rows.start, rows.stop, dtype=A.indices.dtype, device=like.device
    )
    return membership((numbers // node - first) % algebra.total(last - first), last - first, like)


def _aggregate_nodes(fine: FineLevel, scales: Array, nodes: CsrArrays) -> Aggregates:
    """By the Frobenius norms of the blocks, once `scales` has taken out the unknowns' units."""
    algebra, dtype = fine.algebra, dtype_of(fine.A.data)
    squares = algebra.scale(fine.A, cast(scales, dtype), cast(scales, dtype), dtype)
    squares = squares._replace(data=abs(squares.data) ** 2)
    graph = algebra.multiply(algebra.transpose(nodes), algebra.multiply(squares, nodes))
    graph = graph._replace(data=graph.data**0.5)
    threshold = _NODAL_STRENGTH * fine.threshold
    grades, lumped = algebra.aggregator.strength(graph, -algebra.diagonal(graph), threshold)
    return fine.may_keep(lumped != 0) or Aggregates(*algebra.aggregator.aggregate(graph, grades))


def membership(owners: Array, count: int, like: Array) -> CsrArrays:
    """The matrix with a 1, of the type of `like`, in each row's column among `owners`."""
    xp, is_owned = namespace(owners), owners >= 0
    indptr = xp.zeros(len(owners) + 1, dtype=owners.dtype, device=owners.device)
    xp.cumsum(is_owned, 0, dtype=owners.dtype, out=indptr[1:])
    indices = owners if indptr[-1] == len(owners) else owners[is_owned]
    ones = xp.ones(len(indices), dtype=like.dtype, device=like.device)
    return CsrArrays(ones, indices, indptr, (len(owners), count))


def _orthonormalise(
    algebra: SparseAlgebra, members: CsrArrays, vectors: Array
) -> tuple[Array, Array]:
    """`vectors = Q R` on every aggregate at once, by modified Gram-Schmidt. `Q` overwrites them.

    An aggregate that is too small for all the vectors gets columns of zeros.
    """
    xp, width, count = namespace(vectors), len(vectors), members.shape[1]
    zeros = partial(xp.zeros, dtype=vectors.dtype, device=vectors.device)

    def product(packed: Packed, rows: Array) -> Array:
        out: Array = zeros((len(rows), packed.shape[0]))
        packed.apply(rows, out)
        return out

    sums, spread = (
        partial(product, algebra.pack(matrix)) for matrix in (algebra.transpose(members), members)
    )
    R = zeros((width, count, width))
    least = _DEPENDENT * sums(vectors.conj() * vectors).real ** 0.5
    for j, vector in enumerate(vectors):
        products = sums(vector.conj() * vectors[j:])
        norms = products[0].real ** 0.5
        inverse = reciprocal(xp.where(norms > least[j], norms, 0))
        R[j:, :, j] = factors = products * inverse
        factors[0] = inverse
        factors = spread(factors)
        vector *= factors[0]
        vectors[j + 1 :] -= vector * factors[1:]
    return vectors, R.reshape(width, count * width)
