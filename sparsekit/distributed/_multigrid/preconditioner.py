"""`Multigrid` for a `DistributedMatrix`, with coarse levels on ever fewer ranks."""

from typing import Any, Final, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from sparsekit.kernels.algebra import CsrArrays, SparseAlgebra
from sparsekit.kernels.interface import Backend, Packed
from sparsekit.solvers._rows import cast, double_of
from sparsekit.solvers._systems.base import System
from sparsekit.solvers._systems.sample import Sample
from sparsekit.solvers.preconditioners import multigrid
from sparsekit.solvers.preconditioners.multigrid._coarsening import Coarsening
from sparsekit.solvers.preconditioners.multigrid._hierarchy import Builder
from sparsekit.solvers.preconditioners.multigrid._prolongation import membership

from .._matrix import DistributedMatrix, check_matrix
from .._startup import init
from .._system import DistributedSystem
from .algebra import DistributedAlgebra, Hosts
from .numbering import Numbering
from .packed import DistributedPacked

# With fewer rows to a rank, a product takes less time than its messages, and aggregates lack room.
_FEWEST_ROWS: Final = 2048


class _GatheringBuilder(Builder):
    """Hands a small level's rows to the last of each group of ranks, and in the end to one rank."""

    backend: Hosts

    def _coarsen(self, *arguments: Any, **named: Any) -> Coarsening | None:
        algebra: SparseAlgebra = self.backend.algebra
        step = super()._coarsen(*arguments, **named)
        if (
            step is None
            or (G := _gathering(self.backend.algebra, np.asarray(step.diagonal))) is None
        ):
            return step
        back, packed, (node, vectors) = algebra.transpose(G), algebra.pack(G), step.space
        if vectors is not None:
            vectors = cast(packed.multiply(vectors.T).T, vectors.dtype)
        return step._replace(
            R=algebra.multiply(G, step.R),
            P=algebra.multiply(step.P, back),
            A=algebra.multiply(G, algebra.multiply(step.A, back)),
            diagonal=packed.multiply(step.diagonal),
            space=type(step.space)(node, vectors),
        )


def _gathering(algebra: DistributedAlgebra, like: NDArray[Any]) -> CsrArrays | None:
    """The identity, with its columns spread as `like` is and its rows gathered, if they need to be.

    It depends on numbers of rows alone, so that aggregates that are kept still fit their levels.
    """
    ranks, before = algebra.ranks, Numbering(algebra.ranks, len(like))
    groups = before.cuts * max(1, before.whole // _FEWEST_ROWS) // before.whole
    cuts = before.cuts[np.searchsorted(groups, groups)]
    if (cuts == before.cuts).all():
        return None
    rows = np.arange(*cuts[ranks.rank : ranks.rank + 2])
    return membership(before.to_cyclic(rows), before.count, like)


class Multigrid(multigrid.Multigrid):
    """`sparsekit.solvers.Multigrid` with one hierarchy over all the ranks, as ``"amg"`` builds.

    Make one to give it options. It is built on the hosts, and cycles on the ranks' devices.

    Parameters
    ----------
    A : DistributedMatrix
    near_null_space : array_like, optional
        This rank's rows of the vectors.
    coordinates : array_like, optional
        Of this rank's nodes. Its rows must then be those of whole nodes.
    blocksize, strength, degree, single
        As for `sparsekit.solvers.Multigrid`, and the same on every rank.

    Examples
    --------
    >>> import numpy as np, scipy.sparse
    >>> from sparsekit import distributed
    >>> rows = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(999, 999))
    >>> A = distributed.DistributedMatrix(rows)
    >>> M = distributed.Multigrid(A, degree=3)
    >>> distributed.solve(A, np.ones(999), preconditioner=M).iterations < 20
    True
    """

    _builder_type = _GatheringBuilder
    _system: DistributedSystem

    def __init__(
        self,
        A: DistributedMatrix | DistributedSystem,
        *,
        near_null_space: Any = None,
        coordinates: Any = None,
        **options: Any,
    ) -> None:
        ranks, arrays = init(), {"near_null_space": near_null_space, "coordinates": coordinates}
        with ranks.together() as agree:
            system = A if isinstance(A, DistributedSystem) else check_matrix(A)._system
            agree(the_size_of_A=system.n, what_multigrid_is_given=sorted(options.items()))
            for name, array in arrays.items():
                agree(**{f"a_row_of_{name}": None if array is None else np.shape(array)[1:]})
        with ranks.abort_on_error(), ranks.in_step(system.where):
            super().__init__(system, **arrays, **options)
        self.shape = len(system.rows), len(system.rows)

    def _for(self, system: System) -> Self:
        with self._system.ranks.in_step(self._system.where):
            return super()._for(system)

    def _operand(self) -> tuple[Backend, CsrArrays]:
        hosts = Hosts(self._system.ranks)
        return hosts, hosts.algebra.join(self._system.split, double_of(self.dtype))

    def _sample(self, backend: Backend, A: CsrArrays) -> Sample:
        return self._system.sample

    def _repack(
        self, backend: Backend, dtype: np.dtype[Any], packed: Packed, is_finest: bool
    ) -> Packed:
        assert isinstance(packed, DistributedPacked)
        return packed.on(backend, dtype)

    @property
    def _conjugate_transpose(self) -> NoReturn:
        raise NotImplementedError("across ranks, multigrid has an adjoint only if A is Hermitian")
