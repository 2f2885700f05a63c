"""One step down: the Galerkin product `Pᴴ A P`, kept from filling in."""

from typing import Final, NamedTuple

from sparsekit._core.dense import cast
from sparsekit.kernels.algebra import CsrArrays, SparseAlgebra
from sparsekit.kernels.arrays import Array, dtype_of

from ..._rows import namespace
from ._prolongation import Aggregates, FineLevel, NearNullSpace, prolong

# On a mesh, `A P` takes up to 15 terms for each entry of `A` and unknown of a node, and the next
# level has about as many entries as `A` at most.
_MOST_TERMS, _MOST_ENTRIES = 40, 2
_FEW_ENTRIES: Final = 1 << 16


class Coarsening(NamedTuple):
    """The transfers, and the next level. Its `diagonal` is zero for the vectors of a null space."""

    R: CsrArrays
    P: CsrArrays
    aggregates: Aggregates
    A: CsrArrays
    diagonal: Array
    space: NearNullSpace


def coarsen(fine: FineLevel) -> Coarsening | None:
    """The next level, if there is one.

    In a graph with hubs or no geometry, a smoothed prolongator would couple each aggregate to most
    others. Then it is left as it is, which loses little, since such a graph is only a few steps
    across.
    """
    if not (found := prolong(fine)):
        return None
    algebra, A, node = fine.algebra, fine.A, fine.space.node
    room = (len(A.data) + _FEW_ENTRIES) * max(1, found.space.node // node)
    P, coarse = found.smoothed, None
    if algebra.total(_terms(A, P)) <= _MOST_TERMS * algebra.total(room) * node:
        coarse = algebra.galerkin(R := adjoint(algebra, P), A, P, _MOST_ENTRIES * room)
    if coarse is None:
        R = adjoint(algebra, P := found.tentative)
        coarse = algebra.multiply(R, algebra.multiply(A, P))
    diagonal = algebra.diagonal(coarse)
    diagonal[abs(diagonal) <= found.noise] = 0
    if algebra.everywhere(not diagonal.any()):  # Each aggregate is a whole part that floats free.
        return None
    return Coarsening(R, P, found.aggregates, coarse, diagonal, found.space)


def adjoint(algebra: SparseAlgebra, A: CsrArrays) -> CsrArrays:
    transposed, dtype = algebra.transpose(A), dtype_of(A.data)
    if dtype.kind != "c":
        return transposed
    return transposed._replace(data=cast(transposed.data.conj(), dtype, copy=True))


def _terms(A: CsrArrays, B: CsrArrays) -> float:
    """The multiplications in `A B`, if the pattern of `A` is symmetric."""
    xp = namespace(A.indptr)
    terms = xp.asarray(xp.diff(A.indptr), dtype=xp.float32)
    terms *= xp.diff(B.indptr)
    return float(terms.sum())
